"""The settings that a recipe passes to the training loop."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Batch = dict[str, Any]


class Loss(NamedTuple):
    """The loss of a micro-batch, as tensors on the device."""

    summed: Any
    penalty: Any = None  # an auxiliary loss for each term, which is trained on and not reported
    figures: Mapping[str, Any] = {}  # other sums over the terms, whose means are reported


class Objective(NamedTuple):
    """How a recipe computes its loss. Batches are on the CPU, where they can be read without waiting for the device."""

    # Takes the model and a micro-batch.
    loss: Callable[[Any, Batch], Loss]
    # Counts the terms that the loss is a sum of: labeled tokens, or preference pairs.
    count: Callable[[Batch], int]
    # Counts the tokens that are not padding.
    tokens: Callable[[Batch], int]
    # Whether `labels` has a position for each of `input_ids`. It does not for an encoder-decoder model.
    labels_follow_inputs: bool = True
    flops_per_token: float = 0.0


class TrainConfig(NamedTuple):
    """What to train on, for how long, and at what learning rate."""

    dataset: Any
    micro_batch: int
    global_batch: int
    seed: int
    peak_lr: float
    schedule: Callable[[Any], float]  # takes the `Training`, and returns the multiplier of the peak for its next step
    epochs: int | None = None
    steps: int | None = None  # training ends at `epochs` or at `steps`, whichever comes first
    shuffle: bool = True
    tensor_parallel_size: int = 1  # this many adjacent ranks get the same batch
    batch_follows_ranks: bool = False  # the flags gave a batch size per rank, so `global_batch` depends on their number
    dataset_batch: int | None = None  # the global batch size that the dataset's length, and so its order, follows from


class CheckpointConfig(NamedTuple):
    """Where checkpoints and metrics go, and what to resume from."""

    directory: Path | None
    identity: dict[str, Any]  # describes the model and the data; a checkpoint is resumed only if it matches
    interval: int  # steps between checkpoints
    keep: int  # how many checkpoints to keep
    source: Path | None = None  # another run to start from, while `directory` has no checkpoint
    weights_only: bool = False  # take only the weights from `source`
    tensorboard: Path | None = None
    log_interval: int | None = None
    snapshot_interval: int | None = None  # steps between snapshots; None chooses them, and 0 takes none
    settings: Mapping[str, Any] = {}  # flags and their values, to tell the user of those that a rerun changes
    wandb: bool = False
    # Returns the description of the data from before its tokens were corrected, which may take long to compute.
    released_data: Callable[[], dict[str, Any] | None] = lambda: None


def optional_path(name: str | None) -> Path | None:
    """Return the value of a flag as an absolute path, or None if the flag was not given."""
    return Path(os.path.abspath(os.path.expanduser(name))) if name else None
