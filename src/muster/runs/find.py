"""Finding runs in MUSTER_HOME."""

import contextlib
import os
import re
from collections.abc import Callable

from muster import formatting
from muster.errors import MusterError, UsageError
from muster.job.environment import TASK_RUN
from muster.runs import layout
from muster.runs.reader import Run


def run_names() -> list[str]:
    """Return the names of all runs, the newest first."""
    home, created = layout.runs_folder(), {}
    with contextlib.suppress(OSError):
        for run in os.listdir(home):
            with contextlib.suppress(OSError):
                created[run] = os.stat(os.path.join(home, run, layout.CREATED)).st_mtime_ns
    return sorted(created, key=lambda run: (created[run], len(run), run), reverse=True)


def find_run(name: str | None, *, prefer: Callable[[Run], bool] | None = None, to_ask: bool = False) -> Run:
    """Find a run by its full name or directory, or else the newest with that `--name` or script, or the newest of all.

    One job may have several runs. Unless a run was named in full, the run that stands for the whole job is returned.
    `prefer` picks among the runs that may be live. `to_ask` keeps a part whose coordinator is on this machine.
    """
    home = layout.runs_folder()
    for folder in [os.path.join(home, name), name] if name else []:
        if os.path.isfile(os.path.join(folder, layout.CREATED)):
            return Run(folder)
    folders = _matching(name)
    preferred = filter(prefer, (Run(folder) for folder in folders if might_be_live(folder))) if prefer else iter(())
    return whole_job(next(preferred, None) or Run(folders[0]), is_named=bool(name), to_ask=to_ask)


def whole_job(run: Run, *, is_named: bool = False, to_ask: bool = False) -> Run:
    """Return the run that stands for the job of which this run is a part. One that `is_named` is kept over its task."""
    # Inside a command or a task, a script means the job that it has just launched, and not the command.
    steps = [Run.leader] if TASK_RUN in os.environ else [Run.leader, Run.command if is_named else Run.task]
    for step in steps:
        if (whole := step(run)) and not (to_ask and run.is_here and not whole.is_here):
            run = whole
    return run


def runs_named(name: str) -> list[str]:
    """Return the run with this full name or directory, or else those with this `--name` or script, the newest first."""
    if not name:  # As from `muster clean "$RUN"` with that variable unset, which must not mean every run.
        raise UsageError("the name of the run is empty", hint="`muster ps` lists the runs")
    names, (parent, last) = run_names(), os.path.split(os.path.realpath(name))
    if name in names:
        return [name]
    if last in names and parent == os.path.realpath(layout.runs_folder()):
        return [last]
    return [os.path.basename(folder) for folder in _matching(name)]


def _matching(name: str | None) -> list[str]:
    home, runs = layout.runs_folder(), run_names()
    if not runs:
        raise UsageError(f"there are no runs in {home}", hint="start one with `muster run`, or set MUSTER_HOME")
    # A run is named after its script without the extension. Any other suffix stays, so `train.v2` never means `train`.
    stem, extension = os.path.splitext(os.path.basename(name or ""))
    for each in [name, stem] if extension in (".py", ".sh", ".yaml", ".yml") else [name]:
        pattern = rf"\d{{4}}-\d{{4}}-{re.escape(layout.safe_name(each))}(\+\d+)?" if each else ".*"
        if found := [os.path.join(home, run) for run in runs if re.fullmatch(pattern, run)]:
            return found
    raise UsageError(f"no run is named {name!r} in {home}", evidence=f"the newest are: {formatting.listing(runs)}")


def live_jobs(is_alive: Callable[[Run], bool]) -> list[Run]:
    """Return one run for each live job, the newest first: the run for the whole job, or a part that answers here."""
    found: dict[str, Run] = {}
    for name in run_names():
        with contextlib.suppress(MusterError):
            if might_be_live(folder := os.path.join(layout.runs_folder(), name)) and is_alive(run := Run(folder)):
                whole = run.leader() or run
                whole = whole.task() or whole
                if whole.name not in found or not found[whole.name].is_here:
                    found[whole.name] = run if run.is_here and not whole.is_here else whole
    return list(found.values())


def might_be_live(folder: str) -> bool:
    """Return False for most runs that have ended, without reading their events."""
    return any(os.path.exists(os.path.join(folder, sign)) for sign in (layout.ALIVE, layout.SUBMITTED))
