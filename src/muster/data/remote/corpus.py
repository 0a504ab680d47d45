"""A corpus at a URL: reading its three files, and publishing them."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from muster.data.cache import checksums, files
from muster.data.corpus import manifest
from muster.data.errors import DataError
from muster.data.progress import Progress
from muster.data.remote import errors, objects, transfer
from muster.data.remote.objects import RemoteFile
from muster.data.remote.tokens import RemoteTokens

PATIENCE = 60.0  # For opening a corpus, where a wrong address looks like an outage.
_PREFIX_HINT = "a corpus is named by the URL of its .bin and .idx files, without the extension"
_WRITE_HINT = "check the bucket's name, and that your credentials may write to it"

_Result = TypeVar("_Result")


class RemoteFiles:
    """The counterpart of `corpus.reader.LocalFiles`. The index is downloaded whole, once for each cache."""

    def __init__(self, address: str) -> None:
        self.address, self.prefix = address, errors.redact(address)
        self._system, self._path = objects.open_url(address)
        index, self._bin = transfer.in_parallel(self._open, [".idx", ".bin"])
        self.manifest = read_manifest(address)
        self.data_size = self._bin.size or 0
        version = index.version or uuid.uuid4().hex
        self.index_path = str(transfer.cached_copy(f"{address}.idx", index.name, version, self._download_index))

    def map_index(self) -> NDArray[np.uint8]:
        """Map the local copy of the index."""
        return files.memory_map(self.index_path)

    def tokens(self, dtype: np.dtype[Any]) -> Any:
        """Return an object that reads the tokens."""
        return RemoteTokens(f"{self.address}.bin", self._bin, dtype, manifest.block_checksums(self.manifest))

    def sampled_data_digest(self) -> str:
        """Return what `manifest.sampled_digest` gives for the tokens."""
        if self.manifest and manifest.block_checksums(self.manifest) is not None:
            entry = self.manifest["files"]["bin"]  # Each block is checked when it comes, which covers more.
            return str(entry["glance"]) if entry["size"] == self.data_size else ""
        ranges = manifest.sampled_ranges(self.data_size)
        parts = self._patiently(".bin", lambda: self._bin.read_ranges(ranges)) if self.data_size else []
        return manifest.digest_of_samples(self.data_size, parts)

    def data_digest(self) -> str:
        """Return a hash of the tokens, for a corpus without a manifest."""
        return self.sampled_data_digest()

    def _open(self, suffix: str) -> RemoteFile:
        return self._patiently(suffix, lambda: RemoteFile(self._system, self._path + suffix, self.prefix + suffix))

    def _patiently(self, suffix: str, function: Callable[[], _Result]) -> _Result:
        return errors.patiently(function, self.prefix + suffix, PATIENCE, _PREFIX_HINT)

    def _download_index(self, target: Path) -> None:
        transfer.download(self._system, f"{self._path}.idx", f"{self.prefix}.idx", target)
        if self.manifest and checksums.sha256(target) != self.manifest["files"]["idx"]["sha256"]:
            raise DataError(
                f"{self.prefix}.idx is not the file that was prepared: it is damaged, or was replaced",
                hint=f"upload it again; if another tool wrote the pair, delete {self.prefix}{manifest.SUFFIX}",
            )


def read_manifest(address: str) -> dict[str, Any] | None:
    """Return the manifest of the corpus at a URL, or None if it has none."""
    (system, path), name = objects.open_url(address), errors.redact(address) + manifest.SUFFIX

    def read() -> bytes | None:
        # S3 answers "no access" for a missing key to whoever may not list the bucket.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            system.invalidate_cache()
            errors.call_with_timeout(lambda: system.info(path + manifest.SUFFIX))
            return bytes(system.cat_file(path + manifest.SUFFIX))
        return None

    text = errors.patiently(read, name, PATIENCE, _PREFIX_HINT)
    return None if text is None else manifest.parse(text, name)


def check_writable(address: str) -> None:
    """Raise a `DataError` now, and not after hours of tokenizing, if a corpus cannot be written to this URL."""
    system, path = objects.open_url(address)
    probe = f"{path}.{uuid.uuid4().hex}.tmp"
    with errors.remote_errors(errors.redact(address), _WRITE_HINT, "write to"):
        system.pipe_file(probe, b"")
        system.rm_file(probe)


def publish(prefix: str, address: str) -> None:
    """Upload a local corpus. The old index goes first and the manifest comes last, so no reader finds a wrong pair."""
    (system, path), name = objects.open_url(address), errors.redact(address)

    def remove(suffix: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(path + suffix)

    def upload(suffix: str) -> None:
        with Progress("uploading", os.path.getsize(prefix + suffix)) as progress:
            hooks = {"progress": lambda size, value, **_: progress.reach(value)}
            system.put_file(prefix + suffix, path + suffix, callback=objects.callback(hooks))

    steps = [(remove, ".idx"), (remove, manifest.SUFFIX), (upload, ".bin"), (upload, ".idx"), (upload, manifest.SUFFIX)]
    for step, suffix in steps:
        errors.patiently(functools.partial(step, suffix), name + suffix, transfer.PATIENCE, _WRITE_HINT, "write to")
