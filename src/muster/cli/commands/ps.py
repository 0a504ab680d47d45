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
from muster.provenance import arguments, record
from muster.rank.hook.progress_page import NO_LOSS, loss_kind
from muster.runs import layout, metrics, status
from muster.runs.find import might_be_live, run_names, runs_named
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict

_MOST_ENDED = 20
_MOST_ARGUMENT_CHARACTERS = 60
_IF_ANY = ("LOSS", "ARGUMENTS")  # These columns are left out if they would be empty.


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = f"List the live runs, and the newest {_MOST_ENDED} that have ended."
    parser = Parser("ps", description, examples="  muster ps\n  muster ps sweep\n  muster ps --all --json")
    parser.add_argument("name", nargs="?", metavar="NAME", help="only the runs of this script or --name")
    parser.add_argument("-a", "--all", action="store_true", help="list every run")
    parser.add_argument("--json", action="store_true", help="print a JSON array")
    options = parser.parse_args(argv)
    names = runs_named(options.name) if options.name else run_names()
    found = _rows(names, every_run=options.all)
    if options.json:
        show(json.dumps(found))
    elif not found:
        notice(f"there are no runs in {layout.runs_folder()}")
    else:
        show("\n".join(_table(found, os.get_terminal_size().columns if sys.stdout.isatty() else None)))
    if len(found) < len(names) and not options.all:
        notice(f"--all lists {len(names) - len(found)} more")
    _list_kept_warm()
    return 0


def _rows(names: list[str], *, every_run: bool) -> list[dict[str, Any]]:
    """Describe the live runs and the newest others, with one row for each job, or else every run."""
    found, ended = [], 0
    for name in names:
        folder = os.path.join(layout.runs_folder(), name)
        has_room = every_run or ended < _MOST_ENDED
        try:
            if has_room or might_be_live(folder):
                run = Run(folder)
                if not every_run and (run.leader() or run.command()):  # That run's line stands for the whole job.
                    continue
                row = describe(run)
                if has_room or row["status"] == "running":
                    found.append(row)
                ended += row["status"] != "running"
        except MusterError as error:
            notice(error.message)
    return found


def _list_kept_warm() -> None:
    for kept in keep_warm.idle_agents():
        what = f"{formatting.listing(kept.libraries) or 'nothing'} for {kept.program} in {kept.folder}"
        left = formatting.duration(kept.until - time.time())
        notice(formatting.printable(f"kept warm for another {left}: {what}; `muster clean` ends that"))


def describe(run: Run) -> dict[str, Any]:
    """Return a run's entry in `muster ps --json`."""
    verdict, latest = current_verdict(run), metrics.read_latest((run.last_launch() or run).folder)
    hosts, launch = run.hosts, record.read_launch(run.folder)
    return messages.verdict_json(verdict) | {
        "state": status.state(run, verdict),
        "program": run.program,
        "started": round(run.began, 3),
        "hosts": len(hosts),
        "ranks": sum(host.ranks for host in hosts),
        "step": latest and latest.job.step,
        "loss": _loss(latest.job.metrics) if latest else None,
        "arguments": launch and launch.script_arguments,
    }


def _loss(values: dict[str, str]) -> str | None:
    """Return the training loss, or else any other loss."""
    names = sorted((name for name in values if loss_kind(name) != NO_LOSS), key=loss_kind)
    return values[names[0]] if names else None


def _table(found: list[dict[str, Any]], width: int | None) -> list[str]:
    """Lay the runs out. Of a script's runs, only the arguments that tell them apart are shown."""
    shown: dict[str, str] = {}
    for program in {row["program"] for row in found}:
        runs = {
            row["run"]: row["arguments"] for row in found if row["program"] == program and row["arguments"] is not None
        }
        shown.update(zip(runs, arguments.distinguishing(list(runs.values())), strict=True))
    heading = ("RUN", "STATE", "AGE", "TOOK", "SIZE", "STEP", "LOSS", "ARGUMENTS", "CAUSE")
    rows = [_cells(row, shown.get(row["run"], "")) for row in found]
    kept = [
        index for index, name in enumerate(heading) if name not in _IF_ANY or any(row[index] != "-" for row in rows)
    ]
    numbers = [place for place, index in enumerate(kept) if heading[index] in ("AGE", "TOOK", "STEP", "LOSS")]
    return formatting.table([[row[index] for index in kept] for row in [heading, *rows]], numbers, width)


def _cells(row: dict[str, Any], arguments_shown: str) -> tuple[str, ...]:
    size = formatting.count(row["ranks"], "rank") if row["ranks"] else "-"
    if row["ranks"] and row["hosts"] > 1:
        size += f"/{row['hosts']} hosts"
    cause = row["cause"]["summary"] if row["cause"] else row["waiting"] or ""
    step = "-" if row["step"] is None else str(row["step"])
    return (
        row["run"],
        row["state"],
        formatting.age(time.time() - row["started"]),
        "-" if row["state"] == "queued" else formatting.duration(row["seconds"]),
        size,
        step,
        "-" if row["loss"] is None else formatting.shorten(formatting.metric(row["loss"]), 12),
        formatting.shorten(arguments_shown, _MOST_ARGUMENT_CHARACTERS) or "-",
        formatting.shorten(cause, 200),
    )
