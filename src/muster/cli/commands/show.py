"""`muster show`: says what a run was."""

import json
import os

from muster.cli.parser import RunParser
from muster.display import provenance
from muster.display.console import notice, show
from muster.provenance import code_diff, facts
from muster.provenance.redaction import Redactor
from muster.schedulers.runs import current_verdict, find_run


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = "Print a run's command, code, packages, environment variables, hosts and last metrics."
    parser = RunParser("show", description, "  muster show\n  muster show train --patch")
    parser.add_argument("-p", "--patch", action="store_true", help="also print the uncommitted changes")
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    options = parser.parse_args(argv)
    run = find_run(options.run)
    found = facts.gather(run, current_verdict(run))
    patch = ""
    if options.patch and found.code:
        patch = provenance.patches(code_diff.uncommitted(found.code, Redactor(os.environ)))
    if options.json:
        show(json.dumps(facts.as_json(found) | ({"patch": patch} if options.patch else {})))
        return 0
    show("\n\n".join(filter(None, [provenance.describe(found), patch])))
    if not found.launch:
        notice("the run was started with --no-record or by an older Muster, or its record could not be written")
    return 0
