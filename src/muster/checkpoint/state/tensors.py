"""Divide named tensors into the chunks that this rank stores."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from muster.checkpoint.errors import CheckpointError
from muster.checkpoint.parts import Chunk, Contents

_SHARE_BYTES = 4 << 20  # A replicated tensor is not divided into shares smaller than this.


class StateTensor(NamedTuple):
    """A tensor of the state, with what is known about it."""

    tensor: torch.Tensor
    is_weight: bool = False
    is_replicated: bool = False  # every rank has the same values; a DTensor's placements say this for themselves


def local_block(tensor: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
    """Return the block of a tensor that this rank holds, and its offsets in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach() if tensor.requires_grad else tensor, (0,) * tensor.dim()
    (chunk,) = tensor.__create_chunk_list__()
    return tensor.to_local().detach(), tuple(chunk.offsets)


def divide(tensors: dict[str, StateTensor], rank: int, ranks: int) -> Contents:
    """Return this rank's part. Ranks that are certain to hold the same block each store a share of it."""
    return [share for key, each in tensors.items() for share in _shares(key, each, rank, ranks)]


def _shares(key: str, state: StateTensor, rank: int, ranks: int) -> Iterator[tuple[Chunk, torch.Tensor]]:
    replica, replicas = _replica(key, state, rank, ranks)
    # The name chooses the rank that takes the first share, so that small tensors are spread evenly too.
    share = (replica + zlib.crc32(key.encode(errors="replace"))) % replicas
    block, offsets = local_block(state.tensor)
    shares = max(min(replicas, block.nbytes // _SHARE_BYTES), 1)
    if share >= shares:
        return
    if shares > 1:
        rows = math.ceil(len(block) / shares)
        block, offsets = block[share * rows : (share + 1) * rows], (offsets[0] + share * rows, *offsets[1:])
    if block.numel() or not state.tensor.numel():
        dtype = str(block.dtype).removeprefix("torch.")
        yield Chunk(key, dtype, tuple(state.tensor.shape), offsets, tuple(block.shape), state.is_weight), block


def _replica(key: str, state: StateTensor, rank: int, ranks: int) -> tuple[int, int]:
    """Return this rank's position among the ranks that hold the same block, and their number."""
    if not isinstance(state.tensor, DTensor):
        return (rank, ranks) if state.is_replicated else (0, 1)
    mesh, placements = state.tensor.device_mesh, state.tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise CheckpointError(f"cannot save {key}: it is a DTensor with a pending reduction", hint="redistribute it")
    replica, replicas = 0, 1
    # Ranks outside a smaller mesh, such as other pipeline stages, may use the same name for other values.
    for dimension, placement in enumerate(placements if mesh.size() == ranks else ()):
        if placement.is_replicate():
            replica = replica * mesh.size(dimension) + mesh.get_local_rank(dimension)
            replicas *= mesh.size(dimension)
    return replica, replicas
