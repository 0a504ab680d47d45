"""Who does a piece of work, among processes that share nothing but a folder.

A lease only saves effort. Whatever is made under one is published by rename, and is the same whoever makes it, so two
holders at once do no harm. That is why no file lock is used: on network file systems they may fail, or do nothing.

The holder is whoever created the highest of `NAME.0`, `NAME.1`, ... To take over is to create the next, which only one
process can do. A holder on this host is dead when its process is. Any other is dead when its file has stopped changing
for a while by the watcher's own clock, so hosts need not agree on the time.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

BEAT = 0.5
SILENCE = 5.0


class Lease:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = (b"", time.monotonic())

    def is_held(self) -> bool:
        return self._next() is None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[bool]:
        """Holds the lease for the block if it is free, and says whether it was."""
        number = self._next()
        fd = None if number is None else self._create(number)
        if number is None or fd is None:
            yield False
            return
        finished = threading.Event()
        heart = threading.Thread(target=_beat, args=(fd, finished), name="muster lease", daemon=True)
        heart.start()
        try:
            yield True
        finally:
            finished.set()
            heart.join()
            os.close(fd)
            if not self._file(number + 1).exists():
                for earlier in range(number, -1, -1):
                    self._file(earlier).unlink(missing_ok=True)

    def see_to(self, done: Callable[[], bool], work: Callable[[], None], waiting: Callable[[], None]) -> None:
        """Returns once `done`, having done the work if nobody else is at it. `waiting` is called after a while."""
        started, pause, told = time.monotonic(), 0.005, False
        while not done():
            with self.attempt() as held:
                if held:
                    return None if done() else work()
            if not told and time.monotonic() - started > 10:
                told = True
                waiting()
            time.sleep(pause := min(pause * 1.5, 0.2))
        return None

    def _file(self, number: int) -> Path:
        return self._path.with_name(f"{self._path.name}.{number}")

    def _create(self, number: int) -> int | None:
        with contextlib.suppress(FileExistsError):  # made and cleared away just now, or a file, as `open` will say
            self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return os.open(self._file(number), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return None
        except FileNotFoundError:
            if any(folder.is_symlink() and not folder.exists() for folder in self._path.parents):
                raise
            return None  # the work has just been finished, and its folder cleared away

    def _next(self) -> int | None:
        """The number to create, unless the present holder lives."""
        number, content = 0, b""
        with contextlib.suppress(FileNotFoundError):
            while True:
                content = self._file(number).read_bytes()
                number += 1
        return None if number and self._lives(content, number) else number

    def _lives(self, content: bytes, number: int) -> bool:
        if (state := _state_of_holder(content)) in ("dead", "running"):
            return state == "running"
        if (mark := b"%d %b" % (number, content)) != self._seen[0]:
            self._seen = (mark, time.monotonic())
        return time.monotonic() - self._seen[1] < SILENCE


def in_use(file: Path) -> bool:
    """For one who cannot stay to watch, and so has to trust the clocks."""
    try:
        state = _state_of_holder(file.read_bytes())
        return time.time() - file.stat().st_mtime < 12 * SILENCE if state == "elsewhere" else state != "dead"
    except OSError:
        return False


def _state_of_holder(content: bytes) -> Literal["dead", "running", "stopped", "elsewhere"]:
    fields = content.decode(errors="replace").split()
    if len(fields) != 4 or fields[0] != _host():
        return "elsewhere"
    state, born = _process(fields[1])
    if state in "ZX" or born != fields[2]:
        return "dead"
    return "stopped" if state in "Tt" else "running"


def _beat(fd: int, finished: threading.Event) -> None:
    holder = f"{_host()} {os.getpid()} {_process('self')[1]}"
    beats = 0
    while True:
        with contextlib.suppress(OSError):
            os.pwrite(fd, f"{holder} {beats}\n".encode(), 0)
            if beats:
                os.fsync(fd)  # or a network file system may keep it from other hosts
        if finished.wait(BEAT):
            return
        beats += 1


def _host() -> str:
    """Equal for two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.geteuid()}"
    except OSError:
        return os.urandom(8).hex()


def _process(pid: str) -> tuple[str, str]:
    """Its state, and when it started."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    except (OSError, IndexError):
        return "X", "0"
