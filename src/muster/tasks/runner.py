"""Runs a task's `setup` or `run` under bash, and learns from `strict.bash` which command failed."""

import os
import re
import shlex
import sys

import muster
from muster.agent import codec
from muster.agent.events import Frame, Verdict
from muster.job.devices import MASK
from muster.job.model import Job, Script
from muster.job.plan import Placement
from muster.job.variables import (
    TASK_HANG_TIMEOUT,
    TASK_HANG_WARN,
    TASK_SECRETS,
    TASK_SHUTDOWN_TIMEOUT,
    TASK_VERDICT_FILE,
)
from muster.tasks.shell_lint import untested_pipelines

_PRELUDE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "strict.bash")


class TaskRunner:
    def __init__(self, job: Job, script: Script, scratch: str, mask: str | None, gpus: tuple[str, ...]) -> None:
        self._job, self._script, self._scratch = job, script, scratch
        self._gpu_count = len(gpus) if script.gpus is None else script.gpus
        self._mask = ",".join(gpus[: script.gpus]) if gpus and script.gpus else mask
        self.folder = scratch

    def variables(self, place: Placement) -> dict[str, str]:
        prefix = "SKYPILOT_SETUP_" if self._script.stage == "setup" else "SKYPILOT_"
        env = {
            TASK_SECRETS: " ".join(self._job.secrets),
            TASK_HANG_WARN: str(self._job.hang_warn),
            TASK_HANG_TIMEOUT: str(self._job.hang_timeout or 0),
            TASK_SHUTDOWN_TIMEOUT: "" if self._job.shutdown_timeout is None else str(self._job.shutdown_timeout),
            "MUSTER_TASK_PYTHON": sys.executable,
            "MUSTER_TASK_PATH": os.path.dirname(os.path.dirname(os.path.abspath(muster.__file__))),
        }
        if self._script.placed:
            return env
        env |= {
            f"{prefix}NODE_RANK": str(place.host_index),
            f"{prefix}NODE_IPS": "\n".join(place.addresses),
            f"{prefix}NUM_GPUS_PER_NODE": str(self._gpu_count),
            "SKYPILOT_NUM_NODES": str(place.host_count),
        }
        return env if self._mask is None else env | {MASK: self._mask}

    def begin(self, place: Placement) -> list[str]:
        """The command that runs the script. Its file has the task file's name, for bash's own messages."""
        self.folder = os.path.join(self._scratch, str(place.attempt))
        os.makedirs(self._scratch, mode=0o700, exist_ok=True)
        os.makedirs(os.path.join(self.folder, "script"))
        path = os.path.join(self.folder, "script", os.path.basename(self._job.program.target))
        pipelines = " ".join(f"{line}:{first}" for line, first in untested_pipelines(self._script.text).items())
        prelude = shlex.join(["source", _PRELUDE, self.folder, pipelines])
        with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(f"{prelude}; {self._script.text}\n\n__muster_end\n")
        return ["bash", path]

    def ending(self, status: int) -> tuple[Frame | None, Verdict | None]:
        """The command that failed, and the verdict of the last job that the script launched, if that failed."""
        line = 0
        # An inner subshell reports first, and then whatever encloses it, with the same status.
        for code, number in re.findall(r"(\d+) (\d+)", self._read("failed").decode()):
            line = (line or int(number)) if int(code) == status else 0
        lines = self._script.text.split("\n")
        source = lines[line - 1].strip()[:300] if 0 < line <= len(lines) else ""
        command = Frame(self._job.program.target, line if source else 0, self._script.stage, source)
        try:
            inner = codec.decode(self._read(TASK_VERDICT_FILE))
        except codec.Malformed:
            return command, None
        # After a job has failed, another command may fail in its own way; the job's failure came first.
        return command, inner if isinstance(inner, Verdict) and inner.cause else None

    def _read(self, name: str) -> bytes:
        try:
            with open(os.path.join(self.folder, name), "rb") as file:
                return file.read(1 << 20)
        except OSError:
            return b""
