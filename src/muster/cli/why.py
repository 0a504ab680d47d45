"""`muster why`"""

import json
import sys

from muster.cli.parser import Parser
from muster.runs import render
from muster.runs.reader import find_run


def main(argv: list[str]) -> int:
    parser = Parser("why", "Say how a run ended, and why.", examples="  muster why\n  muster why train --json")
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run, its name or its folder (the newest)")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    options = parser.parse_args(argv)
    verdict = find_run(options.run).verdict()
    text = json.dumps(render.verdict_json(verdict)) if options.json else render.verdict(verdict)
    sys.stdout.buffer.write(f"{text}\n".encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()
    return 0
