"""Writes a corpus in constant memory, and puts it in place."""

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


class Batch(NamedTuple):
    """Some whole documents."""

    tokens: NDArray[Any]
    lengths: NDArray[Any]  # of each sequence
    sizes: NDArray[Any]  # how many sequences each document has
    modes: NDArray[Any]  # of each sequence, or empty


def dtype_for(vocabulary_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocabulary_size < 65500 else "<i4")  # Megatron's rule


def narrowed(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """NumPy's own casts wrap around."""
    if len(array) and not np.can_cast(array.dtype, dtype):
        least, most, limits = int(array.min()), int(array.max()), np.iinfo(dtype)
        if least < limits.min or most > limits.max:
            raise DataError(
                f"{most if most > limits.max else least:,} does not fit a corpus's {limits.dtype.name}",
                hint="check that the tokenizer adds no id that its vocabulary lacks",
            )
    return np.ascontiguousarray(array, dtype)


class Writer(contextlib.ExitStack):
    """Works in `scratch`, which must be on the file system of `prefix`."""

    def __init__(self, prefix: str, dtype: np.dtype[Any], scratch: Path) -> None:
        super().__init__()
        self._prefix, self._dtype = prefix, dtype
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(".tmp", ".", scratch, True)))
        self._files = {
            name: self.enter_context((self._folder / name).open("w+b"))
            for name in ("bin", "idx", "pointers", "documents", "modes")
        }
        self._files["idx"].seek(reader.HEADER.size)
        self._files["documents"].write(bytes(8))
        self._digest = hashlib.sha256()
        self.tokens = self.sequences = self.documents = 0

    def add(self, batch: Batch) -> None:
        ends = np.cumsum(batch.lengths, dtype=np.int64)
        self._write("idx", batch.lengths, "<i4")
        self._write("pointers", (ends - batch.lengths + self.tokens) * self._dtype.itemsize, "<i8")
        self._write("documents", np.cumsum(batch.sizes, dtype=np.int64) + self.sequences, "<i8")
        self._write("modes", batch.modes, "i1")
        for start in range(0, len(batch.tokens), 1 << 22):
            self._digest.update(self._write("bin", batch.tokens[start : start + (1 << 22)], self._dtype))
        self.tokens += len(batch.tokens)
        self.sequences += len(batch.lengths)
        self.documents += len(batch.sizes)

    def seal(self, facts: dict[str, Any]) -> None:
        """Finish the files, and their manifest with these facts in it."""
        index = self._files["idx"]
        for name in ("pointers", "documents", "modes"):
            self._files[name].seek(0)
            shutil.copyfileobj(self._files[name], index)
        code = next(code for code, name in reader.DTYPES.items() if np.dtype(name) == self._dtype)
        index.seek(0)
        index.write(reader.HEADER.pack(reader.MAGIC, 1, code, self.sequences, self.documents + 1))
        index.flush()
        self._files["bin"].flush()
        sums = {"bin": self._digest.hexdigest(), "idx": checksums.compute(self._folder / "idx")}
        record = {"version": manifest.VERSION, **facts, "files": {kind: self._entry(kind, sums[kind]) for kind in sums}}
        (self._folder / "manifest").write_text(json.dumps(record, indent=1) + "\n")
        for name in ("bin", "idx", "manifest"):
            files.sync(self._folder / name)

    def publish(self) -> None:
        """The index goes last, and an old one first: at no moment is there a pair that opens and does not match."""
        index = Path(f"{self._prefix}.idx")
        # Another builder's copy of the same corpus stays, since its readers may be opening it.
        if index.exists():
            old, new = files.recall(manifest.path(self._prefix)), json.loads((self._folder / "manifest").read_bytes())
            if not isinstance(old, dict) or old.get("files") != new["files"]:
                index.unlink(missing_ok=True)
        os.replace(self._folder / "bin", f"{self._prefix}.bin")
        os.replace(self._folder / "manifest", manifest.path(self._prefix))
        os.replace(self._folder / "idx", index)

    def _entry(self, kind: str, digest: str) -> dict[str, Any]:
        content = files.mapped(self._folder / kind)
        return {"size": len(content), "sha256": digest, "glance": reader.glance(content)}

    def _write(self, name: str, array: NDArray[Any], dtype: Any) -> memoryview:
        content = narrowed(array, dtype).data
        self._files[name].write(content)
        return content
