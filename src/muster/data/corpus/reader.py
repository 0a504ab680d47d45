"""`data.open`: read a corpus, which is a memory-mapped pair of Megatron `.bin` and `.idx` files.

docs/reference/formats.md describes the layout of both files.
"""

import functools
import glob
import operator
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster import paths
from muster.data.cache import checksums, entries, files, usage
from muster.data.corpus import manifest
from muster.data.errors import DataError
from muster.data.remote.corpus import RemoteFiles
from muster.data.remote.errors import redact
from muster.data.remote.objects import is_url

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
        prefix: The path or URL of the `.bin` and `.idx` files, without the extension.

    Attributes:
        prefix: The absolute path of the files, without the extension.
        tokens: All tokens, as one flat array. For a URL, this only takes indices and slices.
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
        self._files = _open_files(prefix_of(prefix))
        self.prefix, self._index = self._files.prefix, self._files.map_index()
        self._read_index()
        self.check_index(_CHECKED_ON_OPEN)
        self.tokens: NDArray[Any] = self._files.tokens(self.dtype)
        self.manifest = self._files.manifest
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
        return _reopen, (self._files.address, self.fingerprint if is_url(self.prefix) else None)

    def __fspath__(self) -> str:
        return self._files.address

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
        return entries.fingerprint_of([checksums.cached_sha256(self._files.index_path), self._files.data_digest()])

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
        if expected != self._files.data_size:
            raise DataError(
                f"{self.prefix}.bin and {self.prefix}.idx do not belong together",
                evidence=f"the index describes {expected:,} bytes, and the .bin has {self._files.data_size:,}",
                hint="one file was truncated or replaced: copy both again, or prepare the corpus again",
            )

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
        for kind, found in (("idx", manifest.sampled_digest(self._index)), ("bin", self._files.sampled_data_digest())):
            if record["files"][kind]["glance"] != found:
                raise DataError(
                    f"{self.prefix}.{kind} is not the file that was prepared: it is damaged, or was replaced",
                    hint=f"prepare it again; if another tool wrote the pair, delete {self.prefix}{manifest.SUFFIX}",
                )

    def _damaged_error(self, suffix: str, how: str) -> DataError:
        return DataError(f"{self.prefix}{suffix} is damaged: {how}", hint="copy it again, or prepare the corpus again")


class LocalFiles:
    """The files of a corpus on a disk."""

    def __init__(self, prefix: str) -> None:
        self.address = self.prefix = prefix
        self.index_path = f"{prefix}.idx"
        self._index, self._data = self._map(".idx"), self._map(".bin")
        self.data_size = len(self._data)
        usage.hold(Path(self.index_path), owner=self._data)  # every view of the tokens keeps this array alive

    @functools.cached_property
    def manifest(self) -> dict[str, Any] | None:
        return manifest.read(self.prefix)

    def map_index(self) -> NDArray[np.uint8]:
        """Return the bytes of the `.idx` file."""
        return self._index

    def tokens(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return the content of the `.bin` file."""
        return self._data.view(dtype)

    def sampled_data_digest(self) -> str:
        """Return a hash of some samples of the `.bin` file."""
        return manifest.sampled_digest(self._data)

    def data_digest(self) -> str:
        """Return a hash of the `.bin` file. A large one is only sampled, as terabytes would delay the first step."""
        return checksums.cached_sha256(f"{self.prefix}.bin") if self.data_size < 1 << 30 else self.sampled_data_digest()

    def _map(self, suffix: str) -> NDArray[np.uint8]:
        try:
            return files.memory_map(self.prefix + suffix)
        except OSError as error:
            raise DataError(
                f"cannot read {self.prefix}{suffix}: {error.strerror}", hint=prefix_hint(self.prefix)
            ) from None


def _open_files(prefix: str) -> LocalFiles | RemoteFiles:
    return RemoteFiles(prefix) if is_url(prefix) else LocalFiles(prefix)


def _reopen(prefix: str, fingerprint: str | None) -> Corpus:
    corpus = Corpus(prefix)
    if fingerprint and fingerprint != corpus.fingerprint:
        raise checksums.changed_error(corpus.prefix)
    return corpus


def open(prefix: str | os.PathLike[str]) -> Corpus:
    """Open a corpus that Muster or Megatron prepared.

    The files are memory-mapped and only spot-checked, so opening is quick at any size. `muster data verify` checks
    every byte. From a URL, only the index is downloaded. Tokens are fetched as they are read, into a cache whose size
    the environment variable `MUSTER_STREAM_CACHE` sets.

    Args:
        prefix: The path or URL of the `.bin` and `.idx` files, without the extension. That of either file works too.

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
    """Return the absolute prefix or the URL of a corpus, without the extension or dot that shell completion leaves."""
    # pathlib keeps only one slash of a URL.
    path = re.sub(r"^(s3a?|gc?s|az|abfs|https?|hf):/(?!/)", r"\1://", os.fspath(name)).removeprefix("file://")
    path = path if is_url(path) else os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(f"{path}.idx"):
        for suffix in (".bin", ".idx", manifest.SUFFIX, "."):
            path = path.removesuffix(suffix)
    return path


def as_output_prefix(name: str | os.PathLike[str]) -> str:
    """Return an output prefix as a local path or a URL, or raise a `DataError` if it is a directory or a bucket."""
    path = os.fspath(name).removeprefix("file://")
    if not is_url(path):
        path = paths.for_output(path, "the output prefix", DataError)
    elif "/" not in path.rpartition("://")[2]:
        path += "/"
    if os.path.basename(path) in ("", ".", ".."):
        hint = f"add the start of a file name, as in {os.path.join(redact(path) if is_url(path) else path, 'web')}"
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


def _block_starts(size: int, most: int | None) -> range:
    """Return the start of each block to check: all of them, or at most `most`, evenly spread."""
    starts = range(0, size, _BLOCK)
    return starts[:: -(-len(starts) // most)] if most and starts else starts
