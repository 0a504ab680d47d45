"""What falls to the screen's process when the coordinator dies."""

import contextlib
import os
import time

from muster import words
from muster.agent import events, processes
from muster.errors import MusterError
from muster.runs import layout, notify, reader, writer
from muster.runs.screen import Screen


def await_clean_up(patience: float) -> None:
    """A dead coordinator's keeper and ssh clients fall to us. Whoever retries at once must find the GPUs free."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        list(processes.reap())
        if not any(processes.describe(pid).startswith(("muster-", "ssh ", "srun ")) for pid in processes.descendants()):
            return
        time.sleep(0.02)


def record_loss(screen: Screen, status: int, seconds: float, command: str | None) -> events.Verdict:
    """The coordinator died. Its agents see that and end their ranks; the verdict falls to us."""
    name = screen.opened.run if screen.opened else "unnamed"
    folder = os.path.join(layout.runs_folder(), name)
    with contextlib.suppress(MusterError):
        if recorded := reader.Run(folder).recorded:  # it was still queued behind output
            return recorded
    verdict = reader.unexplained_end(name, screen.attempt, seconds, f"Muster's coordinator {words.ending(status)}")
    verdict = verdict._replace(earlier=tuple(screen.setbacks.values()))
    writer.record_verdict(folder, verdict)
    if command and (failure := notify.run(command, verdict)):
        screen.lines.say(f"muster: {failure}")
    return verdict
