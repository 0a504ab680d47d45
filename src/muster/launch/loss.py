"""Gives a verdict to a job whose coordinator died."""

import contextlib
import os

from muster import formatting
from muster.errors import MusterError
from muster.protocol.verdict import FailedAttempt, Verdict
from muster.runs import layout, notify, reader, writer


def keep_verdict(verdict: Verdict) -> None:
    """Record one that the screen was told, if the coordinator did not live to see it written."""
    folder = os.path.join(layout.runs_folder(), verdict.run)
    with contextlib.suppress(MusterError):
        if not reader.Run(folder).recorded:
            writer.record_verdict(folder, verdict)


def record_loss(
    run: str, attempt: int, earlier: tuple[FailedAttempt, ...], status: int, seconds: float, command: str | None
) -> tuple[Verdict, str | None]:
    """Record the verdict and run the --notify command. Return the verdict, and the command's failure if any."""
    folder = os.path.join(layout.runs_folder(), run)
    with contextlib.suppress(MusterError):
        if recorded := reader.Run(folder).recorded:  # it was still queued behind output
            return recorded, None
    verdict = reader.unexplained_end(run, attempt, seconds, f"Muster's coordinator {formatting.ending(status)}")
    verdict = verdict._replace(earlier=earlier)
    writer.record_verdict(folder, verdict)
    return verdict, notify.run(command, verdict) if command else None
