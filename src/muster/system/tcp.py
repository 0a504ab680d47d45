"""TCP sockets for the event loop."""

import errno
import os
import socket
from collections.abc import Callable

from muster.system.event_loop import Loop


def listen(port: int) -> socket.socket:
    """On every address."""
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual)
    listener.setblocking(False)
    return listener


def plain_address(socket_name: tuple[str, ...]) -> str:
    return socket_name[0].removeprefix("::ffff:")


def dial(
    loop: Loop, address: str, port: int, patience: float, on_done: Callable[[socket.socket | OSError], object]
) -> None:
    """Connect without blocking. The answer always comes from the loop."""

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
    timer = loop.after(patience, lambda: finish(timed_out=True))
    loop.on_writable(connection.fileno(), lambda: finish(timed_out=False))
