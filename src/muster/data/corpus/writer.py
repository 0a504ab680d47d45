"""Write a corpus in constant memory, and publish it atomically."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muster.data.cache import checksums, files
from muster.data.corpus import manifest, reader
from muster.data.errors import DataError


class DocumentBlock(NamedTuple):
    """Some whole documents, tokenized."""

    tokens: NDArray[Any]
    lengths: NDArray[Any]  # of each sequence
    sizes: NDArray[Any]  # how many sequences each document has
    modes: NDArray[Any]  # of each sequence; empty unless the corpus is multimodal


def dtype_for(vocabulary_size: int) -> np.dtype[Any]:
    """Return the type that a corpus stores its tokens in."""
    return np.dtype("<u2" if vocabulary_size < 65500 else "<i4")  # Megatron's rule


def checked_cast(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Cast an array, raising a `DataError` for a value that does not fit. NumPy's own casts wrap around."""
    if len(array) and not np.can_cast(array.dtype, dtype):
        least, most, limits = int(array.min()), int(array.max()), np.iinfo(dtype)
        if least < limits.min or most > limits.max:
            raise DataError(
                f"{most if most > limits.max else least:,} does not fit the corpus's token type, {limits.dtype.name}",
                hint="check that the tokenizer adds no id that its vocabulary lacks",
            )
    return np.ascontiguousarray(array, dtype)


class Writer(contextlib.ExitStack):
    """Writes one corpus: call `add` for each block, then `finish`, then `publish`.

    The files are written under `scratch`, which must be on the same file system as `prefix`.
    """

    def __init__(self, prefix: str, dtype: np.dtype[Any], scratch: Path) -> None:
        super().__init__()
        self._prefix, self._dtype = prefix, dtype
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(".tmp", ".", scratch, True)))
        self._files = {
            name: self.enter_context((self._directory / name).open("w+b"))
            for name in ("bin", "idx", "pointers", "documents", "modes")
        }
        self._files["idx"].seek(reader.HEADER.size)
        self._files["documents"].write(bytes(8))
        self._digest = hashlib.sha256()
        self.tokens = self.sequences = self.documents = 0

    def add(self, block: DocumentBlock) -> None:
        """Append documents to the corpus."""
        ends = np.cumsum(block.lengths, dtype=np.int64)
        self._write("idx", block.lengths, "<i4")
        self._write("pointers", (ends - block.lengths + self.tokens) * self._dtype.itemsize, "<i8")
        self._write("documents", np.cumsum(block.sizes, dtype=np.int64) + self.sequences, "<i8")
        self._write("modes", block.modes, "i1")
        for start in range(0, len(block.tokens), 1 << 22):
            self._digest.update(self._write("bin", block.tokens[start : start + (1 << 22)], self._dtype))
        self.tokens += len(block.tokens)
        self.sequences += len(block.lengths)
        self.documents += len(block.sizes)

    def finish(self, metadata: dict[str, Any]) -> None:
        """Complete the files and flush them to disk, along with a manifest that includes `metadata`."""
        index = self._files["idx"]
        for name in ("pointers", "documents", "modes"):
            self._files[name].seek(0)
            shutil.copyfileobj(self._files[name], index)
        code = next(code for code, name in reader.DTYPES.items() if np.dtype(name) == self._dtype)
        index.seek(0)
        index.write(reader.HEADER.pack(reader.MAGIC, 1, code, self.sequences, self.documents + 1))
        index.flush()
        self._files["bin"].flush()
        sums = {"bin": self._digest.hexdigest(), "idx": checksums.sha256(self._directory / "idx")}
        record = {
            "version": manifest.VERSION,
            **metadata,
            "files": {kind: self._entry(kind, sums[kind]) for kind in sums},
        }
        (self._directory / "manifest").write_text(json.dumps(record, indent=1) + "\n")
        for name in ("bin", "idx", "manifest"):
            files.fsync(self._directory / name)

    def publish(self) -> None:
        """Move the finished files to the corpus's prefix.

        An old index is removed first, and the new index is moved last, so a reader can never open a mismatched pair.
        """
        index = Path(f"{self._prefix}.idx")
        # If another process has published the same corpus, its index stays, since readers may be opening it.
        if index.exists():
            old, new = (
                files.try_read_json(manifest.path(self._prefix)),
                json.loads((self._directory / "manifest").read_bytes()),
            )
            if not isinstance(old, dict) or old.get("files") != new["files"]:
                index.unlink(missing_ok=True)
        os.replace(self._directory / "bin", f"{self._prefix}.bin")
        os.replace(self._directory / "manifest", manifest.path(self._prefix))
        os.replace(self._directory / "idx", index)

    def _entry(self, kind: str, digest: str) -> dict[str, Any]:
        content = files.memory_map(self._directory / kind)
        blocks = {"blocks": manifest.encode_block_checksums(content)} if kind == "bin" else {}
        return {"size": len(content), "sha256": digest, "glance": manifest.sampled_digest(content), **blocks}

    def _write(self, name: str, array: NDArray[Any], dtype: Any) -> memoryview:
        content = checked_cast(array, dtype).data
        self._files[name].write(content)
        return content
