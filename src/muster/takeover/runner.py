"""Runs a command on its host, with its launches intercepted."""

import os

from muster.job.environment import TASK_VERDICT_FILE
from muster.job.model import Job
from muster.job.plan import Placement
from muster.protocol import codec
from muster.protocol.stacks import Frame
from muster.protocol.verdict import Verdict
from muster.system import processes
from muster.takeover import environment, settings


class CommandRunner:
    """Prepares each attempt of a command on one host, and reads what failed from its private directory."""

    def __init__(self, job: Job, scratch: str) -> None:
        self._job, self._scratch = job, scratch
        self.folder = scratch

    def environment(self, place: Placement) -> dict[str, str]:
        """Return the environment variables that give this host's place in the job. A command gets none."""
        return {}

    def begin(self, place: Placement) -> list[str]:
        """Make the attempt's private directory, and return the command line."""
        self.folder = os.path.join(self._scratch, str(place.attempt))
        os.makedirs(self._scratch, mode=0o700, exist_ok=True)
        os.mkdir(self.folder, mode=0o700)
        return self._command_line()

    def with_interception(self, env: dict[str, str]) -> dict[str, str]:
        """Return `env` with what makes Muster take over each launch."""
        settings.write(self.folder, self._job, env)
        return environment.with_interception(env, self.folder)

    def failed_line(self, status: int) -> Frame | None:
        """Return the line of the script that failed, if the shell can tell."""
        return None

    def failed_launch(self) -> Verdict | None:
        """Return the verdict of the last launch, if it failed."""
        try:
            verdict = codec.decode(self._read(TASK_VERDICT_FILE))
        except codec.Malformed:
            return None
        return verdict if isinstance(verdict, Verdict) and verdict.cause else None

    def _command_line(self) -> list[str]:
        program = self._job.program
        path = processes.which(program.target, os.environ | self._job.env)
        if path and _lacks_an_interpreter(path):
            return [processes.which("bash", os.environ) or "/bin/sh", path, *program.args]
        return [program.target, *program.args]

    def _read(self, name: str) -> bytes:
        try:
            with open(os.path.join(self.folder, name), "rb") as file:
                return file.read(1 << 20)
        except OSError:
            return b""


def _lacks_an_interpreter(path: str) -> bool:
    """Return whether this is a text file with no #! line. The kernel refuses one, and a shell then runs it itself."""
    try:
        with open(path, "rb") as file:
            start = file.read(80)
    except OSError:
        return False
    return not start.startswith(b"#!") and b"\0" not in start
