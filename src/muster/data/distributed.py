"""This process's place in a job, under whichever launcher started it, or none."""

import os
import re
import sys
from collections.abc import Mapping

from muster import formatting
from muster.data.errors import notice

# The rank, the number of ranks, and the number on this host.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),  # a batch script has no step, and is alone
)


def place() -> tuple[int, int, int]:
    rank, ranks, here = 0, 1, 1
    for names in _VARIABLES:
        values = [os.environ.get(name, "") for name in names]
        if values[0].isdecimal() and values[1].isdecimal():
            first = re.match(r"\d+", values[2])  # Slurm writes 8(x3),4
            rank, ranks, here = int(values[0]), int(values[1]), int(first[0]) if first else 1
            break
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
    return rank, max(ranks, 1), max(here, 1)


def speaks() -> bool:
    return place()[0] == 0


def announce(text: str) -> None:
    """What every rank could say, one says."""
    if speaks():
        notice(text)


def report_dropped(what: str, dropped: Mapping[str, int]) -> None:
    if dropped:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
        announce(f"{what}: left out {formatting.count(sum(dropped.values()), 'row')} ({reasons})")
