"""Files that appear whole or not at all, and that are read by mapping them."""

import contextlib
import glob
import json
import math
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


def scratch_name(target: Path) -> Path:
    return target.with_name(f".{target.name}.{os.urandom(6).hex()}.tmp")


def scratches_of(target: Path) -> list[Path]:
    return list(target.parent.glob(f".{glob.escape(target.name)}.*.tmp"))


@contextlib.contextmanager
def atomic(target: Path) -> Iterator[IO[bytes]]:
    scratch = scratch_name(target)
    try:
        with scratch.open("wb") as file:
            yield file
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def remember(target: Path, value: object) -> None:
    """For notes that only save time: where they cannot be written, we do without."""
    with contextlib.suppress(OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic(target) as file:
            file.write(json.dumps(value).encode())


def recall(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def mapped(path: str | Path) -> NDArray[np.uint8]:
    """A plain read-only array: slicing a `numpy.memmap` costs several times as much."""
    with open(path, "rb") as file:
        empty = not os.fstat(file.fileno()).st_size
        return np.frombuffer(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def age(path: Path) -> float:
    """Seconds since it changed."""
    try:
        return max(time.time() - path.lstat().st_mtime, 0)
    except OSError:
        return math.inf
