"""Keep DataLoader workers alive through a scheduler's SIGTERM, so that their rank can finish its step and save.

Slurm signals every process of a job, and torch raises an error in the rank as soon as a worker has died. Its handler in
a worker is native code, which exits quietly if the signal came from the parent and otherwise dies of it. That handler
is moved to another signal here, which the parent then sends in place of SIGTERM.
"""

from __future__ import annotations

import os
import sys

from .. import ipc
from . import progress_page

_signal = sys.modules["_signal"]
_TERMINATE = ipc.DUMP_SIGNAL - 2
_SIGACTION_BYTES = 256  # more than `struct sigaction` takes on any Linux


def outlive_sigterm() -> None:
    """Call this in a DataLoader worker, once torch has installed its signal handlers."""
    if not _may_save_on_sigterm():
        return
    import ctypes

    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    if sigaction(_signal.SIGTERM, None, action) == 0 and sigaction(_TERMINATE, action, None) == 0:
        _signal.signal(_signal.SIGTERM, _on_sigterm)
        _signal.siginterrupt(_signal.SIGTERM, False)


def signal_for(pid: int, number: int) -> int:
    """Return the signal that has on `pid` the effect which `number` would have had without Muster."""
    if number != _signal.SIGTERM or not _may_save_on_sigterm():
        return number
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            caught = int(file.read().partition(b"SigCgt:")[2].split()[0], 16)
    except (OSError, IndexError):
        return number
    # A program that catches every signal is told from a worker by its handler for the next one.
    is_worker = caught >> (_TERMINATE - 1) & 0b11 == 0b01
    return _TERMINATE if is_worker and ipc.is_live_descendant(pid) else number


def _may_save_on_sigterm() -> bool:
    """Return whether the script has a trainer, or may call `should_stop`. Its workers start before the first call."""
    page = progress_page.current
    if not (page and page.relays_signals and page.slots):
        return False
    return "muster" in sys.modules or bool(page.slots[progress_page.TRAINER_SEEN])


def _on_sigterm(*_: object) -> None:
    """End this worker as torch would have, unless its parent outlives the signal."""
    page = progress_page.current
    if not page or os.getppid() not in page.relaying_pids:
        os.kill(os.getpid(), _TERMINATE)
