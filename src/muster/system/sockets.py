"""Non-blocking TCP and Unix sockets for the event loop."""

import errno
import os
import socket
import struct
from collections.abc import Callable

from muster.system.event_loop import Loop


def listen_tcp(port: int) -> socket.socket:
    """Return a non-blocking socket that listens on every address, over IPv4 and IPv6. Port 0 picks a free port."""
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual)
    listener.setblocking(False)
    return listener


def plain_address(socket_name: tuple[str, ...]) -> str:
    """Return the IP address from `getsockname` or `getpeername`, with an IPv4-mapped address written as IPv4."""
    return socket_name[0].removeprefix("::ffff:")


def connect_tcp(
    loop: Loop, address: str, port: int, timeout: float, on_done: Callable[[socket.socket | OSError], object]
) -> None:
    """Connect without blocking.

    `on_done` gets the socket or the error, always from the loop and never from this call.
    """

    def finish(timed_out: bool) -> None:
        timer.cancel()
        loop.on_writable(connection.fileno(), None)
        code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if timed_out or code:
            connection.close()
            on_done(OSError(code, os.strerror(code) if code else "no answer"))
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            on_done(connection)

    try:
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        loop.after(0, lambda failure=error: on_done(failure))  # type: ignore[misc]
        return
    connection.setblocking(False)
    if (code := connection.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
        connection.close()
        loop.after(0, lambda: on_done(OSError(code, os.strerror(code))))
        return
    timer = loop.after(timeout, lambda: finish(timed_out=True))
    loop.on_writable(connection.fileno(), lambda: finish(timed_out=False))


def listen_unix(name: str, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Return a non-blocking socket that listens on a name in the abstract namespace, and so leaves no file behind."""
    listener = socket.socket(socket.AF_UNIX, kind)
    listener.bind(f"\0{name}")
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def accept_same_user(listener: socket.socket) -> tuple[socket.socket, int] | None:
    """Return the next pending connection from this user and its pid, or None. Other users' connections are closed."""
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return None
        pid, uid = peer_credentials(connection)
        if uid == os.geteuid():
            return connection, pid
        connection.close()


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the pid and uid of the process at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
