"""Runs a task's `setup` or `run` under bash, and learns from `strict.bash` which command failed."""

import os
import re
import shlex

from muster.job.devices import Share
from muster.job.environment import TASK_SECRETS
from muster.job.model import Job, Script
from muster.job.plan import Placement
from muster.protocol.stacks import Frame
from muster.takeover.runner import CommandRunner
from muster.tasks.shell_lint import untested_pipelines

_PRELUDE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "strict.bash")


class TaskRunner(CommandRunner):
    """Prepares one stage of a task on one host."""

    def __init__(self, job: Job, script: Script, scratch: str, share: Share, gpus: tuple[str, ...]) -> None:
        super().__init__(job, scratch)
        self._script = script
        self._gpu_count = len(gpus) if script.gpus is None else script.gpus
        visible = ",".join(gpus[: script.gpus]) if gpus and script.gpus else share.visible_devices
        self._mask = {} if visible is None else {share.variable: visible}

    def environment(self, place: Placement) -> dict[str, str]:
        """Return SkyPilot's environment variables, unless SkyPilot started the task and has set them itself."""
        prefix = "SKYPILOT_SETUP_" if self._script.stage == "setup" else "SKYPILOT_"
        env = {TASK_SECRETS: " ".join(self._job.secrets)}
        if self._script.placed:
            return env
        env |= {
            f"{prefix}NODE_RANK": str(place.host_index),
            f"{prefix}NODE_IPS": "\n".join(place.addresses),
            f"{prefix}NUM_GPUS_PER_NODE": str(self._gpu_count),
            "SKYPILOT_NUM_NODES": str(place.host_count),
        }
        return env | self._mask

    def failed_line(self, status: int) -> Frame:
        """Return the line of the script that failed with this status. Its number is 0 if that is not known."""
        line = 0
        # An inner subshell reports first, and then whatever encloses it, with the same status.
        for code, number in re.findall(r"(\d+) (\d+)", self._read("failed").decode()):
            line = (line or int(number)) if int(code) == status else 0
        lines = self._script.text.split("\n")
        source = lines[line - 1].strip()[:300] if 0 < line <= len(lines) else ""
        return Frame(self._job.program.target, line if source else 0, self._script.stage, source)

    def _command_line(self) -> list[str]:
        """Write the script to a file with the task file's name, for bash's own messages."""
        os.mkdir(os.path.join(self.folder, "script"))
        path = os.path.join(self.folder, "script", os.path.basename(self._job.program.target))
        pipelines = " ".join(f"{line}:{first}" for line, first in untested_pipelines(self._script.text).items())
        prelude = shlex.join(["source", _PRELUDE, self.folder, pipelines])
        with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(f"{prelude}; {self._script.text}\n\n__muster_end\n")
        return ["bash", path]
