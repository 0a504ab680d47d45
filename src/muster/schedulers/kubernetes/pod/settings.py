"""What the manifests and the pods agree on: paths, and the job's settings."""

import json
import os
import zlib
from typing import NamedTuple

from muster.protocol import codec

CONTAINER = "muster"

# Mounts. `start.py` has the first two as well, since it can import nothing.
STATE = "/muster"  # An emptyDir, which holds everything below.
PACKAGE_PARTS = "/muster-package"
SECRET_FILES = "/muster-secret"

HOME = f"{STATE}/home"
WORKDIR = f"{STATE}/workdir"
WORKDIR_ARCHIVE = f"{STATE}/workdir.tar.gz"  # It is kept, for a pod that replaces another.
SMALL_WORKDIR_ARCHIVE = f"{SECRET_FILES}/workdir.tar.gz"
MEETING_RESULT = f"{STATE}/meeting.json"
COMMAND_RUNS = f"{STATE}/command-runs"  # This file exists while the user's `muster` command does.
LAST_COPIED = f"{STATE}/last-copied"  # This file is touched when the user's machine has copied from the run.
ALL_COPIED = f"{STATE}/all-copied"

SUPERVISOR, REQUESTS = (f"muster.schedulers.kubernetes.pod.{name}" for name in ("supervisor", "requests"))

# Environment variables.
SETTINGS = "MUSTER_POD_SETTINGS"
REPLACED = "MUSTER_POD_REPLACED"  # How many pods with this index have failed before this one.
NOTIFY = "MUSTER_POD_NOTIFY"

# A pod exits with this code only if it was signalled or has a faulty GPU, and so may be replaced.
SIGNALLED = 143


class Settings(NamedTuple):
    """What each pod is told of the job."""

    job: str  # The name of the Job, and of its Service.
    run: str
    pods: int
    gpus: int  # For each pod.
    max_restarts: int
    workdir_digest: str  # The SHA-256 of the archive that --sync made, or "" without that flag.

    def to_json(self) -> str:
        """Return the value of the environment variable."""
        return json.dumps(codec.plain(self))

    @classmethod
    def of_this_pod(cls) -> "Settings":
        """Read the environment variable."""
        found: Settings = codec.build(cls, json.loads(os.environ[SETTINGS]))
        return found

    @property
    def run_folder(self) -> str:
        return f"{HOME}/runs/{self.run}"

    @property
    def meeting_port(self) -> int:
        """It differs between jobs, whose pods may share a node's network. The rendezvous has the next port."""
        return 20000 + 2 * (zlib.crc32(self.job.encode()) % 4500)

    def pod_name(self, index: int) -> str:
        """Return the host name that Kubernetes gives to each pod of this index."""
        return f"{self.job}-{index}"


def own_index() -> int:
    """Return this pod's index in the Job."""
    return int(os.environ["JOB_COMPLETION_INDEX"])


def times_replaced() -> int:
    """Return how many pods have had this index before. Kubernetes before 1.29 does not say."""
    return int(os.environ.get(REPLACED) or 0)


def command(python: str, module: str, *arguments: str) -> list[str]:
    """Return the command that runs one of Muster's modules in a pod."""
    return [python, "-I", "-S", f"{PACKAGE_PARTS}/start.py", module, *arguments]
