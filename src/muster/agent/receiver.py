"""Brings this host's copy of shipped files up to date.

It overwrites and deletes only what an earlier shipment put here. Any other file that is in the way is first set aside.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from muster import words
from muster.agent.events import Notice, Wanted
from muster.errors import MusterError
from muster.job.model import Job, Shipment, ShippedFile

_LEDGER = ".muster-sync"  # beside the files, so that it goes when they go


def identity(root: str, paths: Sequence[str] = ()) -> str:
    """What `_is_source` knows it by: the inode and change time of the root, and of its oldest and newest files."""
    stamps = sorted((_stamp(root, path), path) for path in paths if path)
    return json.dumps({path: stamp for stamp, path in [(_stamp(root, ""), ""), *stamps[:1], *stamps[-1:]]})


def _stamp(root: str, relative: str) -> tuple[int, int]:
    status = os.lstat(os.path.join(root, relative)) if relative else os.stat(root)
    return status.st_ctime_ns, status.st_ino


def _is_source(target: str, shipment: Shipment) -> bool:
    """On a shared disk a log may have grown since the listing. On a clone of that disk, the newest file is older."""
    try:
        pairs = [(_stamp(target, path), tuple(then)) for path, then in json.loads(shipment.identity).items()]
    except OSError:
        return False
    return any(now == then for now, then in pairs) and all(now[1] == then[1] and now >= then for now, then in pairs)


def _folders_above(relative: str) -> list[str]:
    """The nearest first."""
    parts = relative.split(os.sep)
    return [os.sep.join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def describe(root: str, relative: str) -> ShippedFile:
    path = os.path.join(root, relative) if relative else root
    if relative and os.path.islink(path):
        return ShippedFile(relative, os.readlink(path))
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
        return ShippedFile(relative, digest.hexdigest()[:32], file.tell(), os.fstat(file.fileno()).st_mode & 0o777)


class Receiver:
    def __init__(
        self,
        job: Job,
        send: Callable[[Wanted | Notice], object],
        on_done: Callable[[str], object],
        on_error: Callable[[MusterError], object],
    ) -> None:
        """`on_done` gets the working folder, which is another if this host cannot have the launcher's."""
        self._send, self._on_done, self._on_error = send, on_done, on_error
        self._folder = job.folder
        self._copies: list[_Copy] = []
        self._due: list[tuple[_Copy, ShippedFile]] = []
        self._file: BinaryIO | None = None
        self._failed = False
        self._guarded(lambda: self._compare(job))

    def take(self, data: bytes) -> None:
        if self._due and not self._failed:
            self._guarded(lambda: self._write(data))

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
            if self._due:
                return
            for copy in self._copies:
                copy.finish(lambda text: self._send(Notice(text)))
        except OSError as error:
            self._failed = True
            if self._file:
                with contextlib.suppress(OSError):
                    os.unlink(self._file.name)
            what = f"cannot receive shipped files: {error.strerror}" + f": {error.filename}" * bool(error.filename)
            self._on_error(MusterError(what, hint="make room there, or leave large files out with .gitignore"))
        else:
            self._on_done(self._folder)

    def _compare(self, job: Job) -> None:
        wanted, number = [], 0
        for shipment in job.shipments:
            target = self._place(shipment, job)
            if shipment.files is None:
                continue
            if not _is_source(target, shipment):
                self._copies.append(copy := _Copy(shipment.files, target))
                copy.prune()
                for index, file in enumerate(shipment.files, number):
                    if copy.needs(file):
                        wanted.append(index)
                        self._due.append((copy, file))
            number += len(shipment.files)
        self._due.reverse()
        if wanted:
            self._send(Wanted(tuple(wanted)))

    def _place(self, shipment: Shipment, job: Job) -> str:
        if shipment.target != job.folder:
            return os.path.normpath(os.path.join(self._folder, os.path.expanduser(shipment.target)))
        with contextlib.suppress(OSError):
            os.makedirs(job.folder, exist_ok=True)
        if not os.path.isdir(job.folder) or not (os.access(job.folder, os.W_OK) or _is_source(job.folder, shipment)):
            self._folder = os.path.expanduser("~/muster-sync") + job.folder
            os.makedirs(self._folder, exist_ok=True)
            self._send(Notice(f"cannot write to {job.folder}, so the job runs in {self._folder}"))
        return self._folder

    def _write(self, data: bytes) -> None:
        copy, file = self._due[-1]
        if self._file is None:
            self._file = open(copy.temporary(file), "wb")  # noqa: SIM115  (it stays open between pieces)
            os.fchmod(self._file.fileno(), file.mode or 0o600)  # before any of a private file is in it
        self._file.write(data)
        if not data:
            self._file.close()
            copy.publish(file, self._file.name)
            self._file = None
            self._due.pop()


