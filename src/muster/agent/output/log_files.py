"""The log files and folders that torchrun and deepspeed would have made on this host."""

import os
import time
from collections.abc import Callable

from muster.errors import UsageError
from muster.job.model import Job
from muster.job.ranks import Route

_MAX_FILTERED_LINE = 1 << 20


class LogFolders:
    """The folders for `--log-dir`, `--redirects` and `--tee`, laid out as torchrun lays them out."""

    def __init__(self, job: Job, run_id: str, scratch: str, notify: Callable[[str], None]) -> None:
        self.stamp = time.strftime("%Y%m%d%H%M%S")
        self._root: str | None = None
        logs = job.logs
        for folder in {logs.folder, logs.each_rank_folder} - {None, os.devnull}:
            try:
                os.makedirs(str(folder), exist_ok=True)
            except OSError as error:
                raise UsageError(
                    f"cannot make the log folder {folder}: {error.strerror}",
                    hint="choose a folder that you can write to",
                ) from None
        if not job.conventions.torchrun_variables or logs.folder == os.devnull:
            return
        name = f"{run_id.replace('/', '_')}_{os.urandom(4).hex()}"
        if logs.folder:
            self._root = os.path.join(logs.folder, name)
        elif logs.redirects.used or logs.tee.used:
            self._root = os.path.join(os.path.dirname(scratch), f"torchelastic_{name}")
            notify(f"redirected output goes to {self._root}")
        else:
            self._root = scratch

    def make(self, restarts: int, ranks: int) -> str | None:
        """Create and return one attempt's folder, with a folder inside for each local rank.

        Return None if there is none.
        """
        if self._root is None:
            return None
        folder = os.path.join(self._root, f"attempt_{restarts}")
        try:
            os.makedirs(self._root, mode=0o700, exist_ok=True)
            for local_rank in range(ranks):
                os.makedirs(os.path.join(folder, str(local_rank)), exist_ok=True)
        except OSError:
            return None  # a full disk is no reason to refuse a job
        return folder


class RoutedFiles:
    """Copies one stream to the files that its route names."""

    def __init__(self, route: Route, notify: Callable[[str], None]) -> None:
        self._route = route
        self._notify = notify
        self._fds: dict[str, int] = {}
        self._warned = False
        self._open_line = b""
        for path in (route.file, route.filtered_file):
            self._append(path, b"")

    def write(self, data: bytes) -> None:
        """Append to the log file, and append the lines that match a filter to the filtered file."""
        self._append(self._route.file, data)
        if self._route.filtered_file:
            *lines, rest = (self._open_line + data).split(b"\n")
            self._open_line = rest[-_MAX_FILTERED_LINE:]
            prefix, filters = os.fsencode(self._route.prefix), [os.fsencode(text) for text in self._route.filters]
            kept = (prefix + line + b"\n" for line in lines if any(text in line for text in filters))
            self._append(self._route.filtered_file, b"".join(kept))

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def _append(self, path: str | None, data: bytes) -> None:
        if path is None:
            return
        try:
            if path not in self._fds:
                self._fds[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.write(self._fds[path], data)
        except OSError as error:
            if not self._warned:
                self._warned = True
                self._notify(f"cannot write {path}: {error.strerror}; the job goes on")
