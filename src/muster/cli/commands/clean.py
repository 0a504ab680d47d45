"""`muster clean`: deletes old runs, and stops the processes that `--keep-warm` kept."""

import argparse
import contextlib
import json
import os
import shutil
import time

from muster import formatting
from muster.agent.warm_start import keep_warm
from muster.agent.warm_start.warm_parent import PROFILES
from muster.cli.parser import Parser, duration, whole
from muster.display.console import notice, show
from muster.errors import MusterError, UsageError
from muster.paths import home_folder
from muster.runs import layout
from muster.runs.find import run_names, runs_named
from muster.runs.reader import Run
from muster.schedulers.runs import is_alive, scheduler_of
from muster.system import procfs

_PROFILE_LIFE = 30 * 86400
_EXAMPLES = (
    "  muster clean --dry-run\n  muster clean --older-than 12h --keep 5\n  muster clean sweep\n  muster clean --all"
)


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    parser = Parser("clean", "Delete old runs, and stop the processes that --keep-warm kept.", examples=_EXAMPLES)
    text = "delete only these runs; a script's name or a --name stands for all of its runs"
    parser.add_argument("runs", nargs="*", metavar="RUN", help=text)
    parser.add_argument("--older-than", metavar="AGE", help="delete runs that ended this long ago, as in 12h (30d)")
    parser.add_argument("--keep", type=whole(0), metavar="N", help="delete all but the newest N runs")
    parser.add_argument("--all", action="store_true", help="delete every run that has ended")
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and delete nothing")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(argv)
    age = options.older_than or ("0s" if options.all or options.runs or options.keep is not None else "30d")
    try:
        before = time.time() - duration(age, default_unit="d")
    except argparse.ArgumentTypeError:
        raise UsageError(
            f"cannot read --older-than {age}", hint="write a number and s, m, h, d or w, as in 12h"
        ) from None
    names, chosen = run_names(), {run for name in options.runs for run in runs_named(name)}
    warm = [] if chosen else _end_kept_warm(dry_run=options.dry_run)
    if not options.dry_run and not chosen:
        _delete_profiles(time.time() if options.all else time.time() - _PROFILE_LIFE)

    deleted, freed = [], 0
    for name in [name for name in names if not chosen or name in chosen][options.keep :]:
        try:
            run = Run(os.path.join(layout.runs_folder(), name))
            if run.last <= before and not is_alive(run) and not _is_being_created(run):
                size = _size(run.folder)
                if not options.dry_run:
                    if scheduler := scheduler_of(run):
                        scheduler.clean(run)
                    shutil.rmtree(run.folder)
                    with contextlib.suppress(OSError):
                        os.unlink(layout.unrecorded_mark(run.opened.endpoint if run.opened else ""))
                deleted.append(name)
                freed += size
            elif chosen and is_alive(run):
                notice(f"kept {name}: it is running; `muster stop {name}` ends it")
        except (MusterError, OSError) as error:
            notice(f"kept {name}: {error}")
    kept = len(names) - len(deleted)
    if options.json:
        show(
            json.dumps(
                {"deleted": deleted, "bytes": freed, "kept": kept, "dry_run": options.dry_run, "kept_warm": warm}
            )
        )
        return 0
    if deleted:
        show("\n".join(deleted))
    verb = "would delete" if options.dry_run else "deleted"
    notice(f"{verb} {formatting.count(len(deleted), 'run')} ({formatting.size(freed)}), leaving {kept}")
    return 0


def _end_kept_warm(*, dry_run: bool) -> list[str]:
    """Stop the agents that `--keep-warm` kept, and return the paths of their programs."""
    waiting = keep_warm.idle_agents()
    for kept in waiting:
        if not dry_run:
            keep_warm.stop_agent(kept)
            deadline = time.monotonic() + 5
            while procfs.is_alive(kept.keeper) and time.monotonic() < deadline:
                time.sleep(0.01)
        notice(
            formatting.printable(
                f"{'would stop' if dry_run else 'stopped'} keeping {kept.program} in {kept.folder} warm"
            )
        )
    return [os.path.join(kept.folder, kept.program) for kept in waiting]


def _delete_profiles(before: float) -> None:
    """Delete what was learned of the imports of programs that have not been launched since then."""
    with contextlib.suppress(OSError):
        for entry in os.scandir(os.path.join(home_folder(), PROFILES)):
            if entry.stat().st_mtime <= before:
                os.unlink(entry.path)


def _is_being_created(run: Run) -> bool:
    """Return whether the run has a directory but no record yet, as while `--sync` copies files."""
    return not (run.opened or run.submitted or run.recorded) and time.time() - run.began < 3600


def _size(folder: str) -> int:
    return sum(os.lstat(os.path.join(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)
