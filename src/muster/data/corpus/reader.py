"""`data.open`: read a corpus, which is a memory-mapped pair of Megatron `.bin` and `.idx` files.

docs/reference/formats.md describes the layout of both files.
"""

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

_BLOCK = 1 << 16  # index entries that are checked at a time
_CHECKED_ON_OPEN = 16  # blocks, spread evenly over the index; this covers all of it up to a million sequences


class Corpus:
    """Sequences of tokens on disk, read as NumPy views of a memory-mapped file.

    `data.open` and `data.prepare` return one. `len(corpus)` counts the sequences, and `corpus[i]` is one of them as a
    read-only array. A document is usually one sequence. A corpus is pickled as its path, so `DataLoader` workers map
    the same files.

    Args:
        prefix: The path of the `.bin` and `.idx` files, without the extension.

    Attributes:
        prefix: The absolute path of the files, without the extension.
        tokens: All tokens, as one flat array.
        dtype: The NumPy type of the tokens.
        lengths: The number of tokens in each sequence.
        pointers: The byte offset of each sequence in the `.bin` file.
        documents: The index of each document's first sequence, followed by the number of sequences.
        modes: The mode of each sequence in a multimodal corpus, or None.
        manifest: The content of the `.manifest.json` file, or None if there is none, as for Megatron's own corpora.

    Raises:
        DataError: A file is missing or damaged, or the two files do not match.

    Example:
        ```python
        corpus = data.open("web_text_document")
        print(len(corpus), corpus[0], corpus.document(0))
        ```
    """

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.prefix = prefix_of(prefix)
        self._index, self._data = self._map(".idx"), self._map(".bin")
        self._read_index()
        self.check_index(_CHECKED_ON_OPEN)
        self.tokens: NDArray[Any] = self._data.view(self.dtype)
        self.manifest = manifest.read(self.prefix)
        if self.manifest:
            self._check_against_manifest(self.manifest)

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
        """Return the tokens of all the sequences of one document.

        Args:
            number: The document's index, from 0.

        Returns:
            A read-only view of the tokens.

        Raises:
            IndexError: The corpus has no such document.
        """
        if not 0 <= number < len(self.documents) - 1:
            raise IndexError(f"no document {number}: {self.prefix} has {len(self.documents) - 1:,}")
        first, stop = self.documents[number : number + 2].tolist()
        start = self.pointers.item(first) // self.dtype.itemsize if first < stop else 0
        return self.tokens[start : start + int(self.lengths[first:stop].sum())]

    @property
    def eod_id(self) -> int | None:
        """The id of the end-of-document token, or None if no manifest records it."""
        return (self.manifest or {}).get("eod_id")

    @property
    def tokenizer_digest(self) -> str | None:
        """A hash of the vocabulary, equal for corpora whose ids mean the same. None if no manifest records it."""
        return (self.manifest or {}).get("vocabulary")

    @property
    def dropped(self) -> dict[str, int]:
        """The number of input rows that were left out, by reason."""
        return dict((self.manifest or {}).get("dropped", {}))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the content, which does not depend on where the files are."""
        if self.manifest:
            return entries.fingerprint_of([self.manifest["files"][kind]["sha256"] for kind in ("idx", "bin")])
        # A large file is only sampled: hashing terabytes would delay the first training step.
        data = (
            checksums.cached_sha256(f"{self.prefix}.bin") if len(self._data) < 1 << 30 else sampled_digest(self._data)
        )
        return entries.fingerprint_of([checksums.cached_sha256(f"{self.prefix}.idx"), data])

    def check_index(self, max_blocks: int | None = None) -> None:
        """Check that the index has no gaps, lists its documents in order, and matches the `.bin` file.

        Args:
            max_blocks: Check only this many blocks of 65,536 entries, spread over the index. None checks all of it.

        Raises:
            DataError: The index is damaged, or belongs to another `.bin` file.
        """
        for start in _block_starts(len(self), max_blocks):
            pointers = self.pointers[start : start + _BLOCK + 1]
            sizes = self.lengths[start : start + _BLOCK + 1].astype(np.int64) * self.dtype.itemsize
            if sizes.min() < 0 or (np.diff(pointers) != sizes[:-1]).any():
                raise self._damaged_error(".idx", "its lengths and offsets disagree")
        for start in _block_starts(len(self.documents), max_blocks):
            if (np.diff(self.documents[start : start + _BLOCK + 1]) < 0).any():
                raise self._damaged_error(".idx", "its documents are out of order")
        if self.documents[0] != 0 or self.documents[-1] != len(self) or (len(self) and self.pointers[0] != 0):
            raise self._damaged_error(".idx", "it does not cover its sequences from first to last")
        expected = self.pointers.item(-1) + self.lengths.item(-1) * self.dtype.itemsize if len(self) else 0
        if expected != len(self._data):
            raise DataError(
                f"{self.prefix}.bin and {self.prefix}.idx do not belong together",
                evidence=f"the index describes {expected:,} bytes, and the .bin has {len(self._data):,}",
                hint="one file was truncated or replaced: copy both again, or prepare the corpus again",
            )

    def _map(self, suffix: str) -> NDArray[np.uint8]:
        try:
            return files.memory_map(self.prefix + suffix)
        except OSError as error:
            raise DataError(
                f"cannot read {self.prefix}{suffix}: {error.strerror}", hint=prefix_hint(self.prefix)
            ) from None

    def _read_index(self) -> None:
        if len(self._index) < HEADER.size or self._index[: len(MAGIC)].tobytes() != MAGIC:
            raise self._damaged_error(".idx", "it does not begin with the header of a Megatron index")
        _, version, code, count, boundaries = HEADER.unpack_from(self._index.data)
        if version != 1 or code not in DTYPES or not boundaries:
            raise self._damaged_error(
                ".idx", f"its header gives version {version}, type {code} and {boundaries} boundaries"
            )
        size_without_modes = HEADER.size + 12 * count + 8 * boundaries
        if len(self._index) not in (size_without_modes, size_without_modes + count):
            raise self._damaged_error(
                ".idx", f"its header implies {size_without_modes:,} bytes, but the file has {len(self._index):,}"
            )
        self.dtype = np.dtype(DTYPES[code])
        self.lengths: NDArray[np.int32] = np.frombuffer(self._index, "<i4", count, HEADER.size)
        self.pointers: NDArray[np.int64] = np.frombuffer(self._index, "<i8", count, HEADER.size + 4 * count)
        self.documents: NDArray[np.int64] = np.frombuffer(self._index, "<i8", boundaries, HEADER.size + 12 * count)
        self.modes = self._index[size_without_modes:].view(np.int8) if len(self._index) > size_without_modes else None

    def _check_against_manifest(self, record: dict[str, Any]) -> None:
        for kind, content in (("idx", self._index), ("bin", self._data)):
            if record["files"][kind]["glance"] != sampled_digest(content):
                raise DataError(
                    f"{self.prefix}.{kind} is not the file that was prepared: it is damaged, or was replaced",
                    hint=f"prepare it again; if another tool wrote the pair, delete {manifest.path(self.prefix)}",
                )

    def _damaged_error(self, suffix: str, how: str) -> DataError:
        return DataError(f"{self.prefix}{suffix} is damaged: {how}", hint="copy it again, or prepare the corpus again")


def open(prefix: str | os.PathLike[str]) -> Corpus:
    """Open a corpus that Muster or Megatron prepared.

    The files are memory-mapped and only spot-checked, so opening is quick at any size. `muster data verify` checks
    every byte.

    Args:
        prefix: The path of the `.bin` and `.idx` files, without the extension. The path of either file works too.

    Returns:
        The corpus. `len(corpus)` counts its sequences, and `corpus[i]` is one of them as a read-only NumPy array.

    Raises:
        DataError: A file is missing or damaged, or the two files do not match.

    Example:
        ```python
        from muster import data

        corpus = data.open("web_text_document")
        print(len(corpus), corpus[7])
        ```
    """
    return Corpus(prefix)


def prefix_of(name: str | os.PathLike[str]) -> str:
    """Return the absolute prefix of a corpus, without the extension or dot that shell completion leaves."""
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.exists(f"{path}.idx"):
        for suffix in (".bin", ".idx", manifest.SUFFIX, "."):
            path = path.removesuffix(suffix)
    return path


def as_output_prefix(name: str | os.PathLike[str]) -> str:
    """Return an output prefix as a local path, or raise a `DataError` if it is a URL or a directory."""
    path = paths.for_output(name, "the output prefix", DataError)
    if os.path.basename(path) in ("", ".", ".."):
        hint = f"add the start of a file name, as in {os.path.join(path, 'web')}"
        raise DataError("the output prefix is the start of a file's name, not a directory", hint=hint)
    return path


def build_dir_of(prefix: str) -> Path:
    """Return the hidden directory that holds a corpus's unfinished build."""
    return Path(prefix).with_name(f".{Path(prefix).name}.building")


def prefix_hint(prefix: str) -> str:
    """Return a hint for a prefix that names no corpus.

    Users often give the `--output-prefix`, which is only the start of the corpus's name, or the corpus's directory.
    """
    start = glob.escape(prefix)
    near = [each[:-4] for each in sorted(glob.glob(f"{start}_*.idx") + glob.glob(f"{start}/*.idx"))]
    return f"did you mean {near[0]}?" if near else "a corpus is named by the prefix of its .bin and .idx files"


def sampled_digest(content: NDArray[np.uint8]) -> str:
    """Return a hash of a file's size and of 16 samples of its content.

    This is quick enough to check at every open, and covers the whole of a file of up to 256 KiB.
    """
    digest = hashlib.sha256(b"%d" % len(content))
    for place in range(16):
        start = max(len(content) - (1 << 14), 0) * place // 15
        digest.update(content[start : start + (1 << 14)].data)
    return digest.hexdigest()[:32]


def _block_starts(size: int, most: int | None) -> range:
    """Return the start of each block to check: all of them, or at most `most`, evenly spread."""
    starts = range(0, size, _BLOCK)
    return starts[:: -(-len(starts) // most)] if most and starts else starts
