"""One rank's file in a save, and the `.metadata` with which `torch.distributed.checkpoint` reads those files.

The file holds each chunk as `torch.save` writes it. Then come the chunks' descriptions as JSON, the SHA-256 of that
JSON, and its length in 8 bytes.
"""

import hashlib
import io
import json
import pickle

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorProperties, TensorStorageMetadata

from muster.checkpoint.errors import Unusable
from muster.checkpoint.loading import as_torch_chunk
from muster.checkpoint.parts import Chunk, Contents, checksum
from muster.checkpoint.saves.storage import Storage, StorageFailure

_DIGEST_BYTES, _LENGTH_BYTES = 32, 8
_END_BYTES = _DIGEST_BYTES + _LENGTH_BYTES


def with_checksums(contents: Contents) -> Contents:
    """Return a part with the checksum of each chunk filled in."""
    return [(chunk._replace(sha256=checksum(tensor.cpu())), tensor) for chunk, tensor in contents]


def write(storage: Storage, name: str, contents: Contents) -> list[Chunk]:
    """Write a part whose chunks have their checksums, and return the chunks with their positions in the file."""
    chunks = []
    with storage.writing(name) as file:
        for chunk, tensor in contents:
            start, values = file.tell(), tensor.cpu().contiguous()
            # torch.save writes all of the memory that a tensor is a view of.
            torch.save(values if values.untyped_storage().nbytes() == chunk.nbytes else values.clone(), file)
            chunks.append(chunk._replace(start=start, length=file.tell() - start))
        table = json.dumps(chunks, separators=(",", ":")).encode()
        file.write(table + hashlib.sha256(table).digest() + len(table).to_bytes(_LENGTH_BYTES, "little"))
    return chunks


class PartFile:
    """A `Part` in a file."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name

    def chunks(self) -> list[Chunk]:
        """Read the descriptions at the end of the file."""
        end = self._read(-_END_BYTES, None)
        length = int.from_bytes(end[_DIGEST_BYTES:], "little")
        table = self._read(-_END_BYTES - length, None)[:-_END_BYTES] if length < 1 << 30 else b""
        if hashlib.sha256(table).digest() != end[:_DIGEST_BYTES]:
            raise self._damaged()
        return [Chunk.from_json(fields) for fields in json.loads(table)]

    def read(self, chunk: Chunk) -> torch.Tensor:
        """Read a chunk, and compare it with its checksum."""
        data = self._read(chunk.start, chunk.start + chunk.length)
        try:
            values: torch.Tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            is_intact = (tuple(values.shape), values.dtype, checksum(values)) == (
                chunk.sizes,
                chunk.dtype,
                chunk.sha256,
            )
        except MemoryError:
            raise
        except Exception:  # Damaged bytes can make unpickling fail in any way.
            is_intact = False
        if not is_intact:
            raise self._damaged()
        return values

    def _read(self, start: int, end: int | None) -> bytes:
        """Read a range. A store that fails is no reason to go back to an older checkpoint, so its error goes on up."""
        data = self._storage.read(self._name, start, end)
        if data is None:
            raise Unusable(f"{self._name.rpartition('/')[2]} is missing")
        return data

    def _damaged(self) -> Unusable:
        return Unusable(f"{self._name.rpartition('/')[2]} does not match its checksum")


def is_complete(storage: Storage, name: str) -> bool:
    """Return whether another process has finished writing a part."""
    try:
        PartFile(storage, name).chunks()
    except (Unusable, StorageFailure):
        return False
    return True


def torch_metadata(files: dict[str, list[Chunk]]) -> bytes:
    """Return the `.metadata` of these files, which are in rank order. It lists the lowest rank's copy of each block."""
    tensors: dict[str, TensorStorageMetadata] = {}
    places: dict[MetadataIndex, _StorageInfo] = {}
    for name, chunks in files.items():
        for chunk in chunks:
            index = MetadataIndex(chunk.key, chunk.offsets)
            if index not in places:
                places[index] = _StorageInfo(name, chunk.start, chunk.length)
                whole = TensorStorageMetadata(TensorProperties(chunk.dtype), torch.Size(chunk.shape), [])
                tensors.setdefault(chunk.key, whole).chunks.append(as_torch_chunk(chunk.offsets, chunk.sizes))
    paths = {key: tuple(key.split(".", 1)) for key in tensors}
    return pickle.dumps(Metadata(dict(tensors), planner_data=paths, storage_data=places))
