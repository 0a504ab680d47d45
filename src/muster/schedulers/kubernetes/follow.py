"""Following a job from the user's machine: why its pods are pending, its screen, and its verdict."""

import os
import time

from muster.diagnosis.verdict import exit_code
from muster.display import messages
from muster.display.console import notice, show
from muster.runs.reader import Run
from muster.schedulers.kubernetes import mirror, notes, record
from muster.schedulers.screen import CopiedScreen


def follow(run: Run) -> int:
    """Show the job until it ends, and return the command's exit code. Ctrl-C leaves it running."""
    screen = CopiedScreen(run.folder, record.SCREEN_FILES)
    began = running_at = time.monotonic()
    shown = 0
    try:
        while True:
            waiting = _why_waiting(run)
            screen.copy_logs()
            for verdict in run.verdicts[shown:]:
                screen.say_unless_shown(messages.verdict(verdict))
            if run.final_verdict:
                return exit_code(run.final_verdict)
            now, shown = time.monotonic(), len(run.verdicts)
            running_at = running_at if waiting else now
            screen.say_why_pending(waiting, now - running_at)
            time.sleep(min(0.5 + (now - began) / 60, 5))  # Each request starts a process in the pod.
    except KeyboardInterrupt:
        screen.lines.release_all()
        _say_how_to_go_on(run, "stopped following")
        return 130


def detach(run: Run) -> int:
    """Return as soon as the job no longer needs this machine, which it does until a pod has a large --sync."""
    screen, began = CopiedScreen(run.folder, {}), time.monotonic()
    try:
        if _is_needed(run):
            notice("the working directory is too large for a Secret, so this waits until the first pod can take it")
        while _is_needed(run):
            screen.say_why_pending(_why_waiting(run), time.monotonic() - began)
            time.sleep(0.5)
    except KeyboardInterrupt:
        _say_how_to_go_on(run, "stopped waiting")
        return 130
    _say_how_to_go_on(run, "submitted")
    show(run.name)
    return 0


def _why_waiting(run: Run) -> str | None:
    status = mirror.update(run)
    return status.trouble or status.waiting


def _is_needed(run: Run) -> bool:
    return os.path.exists(os.path.join(run.folder, notes.WORKDIR_ARCHIVE)) and not notes.read(run.folder).has_shipped


def _say_how_to_go_on(run: Run, what: str) -> None:
    notice(f"{what}. The job goes on: `muster logs -f {run.name}` follows it, and `muster stop {run.name}` ends it")
    if _is_needed(run):
        notice("its pods cannot start until that first command, or `muster ps`, has sent them the working directory")
