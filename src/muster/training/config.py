"""What a recipe asks of the step loop."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Batch = dict[str, Any]


class Objective(NamedTuple):
    targets: Callable[[Batch], Any]  # what each position is to predict, or IGNORED
    loss: Callable[[Any, Batch, Any], tuple[Any, Any]]  # the summed loss, and any penalty for each token, or None
    tokens: Callable[[Batch], int]  # how many are not padding
    labels_follow_inputs: bool = True


class Course(NamedTuple):
    """How much to train on, and in what order."""

    dataset: Any
    micro_batch: int
    global_batch: int
    seed: int
    peak_rate: float
    schedule: Callable[[Any], float]  # from the `Training`, the share of the peak rates for its coming step
    epochs: int | None = None
    steps: int | None = None  # whichever of the two ends first
    shuffle: bool = True
    copies: int = 1  # neighbouring ranks that get the same batch
    batch_follows_ranks: bool = False  # the global batch was not asked for, but follows from the number of ranks


class Keeping(NamedTuple):
    """Where the results go, and what to resume from."""

    folder: Path | None
    identity: dict[str, Any]  # a checkpoint is resumed only if all of this is as it was
    interval: int
    keep: int
    source: Path | None = None  # to start from, while `folder` has no checkpoint
    weights_only: bool = False  # of the source
    tensorboard: Path | None = None
    log_interval: int | None = None


def folder_of(name: str | None) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(name))) if name else None
