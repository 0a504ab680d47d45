"""The names of a run's files. `docs/reference/formats.md` describes their contents."""

import os
import re
import struct

from muster.job.model import STDOUT, Program
from muster.paths import home_folder

FORMAT = 1

EVENTS = "events.jsonl"
CREATED = "created"  # An empty file that is never touched again. Its modification time orders the runs.
ALIVE = "alive"  # The coordinator touches this file every `HEARTBEAT` seconds.
# Names the scheduler that holds the job. It is separate from the events, because two hosts may write it at once.
SUBMITTED = "queued"
CLAIM = "claim"  # How often the job had been requeued when its latest coordinator took the run over.
LATEST = "latest.json"
HISTORY = "history.jsonl"
HEARTBEAT = 5.0

# The rank, stream and length of one write. The logs hold the bytes, and the order file says how they interleave.
ORDER_RECORD = struct.Struct("<IBI")


def runs_folder() -> str:
    """Return the directory that holds all runs."""
    return os.path.join(home_folder(), "runs")


def unrecorded_mark(endpoint: str) -> str:
    """Return the path of an empty file which says that a run's verdict could not be written.

    It is in the memory of the coordinator's machine, because the run's disk is what failed.
    """
    return f"/dev/shm/{safe_name(endpoint)}.unrecorded"


def default_name(program: Program) -> str:
    """Return the name of a run that was given no --name: that of its script or module."""
    name = os.path.basename(program.target.rstrip("/"))
    return name.rpartition(".")[2] if program.kind == "module" else os.path.splitext(name)[0]


def safe_name(name: str) -> str:
    """Return the name in a form that is safe as a file name."""
    return re.sub(r"[^\w.-]+", "_", name)[:50] or "job"


def log_file(attempt: int, rank: int, stream: int) -> str:
    """Return the path of a rank's stdout or stderr, relative to the run's directory."""
    return f"attempt-{attempt}/rank-{rank}.{'stdout' if stream == STDOUT else 'stderr'}"


def order_file(attempt: int) -> str:
    """Return the path of an attempt's order file, relative to the run's directory."""
    return f"attempt-{attempt}/order"
