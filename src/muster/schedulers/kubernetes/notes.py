"""What the user's machine remembers of a job on Kubernetes, in the run's `kubernetes.json`."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from muster.errors import MusterError
from muster.protocol import codec
from muster.runs import layout, writer
from muster.schedulers.kubernetes.diagnose import Pod
from muster.schedulers.kubernetes.kubectl import Kubectl

WORKDIR_ARCHIVE = "workdir.tar.gz"  # In the run, while the job lives, if it is too large for the Secret.
_FILE = "kubernetes.json"


class Notes(NamedTuple):
    """Pods are known by their uids."""

    kubectl: Kubectl
    job: str
    python: str
    version: int = 1
    pods: dict[str, Pod] = {}  # noqa: RUF012  (as last seen, since an evicted pod soon goes from the cluster)
    copied: dict[str, dict[str, int]] = {}  # noqa: RUF012  (the bytes of each file that have come from each pod)
    read_logs: tuple[str, ...] = ()  # These pods have ended, and their logs have been read.
    blamed: dict[str, str] = {}  # noqa: RUF012  (the pod whose end explains each attempt's)
    has_shipped: bool = False  # A pod has had the working directory.
    is_stopping: bool = False  # `muster stop` has been run.
    has_passed_on_stop: bool = False  # The job's coordinator has been told so.
    updated_at: float = 0.0
    waiting: str | None = None  # Why no rank is running.
    trouble: str | None = None  # Why the last update failed.

    def save(self, folder: str) -> None:
        """Replace the file."""
        writer.replace_file(folder, _FILE, json.dumps(codec.plain(self)).encode())


def read(folder: str) -> Notes:
    """Read a run's notes."""
    try:
        with open(os.path.join(folder, _FILE)) as file:
            notes: Notes = codec.build(Notes, json.load(file))
    except (OSError, ValueError) as error:
        hint = "`kubectl get jobs -l muster/job` lists Muster's jobs"
        raise MusterError(f"cannot read {_FILE} in {folder}: {error}", hint=hint) from None
    return notes


@contextlib.contextmanager
def locked(folder: str) -> Iterator[Notes]:
    """Read the notes, while no other command on this machine may change them or the run."""
    with open(os.path.join(folder, layout.CREATED), "rb+") as lock:
        with contextlib.suppress(OSError):  # Some network disks have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield read(folder)
