"""What a checkpoint consists of, whether it is in memory or in files.

Each rank contributes one *part*. A part is a list of *chunks*, as in `torch.distributed.checkpoint`: each is a block of
one named tensor. Several ranks may hold the same block of a tensor, with the same values or with their own.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch

VERSION = 2
_CHECKED_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Chunk(NamedTuple):
    """The description of one block of a tensor."""

    key: str
    dtype_name: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    is_weight: bool
    start: int = 0  # where its bytes are, in the part's file or memory
    length: int = 0
    sha256: str = ""  # of its values; only saves record it

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * int(self.dtype.itemsize)

    @property
    def block(self) -> tuple[str, tuple[int, ...]]:
        """What the chunks of several ranks have in common if they stand for the same block."""
        return self.key, self.offsets

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Chunk":
        """Return the chunk that was written to JSON as a list."""
        return cls._make(tuple(field) if isinstance(field, list) else field for field in fields)


Contents = list[tuple[Chunk, torch.Tensor]]  # One rank's part, with the values of each chunk.


class Part(Protocol):
    """A stored part that this rank can read. Both methods raise `Unusable` if it is damaged."""

    def chunks(self) -> list[Chunk]:
        """Return the descriptions of its chunks."""

    def read(self, chunk: Chunk) -> torch.Tensor:
        """Return the values of one of its chunks, on the CPU."""


class Checkpoint(NamedTuple):
    """A save or a snapshot, as one rank sees it."""

    name: str  # for messages
    manifest: dict[str, Any]
    parts: dict[int, Part]  # by the rank that made them; other ranks may be able to read the rest
    is_snapshot: bool = False
    damage: str | None = None  # why it is already known to be unusable


def order_of(manifest: dict[str, Any]) -> tuple[int, int]:
    """Return what checkpoints are ordered by.

    Each process group that trains in a directory takes the next *generation*. A later generation always wins, so a rank
    that was cut off and goes on training cannot overtake its replacement.
    """
    return manifest.get("generation", 0), manifest["step"]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values as one row of bytes, without a copy if it is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8)


def checksum(tensor: torch.Tensor) -> str:
    """Return the SHA-256 of the values of a tensor on the CPU."""
    return hashlib.sha256(as_bytes(tensor).numpy().data).hexdigest()


def first_not_finite(contents: Iterable[tuple[Chunk, torch.Tensor]]) -> str | None:
    """Return the name of a weight that holds NaN or an infinity. Other tensors may hold those on purpose."""
    for chunk, tensor in contents:
        is_checked = chunk.is_weight and chunk.dtype in _CHECKED_TYPES and tensor.numel() > 0
        if is_checked and not all(math.isfinite(extreme) for extreme in torch.aminmax(tensor)):
            return chunk.key
    return None
