"""Runs one stage of a task on a host where a scheduler has started it, and reports through lines on stderr.

The arguments are the stage, the task file's name and the number of the script's first line. The script is read from
file descriptor 3.
"""

import os
import sys

from muster.cli import foreground
from muster.diagnosis.verdict import exit_code
from muster.display.console import notice
from muster.job.model import Script
from muster.launch.plan import make_plan
from muster.launch.request import resolve_placed_stage
from muster.protocol import codec, events


def main() -> None:
    """Run the stage, and exit with its code."""
    stage, file_name, first_line = sys.argv[1:]
    with open(3, "rb") as document:
        text = "\n" * (int(first_line) - 1) + os.fsdecode(document.read())
    script = Script("setup" if stage == "setup" else "run", text, placed=True)

    def report(event: events.Event) -> None:
        print(f"\n{codec.to_log_line(event)}", file=sys.stderr, flush=True)

    plan = make_plan(resolve_placed_stage(file_name, script, notice))
    sys.exit(exit_code(foreground.run(plan, on_news=report)))
