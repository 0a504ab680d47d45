"""Where srun starts several tasks on a node, the first runs the ranks of all, and the others only wait for it."""

import contextlib
import os
import signal
import socket
import time

from muster.system import processes
from muster.system.sockets import peer_credentials

_PATIENCE = 10.0  # the first task may be slow to start, have ended already, or be in a network namespace of its own


def stand_in(key: str) -> None:
    """The first task takes the cores that the others were bound to, and holds a socket for them until it exits."""
    with contextlib.suppress(ValueError, OSError):
        masks = [int(mask, 16) for mask in os.environ.get("SLURM_CPU_BIND_LIST", "").split(",")]
        os.sched_setaffinity(0, {cpu for mask in masks for cpu in range(mask.bit_length()) if mask >> cpu & 1})
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(key))
        listener.listen(socket.SOMAXCONN)
        listener.detach()


def await_first(key: str) -> None:
    """A task that ended early would end the job under `srun --wait`, or a cluster's WaitTime."""
    for number in processes.STOP_SIGNALS:  # the first task gets them too, and may need time to save
        signal.signal(number, signal.SIG_IGN)
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex(_address(key)):
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)
        if peer_credentials(connection)[1] == os.geteuid():
            connection.recv(1)


def _address(key: str) -> str:
    return f"\0muster-step-{key}-{os.environ.get('SLURM_NODEID')}"
