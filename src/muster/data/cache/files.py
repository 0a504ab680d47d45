"""File helpers: atomic writes, small JSON records and memory mapping."""

import contextlib
import errno
import glob
import json
import math
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from muster.data.errors import DataError


def temporary_path(target: Path) -> Path:
    """Return a unique hidden path beside `target`, to write to before renaming."""
    return target.with_name(f".{target.name}.{os.urandom(6).hex()}.tmp")


def temporary_paths_of(target: Path) -> list[Path]:
    """Return the temporary paths that any process has created for `target`."""
    return list(target.parent.glob(f".{glob.escape(target.name)}.*.tmp"))


@contextlib.contextmanager
def atomic_write(target: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file for writing, and rename it to `target` if the block succeeds."""
    scratch = temporary_path(target)
    try:
        with scratch.open("wb") as file:
            yield file
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


_checked_devices: set[int] = set()


def check_file_system(directory: Path) -> None:
    """Raise a `DataError` if the directory's file system cannot do what a build needs, as some bucket mounts cannot."""
    directory.mkdir(parents=True, exist_ok=True)
    if (device := directory.stat().st_dev) in _checked_devices:
        return
    scratch, renamed = (temporary_path(directory / "probe") for _ in range(2))
    scratch.mkdir()
    step = "write to the middle of a file"
    try:
        with (scratch / "file").open("w+b", buffering=0) as file:
            for _ in range(2):
                os.pwrite(file.fileno(), b"x", 0)
                os.fsync(file.fileno())
            step = "map a file into memory"
            mmap.mmap(file.fileno(), 1).close()
        step = "rename a directory"
        os.rename(scratch, renamed)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
            raise
        raise DataError(
            f"the file system of {directory} cannot {step}, as is usual for a mounted bucket",
            evidence=str(error.strerror),
            hint="keep MUSTER_CACHE on a disk; to put a corpus in a bucket, give its URL as the output prefix",
        ) from None
    finally:
        for path in (scratch, renamed):
            shutil.rmtree(path, ignore_errors=True)
    _checked_devices.add(device)


def fsync(path: Path) -> None:
    """Flush a file's content to the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def try_write_json(target: Path, value: object) -> None:
    """Write a value as JSON, ignoring errors. Use this only for records that merely save time."""
    with contextlib.suppress(OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file:
            file.write(json.dumps(value).encode())


def try_read_json(path: Path) -> Any:
    """Return the content of a JSON file, or None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def memory_map(path: str | Path) -> NDArray[np.uint8]:
    """Map a file as a read-only array of bytes.

    The result is a plain array, because slicing a `numpy.memmap` costs several times as much.
    """
    with open(path, "rb") as file:
        empty = not os.fstat(file.fileno()).st_size
        return np.frombuffer(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def touch(path: Path) -> None:
    """Set a path's modification time to now, if it exists and may be changed."""
    with contextlib.suppress(OSError):
        os.utime(path)


def age(path: Path) -> float:
    """Return the seconds since a path was modified, or infinity if it is gone."""
    try:
        return max(time.time() - path.lstat().st_mtime, 0)
    except OSError:
        return math.inf
