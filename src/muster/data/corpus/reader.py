"""Megatron's `.bin` and `.idx`, memory-mapped. docs/formats.md has the layout."""

import functools
import glob
import hashlib
import operator
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster import paths
from muster.data.cache import checksums, entries, files
from muster.data.corpus import manifest
from muster.data.errors import DataError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}

_STRETCH = 1 << 16
_CHECKED_ON_OPEN = 16  # stretches of the index, spread over it: all of it up to a million sequences


class Corpus:
    """Sequences of tokens, as read-only NumPy views of the file."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.prefix = prefix_of(prefix)
        self._index, self._data = self._map(".idx"), self._map(".bin")
        self._read_index()
        self.check_index(_CHECKED_ON_OPEN)
        self.tokens: NDArray[Any] = self._data.view(self.dtype)
        self.manifest = manifest.read(self.prefix)
        if self.manifest:
            self._check_against(self.manifest)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"no sequence {index}: {self.prefix} has {len(self):,}")
        start = self.pointers.item(index) // self.dtype.itemsize
        return self.tokens[start : start + self.lengths.item(index)]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.prefix,)

    def __fspath__(self) -> str:
        return self.prefix

    def __repr__(self) -> str:
        return f"<corpus {self.prefix}: {len(self):,} sequences, {len(self.tokens):,} tokens>"

    def document(self, number: int) -> NDArray[Any]:
        """The tokens of all its sequences."""
        if not 0 <= number < len(self.documents) - 1:
            raise IndexError(f"no document {number}: {self.prefix} has {len(self.documents) - 1:,}")
        first, stop = self.documents[number : number + 2].tolist()
        start = self.pointers.item(first) // self.dtype.itemsize if first < stop else 0
        return self.tokens[start : start + int(self.lengths[first:stop].sum())]

    @property
    def eod_id(self) -> int | None:
        return (self.manifest or {}).get("eod_id")

    @property
    def tokenizer_digest(self) -> str | None:
        """Equal for corpora whose ids mean the same."""
        return (self.manifest or {}).get("vocabulary")

    @property
    def dropped(self) -> dict[str, int]:
        """How many rows of the input were left out, by reason."""
        return dict((self.manifest or {}).get("dropped", {}))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names the content, wherever it lies."""
        if self.manifest:
            return entries.fingerprint_of([self.manifest["files"][kind]["sha256"] for kind in ("idx", "bin")])
        # Reading terabytes to name them would hold up the first step.
        data = checksums.of(f"{self.prefix}.bin") if len(self._data) < 1 << 30 else glance(self._data)
        return entries.fingerprint_of([checksums.of(f"{self.prefix}.idx"), data])

    def check_index(self, stretches: int | None = None) -> None:
        """That sequences follow each other without a gap, and documents in order: everywhere, or in some places."""
        for start in _places(len(self), stretches):
            pointers = self.pointers[start : start + _STRETCH + 1]
            sizes = self.lengths[start : start + _STRETCH + 1].astype(np.int64) * self.dtype.itemsize
            if sizes.min() < 0 or (np.diff(pointers) != sizes[:-1]).any():
                raise self._damaged(".idx", "its lengths and offsets disagree")
        for start in _places(len(self.documents), stretches):
            if (np.diff(self.documents[start : start + _STRETCH + 1]) < 0).any():
                raise self._damaged(".idx", "its documents are out of order")
        if self.documents[0] != 0 or self.documents[-1] != len(self) or (len(self) and self.pointers[0] != 0):
            raise self._damaged(".idx", "it does not cover its sequences from first to last")
        expected = self.pointers.item(-1) + self.lengths.item(-1) * self.dtype.itemsize if len(self) else 0
        if expected != len(self._data):
            raise DataError(
                f"{self.prefix}.bin and {self.prefix}.idx do not belong together",
                evidence=f"the index describes {expected:,} bytes, and the .bin has {len(self._data):,}",
                hint="one was cut short or replaced: copy both again, or prepare the corpus again",
            )

    def _map(self, suffix: str) -> NDArray[np.uint8]:
        try:
            return files.mapped(self.prefix + suffix)
        except OSError as error:
            raise DataError(
                f"cannot read {self.prefix}{suffix}: {error.strerror}", hint=naming_hint(self.prefix)
            ) from None

    def _read_index(self) -> None:
        if len(self._index) < HEADER.size or self._index[: len(MAGIC)].tobytes() != MAGIC:
            raise self._damaged(".idx", "it does not begin as a Megatron index does")
        _, version, code, count, boundaries = HEADER.unpack_from(self._index.data)
        if version != 1 or code not in DTYPES or not boundaries:
            raise self._damaged(".idx", f"its header gives version {version}, type {code} and {boundaries} boundaries")
        plain = HEADER.size + 12 * count + 8 * boundaries
        if len(self._index) not in (plain, plain + count):
            raise self._damaged(".idx", f"its header promises {plain:,} bytes, and it has {len(self._index):,}")
        self.dtype = np.dtype(DTYPES[code])
        self.lengths: NDArray[np.int32] = np.frombuffer(self._index, "<i4", count, HEADER.size)
        self.pointers: NDArray[np.int64] = np.frombuffer(self._index, "<i8", count, HEADER.size + 4 * count)
        self.documents: NDArray[np.int64] = np.frombuffer(self._index, "<i8", boundaries, HEADER.size + 12 * count)
        self.modes = self._index[plain:].view(np.int8) if len(self._index) > plain else None

    def _check_against(self, record: dict[str, Any]) -> None:
        for kind, content in (("idx", self._index), ("bin", self._data)):
            if record["files"][kind]["glance"] != glance(content):
                raise DataError(
                    f"{self.prefix}.{kind} is not the file that was prepared: it is damaged, or was replaced",
                    hint=f"prepare it again; if another tool wrote the pair, delete {manifest.path(self.prefix)}",
                )

    def _damaged(self, suffix: str, how: str) -> DataError:
        return DataError(f"{self.prefix}{suffix} is damaged: {how}", hint="copy it again, or prepare the corpus again")


