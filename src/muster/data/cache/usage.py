"""Record what each live process uses, so that `muster data clean` spares it.

A process has one file in the cache's `in-use` directory. Its first line names the process as a lease does, and each
further line names a cache entry or a corpus. A process on this host is looked up by its id. One on another host counts
as live while it keeps rewriting its file. File locks are not used, for the reason given in `lease.py`.
"""

import atexit
import collections
import contextlib
import hashlib
import os
import re
import threading
import time
import weakref
from pathlib import Path

from muster.data.cache import files, lease
from muster.data.cache.location import cache_dir
from muster.data.errors import DataError

HEARTBEAT_SECONDS = 30.0
TIMEOUT_SECONDS = 600.0  # long enough for a busy file server, and for clocks that differ by minutes
_BEATS_PER_STAMP = 120  # entries are stamped as used once an hour, so that a long job's data does not look old
_KEY = re.compile(r"[0-9a-f]{32}")
_RECORD = re.compile(r"[0-9a-f]{16}-\d+-[0-9a-f]{8}")


class _Record:
    """This process's file in one cache. Errors are ignored, so that a read-only cache can still be used."""

    def __init__(self, directory: Path) -> None:
        self._holder, self._pid = lease.this_holder(), os.getpid()
        host = _digest(self._holder.split()[0])[:16]
        self._path = directory / f"{host}-{self._pid}-{os.urandom(4).hex()}"
        self._names: dict[Path, str] = {}
        self._holds: collections.Counter[Path] = collections.Counter()
        self._lock = threading.RLock()  # the garbage collector may call `release` at any time
        _remove_ended(f"{host}-*")  # a process that was killed could not remove its file

    def add(self, path: Path) -> None:
        """Count one more hold on a path."""
        with self._lock, contextlib.suppress(OSError):
            self._holds[path] += 1
            if path in self._names:
                return
            name = self._names[path] = name_of(path)
            if self._path.exists():
                with self._path.open("a") as file:
                    file.write(f"{name}\n")
            else:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._rewrite()

    def release(self, path: Path) -> None:
        """Count one hold less on a path, unless this is a forked child, whose parent still holds it."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._holds[path] -= 1
            if not self._holds[path]:
                self._names.pop(path, None)
                self._rewrite()

    def refresh(self, *, stamp_entries: bool) -> None:
        """Show other hosts that this process is alive."""
        with self._lock:
            self._rewrite()  # another host may also have removed the file, while this process was suspended
        for path, name in self._names.copy().items() if stamp_entries else ():
            if name in (path.name, path.parent.name):
                files.touch(path if name == path.name else path.parent)

    def remove(self) -> None:
        """Release everything, which deletes the file."""
        with self._lock:
            self._names.clear()
            self._rewrite()

    def _rewrite(self) -> None:
        with contextlib.suppress(OSError):
            if names := self._names.copy().values():
                with files.atomic_write(self._path) as file:
                    file.write("\n".join([f"{self._holder} 0", *names, ""]).encode())
            else:
                self._path.unlink()


_records: dict[Path, _Record] = {}
# A forked child has no heartbeat thread, and must not remove its parent's file when it exits.
os.register_at_fork(after_in_child=_records.clear)


def hold(path: Path, owner: object = None) -> None:
    """Record that this process uses a cache entry or a corpus's index file, until it exits or `owner` is freed."""
    try:
        directory = _directory()
    except DataError:  # opening a corpus needs no cache
        return
    if directory not in _records:
        if not _records:
            threading.Thread(target=_send_heartbeats, name="muster cache", daemon=True).start()
        _records.setdefault(directory, _Record(directory))
    _records[directory].add(path)
    if owner is not None:
        weakref.finalize(owner, _records[directory].release, path).atexit = False


def name_of(path: Path) -> str:
    """Return the name under which a path is held.

    For a cache entry, or a file in one, that is the entry's key, since hosts may mount the cache in different places.
    """
    real = Path(os.path.realpath(path))
    if _KEY.fullmatch(path.name):
        return path.name
    if _KEY.fullmatch(real.parent.name) and real.parent.parent.name == "corpora":
        return real.parent.name
    return _digest(str(real))


def held() -> set[str]:
    """Return the names of everything that live processes hold."""
    return {name for record in _directory().glob("*") for name in _names_if_live(record) or ()}


def remove_ended() -> None:
    """Delete the files of processes that have ended."""
    _remove_ended("*")


def _remove_ended(pattern: str) -> None:
    with contextlib.suppress(OSError):
        for record in _directory().glob(pattern):
            if _RECORD.fullmatch(record.name) and _names_if_live(record) is None:
                record.unlink(missing_ok=True)


def _names_if_live(record: Path) -> list[str] | None:
    try:
        holder, _, names = record.read_bytes().partition(b"\n")
    except OSError:
        return []
    state = lease.state_of_holder(holder)
    is_live = files.age(record) < TIMEOUT_SECONDS if state == "elsewhere" else state != "dead"
    return names.decode(errors="replace").split() if is_live else None


def _send_heartbeats() -> None:
    beats = 0
    while True:
        time.sleep(HEARTBEAT_SECONDS)
        beats += 1
        for record in list(_records.values()):
            record.refresh(stamp_entries=beats % _BEATS_PER_STAMP == 0)


@atexit.register
def _release() -> None:
    while _records:
        _records.popitem()[1].remove()


def _directory() -> Path:
    return cache_dir() / "in-use"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
