"""Where a run's files are. `docs/reference/formats.md` describes them."""

import os
import re
import struct

from muster.job.model import STDOUT, Program
from muster.paths import home_folder

FORMAT = 1

EVENTS = "events.jsonl"
CREATED = "created"  # empty and never touched again: its time orders the runs
ALIVE = "alive"
SUBMITTED = "queued"  # which scheduler holds the job; apart from the events, since two hosts may write it at once
LATEST = "latest.json"
HISTORY = "history.jsonl"
HEARTBEAT = 5.0

# One piece of output: its rank, stream and length. The logs hold the bytes, and this file their order.
PIECE = struct.Struct("<IBI")


def runs_folder() -> str:
    return os.path.join(home_folder(), "runs")


def unrecorded_mark(endpoint: str) -> str:
    """An empty file on the coordinator's machine, off the run's disk, which says that the verdict was not written."""
    return f"/dev/shm/{safe_name(endpoint)}.unrecorded"


def default_name(program: Program) -> str:
    name = os.path.basename(program.target.rstrip("/"))
    return name.rpartition(".")[2] if program.kind == "module" else os.path.splitext(name)[0]


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)[:50] or "job"


def log_file(attempt: int, rank: int, stream: int) -> str:
    return f"attempt-{attempt}/rank-{rank}.{'stdout' if stream == STDOUT else 'stderr'}"


def order_file(attempt: int) -> str:
    return f"attempt-{attempt}/order"
