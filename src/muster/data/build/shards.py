"""The directory of a build in progress: its finished shards, their leases and a journal of progress."""

import contextlib
import json
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.data.cache import files
from muster.data.cache.lease import Lease
from muster.data.corpus.writer import DocumentBlock
from muster.data.errors import notice
from muster.data.formats.base import Chunk


class DamagedShards(Exception):
    """Some shards are missing, or were damaged by a crash of their host and have been deleted."""


class ChunkGroup(NamedTuple):
    """Consecutive chunks that one worker reads as one. There are several only if they are small files."""

    members: list[Chunk]
    bounded: bool  # whether all members are


def group_chunks(chunks: Iterable[Chunk], target: int) -> list[ChunkGroup]:
    """Group small chunks up to `target` bytes, since each shard costs milliseconds however little it holds."""
    groups: list[list[Chunk]] = []
    room = 0
    for chunk in chunks:
        size = max(chunk.size, chunk.decoded_size)
        if not groups or size > room:
            groups.append([])
            room = target
        groups[-1].append(chunk)
        room -= size
    return [ChunkGroup(members, all(chunk.bounded for chunk in members)) for members in groups]


class Shards:
    """The shards of one build, shared by all its workers through a directory.

    A shard is the file `CHUNK-SHARD.npz`. A bounded group of chunks has one shard. A stream has as many as it
    needs, and their number is written to `CHUNK.count` by the first worker that reaches its end.
    """

    def __init__(self, directory: Path, chunks: Sequence[ChunkGroup]) -> None:
        self.directory, self.chunks = directory, chunks
        self._leases: dict[tuple[int, int], Lease] = {}
        self._journal: dict[bytes, int] = {}
        self._journal_read = 0

    def start(self) -> None:
        """Create the build directory and its journal."""
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "journal").open("ab").close()

    def is_in_progress(self) -> bool:
        """Return whether the build is still in progress.

        Once the corpus is finished its shards are removed, and workers must not make them again.
        """
        return (self.directory / "journal").exists()

    def is_fastokens_disabled(self) -> bool:
        """Return whether fastokens has been ruled out for this build."""
        return (self.directory / "exact").is_dir()

    def disable_fastokens(self) -> None:
        """Rule out fastokens, which makes every worker discard the shards written so far."""
        with contextlib.suppress(FileExistsError):
            (self.directory / "exact").mkdir()
            notice("the faster tokenizer disagrees with the tokenizers library on this input; restarting without it")

    def output_dir(self) -> Path:
        """Return the directory that valid shards are in, which changes when fastokens is ruled out."""
        return self.directory / "exact" if self.is_fastokens_disabled() else self.directory

    def has(self, chunk: int, shard: int) -> bool:
        """Return whether a shard has been written."""
        return (self.output_dir() / f"{chunk}-{shard}.npz").exists()

    def count(self, chunk: int) -> int | None:
        """Return the number of shards in a chunk, or None if no worker has read to its end yet."""
        return 1 if self.chunks[chunk].bounded else files.try_read_json(self.directory / f"{chunk}.count")

    def set_count(self, chunk: int, count: int) -> None:
        """Record the number of shards in a stream."""
        with files.atomic_write(self.directory / f"{chunk}.count") as file:
            file.write(b"%d" % count)

    def first_missing(self, chunk: int) -> int | None:
        """Return the number of a chunk's first unwritten shard, or None if all are written."""
        shard, count = 0, self.count(chunk)
        while shard != count and self.has(chunk, shard):
            shard += 1
        return None if shard == count else shard

    def complete(self) -> bool:
        """Return whether every shard has been written."""
        return all(self.first_missing(chunk) is None for chunk in range(len(self.chunks)))

    def lease(self, chunk: int, shard: int) -> Lease:
        """Return the lease on making one shard."""
        return self._leases.setdefault((chunk, shard), Lease(self.directory / f"{chunk}-{shard}.lease"))

    def save(
        self, output_dir: Path, chunk: int, shard: int, blocks: Sequence[DocumentBlock], metadata: dict[str, Any]
    ) -> None:
        """Write a shard atomically, and record it in the journal."""
        arrays: dict[str, Any] = {
            f"{output}.{name}": array for output, block in enumerate(blocks) for name, array in block._asdict().items()
        }
        with files.atomic_write(output_dir / f"{chunk}-{shard}.npz") as file:
            np.savez(file, facts=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)
        with (self.directory / "journal").open("ab") as journal:
            journal.write(b"%d-%d %d\n" % (chunk, shard, metadata["bytes"]))

    def bytes_done(self) -> int:
        """Return how much input has been tokenized, for display only: appends from several hosts can be lost."""
        with contextlib.suppress(OSError), (self.directory / "journal").open("rb") as journal:
            journal.seek(self._journal_read)
            for line in journal:
                self._journal_read += len(line)
                name, _, size = line.strip().partition(b" ")
                self._journal[name] = int(size) if size.isdigit() else 0
        return sum(self._journal.values())

    def load(self, outputs: int) -> Iterator[tuple[list[DocumentBlock], dict[str, Any]]]:
        """Yield each shard's blocks and metadata in order, or raise `DamagedShards`.

        After a damaged shard the rest are still checked, so that one more round of tokenizing repairs them all.
        """
        output_dir, intact = self.output_dir(), True
        for chunk in range(len(self.chunks)):
            if (count := self.count(chunk)) is None:
                raise DamagedShards
            for shard in range(count):
                path = output_dir / f"{chunk}-{shard}.npz"
                try:
                    with path.open("rb") as file, np.load(file) as saved:
                        blocks = [_load_block(saved, number) for number in range(outputs)]
                        metadata = json.loads(saved["facts"].tobytes())
                except (zipfile.BadZipFile, ValueError, EOFError, KeyError, FileNotFoundError):
                    path.unlink(missing_ok=True)
                    intact = False
                if intact:
                    yield blocks, metadata
        if not intact or output_dir != self.output_dir():
            raise DamagedShards

    def remove(self) -> None:
        """Delete the build directory."""
        with contextlib.suppress(OSError):
            (
                self.directory / "journal"
            ).unlink()  # first, so that workers see the build as over before any shard is gone
        shutil.rmtree(self.directory, ignore_errors=True)


def _load_block(saved: Any, output: int) -> DocumentBlock:
    return DocumentBlock(**{field: saved[f"{output}.{field}"] for field in DocumentBlock._fields})
