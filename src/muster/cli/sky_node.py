"""What the scripts that Muster gives SkyPilot run on each node: one stage of a task, strictly, with a verdict."""

import os
import sys

from muster.cli.foreground import exit_code, launch
from muster.job.environment import TASK_SECRETS
from muster.job.model import Job, Program, Script
from muster.job.sky import VERDICT_MARK
from muster.protocol import codec, events


def main() -> None:
    stage, file_name, first_line = sys.argv[1:]
    with open(3, "rb") as document:
        text = "\n" * (int(first_line) - 1) + os.fsdecode(document.read())
    job = Job(
        "task",
        Program("executable", file_name, python="python3"),
        os.getcwd(),
        ranks_per_host=1,
        quiet=True,
        check="never",
        secrets=tuple(os.environ.get(TASK_SECRETS, "").split()),
        script=Script("setup" if stage == "setup" else "run", text, placed=True),
    )

    def report(news: events.Event) -> None:
        print(f"\n{VERDICT_MARK} {codec.encode(news).decode()}", file=sys.stderr, flush=True)

    sys.exit(exit_code(launch(job, on_news=report)))
