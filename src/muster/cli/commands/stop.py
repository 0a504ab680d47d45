"""`muster stop`: asks a running job to stop, and waits for its verdict."""

import contextlib
import math
import os
import signal
import sys
import time

from muster import formatting
from muster.cli.commands.wait import print_verdict, wait_for_verdict
from muster.cli.parser import RunParser
from muster.display.console import notice
from muster.errors import MusterError, UsageError
from muster.protocol import events
from muster.protocol.channel import frame
from muster.runs.reader import Run
from muster.schedulers.runs import find_run, is_alive, live_jobs, scheduler_of


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = (
        "Stop a running job as SIGTERM does, and wait for it to end. A script that calls muster.should_stop() or "
        "handles SIGTERM gets time to save a checkpoint, and Trainer and Lightning are made to write one."
    )
    parser = RunParser("stop", description, "  muster stop\n  muster stop train", live=True)
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    parser.add_argument("--no-wait", action="store_true", help="return as soon as the request has been sent")
    options = parser.parse_args(argv)
    is_at_a_terminal = os.isatty(0) and os.isatty(2)
    if options.run is None and is_at_a_terminal and len(live := live_jobs()) > 1:
        run = _choose(live)
    else:
        run = find_run(options.run, prefer_live=True, to_ask=True)
    if not is_alive(run):
        notice(f"{run.name} is not running; it had already ended")
    else:
        _ask(run)
        if options.no_wait:
            return 0
        notice(f"asked {run.name} to stop; waiting for it to end")
    timeout = 0 if options.no_wait else math.inf
    print_verdict(wait_for_verdict(run, timeout=timeout, interval=0.05 if run.is_here else 0.5), as_json=options.json)
    return 0


def _choose(live: list[Run]) -> Run:
    """Ask the user which of several live runs to stop."""
    notice(f"{len(live)} runs are live:")
    for number, run in enumerate(live, 1):
        age = formatting.age(time.time() - run.began)
        print(formatting.printable(f"  {number}  {run.name}  {run.program}, started {age} ago"), file=sys.stderr)
    choices = {key: run for number, run in enumerate(live, 1) for key in (str(number), run.name)}
    while True:
        print(f"Stop which? [1-{len(live)}, or Enter for none] ", end="", file=sys.stderr, flush=True)
        if not (answer := os.fsdecode(sys.stdin.buffer.readline()).strip()):
            raise UsageError("no run was chosen, so none was stopped", hint="`muster stop RUN` does not ask")
        if answer in choices:
            return choices[answer]


def _ask(run: Run) -> None:
    """Ask the run's coordinator to stop the job, or its scheduler if there is no coordinator to ask."""
    scheduler = scheduler_of(run)
    if scheduler and scheduler.cancel(run):
        return
    code = scheduler.exec_on(run, ["stop", "--no-wait"]) if scheduler else None
    if code is None:
        with run.connect("stop") as connection, contextlib.suppress(OSError):
            connection.sendall(frame(events.Interrupted(signal.SIGTERM, "command")))
    elif code and scheduler and is_alive(run):
        hint = f"cancel its job with {scheduler.title}'s own command"
        raise MusterError(f"could not reach {run.name} through {scheduler.title}", hint=hint)
