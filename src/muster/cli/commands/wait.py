"""`muster wait`: waits for a job to end, and exits with its exit code."""

import json
import math
import sys
import time

from muster import formatting
from muster.cli.parser import RunParser, duration
from muster.display import messages
from muster.display.console import notice, show
from muster.protocol.verdict import Verdict
from muster.runs import status, writer
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict, find_run, is_alive

TIMED_OUT = 124  # as from timeout(1)
_EXAMPLES = "  muster wait\n  muster wait train --timeout 2h && ./evaluate.sh"


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = (
        "Wait for a job to end, print its verdict, and exit with its exit code. Ctrl-C leaves the job running."
    )
    parser = RunParser("wait", description, _EXAMPLES, live=True)
    text = f"give up after this long, as in 30m, and exit with {TIMED_OUT}"
    parser.add_argument("--timeout", type=duration, default=math.inf, metavar="DURATION", help=text)
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    options = parser.parse_args(argv)
    run = find_run(options.run, prefer_live=True)
    verdict = wait_for_verdict(run, timeout=options.timeout, interval=5.0 if run.submitted else 0.2)
    print_verdict(verdict, as_json=options.json)
    if verdict.status == "running":
        notice(f"gave up after {formatting.duration(options.timeout)}; {run.name} goes on")
        return TIMED_OUT
    return 1 if verdict.exit_code is None else verdict.exit_code


def wait_for_verdict(run: Run, *, timeout: float, interval: float) -> Verdict:
    """Print the run's notices until it has ended and its hosts are clean, or the time is up. Return how it stands."""
    deadline, announced = time.monotonic() + timeout, len(run.announcements)
    while (is_alive(run) or status.is_cleaning_up(run)) and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(interval, left))
        run.refresh()
        for attempt, event in run.announcements[announced:]:
            print(messages.announcement(event, attempt), file=sys.stderr)
        announced = len(run.announcements)
    verdict = current_verdict(run)
    is_news = verdict.status != "running" and verdict != run.recorded
    if run.submitted and is_news and verdict.cause and verdict.cause.kind != "unknown":
        writer.record_verdict(run.folder, verdict)  # The scheduler will soon forget the job.
    return verdict


def print_verdict(verdict: Verdict, *, as_json: bool) -> None:
    """Print a verdict to stderr, or as JSON to stdout."""
    if as_json:
        show(json.dumps(messages.verdict_json(verdict)))
    else:
        print(messages.verdict(verdict), file=sys.stderr)
