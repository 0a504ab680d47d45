"""The cache: entries named by their content, each built by one process and then shared by all."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster import paths
from muster.data.cache import files
from muster.data.cache.lease import Lease
from muster.data.errors import DataError, notice, writing

# Part of every key. Raise it when the same description would now give other bytes.
VERSION = 2


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "muster")
    chosen = paths.for_output(os.environ.get("MUSTER_CACHE", ""), "MUSTER_CACHE", DataError)
    return Path(chosen or paths.in_home(str(default))).absolute()


def folder(kind: str, key: str) -> Path:
    return root() / kind / key


def key_of(description: object) -> str:
    """Names an entry of the cache."""
    return _digest([VERSION, description])


def fingerprint_of(description: object) -> str:
    """Names data in users' loader states and checkpoints, so it must never change, whatever becomes of `VERSION`."""
    return _digest([1, description])


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda number: number.item())
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def mark_used(entry: Path) -> None:
    """For `muster data clean --older-than`."""
    with contextlib.suppress(OSError):
        os.utime(entry)


def waiting_for(what: str) -> Callable[[], None]:
    return lambda: notice(f"waiting for another process to prepare {what}")


def once(target: Path, build: Callable[[Path], None], what: str) -> Path:
    """Have one of all who call this fill a folder, which then appears as `target`."""

    def work() -> None:
        scratch = files.scratch_name(target)
        scratch.mkdir()
        try:
            build(scratch)
            for path in filter(Path.is_file, scratch.rglob("*")):
                files.sync(path)
            os.rename(scratch, target)
        except (OSError, DataError):
            if not target.is_dir():  # or else another builder finished first
                raise
        finally:
            # Once the entry is there, no other builder's folder is of use, whether that one was killed or is slow.
            for unused in files.scratches_of(target) if target.is_dir() else [scratch]:
                shutil.rmtree(unused, ignore_errors=True)

    with writing(target.parent):
        Lease(target.with_name(f".{target.name}.lease")).see_to(target.is_dir, work, waiting_for(what))
    mark_used(target)
    return target


class Arrays(Mapping[str, NDArray[Any]]):
    """Mapped arrays, which pickle as their path."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._arrays = {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in path.glob("*.npy")}
        except (OSError, ValueError, EOFError) as error:
            raise DataError(f"the cached arrays in {path} are damaged: {error}", hint="delete that folder") from None

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self._path,)


def arrays(description: Mapping[str, Any], build: Callable[[], Mapping[str, NDArray[Any]]], what: str) -> Arrays:
    def save(scratch: Path) -> None:
        for name, array in build().items():
            np.save(scratch / f"{name}.npy", array)

    return Arrays(once(folder("orders", key_of(description)), save, what))
