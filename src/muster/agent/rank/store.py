"""Serves torch's store on a socket that the agent has bound. Forked from the warm parent, or run as a script."""

from __future__ import annotations

import os
import signal

NO_TORCH = 3
LISTENER, LIFELINE = 3, 4


def serve(listener: int, lifeline: int, port: int) -> None:
    """Never returns. It outlasts a signal to the whole job, since ranks may need the store in order to save."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        from torch.distributed import TCPStore
    except ImportError:
        os._exit(NO_TORCH)
    server = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    os.read(lifeline, 1)
    del server
    os._exit(0)


if __name__ == "__main__":
    import sys

    serve(LISTENER, LIFELINE, int(sys.argv[1]))
