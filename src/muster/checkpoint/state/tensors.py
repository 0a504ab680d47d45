"""Divide named tensors into the chunks that this rank stores."""

import math
import zlib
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


class _Share(NamedTuple):
    """What this rank stores of one tensor."""

    chunk: Chunk
    rows: slice | None  # of this rank's block, unless it stores all of them


def local_block(tensor: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
    """Return the block of a tensor that this rank holds, and its offsets in the whole."""
    if not isinstance(tensor, DTensor):
        return _local(tensor), (0,) * tensor.dim()
    (chunk,) = tensor.__create_chunk_list__()
    return _local(tensor), tuple(chunk.offsets)


class Divider:
    """Chooses this rank's part. Ranks that are certain to hold the same block each store a share of it.

    Training waits for this at every snapshot, so a share is worked out again only if its tensor's layout has changed.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._known: dict[str, tuple[object, _Share | None]] = {}

    def divide(self, tensors: dict[str, StateTensor]) -> Contents:
        """Return the chunks that this rank stores, each with a view of its values."""
        contents = []
        earlier, self._known = self._known, {}
        for key, state in tensors.items():
            tensor = state.tensor
            sharding = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
            layout = tensor.shape, tensor.dtype, sharding, state.is_weight, state.is_replicated
            earlier_layout, share = earlier.get(key, (None, None))
            if layout != earlier_layout:
                share = _share(key, state, self._rank, self._ranks)
            self._known[key] = layout, share
            if share:
                contents.append((share.chunk, _local(tensor)[share.rows] if share.rows else _local(tensor)))
        return contents


def _local(tensor: torch.Tensor) -> torch.Tensor:
    block = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return block.detach() if block.requires_grad else block


def _share(key: str, state: StateTensor, rank: int, ranks: int) -> _Share | None:
    replica, replicas = _replica(key, state, rank, ranks)
    # The name chooses the rank that takes the first share, so that small tensors are spread evenly too.
    share = (replica + zlib.crc32(key.encode(errors="replace"))) % replicas
    block, offsets = local_block(state.tensor)
    shares = max(min(replicas, block.nbytes // _SHARE_BYTES), 1)
    if share >= shares:
        return None
    rows = None
    if shares > 1:
        count = math.ceil(len(block) / shares)
        rows = slice(share * count, (share + 1) * count)
        block, offsets = block[rows], (offsets[0] + rows.start, *offsets[1:])
    if state.tensor.numel() and not block.numel():
        return None
    dtype = str(block.dtype).removeprefix("torch.")
    return _Share(Chunk(key, dtype, tuple(state.tensor.shape), offsets, tuple(block.shape), state.is_weight), rows)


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
