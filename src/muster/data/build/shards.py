"""The folder of a build that is under way."""

import contextlib
import json
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster.data.cache import files
from muster.data.cache.lease import Lease
from muster.data.corpus.writer import Batch
from muster.data.errors import notice
from muster.data.formats.base import Piece


class Damaged(Exception):
    """Parts are gone, or did not survive a crash of their host and have been deleted."""


class Parts:
    def __init__(self, folder: Path, pieces: Sequence[Piece]) -> None:
        self.folder, self.pieces = folder, pieces
        self._leases: dict[tuple[int, int], Lease] = {}
        self._journal: dict[bytes, int] = {}
        self._journal_read = 0

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "journal").open("ab").close()

    def is_wanted(self) -> bool:
        """A part that is missing may have been cleared away, because the corpus is finished."""
        return (self.folder / "journal").exists()

    def is_exact(self) -> bool:
        return (self.folder / "exact").is_dir()

    def distrust(self) -> None:
        """Set aside all parts so far, for every worker."""
        with contextlib.suppress(FileExistsError):
            (self.folder / "exact").mkdir()
            notice("fastokens disagrees with tokenizers on this text, so all of it goes through tokenizers")

    def shelf(self) -> Path:
        """Where parts go now."""
        return self.folder / "exact" if self.is_exact() else self.folder

    def has(self, piece: int, part: int) -> bool:
        return (self.shelf() / f"{piece}-{part}.npz").exists()

    def count(self, piece: int) -> int | None:
        """How many parts it has, once someone has read to its end."""
        return 1 if self.pieces[piece].bounded else files.recall(self.folder / f"{piece}.count")

    def set_count(self, piece: int, count: int) -> None:
        with files.atomic(self.folder / f"{piece}.count") as file:
            file.write(b"%d" % count)

    def first_missing(self, piece: int) -> int | None:
        part, count = 0, self.count(piece)
        while part != count and self.has(piece, part):
            part += 1
        return None if part == count else part

    def complete(self) -> bool:
        return all(self.first_missing(piece) is None for piece in range(len(self.pieces)))

    def lease(self, piece: int, part: int) -> Lease:
        return self._leases.setdefault((piece, part), Lease(self.folder / f"{piece}-{part}.lease"))

    def save(self, shelf: Path, piece: int, part: int, batches: Sequence[Batch], facts: dict[str, Any]) -> None:
        arrays: dict[str, Any] = {
            f"{stream}.{name}": array for stream, batch in enumerate(batches) for name, array in batch._asdict().items()
        }
        with files.atomic(shelf / f"{piece}-{part}.npz") as file:
            np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
        with (self.folder / "journal").open("ab") as journal:
            journal.write(b"%d-%d %d\n" % (piece, part, facts["bytes"]))

    def bytes_done(self) -> int:
        """For showing only: appends from several hosts can be lost."""
        with contextlib.suppress(OSError), (self.folder / "journal").open("rb") as journal:
            journal.seek(self._journal_read)
            for line in journal:
                self._journal_read += len(line)
                name, _, size = line.strip().partition(b" ")
                self._journal[name] = int(size) if size.isdigit() else 0
        return sum(self._journal.values())

    def load(self, streams: int) -> Iterator[tuple[list[Batch], dict[str, Any]]]:
        """In order. After a damaged one the rest are only tested, so that one more round mends them all."""
        shelf, sound = self.shelf(), True
        for piece in range(len(self.pieces)):
            if (count := self.count(piece)) is None:
                raise Damaged
            for part in range(count):
                path = shelf / f"{piece}-{part}.npz"
                try:
                    with path.open("rb") as file, np.load(file) as saved:
                        batches = [Batch(*(saved[f"{n}.{name}"] for name in Batch._fields)) for n in range(streams)]
                        facts = json.loads(saved["facts"].tobytes())
                except (zipfile.BadZipFile, ValueError, EOFError, KeyError, FileNotFoundError):
                    path.unlink(missing_ok=True)
                    sound = False
                if sound:
                    yield batches, facts
        if not sound or shelf != self.shelf():
            raise Damaged

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "journal").unlink()  # first, for `is_wanted`
        shutil.rmtree(self.folder, ignore_errors=True)
