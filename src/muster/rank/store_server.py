"""Serve torch's TCPStore on a socket that the agent has bound, so that the TCPStore outlives rank 0.

This process is forked from the warm parent, or run as a script.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading

NO_TORCH_EXIT_CODE = 3
LISTENER_FD, LIFELINE_FD = 3, 4


def serve(listener: int, lifeline: int, port: int) -> None:
    """Serve the TCPStore on the socket `listener` until the agent closes the pipe `lifeline`, and then exit.

    Signals that are sent to the whole job are ignored, because ranks may need the TCPStore to save a checkpoint.
    """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        from torch.distributed import TCPStore
    except ImportError:
        os._exit(NO_TORCH_EXIT_CODE)
    options = {"is_master": True, "wait_for_workers": False}
    try:
        server = TCPStore("127.0.0.1", port, master_listen_fd=listener, **options)
    except NotImplementedError:  # torch 2.4 and 2.5 accept a socket only with the older backend
        server = TCPStore("127.0.0.1", port, master_listen_fd=listener, use_libuv=False, **options)
    except TypeError:  # before torch 2.1, no backend accepts a socket
        server = TCPStore("127.0.0.1", 0, world_size=-1, **options)
        threading.Thread(target=_relay, args=(listener, server.port), daemon=True).start()
    os.read(lifeline, 1)
    os._exit(0)


def _relay(listener: int, port: int) -> None:
    """Forward each connection on `listener` to the TCPStore that listens on the local `port`."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    accepting = socket.socket(fileno=listener)
    while True:
        ends = accepting.accept()[0], socket.create_connection(("127.0.0.1", port))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair, daemon=True).start()


if __name__ == "__main__":
    import sys

    serve(LISTENER_FD, LIFELINE_FD, int(sys.argv[1]))
