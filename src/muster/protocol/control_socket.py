"""A live run's control endpoint: a socket with no file, which serves only the user who owns the run."""

import os
import socket
from collections.abc import Callable

from muster.protocol.channel import Channel
from muster.protocol.codec import Message
from muster.system.event_loop import Loop
from muster.system.sockets import accept_same_user, peer_credentials


def serve(loop: Loop, on_request: Callable[[Message, Channel], object]) -> str:
    address = f"muster-run-{os.urandom(8).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{address}")
    listener.listen()
    listener.setblocking(False)

    def accept() -> None:
        while accepted := accept_same_user(listener):
            welcome(accepted[0].detach())

    def welcome(fd: int) -> None:
        channel: Channel = Channel(loop, fd, fd, lambda request: on_request(request, channel), lambda: None)

    loop.on_readable(listener.fileno(), accept)
    return address


def connect(address: str, pid: int) -> socket.socket | None:
    """None unless the coordinator with that pid is listening. Once it has died, anyone could take the name."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(5)
    # From another PID namespace, the peer's pid reads differently; its user does not.
    if connection.connect_ex(f"\0{address}") == 0 and (
        peer_credentials(connection)[0] == pid or peer_credentials(connection)[1] == os.geteuid()
    ):
        return connection
    connection.close()
    return None
