"""The control endpoint of a live run, which `muster stop` and `muster stacks` connect to.

It is an abstract Unix socket, so it has no file. It serves only the user who owns the run.
"""

import os
import socket
from collections.abc import Callable

from muster.protocol.channel import Channel
from muster.protocol.codec import Message
from muster.system.event_loop import Loop
from muster.system.sockets import accept_same_user, peer_credentials


def serve(loop: Loop, on_request: Callable[[Message, Channel], object]) -> str:
    """Start listening, and return the endpoint's address.

    `on_request` gets each request, and a channel to answer on.
    """
    address = f"muster-run-{os.urandom(8).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{address}")
    listener.listen()
    listener.setblocking(False)

    def accept() -> None:
        while accepted := accept_same_user(listener):
            open_channel(accepted[0].detach())

    def open_channel(fd: int) -> None:
        channel: Channel = Channel(loop, fd, fd, lambda request: on_request(request, channel), lambda: None)

    loop.on_readable(listener.fileno(), accept)
    return address


def connect(address: str, pid: int) -> socket.socket | None:
    """Connect to the coordinator with this pid, or return None if it is not the one listening.

    Once a coordinator has died, any process could take its address.
    """
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(5)
    # In another PID namespace the peer has a different pid, but the same user.
    if connection.connect_ex(f"\0{address}") == 0 and (
        peer_credentials(connection)[0] == pid or peer_credentials(connection)[1] == os.geteuid()
    ):
        return connection
    connection.close()
    return None
