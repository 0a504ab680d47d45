"""Read a checkpoint into tensors, however they are now sharded, and wherever its parts are.

A rank reads the parts that it can reach. It gets chunks of the others, which are in another process's memory or on
another host's disk, from a rank that can reach them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from muster import formatting
from muster.checkpoint import parts
from muster.checkpoint.errors import CheckpointError, Unusable
from muster.checkpoint.group import Group, wait
from muster.checkpoint.parts import Checkpoint, Chunk
from muster.checkpoint.state.tensors import local_block

_BUNDLE_BYTES = 16 << 20


class _Place(NamedTuple):
    """Where a chunk is: its part, and its position there."""

    part: int
    position: int


class Reader:
    """One checkpoint that is being loaded. Creating it and `read_into` are collectives.

    Both raise `Unusable` on every rank if any rank finds damage. `on_progress` is called for each chunk.
    """

    def __init__(self, checkpoint: Checkpoint, group: Group, on_progress: Callable[[], object]) -> None:
        self.name, self.ranks = checkpoint.name, int(checkpoint.manifest["ranks"])
        self.has_same_ranks = self.ranks == group.size
        self._checkpoint, self._group, self._on_progress = checkpoint, group, on_progress
        self._problem: str | None = None
        self._readers: dict[int, list[int]] = {part: [] for part in range(self.ranks)}
        for rank, reachable in enumerate(group.gather(list(checkpoint.parts))):
            for part in reachable:
                self._readers[part].append(rank)
        if missing := [part for part, readers in self._readers.items() if not readers]:
            raise Unusable(f"no host of this job has the part of {formatting.ranks(missing)}")
        self._chunks = self._exchange_descriptions()
        self.differing: set[str] = set()  # on another number of ranks, the keys of which ranks had their own values
        self._places: dict[str, list[_Place]] = {}
        self._choose_chunks()

    @property
    def keys(self) -> list[str]:
        return list(self._places)

    def describe(self, key: str) -> Chunk | None:
        """Return one of a tensor's chunks, for the shape and type of the whole."""
        return self._chunk(self._places[key][0]) if key in self._places else None

    def read_into(self, destinations: dict[str, torch.Tensor]) -> None:
        """Fill this rank's block of each tensor."""
        wanted: dict[_Place, tuple[torch.Tensor, ReadItem]] = {}
        for key, tensor in destinations.items():
            wanted |= self._plan(key, tensor)
        receivers: dict[_Place, list[int]] = {}
        unreachable = [place for place in wanted if place.part not in self._checkpoint.parts]
        for rank, places in enumerate(self._group.gather(unreachable)):
            for place in places:
                receivers.setdefault(place, []).append(rank)
        for place in sorted(wanted.keys() - unreachable):
            _copy_overlap(self._read(place), *wanted[place])
        # Every rank takes the transfers in the same order, so none can wait for another for ever.
        for places in self._bundle(receivers):
            for place, values in self._transfer(places, receivers[places[0]]):
                _copy_overlap(values, *wanted[place])
        self._raise_first_problem()

    def _chunk(self, place: _Place) -> Chunk:
        return self._chunks[place.part][place.position]

    def _reader_of(self, part: int) -> int:
        return self._readers[part][part % len(self._readers[part])]

    def _exchange_descriptions(self) -> dict[int, list[Chunk]]:
        own: dict[int, list[Chunk]] = {}
        try:
            own = {part: self._list(part) for part in self._readers if self._reader_of(part) == self._group.rank}
        except Unusable as damage:
            self._problem = str(damage)
        self._raise_first_problem()
        return {part: chunks for each in self._group.gather(own) for part, chunks in each.items()}

    def _list(self, number: int) -> list[Chunk]:
        part = self._checkpoint.parts[number]
        chunks = part.chunks()
        if not self._checkpoint.is_snapshot:
            return chunks
        # Snapshots are so frequent that the newest may be from just after training diverged.
        if key := parts.first_not_finite((chunk, part.read(chunk)) for chunk in chunks):
            raise Unusable(f"{key} is not finite")
        if self.has_same_ranks:
            return chunks
        return [chunk._replace(sha256=parts.checksum(part.read(chunk))) for chunk in chunks]

    def _choose_chunks(self) -> None:
        """Of the chunks for one block, take this rank's own, or else that of the lowest rank."""
        chosen: dict[tuple[str, tuple[int, ...]], _Place] = {}
        for part in sorted(self._chunks):
            for position, chunk in enumerate(self._chunks[part]):
                first = self._chunk(chosen.setdefault(chunk.block, _Place(part, position)))
                if not self.has_same_ranks and first.sha256 != chunk.sha256:
                    self.differing.add(chunk.key)
                if part == self._group.rank:
                    chosen[chunk.block] = _Place(part, position)
        for (key, _), place in chosen.items():
            self._places.setdefault(key, []).append(place)

    def _plan(self, key: str, tensor: torch.Tensor) -> dict[_Place, tuple[torch.Tensor, ReadItem]]:
        """Return the chunks that overlap this rank's block of a tensor."""
        block, offsets = local_block(tensor)
        if not (saved := self.describe(key)) or saved.shape != tuple(tensor.shape):
            raise CheckpointError(f"{self.name} holds no tensor {key} of the shape {list(tensor.shape)}")
        places = self._places[key]
        stored = [as_torch_chunk(chunk.offsets, chunk.sizes) for chunk in map(self._chunk, places)]
        whole = TensorStorageMetadata(TensorProperties(), tensor.shape, stored)
        items = create_read_items_for_chunk_list(key, whole, [as_torch_chunk(offsets, tuple(block.shape))])
        items = [item for item in items if math.prod(item.lengths)]
        if sum(math.prod(item.lengths) for item in items) != block.numel():
            self._problem = f"it does not hold all of {key}"
        return {places[item.storage_index.index or 0]: (block, item) for item in items}

    def _read(self, place: _Place) -> torch.Tensor:
        """Return a chunk's values. After damage they are arbitrary, and the other ranks learn of it at the end."""
        chunk = self._chunk(place)
        self._on_progress()
        try:
            if not self._problem:
                return self._checkpoint.parts[place.part].read(chunk)
        except Unusable as damage:
            self._problem = str(damage)
        return torch.empty(chunk.sizes, dtype=chunk.dtype, device="cpu")

    def _bundle(self, receivers: dict[_Place, list[int]]) -> list[list[_Place]]:
        """Group the chunks of one part that go to the same ranks, since a message for each small one would be slow."""
        bundles: list[list[_Place]] = []
        last, size = None, 0
        for place in sorted(receivers, key=lambda place: (place.part, receivers[place], place.position)):
            route, nbytes = (place.part, receivers[place]), self._chunk(place).nbytes
            if route != last or size + nbytes > _BUNDLE_BYTES:
                bundles.append([])
                last, size = route, 0
            bundles[-1].append(place)
            size += nbytes
        # With the widest type first, every chunk in a message is aligned.
        return [sorted(places, key=lambda place: -self._chunk(place).dtype.itemsize) for places in bundles]

    def _transfer(self, places: list[_Place], receivers: list[int]) -> list[tuple[_Place, torch.Tensor]]:
        """Take part in sending chunks to the ranks that cannot reach them. Return their values on those ranks."""
        group, sender, chunks = self._group, self._reader_of(places[0].part), list(map(self._chunk, places))
        is_broadcast, lengths = len(receivers) > max(group.size // 2, 1), [chunk.nbytes for chunk in chunks]
        if group.rank == sender:
            pieces = [parts.as_bytes(self._read(place)) for place in places]
            data = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        elif group.rank in receivers or is_broadcast:
            data = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu")
        else:
            return []
        if is_broadcast:
            group.broadcast(data, sender)
        elif group.rank == sender:
            wait([transfer for receiver in receivers for transfer in group.send(data, receiver)])
        else:
            wait(group.receive(data, sender))
        if group.rank not in receivers:
            return []
        values = (
            piece.view(chunk.dtype).view(chunk.sizes) for piece, chunk in zip(data.split(lengths), chunks, strict=True)
        )
        return list(zip(places, values, strict=True))

    def _raise_first_problem(self) -> None:
        if problem := self._group.first_problem(self._problem):
            raise Unusable(problem)


def as_torch_chunk(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> ChunkStorageMetadata:
    """Return a block's position as `torch.distributed.checkpoint` records it."""
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def _copy_overlap(values: torch.Tensor, block: torch.Tensor, item: ReadItem) -> None:
    for dimension, length in enumerate(item.lengths):
        values = values.narrow(dimension, item.storage_offsets[dimension], length)
        block = block.narrow(dimension, item.dest_offsets[dimension], length)
    block.copy_(values)
