"""Runs `--notify` beside the coordinator's loop, which must not wait for it."""

import os
import signal
from collections.abc import Callable

from muster.engines import Carrier
from muster.protocol.verdict import Verdict
from muster.runs import notify
from muster.system import processes
from muster.system.event_loop import Loop


def send(loop: Loop, command: str, verdict: Verdict, on_done: Callable[[str], object], *, in_slurm: bool) -> None:
    """`on_done` gets what went wrong, if anything."""
    errors, their_errors = os.pipe()

    def main() -> None:
        if in_slurm:  # which sends this to every process just then, on a requeue or under `srun --kill-on-bad-exit`
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        os.write(their_errors, (notify.run(command, verdict) or "").encode(errors="replace"))

    pid = processes.fork("muster-notify", main, keep=[their_errors])
    os.close(their_errors)
    carrier: Carrier = Carrier(loop, pid, errors, lambda: on_done(carrier.said))
