"""A slot: one block of shared memory that holds one rank's part of one snapshot.

It begins with a label, which is a line of JSON that the agent reads too. The label is erased before the slot is
overwritten, and written last, each with one system call. So a slot that has a label is whole, whenever its writer was
killed. The chunks follow the label, and then their descriptions.
"""

import json
import mmap
import os
from typing import Any, NamedTuple

import torch

from muster.checkpoint.parts import Chunk, Contents

_LABEL_BYTES, _ALIGNMENT = 256, 64
Order = tuple[int, int]  # a snapshot's generation and step


class Label(NamedTuple):
    """What a slot holds."""

    generation: int
    step: int
    rank: int
    ranks: int
    descriptions_at: int
    length: int  # the bytes in use

    @property
    def order(self) -> Order:
        return self.generation, self.step


class Packed(NamedTuple):
    """A part, with the place that each chunk is to have in a slot."""

    contents: Contents
    descriptions: bytes
    label: Label


def pack(contents: Contents, header: dict[str, Any], rank: int) -> Packed:
    """Lay a part out. `header` holds the manifest, and where the snapshot would be saved."""
    placed, end = [], _LABEL_BYTES
    for chunk, tensor in contents:
        placed.append((chunk._replace(start=end), tensor))
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    descriptions = json.dumps({**header, "chunks": [chunk for chunk, _ in placed]}).encode()
    manifest = header["manifest"]
    label = Label(manifest["generation"], manifest["step"], rank, manifest["ranks"], end, end + len(descriptions))
    return Packed(placed, descriptions, label)


class Slot:
    """A `Part` in memory. It owns its file descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size = descriptor, os.fstat(descriptor).st_size
        # Mapping every page now is several times quicker than faulting each in during the first copy.
        self._memory = mmap.mmap(descriptor, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._memory.madvise(mmap.MADV_DONTFORK)  # A DataLoader's workers would otherwise keep it alive.
        self.label = self._read_label()
        self.views: dict[Chunk, torch.Tensor] = {}  # of what `fill` last wrote; the next fill reuses most of them
        # The snapshot that it holds or is about to hold.
        self.order: Order | None = self.label.order if self.label else None

    def fill(self, packed: Packed) -> None:
        """Copy a part into the slot."""
        self.erase(packed.label.order)
        earlier = self.views
        self.views = {chunk: earlier[chunk] if chunk in earlier else self.read(chunk) for chunk, _ in packed.contents}
        for view, (_, tensor) in zip(self.views.values(), packed.contents, strict=True):
            view.copy_(tensor)
        self._memory[packed.label.descriptions_at : packed.label.length] = packed.descriptions
        self.seal(packed.label)

    def erase(self, next_order: Order | None) -> None:
        """Remove the label, before the slot is overwritten."""
        os.pwrite(self.descriptor, bytes(_LABEL_BYTES), 0)
        self.label, self.order = None, next_order

    def seal(self, label: Label) -> None:
        """Write the label, once everything else is in place."""
        os.pwrite(self.descriptor, json.dumps(label._asdict()).encode() + b"\n", 0)
        self.label = label

    def body(self, label: Label) -> torch.Tensor:
        """Return the bytes after the label, to send to another host or to receive into."""
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=label.length - _LABEL_BYTES, offset=_LABEL_BYTES)

    def header(self) -> dict[str, Any]:
        """Return what was passed to `pack`, and the chunks as JSON."""
        assert self.label
        header: dict[str, Any] = json.loads(self._memory[self.label.descriptions_at : self.label.length])
        return header

    def chunks(self) -> list[Chunk]:
        """Return the descriptions of the chunks."""
        return [Chunk.from_json(fields) for fields in self.header()["chunks"]]

    def read(self, chunk: Chunk) -> torch.Tensor:
        """Return a chunk as a view of the slot. Its storage is that chunk alone, so `torch.save` needs no copy."""
        if not (nbytes := chunk.nbytes):
            return torch.empty(chunk.sizes, dtype=chunk.dtype, device="cpu")
        count = nbytes // chunk.dtype.itemsize
        return torch.frombuffer(self._memory, dtype=chunk.dtype, count=count, offset=chunk.start).view(chunk.sizes)

    def contents(self) -> Contents:
        """Return every chunk, with its values."""
        return [(chunk, self.read(chunk)) for chunk in self.chunks()]

    def close(self) -> None:
        """Close the descriptor. The memory is unmapped when the last view of it has gone."""
        os.close(self.descriptor)

    def _read_label(self) -> Label | None:
        line = self._memory[:_LABEL_BYTES].partition(b"\n")[0]
        return Label(**json.loads(line)) if line.startswith(b"{") else None
