"""`muster diff`: says what differs between two runs."""

import json
import os

from muster import formatting
from muster.cli.parser import Parser
from muster.display import provenance
from muster.display.console import notice, show
from muster.errors import UsageError
from muster.provenance.compare import compare_runs
from muster.provenance.facts import gather
from muster.provenance.redaction import Redactor
from muster.runs import find
from muster.schedulers.runs import current_verdict, find_run

_EXAMPLES = """\
  muster diff                     the two newest runs
  muster diff baseline            that run and the newest
  muster diff baseline tuned -p   also print how their code differs"""


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = "Print what differs between two runs: arguments, variables, code, packages, hosts, speed and metrics."
    parser = Parser("diff", description, examples=_EXAMPLES)
    parser.add_argument(
        "first", nargs="?", metavar="A", help="a run, its name or its directory (default: the one before B)"
    )
    parser.add_argument("second", nargs="?", metavar="B", help="another run (default: the newest)")
    parser.add_argument("-p", "--patch", action="store_true", help="also print the changed lines of code")
    parser.add_argument("--json", action="store_true", help="print the differences as JSON")
    options = parser.parse_args(argv)
    second = find_run(options.second)
    first = find_run(options.first)
    if first.name == second.name:  # A script's name stands for all of its runs, so the one before is meant.
        names = find.runs_named(options.first) if options.first else find.run_names()
        jobs = (find.whole_job(find.find_run(name), is_named=True).name for name in names)
        if not (name := next((name for name in jobs if name != second.name), None)):
            raise UsageError(f"there is no other run to compare {second.name} with", hint="`muster ps` lists the runs")
        first = find_run(name)
    before, after = (gather(run, current_verdict(run)) for run in (first, second))
    found = compare_runs(before, after, Redactor(os.environ))
    if options.json:
        show(json.dumps({"runs": [first.name, second.name]} | found.as_json()))
        return 0
    table = "\n".join(provenance.comparison(found, [first.name, second.name])) or "nothing that was recorded differs"
    show("\n\n".join(filter(None, [table, options.patch and provenance.patches(found.files)])))
    for doubt in found.doubts:
        notice(formatting.printable(doubt))
    return 0
