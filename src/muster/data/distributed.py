"""This process's rank and world size, under any launcher or none, and notices that only rank 0 prints."""

import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from muster import formatting
from muster.data.errors import notice

# Each launcher's environment variables for the rank, the world size and the local world size.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),  # unset in a batch script, outside srun
)


class RankInfo(NamedTuple):
    """This process's position among the ranks of its job."""

    rank: int
    world_size: int
    local_world_size: int  # the number of ranks on this host


def rank_info() -> RankInfo:
    """Return this process's rank, from `torch.distributed` if it is initialized, or else from the environment."""
    rank, world_size, local_world_size = 0, 1, 1
    for names in _VARIABLES:
        rank_text, size_text, local_text = (os.environ.get(name, "") for name in names)
        if rank_text.isdecimal() and size_text.isdecimal():
            rank, world_size = int(rank_text), int(size_text)
            if first_count := re.match(r"\d+", local_text):  # Slurm writes a count for each host, as in 8(x3),4
                local_world_size = int(first_count[0])
            break
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    return RankInfo(rank, max(world_size, 1), max(local_world_size, 1))


def is_rank_zero() -> bool:
    """Return whether this process is rank 0, or is not part of a job."""
    return rank_info().rank == 0


def notice_on_rank_zero(text: str) -> None:
    """Print a notice on rank 0 only, for something that every rank would otherwise repeat."""
    if is_rank_zero():
        notice(text)


def report_dropped(what: str, dropped: Mapping[str, int]) -> None:
    """Print on rank 0 how many rows of `what` were left out, by reason."""
    if dropped:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
        notice_on_rank_zero(f"{what}: left out {formatting.count(sum(dropped.values()), 'row')} ({reasons})")
