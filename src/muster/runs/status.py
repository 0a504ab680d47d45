"""How a run stands now: queued, running, or ended with or without a recorded verdict."""

import os
import time
from collections.abc import Callable
from typing import Protocol

from muster.diagnosis.verdict import Outcome, ended, stall_cause, still_running, unexplained
from muster.protocol.debugger import describe_pauses
from muster.protocol.verdict import Verdict
from muster.runs import layout
from muster.runs.reader import Run

_DEAD_AFTER = 60.0  # This covers a network disk's cache, and some difference between hosts' clocks.
_SILENT_AFTER = 3 * layout.HEARTBEAT


class SchedulerStatus(Protocol):
    """What a scheduler says of a run's job. `requeued` means that its last coordinator requeued it."""

    @property
    def waiting(self) -> str | None:
        """Why the job is in the queue, if it is."""

    def is_alive(self, *, has_heartbeat: bool, requeued: bool) -> bool:
        """Return whether the job is queued or running."""

    def explain(self, recorded: Outcome, *, requeued: bool) -> Outcome:
        """Return why the job ended without a verdict. `recorded` is what the run alone shows."""


def current_verdict(run: Run, ask_scheduler: Callable[[Run], SchedulerStatus | None] = lambda _: None) -> Verdict:
    """Return the run's verdict as it stands now. Without `ask_scheduler`, no program is started."""
    if run.final_verdict:
        return run.final_verdict
    requeued = run.recorded is not None
    has_heartbeat = not requeued and run.silence() < _DEAD_AFTER
    scheduler = None if has_heartbeat and run.is_here else ask_scheduler(run)
    if scheduler.is_alive(has_heartbeat=has_heartbeat, requeued=requeued) if scheduler else has_heartbeat:
        warnings = (*run.warnings.texts, *_about_pauses(run))
        return _so_far(run, scheduler.waiting if scheduler else None)._replace(warnings=warnings)
    run.refresh()  # The job may have ended just now.
    return run.final_verdict or _without_verdict(run, scheduler)._replace(warnings=run.warnings.texts)


def state(run: Run, verdict: Verdict) -> str:
    """Return the verdict's status, or for a live job "queued", "silent", "paused", "stalled" or "running"."""
    if verdict.status != "running":
        return "unknown" if verdict.exit_code is None else verdict.status
    if verdict.waiting or run.recorded or not run.opened:
        return "queued"
    if run.silence() > _SILENT_AFTER:  # Seen from another machine, the coordinator may have died just now.
        return "silent"
    if run.pauses:
        return "paused"
    return "stalled" if run.stall else "running"


def is_cleaning_up(run: Run) -> bool:
    """Return whether the coordinator still holds the run. It does so past the verdict, until the hosts are clean."""
    return os.path.exists(os.path.join(run.folder, layout.ALIVE)) and run.silence() <= _SILENT_AFTER


def _about_pauses(run: Run) -> list[str]:
    served = [each.rank for each in run.pauses if each.is_served]
    command = f"; `muster debug {run.name} --rank {served[0]}` gives the prompt" if served else ""
    return [describe_pauses(run.pauses) + command] if run.pauses else []


def _so_far(run: Run, waiting: str | None) -> Verdict:
    stall = stall_cause(run.stall) if run.stall and not (waiting or run.recorded) else None
    attempts, earlier = run.attempts, tuple(run.failed_attempts.values())
    if launch := run.latest_launch:
        attempts, earlier = launch.attempts, launch.earlier
    return still_running(run.name, attempts, time.time() - run.began, stall=stall, earlier=earlier, waiting=waiting)


def _without_verdict(run: Run, scheduler: SchedulerStatus | None) -> Verdict:
    if _shows_failure(run):
        outcome = unexplained(
            "the run holds no verdict: its coordinator was killed, its host went down, or its disk stopped working"
        )
    else:
        text = "the run holds no verdict, which may be only because its disk was full or could not be written"
        outcome = unexplained(text, exit_code=None)
    if scheduler:
        outcome = scheduler.explain(outcome, requeued=run.recorded is not None)
    return ended(run.name, outcome, run.attempts, run.last - run.began, tuple(run.failed_attempts.values()))


def _shows_failure(run: Run) -> bool:
    """Return whether a coordinator that could write was cut off while ranks ran, or a rank is known to have failed."""
    if not run.opened or os.path.exists(layout.unrecorded_mark(run.opened.endpoint)):
        return False
    size = sum(host.ranks for host in run.plan.hosts) if run.plan else 0
    if 0 < size == sum(exited.status == 0 for exited in run.exits.values()):
        return False
    try:  # The coordinator empties this file just before it writes the verdict.
        return os.path.getsize(os.path.join(run.folder, layout.ALIVE)) > 0
    except OSError:
        is_last_attempt = run.plan is not None and run.plan.attempt not in run.failed_attempts
        return is_last_attempt and any(exited.status and not exited.signalled for exited in run.exits.values())
