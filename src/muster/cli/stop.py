"""`muster stop`"""

import contextlib
import signal
import sys
import time

from muster.agent import events, wire
from muster.cli.parser import Parser
from muster.runs import render
from muster.runs.reader import Run, find_run


def main(argv: list[str]) -> int:
    parser = Parser(
        "stop", "Stop a running job as SIGTERM would, and wait for its end.", examples="  muster stop train"
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run, its name or its folder (the newest live one)")
    run = find_run(parser.parse_args(argv).run, prefer_live=True)
    if run.is_alive():
        with run.connect("stop") as connection:
            connection.sendall(wire.frame(events.Interrupted(signal.SIGTERM, "command")))
            # It hangs up as it exits, but may first have to wait for a suspended screen.
            connection.settimeout(0.5)
            while Run(run.folder).is_alive():
                with contextlib.suppress(OSError):
                    if not connection.recv(1):
                        time.sleep(0.05)
    else:
        print(f"muster: {run.name} is not running; it had already ended", file=sys.stderr)
    print(render.verdict(Run(run.folder).verdict()), file=sys.stderr)
    return 0
