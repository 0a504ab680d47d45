"""Writes a run.

A failure to write is a warning and never an exception, because the job matters more than its record.
"""

import contextlib
import itertools
import os
import resource
import time
from collections.abc import Callable, Sequence

from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.runs import layout

_RESERVE = 64 << 10  # The heartbeat file holds this much space, and frees it so that the verdict fits on a full disk.
_LEAVE_FREE = 256 << 20  # Logs must not take the space that the job's checkpoints need.
_CHECK_EVERY = 256 << 10
_OTHER_FILES = 64  # This much of the limit on open files is left for the rest of the process.


def has_room(fd: int) -> bool:
    """Return whether the disk of an open file has enough free space for more logs."""
    disk = os.fstatvfs(fd)
    # Some FUSE mounts report no size at all.
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize > _LEAVE_FREE


def dated(name: str) -> str:
    """Return a run's name with the date and time in front, as in "1225-1041-train"."""
    return f"{time.strftime('%m%d-%H%M')}-{layout.safe_name(name)}"


def new_folder(name: str) -> str:
    """Make a directory for a new run, and return its path. If that fails, the first write reports it."""
    base = os.path.join(layout.runs_folder(), dated(name))
    folder = base
    with contextlib.suppress(OSError):
        os.makedirs(layout.runs_folder(), exist_ok=True)
        for number in itertools.count(2):
            with contextlib.suppress(FileExistsError):
                make_folder(folder)
                break
            folder = f"{base}+{number}"
    return folder


def make_folder(folder: str) -> None:
    """Make the directory of a new run at this path, which must not exist."""
    os.mkdir(folder, 0o700)
    os.close(os.open(os.path.join(folder, layout.CREATED), os.O_CREAT, 0o600))


def replace_file(folder: str, name: str, data: bytes) -> None:
    """Replace a file atomically, ignoring errors."""
    temporary = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(data)
        os.rename(temporary, os.path.join(folder, name))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def note_submitted(folder: str, submitted: events.Submitted) -> None:
    """Record which scheduler holds the run's job."""
    replace_file(folder, layout.SUBMITTED, codec.encode(submitted))


def record_verdict(folder: str, verdict: Verdict) -> None:
    """Add the verdict to a run whose coordinator could not write one."""
    run = RunWriter(folder, lambda _: None, verdict.attempts)
    run.write(events.Entry(time.time(), None, verdict))
    run.leave()


class RunWriter:
    """Appends to the run in `folder`, which has had `attempts` attempts. A later coordinator can reopen a run so."""

    def __init__(self, folder: str, warn: Callable[[str], None], attempts: int = 0) -> None:
        self.name = os.path.basename(folder)
        self.attempts = attempts
        self.folder, self._warn = folder, warn
        self._fds: dict[str, int] = {}
        self._most_open = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OTHER_FILES, 8)
        self._warned = False
        self._logging = True
        self._unchecked = 0
        with contextlib.suppress(OSError):  # A coordinator that was killed has left its reserve there.
            os.truncate(os.path.join(folder, layout.ALIVE), 0)
        self._append(layout.ALIVE, bytes(_RESERVE))
        if os.path.exists(os.path.join(folder, layout.EVENTS)):
            self._append(layout.EVENTS, b"\n")  # The last line may have been cut short.

    def write(self, entry: events.Entry) -> None:
        """Append an entry to the event log."""
        if isinstance(entry.event, events.Planned):
            self.begin_attempt(entry.event.attempt)
        (self.write_verdict if isinstance(entry.event, Verdict) else self.write_event)(codec.encode(entry))

    def begin_attempt(self, attempt: int) -> None:
        """Close the last attempt's logs, and make the directory for the next."""
        self.attempts = attempt
        self._close([name for name in self._fds if os.path.dirname(name)])
        with contextlib.suppress(OSError):
            os.mkdir(os.path.join(self.folder, os.path.dirname(layout.order_file(attempt))))

    def write_event(self, line: bytes) -> bool:
        """Append an encoded entry, and return whether it was written."""
        return self._append(layout.EVENTS, line + b"\n")

    def write_verdict(self, line: bytes) -> bool:
        """Free the reserved space, append the encoded verdict, and return whether it was written."""
        with contextlib.suppress(OSError):
            os.truncate(os.path.join(self.folder, layout.ALIVE), 0)
        return self.write_event(line)

    def leave(self) -> None:
        """Close the files and remove the heartbeat file, which tells readers that nothing of the job is left."""
        self._close(list(self._fds))
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder, layout.ALIVE))

    def write_output(self, output: events.Output) -> None:
        """Append one rank's output to its log."""
        self.write_outputs([output])

    def write_outputs(self, outputs: Sequence[events.Output]) -> None:
        """Append output with one write for each log, because each write to a network disk is slow."""
        by_log: dict[tuple[int, int], list[bytes]] = {}
        for output in outputs:
            by_log.setdefault((output.rank, output.stream), []).append(output.data)
        written = {log for log, parts in by_log.items() if self._write_log(*log, b"".join(parts))}
        order = [
            layout.ORDER_RECORD.pack(output.rank, output.stream, len(output.data))
            for output in outputs
            if output.data and (output.rank, output.stream) in written
        ]
        if order:
            self._append(layout.order_file(self.attempts), b"".join(order))

    def _write_log(self, rank: int, stream: int, data: bytes) -> bool:
        log = layout.log_file(self.attempts, rank, stream)
        if not data or not self._logging or not self._append(log, data):
            return False
        self._unchecked += len(data)
        if self._unchecked > _CHECK_EVERY:
            self._unchecked = 0
            with contextlib.suppress(OSError):  # If the disk has gone, the next write reports that.
                self._logging = has_room(self._fds[log])
            if not self._logging:
                self._warn(f"no longer keeping logs in {self.folder}: the disk is nearly full; the job goes on")
        return True

    def write_history(self, line: bytes) -> None:
        """Append an encoded point to the history of measurements."""
        if self._logging:
            self._append(layout.HISTORY, line + b"\n")

    def beat(self) -> None:
        """Touch the heartbeat file, which shows other hosts that the coordinator is alive."""
        with contextlib.suppress(OSError):
            os.utime(os.path.join(self.folder, layout.ALIVE))

    def _close(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.close(self._fds.pop(name))

    def _append(self, name: str, data: bytes) -> bool:
        """Append all of `data` or none of it, and return whether it was written."""
        written = 0
        try:
            if name not in self._fds:
                # The newest is closed. Ranks write in turn, so the oldest is the one that is needed next.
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
