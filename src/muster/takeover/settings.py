"""The file in which a command or a task leaves its settings for the jobs that it launches."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from muster.job.environment import TASK_RUN
from muster.job.model import Job, Takeover
from muster.protocol import codec

_FILE = "settings.json"
# These change when srun or mpirun starts a process.
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Settings(NamedTuple):
    """What a nested job needs to know of the command or task that launched it."""

    run: str
    is_command: bool
    takeover: Takeover
    # One for each environment variable that the command started with. The values themselves may be secrets.
    checksums: dict[str, int]

    def changed(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the environment variables in `env` that the command has set or changed."""
        return {name: value for name, value in env.items() if self.checksums.get(name) != _checksum(value)}

    def is_in_a_step(self, env: Mapping[str, str]) -> bool:
        """Return whether the command started this process through srun or mpirun."""
        return not self.changed(env).keys().isdisjoint(_STEP_VARIABLES)


def write(folder: str, job: Job, env: Mapping[str, str]) -> None:
    """Write the settings of `job`, which starts with `env`, into its private directory."""
    checksums = {name: _checksum(value) for name, value in env.items()}
    settings = Settings(env.get(TASK_RUN, ""), job.supervision.defers_to_launches, job.takeover, checksums)
    with open(os.path.join(folder, _FILE), "w") as file:
        json.dump(codec.plain(settings), file)


def read(folder: str) -> Settings | None:
    """Return the settings, or None if the directory cannot be seen: on another host, or after the command has ended."""
    try:
        with open(os.path.join(folder, _FILE)) as file:
            settings: Settings = codec.build(Settings, json.load(file))
    except (OSError, ValueError):
        return None
    return settings


def _checksum(value: str) -> int:
    return zlib.crc32(os.fsencode(value))