def open(prefix: str | os.PathLike[str]) -> Corpus:
    """Open a Megatron `.bin` and `.idx` pair by their common prefix."""
    return Corpus(prefix)


def prefix_of(name: str | os.PathLike[str]) -> str:
    """Completing a name in the shell leaves one file's extension on it, or a dot."""
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.exists(f"{path}.idx"):
        for suffix in (".bin", ".idx", manifest.SUFFIX, "."):
            path = path.removesuffix(suffix)
    return path


def as_output_prefix(name: str | os.PathLike[str]) -> str:
    path = paths.for_output(name, "the output prefix", DataError)
    if os.path.basename(path) in ("", ".", ".."):
        hint = f"write {os.path.join(path, 'web')}"
        raise DataError("the output prefix is the start of a file's name, not a folder", hint=hint)
    return path


def workshop_of(prefix: str) -> Path:
    """Holds the work on a corpus until it is whole."""
    return Path(prefix).with_name(f".{Path(prefix).name}.building")


def naming_hint(prefix: str) -> str:
    """People give the `--output-prefix`, which is only the start of a corpus's name, or else its folder."""
    start = glob.escape(prefix)
    near = [each[:-4] for each in sorted(glob.glob(f"{start}_*.idx") + glob.glob(f"{start}/*.idx"))]
    return f"did you mean {near[0]}?" if near else "a corpus is named by the prefix of its .bin and .idx files"


def glance(content: NDArray[np.uint8]) -> str:
    """A digest of the size and of 16 places, quick enough for every open. It covers all of a file up to 256 KiB."""
    digest = hashlib.sha256(b"%d" % len(content))
    for place in range(16):
        start = max(len(content) - (1 << 14), 0) * place // 15
        digest.update(content[start : start + (1 << 14)].data)
    return digest.hexdigest()[:32]


def _places(size: int, most: int | None) -> range:
    starts = range(0, size, _STRETCH)
    return starts[:: -(-len(starts) // most)] if most and starts else starts
