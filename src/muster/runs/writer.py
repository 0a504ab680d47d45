"""Writing a run. No failure to write ever reaches the caller: the job matters more than its record."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable

from muster.agent import codec, events
from muster.runs import layout

_RESERVE = 64 << 10  # held in the heartbeat file, and given up so that a verdict fits on a full disk
_LEAVE_FREE = 256 << 20  # logs must not take the space that the job's checkpoints need
_CHECK_EVERY = 256 << 10
_MOST_OPEN = 512


def has_room(fd: int) -> bool:
    disk = os.fstatvfs(fd)
    return disk.f_bavail * disk.f_frsize > _LEAVE_FREE


def new_folder(name: str) -> str:
    """The first write reports a folder that could not be made."""
    base = os.path.join(layout.runs_folder(), f"{time.strftime('%m%d-%H%M')}-{layout.safe_name(name)}")
    folder = base
    with contextlib.suppress(OSError):
        os.makedirs(layout.runs_folder(), exist_ok=True)
        for number in itertools.count(2):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
                break
            folder = f"{base}+{number}"
        os.close(os.open(os.path.join(folder, layout.CREATED), os.O_CREAT, 0o600))
    return folder


def replace_file(folder: str, name: str, data: bytes) -> None:
    temporary = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(data)
        os.rename(temporary, os.path.join(folder, name))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def note_queued(folder: str, queued: events.Queued) -> None:
    replace_file(folder, layout.QUEUED, codec.encode(queued))


def record_verdict(folder: str, verdict: events.Verdict) -> None:
    """For a run whose coordinator could not."""
    run = RunWriter(folder, lambda _: None, verdict.attempts)
    run.write(events.Entry(time.time(), None, verdict))
    run.leave()


class RunWriter:
    def __init__(self, folder: str, warn: Callable[[str], None], attempts: int = 0) -> None:
        """Takes up the run in `folder`, which has had so many attempts. A later coordinator can reopen one this way."""
        self.name = os.path.basename(folder)
        self.attempts = attempts
        self.folder, self._warn = folder, warn
        self._fds: dict[str, int] = {}
        self._warned = False
        self._logging = True
        self._unchecked = 0
        with contextlib.suppress(OSError):  # a coordinator that was killed left its own
            os.truncate(os.path.join(folder, layout.ALIVE), 0)
        self._append(layout.ALIVE, bytes(_RESERVE))
        if os.path.exists(os.path.join(folder, layout.EVENTS)):
            self._append(layout.EVENTS, b"\n")  # in case the last line was cut short

    def write(self, entry: events.Entry) -> None:
        event = entry.event
        if isinstance(event, events.Planned):
            self.attempts = event.attempt
            self._close([name for name in self._fds if os.path.dirname(name)])  # the logs of the attempt before
            with contextlib.suppress(OSError):
                os.mkdir(os.path.join(self.folder, os.path.dirname(layout.order_file(event.attempt))))
        if isinstance(event, events.Verdict):
            with contextlib.suppress(OSError):
                os.truncate(os.path.join(self.folder, layout.ALIVE), 0)
        self._append(layout.EVENTS, codec.encode(entry) + b"\n")

    def leave(self) -> None:
        """The verdict is written, and nothing of the job is left."""
        self._close(list(self._fds))
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder, layout.ALIVE))

    def write_output(self, output: events.Output) -> None:
        rank, stream, data, _ = output
        log = layout.log_file(self.attempts, rank, stream)
        if not data or not self._logging or not self._append(log, data):
            return
        self._unchecked += len(data)
        if self._unchecked > _CHECK_EVERY:
            self._unchecked = 0
            if not has_room(self._fds[log]):
                self._logging = False
                self._warn(f"no longer keeping logs in {self.folder}: the disk is nearly full; the job goes on")
        self._append(layout.order_file(self.attempts), layout.PIECE.pack(rank, stream, len(data)))

    def write_history(self, line: bytes) -> None:
        if self._logging:
            self._append(layout.HISTORY, line + b"\n")

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(os.path.join(self.folder, layout.ALIVE))

    def scratch_file(self) -> int:
        """A file with no name, on the run's disk if that can be written."""
        import tempfile

        with tempfile.TemporaryFile(dir=self.folder if os.access(self.folder, os.W_OK) else None) as file:
            return os.dup(file.fileno())

    def _close(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.close(self._fds.pop(name))

    def _append(self, name: str, data: bytes) -> bool:
        """All of `data` or none of it."""
        written = 0
        try:
            if name not in self._fds:
                if len(self._fds) >= _MOST_OPEN:
                    os.close(self._fds.pop(next(iter(self._fds))))
                path = os.path.join(self.folder, name)
                self._fds[name] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            while written < len(data):
                written += os.write(self._fds[name], data[written:])
        except OSError as error:
            if written:
                with contextlib.suppress(OSError):
                    os.ftruncate(self._fds[name], os.fstat(self._fds[name]).st_size - written)
            if not self._warned:
                self._warned = True
                self._warn(f"cannot write the run in {self.folder}: {error.strerror}; the job goes on")
            return False
        return True
