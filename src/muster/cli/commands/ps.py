"""`muster ps`: lists runs."""

import json
import os
import sys
import time
from typing import Any

from muster import formatting
from muster.agent.warm_start import keep_warm
from muster.cli.parser import Parser
from muster.display import messages
from muster.display.console import notice, show
from muster.errors import MusterError
from muster.runs import layout, metrics, status
from muster.runs.find import might_be_live, run_names, runs_named
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict

_MOST_ENDED = 20


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = f"List the live runs, and the newest {_MOST_ENDED} that have ended."
    parser = Parser("ps", description, examples="  muster ps\n  muster ps sweep\n  muster ps --all --json")
    parser.add_argument("name", nargs="?", metavar="NAME", help="only the runs of this script or --name")
    parser.add_argument("-a", "--all", action="store_true", help="list every run")
    parser.add_argument("--json", action="store_true", help="print a JSON array")
    options = parser.parse_args(argv)
    found, ended, names = [], 0, runs_named(options.name) if options.name else run_names()
    for name in names:
        folder = os.path.join(layout.runs_folder(), name)
        has_room = options.all or ended < _MOST_ENDED
        try:
            if has_room or might_be_live(folder):
                run = Run(folder)
                if not options.all and (run.leader() or run.command()):  # That run's line stands for the whole job.
                    continue
                row = describe(run)
                if has_room or row["status"] == "running":
                    found.append(row)
                ended += row["status"] != "running"
        except MusterError as error:
            notice(error.message)
    if options.json:
        show(json.dumps(found))
    elif not found:
        notice(f"there are no runs in {layout.runs_folder()}")
    else:
        rows = [("RUN", "STATE", "AGE", "SIZE", "STEP", "CAUSE"), *map(_cells, found)]
        show("\n".join(formatting.table(rows, (2, 4), os.get_terminal_size().columns if sys.stdout.isatty() else None)))
    if len(found) < len(names) and not options.all:
        notice(f"--all lists {len(names) - len(found)} more")
    _list_kept_warm()
    return 0


def _list_kept_warm() -> None:
    for kept in keep_warm.idle_agents():
        what = f"{formatting.listing(kept.libraries) or 'nothing'} for {kept.program} in {kept.folder}"
        notice(
            formatting.printable(
                f"kept warm for another {formatting.duration(kept.until - time.time())}: {what}; "
                "`muster clean` ends that"
            )
        )


def describe(run: Run) -> dict[str, Any]:
    """Return a run's entry in `muster ps --json`."""
    verdict, latest = current_verdict(run), metrics.read_latest(run.folder)
    hosts = run.hosts
    return messages.verdict_json(verdict) | {
        "state": status.state(run, verdict),
        "program": run.program,
        "started": round(run.began, 3),
        "hosts": len(hosts),
        "ranks": sum(host.ranks for host in hosts),
        "step": latest and latest.job.step,
    }


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    size = formatting.count(row["ranks"], "rank") if row["ranks"] else "-"
    if row["ranks"] and row["hosts"] > 1:
        size += f"/{row['hosts']} hosts"
    cause = row["cause"]["summary"] if row["cause"] else row["waiting"] or ""
    step = "-" if row["step"] is None else str(row["step"])
    return (
        row["run"],
        row["state"],
        formatting.age(time.time() - row["started"]),
        size,
        step,
        formatting.shorten(cause, 200),
    )
