"""Where srun starts several tasks on a node, the first runs all of the node's ranks, and the others wait for it."""

import contextlib
import os
import signal
import socket
import time

from muster.system import processes
from muster.system.sockets import peer_credentials

# The first task may be slow to start, may have ended already, or may be in a network namespace of its own.
_CONNECT_TIMEOUT = 10.0


def act_for_all_tasks(key: str) -> None:
    """In the first task, take the cores of the other tasks, and hold a socket that closes when this process exits."""
    with contextlib.suppress(ValueError, OSError):
        masks = [int(mask, 16) for mask in os.environ.get("SLURM_CPU_BIND_LIST", "").split(",")]
        os.sched_setaffinity(0, {cpu for mask in masks for cpu in range(mask.bit_length()) if mask >> cpu & 1})
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(key))
        listener.listen(socket.SOMAXCONN)
        listener.detach()


def wait_for_first_task(key: str) -> None:
    """Block until the first task exits. A task that ended early would end the job under `srun --wait` or WaitTime."""
    for number in processes.STOP_SIGNALS:  # The first task gets these too, and may need time to write a checkpoint.
        signal.signal(number, signal.SIG_IGN)
    deadline = time.monotonic() + _CONNECT_TIMEOUT
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex(_address(key)):
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
        _, uid = peer_credentials(connection)
        if uid == os.geteuid():
            connection.recv(1)


def _address(key: str) -> str:
    return f"\0muster-step-{key}-{os.environ.get('SLURM_NODEID')}"
