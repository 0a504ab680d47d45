"""Questions about a run that may need its scheduler, and so may start a program such as `scontrol`.

`runs/` reads only files. Commands come here when they want the scheduler's answer too.
"""

from muster.protocol.verdict import Verdict
from muster.runs import find, status
from muster.runs.reader import Run
from muster.schedulers import SCHEDULERS
from muster.schedulers.base import Scheduler


def scheduler_of(run: Run) -> Scheduler | None:
    """Return the scheduler that holds the run's job, if there is one and this version of Muster knows it."""
    return SCHEDULERS.get(run.submitted.engine) if run.submitted else None


def current_verdict(run: Run) -> Verdict:
    """Return the run's verdict as it stands now. The scheduler is asked only if the record cannot tell."""
    return status.current_verdict(run, _ask)


def is_alive(run: Run) -> bool:
    """Return whether the run's job is running, or is waiting in a queue."""
    return current_verdict(run).status == "running"


def find_run(name: str | None, *, prefer_live: bool = False, to_ask: bool = False) -> Run:
    """Find a run as `runs.find.find_run` does. With `prefer_live`, a live run is chosen over a newer one."""
    run = find.find_run(name, prefer=is_alive if prefer_live else None, to_ask=to_ask)
    if (scheduler := scheduler_of(run)) and scheduler.has_own_disk and not run.final_verdict:
        scheduler.status(run)
    return run


def live_jobs() -> list[Run]:
    """Return one run for each job that is alive, the newest first."""
    return find.live_jobs(is_alive)


def _ask(run: Run) -> status.SchedulerStatus | None:
    scheduler = scheduler_of(run)
    return scheduler.status(run) if scheduler else None
