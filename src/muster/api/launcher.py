"""The process that `muster.run` starts. It runs the job as `muster run` would, and answers with the verdict."""

import json
import os
import signal
import sys
from typing import Any

from muster import formatting, paths
from muster.api import keywords
from muster.cli import foreground
from muster.display import messages
from muster.display.console import notice
from muster.display.live import Screen
from muster.errors import MusterError
from muster.job.options import Function
from muster.launch.launchers import Launcher
from muster.launch.plan import make_plan
from muster.launch.request import resolve
from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.system import processes


class _FunctionLauncher(Launcher):
    """The rules of `muster.run`."""

    runs_task_files = False
    joins_copies = False  # Pickles never cross a rendezvous, whose connections Muster did not open to a known host.


class _Screen(Screen):
    """Counts the ranks, and leaves the verdict of a failure to `JobFailed`, so that it is shown once."""

    ranks = 0

    def show(self, message: codec.Message) -> None:
        super().show(message)
        if isinstance(message, events.Entry) and isinstance(message.event, events.Planned):
            self.ranks = sum(host.ranks for host in message.event.hosts)

    def finish(self, verdict: Verdict) -> None:
        if not verdict.cause:
            super().finish(verdict)


def main(caller: int, messages_fd: int, call_fd: int, outcomes_fd: int) -> None:
    """Read the request from `messages_fd`, run the job, and append the answer there."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    processes.die_with_parent()  # The coordinator then stops the job, as when the command is killed.
    if os.getppid() != caller:
        return
    for fd in (messages_fd, call_fd, outcomes_fd):
        os.set_inheritable(fd, False)
    with open(messages_fd, "r+b") as file:
        file.seek(0)
        request = json.loads(file.read())
        sys.argv[1:] = request["files"]  # A call has no command line, so its record takes the code from these.
        try:
            answer = _run(request["name"], Function(request["outline"], call_fd, outcomes_fd), request["keywords"])
        except MusterError as error:
            answer = _describe(error)
        file.write(json.dumps(answer).encode())


def _run(name: str, function: Function, given: dict[str, Any]) -> dict[str, Any]:
    paths.for_output(os.environ.get("MUSTER_HOME", ""), "MUSTER_HOME")
    options = keywords.to_options(given)._replace(script=name, function=function)
    request = resolve(options, _FunctionLauncher(), notice)
    if request.allocation.shares_screen:
        notice("srun started this script several times, and each call of muster.run is a job of its own")
    plan = make_plan(request)
    screen = _Screen(plan)
    verdict = foreground.run(plan, request.allocation.hooks, screen=screen)
    text = messages.verdict(verdict).removeprefix("muster: ")
    return {"verdict": messages.verdict_json(verdict), "text": text, "ranks": screen.ranks}


def _describe(error: MusterError) -> dict[str, str]:
    hint = "" if error.hint.endswith("--help`") else error.hint
    text = keywords.with_keywords("; ".join(filter(None, [error.message, error.evidence, hint])))
    kind = "TypeError" if isinstance(error, keywords.WrongKeyword) else "ValueError"
    return {"error": kind, "text": formatting.printable(text)}
