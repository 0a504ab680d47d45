"""`muster why`: prints a run's verdict."""

import json

from muster.cli.parser import RunParser
from muster.display import messages
from muster.display.console import show
from muster.schedulers.runs import current_verdict, find_run


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    parser = RunParser("why", "Say how a run ended, and why.", "  muster why\n  muster why train --json")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    options = parser.parse_args(argv)
    verdict = current_verdict(find_run(options.run))
    show(json.dumps(messages.verdict_json(verdict)) if options.json else messages.verdict(verdict))
    return 0
