"""Following a batch job from the login node: its log, why it is pending, and its verdict."""

import os
import time

from muster.diagnosis.verdict import exit_code
from muster.display import messages
from muster.display.line_buffer import LineBuffer
from muster.job.model import STDERR, STDOUT
from muster.runs import writer
from muster.runs.reader import Run
from muster.runs.status import current_verdict
from muster.schedulers.screen import CopiedScreen
from muster.schedulers.slurm import client
from muster.schedulers.slurm.status import SlurmStatus

# Slurm writes the batch job's streams to these files in the run.
LOG_FILES = {STDOUT: "slurm.out", STDERR: "slurm.err"}


def follow(run: Run) -> int:
    """Show the batch job's output until Slurm says that the job has ended, and return the command's exit code."""
    screen = CopiedScreen(run.folder, LOG_FILES)
    asked_at, changed_at = 0.0, time.monotonic()
    while True:
        before = run.openings, len(run.verdicts)
        run.refresh()
        screen.copy_logs()
        now = time.monotonic()
        if before != (run.openings, len(run.verdicts)):
            changed_at = now
        unchanged_for = now - changed_at
        if now - asked_at >= min(unchanged_for / 4, 10):  # The longer nothing changes, the less often Slurm is asked.
            asked_at, status = now, SlurmStatus(run)
            if status.is_known and (not status.record or status.record.is_over):
                break
            screen.say_why_pending(status.waiting, unchanged_for)
        time.sleep(0.1 if unchanged_for < 10 else 0.5)
    screen.copy_logs()
    return _conclude(run, status, screen.lines)


def _conclude(run: Run, status: SlurmStatus, lines: LineBuffer) -> int:
    run.refresh()
    verdict = current_verdict(run, SlurmStatus)
    if verdict != run.recorded:
        writer.record_verdict(run.folder, verdict)  # Slurm will soon have forgotten the job.
    text = messages.verdict(verdict)
    if not client.end_of_log(os.path.join(run.folder, LOG_FILES[STDERR])).endswith(f"{text}\n"):
        lines.say(text)
    if verdict.exit_code is None and run.openings and status.record and status.record.state == "COMPLETED":
        return 0  # The run holds no verdict, but Slurm knows that Muster exited with 0.
    return exit_code(verdict)
