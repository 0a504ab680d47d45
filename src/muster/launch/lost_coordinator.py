"""Giving a verdict to a job whose coordinator died."""

import contextlib
import os

from muster import formatting
from muster.coordinator.notify import run_notify_command
from muster.diagnosis.verdict import ended, unexplained
from muster.errors import MusterError
from muster.protocol.verdict import FailedAttempt, Verdict
from muster.runs import layout, writer
from muster.runs.reader import Run


def keep_verdict(verdict: Verdict) -> None:
    """Record a verdict that the coordinator announced, if the coordinator died before it was written."""
    folder = os.path.join(layout.runs_folder(), verdict.run)
    with contextlib.suppress(MusterError):
        if not Run(folder).recorded:
            writer.record_verdict(folder, verdict)


def record_loss(
    run: str, attempt: int, earlier: tuple[FailedAttempt, ...], status: int, seconds: float, command: str | None
) -> tuple[Verdict, str | None]:
    """Record the verdict and run the --notify command. Return the verdict, and the command's failure if any."""
    folder = os.path.join(layout.runs_folder(), run)
    with contextlib.suppress(MusterError):
        if recorded := Run(folder).recorded:  # The verdict was written, but was still queued behind output.
            return recorded, None
    verdict = ended(run, unexplained(f"Muster's coordinator {formatting.ending(status)}"), attempt, seconds, earlier)
    writer.record_verdict(folder, verdict)
    return verdict, run_notify_command(command, verdict) if command else None
