"""Writing a run. No failure to write ever reaches the caller: the job matters more than its record."""

import contextlib
import itertools
import os
import resource
import time
from collections.abc import Callable, Sequence

from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.runs import layout

_RESERVE = 64 << 10  # held in the heartbeat file, and given up so that a verdict fits on a full disk
_LEAVE_FREE = 256 << 20  # logs must not take the space that the job's checkpoints need
_CHECK_EVERY = 256 << 10
_OTHER_FILES = 64  # of the limit on open files, these are left for the rest of the process


def has_room(fd: int) -> bool:
    disk = os.fstatvfs(fd)
    # Some FUSE mounts report no size at all.
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize > _LEAVE_FREE


def dated(name: str) -> str:
    return f"{time.strftime('%m%d-%H%M')}-{layout.safe_name(name)}"


def new_folder(name: str) -> str:
    """The first write reports a folder that could not be made."""
    base = os.path.join(layout.runs_folder(), dated(name))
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


def note_submitted(folder: str, submitted: events.Submitted) -> None:
    replace_file(folder, layout.SUBMITTED, codec.encode(submitted))


def record_verdict(folder: str, verdict: Verdict) -> None:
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
        self._most_open = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OTHER_FILES, 8)
        self._warned = False
        self._logging = True
        self._unchecked = 0
        with contextlib.suppress(OSError):  # a coordinator that was killed left its own
            os.truncate(os.path.join(folder, layout.ALIVE), 0)
        self._append(layout.ALIVE, bytes(_RESERVE))
        if os.path.exists(os.path.join(folder, layout.EVENTS)):
            self._append(layout.EVENTS, b"\n")  # in case the last line was cut short

    def write(self, entry: events.Entry) -> None:
        if isinstance(entry.event, events.Planned):
            self.begin_attempt(entry.event.attempt)
        (self.write_verdict if isinstance(entry.event, Verdict) else self.write_event)(codec.encode(entry))

    def begin_attempt(self, attempt: int) -> None:
        self.attempts = attempt
        self._close([name for name in self._fds if os.path.dirname(name)])  # the logs of the attempt before
        with contextlib.suppress(OSError):
            os.mkdir(os.path.join(self.folder, os.path.dirname(layout.order_file(attempt))))

    def write_event(self, line: bytes) -> bool:
        return self._append(layout.EVENTS, line + b"\n")

    def write_verdict(self, line: bytes) -> bool:
        with contextlib.suppress(OSError):
            os.truncate(os.path.join(self.folder, layout.ALIVE), 0)
        return self.write_event(line)

    def leave(self) -> None:
        """The verdict is written, and nothing of the job is left."""
        self._close(list(self._fds))
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder, layout.ALIVE))

    def write_output(self, output: events.Output) -> None:
        self.write_outputs([output])

    def write_outputs(self, outputs: Sequence[events.Output]) -> None:
        """With one write for each log, since a network disk takes its time over each."""
        pieces: dict[tuple[int, int], list[bytes]] = {}
        for rank, stream, data, _ in outputs:
            pieces.setdefault((rank, stream), []).append(data)
        written = {key for key, parts in pieces.items() if self._write_log(*key, b"".join(parts))}
        order = [layout.PIECE.pack(*each[:2], len(each.data)) for each in outputs if each.data and each[:2] in written]
        if order:
            self._append(layout.order_file(self.attempts), b"".join(order))

    def _write_log(self, rank: int, stream: int, data: bytes) -> bool:
        log = layout.log_file(self.attempts, rank, stream)
        if not data or not self._logging or not self._append(log, data):
            return False
        self._unchecked += len(data)
        if self._unchecked > _CHECK_EVERY:
            self._unchecked = 0
            with contextlib.suppress(OSError):  # the next write reports a disk that has gone
                self._logging = has_room(self._fds[log])
            if not self._logging:
                self._warn(f"no longer keeping logs in {self.folder}: the disk is nearly full; the job goes on")
        return True

    def write_history(self, line: bytes) -> None:
        if self._logging:
            self._append(layout.HISTORY, line + b"\n")

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(os.path.join(self.folder, layout.ALIVE))

    def _close(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.close(self._fds.pop(name))

    def _append(self, name: str, data: bytes) -> bool:
        """All of `data` or none of it."""
        written = 0
        try:
            if name not in self._fds:
                # Ranks write in turn, so closing the oldest would close each log just before it is needed.
                if len(self._fds) >= self._most_open:
                    self._close([next(reversed(self._fds))])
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