class _Copy:
    """One shipment at its place on this host."""

    def __init__(self, files: tuple[ShippedFile, ...], target: str) -> None:
        self._files, self._target = files, target
        single = any(not file.path for file in files)
        folder, name = os.path.split(target) if single else (target, "")
        self._ledger = os.path.join(folder, _LEDGER, f"{name or 'files'}.json")
        self._aside = os.path.join(folder, _LEDGER, time.strftime("replaced-%Y%m%d-%H%M%S"), name)
        self._written: set[str] = set()
        self._set_aside = self._bytes = 0
        try:
            with open(self._ledger) as ledger:
                self._earlier: dict[str, str] = dict(json.load(ledger))
        except (OSError, ValueError, TypeError):
            self._earlier = {}

    def prune(self) -> None:
        """This comes first, since a path may be changing between a file, a link and a folder."""
        needed = {folder for file in self._files for folder in _folders_above(file.path)}
        for path in self._earlier.keys() - {file.path for file in self._files}:
            folders = _folders_above(path)
            present = None if any(os.path.islink(self._path(folder)) for folder in folders) else self._present(path)
            if present and present.digest == self._earlier[path]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path(path))
                with contextlib.suppress(OSError):
                    for folder in folders:
                        if folder not in needed:
                            os.rmdir(self._path(folder))

    def needs(self, file: ShippedFile) -> bool:
        if self._present(file.path) == file:
            return False
        if file.mode is not None:
            return True
        os.symlink(file.digest, temporary := self.temporary(file))
        self.publish(file, temporary)
        return False

    def temporary(self, file: ShippedFile) -> str:
        for above in _folders_above(file.path):
            if os.path.lexists(self._path(above)) and not os.path.isdir(self._path(above)):
                self._keep_aside(above, os.rename)
        folder = os.path.dirname(self._path(file.path))
        os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, f"{_LEDGER}-{os.urandom(6).hex()}")

    def publish(self, file: ShippedFile, temporary: str) -> None:
        """By rename, since hosts that share a disk with each other all do this at once."""
        path = self._path(file.path)
        present = self._present(file.path)
        if present and present.digest not in (file.digest, self._earlier.get(file.path)):
            self._keep_aside(file.path, functools.partial(shutil.copy2, follow_symlinks=False))
        elif file.path and not present and os.path.isdir(path):
            self._keep_aside(file.path, os.rename)
        os.replace(temporary, path)
        self._written.add(file.path)
        self._bytes += file.size

    def finish(self, notify: Callable[[str], object]) -> None:
        current = {file.path: file.digest for file in self._files}
        # Only what was written here is ours to replace or delete later.
        ours = {path: digest for path, digest in current.items() if path in self._earlier or path in self._written}
        if ours != self._earlier:
            os.makedirs(os.path.dirname(self._ledger), exist_ok=True)
            with open(temporary := f"{self._ledger}.{os.urandom(6).hex()}", "w") as ledger:
                json.dump(ours, ledger)
            os.replace(temporary, self._ledger)
        if self._written:
            notify(f"shipped {words.count(len(self._written), 'file')} ({self._bytes:,} bytes) to {self._target}")
        if self._set_aside:
            notify(f"{words.count(self._set_aside, 'file')} that differed there are kept in {self._aside}")

    def _keep_aside(self, relative: str, move: Callable[[str, str], object]) -> None:
        aside = os.path.normpath(os.path.join(self._aside, relative))
        os.makedirs(os.path.dirname(aside), exist_ok=True)
        move(self._path(relative), aside)
        self._set_aside += 1

    def _path(self, relative: str) -> str:
        return os.path.join(self._target, relative) if relative else self._target

    def _present(self, relative: str) -> ShippedFile | None:
        path = self._path(relative)
        try:
            return describe(self._target, relative) if os.path.isfile(path) or os.path.islink(path) else None
        except FileNotFoundError:
            return None
