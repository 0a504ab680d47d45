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

from muster import formatting, paths
from muster.agent import sync_staging
from muster.errors import MusterError
from muster.job.model import Job, Shipment, ShippedFile
from muster.protocol.events import FilesWanted, Notice

_LEDGER = ".muster-sync"  # beside the files, so that it goes when they go


def identity(root: str, relatives: Sequence[str] = ()) -> str:
    """What `_is_source` knows it by: the inode and change time of the root, and of its oldest and newest files."""
    stamps = sorted((_stamp(root, path), path) for path in relatives if path)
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


def changed_on_the_way(path: str) -> MusterError:
    hint = "start the job again once nothing is writing that file, or leave it out with .gitignore"
    return MusterError(f"{path} changed while it was being shipped", hint=hint)


class Receiver:
    def __init__(
        self,
        job: Job,
        send: Callable[[FilesWanted | Notice], object],
        on_done: Callable[[str], object],
        on_error: Callable[[MusterError], object],
    ) -> None:
        """`on_done` gets the working folder, which is another if this host cannot have the launcher's."""
        self._send, self._on_done, self._on_error = send, on_done, on_error
        self._folder = job.folder
        self._copies: list[_Copy] = []
        self._due: list[tuple[_Copy, ShippedFile]] = []
        self._file: sync_staging.StagedFile | None = None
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
        except MusterError as error:
            self._fail(error)
        except OSError as error:
            what = f"cannot receive shipped files: {error.strerror}" + f": {error.filename}" * bool(error.filename)
            self._fail(MusterError(what, hint="make room there, or leave large files out with .gitignore"))
        else:
            self._on_done(self._folder)

    def _fail(self, error: MusterError) -> None:
        self._failed = True
        if self._file:
            self._file.discard()
        # The files that did arrive are to be known as shipped, or the next shipment would keep them aside.
        for copy in self._copies:
            with contextlib.suppress(OSError):
                copy.note_written()
        self._on_error(error)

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
            self._send(FilesWanted(tuple(wanted)))

    def _place(self, shipment: Shipment, job: Job) -> str:
        if shipment.target != job.folder:
            return os.path.normpath(os.path.join(self._folder, paths.in_home(shipment.target)))
        with contextlib.suppress(OSError):
            os.makedirs(job.folder, exist_ok=True)
        if not os.path.isdir(job.folder) or not (os.access(job.folder, os.W_OK) or _is_source(job.folder, shipment)):
            self._folder = paths.in_home("~/muster-sync") + job.folder
            os.makedirs(self._folder, exist_ok=True)
            self._send(Notice(f"cannot write to {job.folder}, so the job runs in {self._folder}"))
        return self._folder

    def _write(self, data: bytes) -> None:
        copy, file = self._due[-1]
        if self._file is None:
            self._file = sync_staging.StagedFile(copy.make_folder(file), file.mode or 0o600)
        self._file.write(data)
        if not data:
            if self._file.digest != file.digest:
                raise changed_on_the_way(file.path or copy.target)
            copy.publish(file, self._file.publish)
            self._file = None
            self._due.pop()


class _Copy:
    """One shipment at its place on this host."""

    def __init__(self, files: tuple[ShippedFile, ...], target: str) -> None:
        self._files, self.target = files, target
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
        holders = {os.path.dirname(self._path(path)) for path in [*self._earlier, *(file.path for file in self._files)]}
        for holder in (*holders, os.path.dirname(self._ledger)):
            sync_staging.remove_abandoned(holder)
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
        temporary = sync_staging.temporary_name(self.make_folder(file))

        def link(path: str) -> None:
            os.symlink(file.digest, temporary)
            os.replace(temporary, path)

        self.publish(file, link)
        return False

    def make_folder(self, file: ShippedFile) -> str:
        for above in _folders_above(file.path):
            if os.path.lexists(self._path(above)) and not os.path.isdir(self._path(above)):
                self._keep_aside(above, os.rename)
        folder = os.path.dirname(self._path(file.path))
        os.makedirs(folder, exist_ok=True)
        return folder

    def publish(self, file: ShippedFile, put_at: Callable[[str], object]) -> None:
        path = self._path(file.path)
        present = self._present(file.path)
        if present and present.digest not in (file.digest, self._earlier.get(file.path)):
            self._keep_aside(file.path, functools.partial(shutil.copy2, follow_symlinks=False))
        elif file.path and not present and os.path.isdir(path):
            self._keep_aside(file.path, os.rename)
        put_at(path)
        self._written.add(file.path)
        self._bytes += file.size

    def finish(self, notify: Callable[[str], object]) -> None:
        current = {file.path: file.digest for file in self._files}
        # Only what was written here is ours to replace or delete later.
        ours = {path: digest for path, digest in current.items() if path in self._earlier or path in self._written}
        self._write_ledger(ours)
        if self._written:
            notify(f"shipped {formatting.count(len(self._written), 'file')} ({self._bytes:,} bytes) to {self.target}")
        if self._set_aside:
            verb = "is" if self._set_aside == 1 else "are"
            notify(f"{formatting.count(self._set_aside, 'file')} that differed there {verb} kept in {self._aside}")

    def note_written(self) -> None:
        self._write_ledger(
            self._earlier | {file.path: file.digest for file in self._files if file.path in self._written}
        )

    def _write_ledger(self, ours: dict[str, str]) -> None:
        if ours != self._earlier:
            os.makedirs(folder := os.path.dirname(self._ledger), exist_ok=True)
            ledger = sync_staging.StagedFile(folder, 0o644)
            ledger.write(json.dumps(ours).encode())
            ledger.publish(self._ledger)

    def _keep_aside(self, relative: str, move: Callable[[str, str], object]) -> None:
        aside = os.path.normpath(os.path.join(self._aside, relative))
        os.makedirs(os.path.dirname(aside), exist_ok=True)
        move(self._path(relative), aside)
        self._set_aside += 1

    def _path(self, relative: str) -> str:
        return os.path.join(self.target, relative) if relative else self.target

    def _present(self, relative: str) -> ShippedFile | None:
        path = self._path(relative)
        try:
            return describe(self.target, relative) if os.path.isfile(path) or os.path.islink(path) else None
        except FileNotFoundError:
            return None
