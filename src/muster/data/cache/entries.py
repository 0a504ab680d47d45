"""Cache entries: directories named by a hash of their description, each built by one process and shared by all."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.cache import files, usage
from muster.data.cache.lease import Lease
from muster.data.cache.location import cache_dir as cache_dir
from muster.data.errors import DataError, explain_write_errors, notice

# Part of every cache key. Increase it when the same description would now produce different bytes.
VERSION = 2


def entry_path(kind: str, key: str) -> Path:
    """Return the path of a cache entry, which may not exist yet."""
    return cache_dir() / kind / key


def cache_key(description: object) -> str:
    """Return the name of the cache entry for a description that can be written as JSON."""
    return _digest([VERSION, description])


def fingerprint_of(description: object) -> str:
    """Return a hash that identifies data in users' loader states and checkpoints.

    Saved states depend on the result, so it must never change, even when `VERSION` does.
    """
    return _digest([1, description])


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda number: number.item())
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def mark_used(entry: Path) -> None:
    """Record that an entry was used now, and keep `muster data clean` from it for as long as this process lives."""
    usage.hold(entry)
    files.touch(entry)


def waiting_notice(what: str) -> Callable[[], None]:
    """Return a function that prints that this process is waiting for another to prepare `what`."""
    return lambda: notice(f"waiting for another process to prepare {what}")


def build_once(target: Path, build: Callable[[Path], None], what: str) -> Path:
    """Create the directory `target` unless it exists, and return it.

    Of all the processes that call this, one runs `build` on a temporary directory and renames that to `target`. The
    others wait. `what` names the entry in the notice about waiting.
    """

    def work() -> None:
        scratch = files.temporary_path(target)
        scratch.mkdir()
        try:
            build(scratch)
            for path in filter(Path.is_file, scratch.rglob("*")):
                files.fsync(path)
            os.rename(scratch, target)
        except (OSError, DataError):
            if not target.is_dir():  # if the entry exists, another process finished first
                raise
        finally:
            # Once the entry exists, the temporary directories of killed or slower processes are useless too.
            for unused in files.temporary_paths_of(target) if target.is_dir() else [scratch]:
                shutil.rmtree(unused, ignore_errors=True)

    usage.hold(target)
    with explain_write_errors(target.parent):
        if not os.path.isdir(target):
            files.check_file_system(target.parent)
        Lease(target.with_name(f".{target.name}.lease")).run_once(target.is_dir, work, waiting_notice(what))
    mark_used(target)
    return target


class Arrays(Mapping[str, NDArray[Any]]):
    """The memory-mapped NumPy arrays of a cache entry, by name. Only the entry's path is pickled."""

    def __init__(self, path: Path) -> None:
        self._path = path
        usage.hold(path, owner=self)
        try:
            self._arrays = {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in path.glob("*.npy")}
        except (OSError, ValueError, EOFError) as error:
            raise DataError(f"the cached arrays in {path} are damaged: {error}", hint="delete that directory") from None

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self._path,)


def cached_arrays(description: Mapping[str, Any], build: Callable[[], Mapping[str, NDArray[Any]]], what: str) -> Arrays:
    """Return the cached arrays for a description, calling `build` in one process if they are not cached yet."""

    def save(scratch: Path) -> None:
        for name, array in build().items():
            np.save(scratch / f"{name}.npy", array)

    return Arrays(build_once(entry_path("orders", cache_key(description)), save, what))
