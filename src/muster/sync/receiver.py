"""Receive the files of `--sync`, and bring this host's copy of them up to date.

Only files that an earlier sync wrote here are overwritten or deleted, and a ledger lists those. Any other file that is
in the way is first moved to a backup folder.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence

from muster import formatting, paths
from muster.errors import MusterError
from muster.job.model import Job
from muster.job.plan import Assignment, Shipment, ShippedFile
from muster.protocol.events import FilesWanted, Notice

_LEDGER = ".muster-sync"  # this folder is beside the files, so that it is deleted along with them

_TEMPORARY_PREFIX = ".muster-sync-"
_ABANDONED_AFTER = 600.0  # seconds; another host that shares this disk may still be writing a newer temporary file


def identity(root: str, relatives: Sequence[str] = ()) -> str:
    """Return a fingerprint by which a host can tell that it sees the source folder itself, through a shared disk.

    It holds the inode and change time of the root, and of the oldest and the newest file.
    """
    stamps = sorted((_stamp(root, path), path) for path in relatives if path)
    return json.dumps({path: stamp for stamp, path in [(_stamp(root, ""), ""), *stamps[:1], *stamps[-1:]]})


def _stamp(root: str, relative: str) -> tuple[int, int]:
    status = os.lstat(os.path.join(root, relative)) if relative else os.stat(root)
    return status.st_ctime_ns, status.st_ino


def _is_source(target: str, shipment: Shipment) -> bool:
    """Return whether `target` is the very folder that is being synced, on a shared disk.

    A log file may have grown since the listing, so a later change time is allowed. On a clone of the disk, the newest
    file is older than listed.
    """
    try:
        pairs = [(_stamp(target, path), tuple(listed)) for path, listed in json.loads(shipment.identity).items()]
    except OSError:
        return False
    return any(now == listed for now, listed in pairs) and all(
        now[1] == listed[1] and now >= listed for now, listed in pairs
    )


def _folders_above(relative: str) -> list[str]:
    """Return the parent folders of a relative path, nearest first."""
    parts = relative.split(os.sep)
    return [os.sep.join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def describe(root: str, relative: str) -> ShippedFile:
    """Return a file's digest, size and mode. For a symbolic link, the digest is its target."""
    path = os.path.join(root, relative) if relative else root
    if relative and os.path.islink(path):
        return ShippedFile(relative, os.readlink(path))
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
        return ShippedFile(relative, digest.hexdigest()[:32], file.tell(), os.fstat(file.fileno()).st_mode & 0o777)


def changed_during_sync(path: str) -> MusterError:
    """Return the error for a file that was modified while it was being sent."""
    hint = "start the job again once nothing is writing that file, or leave it out with .gitignore"
    return MusterError(f"{path} changed while it was being shipped", hint=hint)


class SyncReceiver:
    """Asks the coordinator for the files that differ on this host, and writes them as they arrive.

    `on_done` gets the working directory, which differs from the launcher's if that path cannot be used here.
    """

    def __init__(
        self,
        assignment: Assignment,
        send: Callable[[FilesWanted | Notice], object],
        on_done: Callable[[str], object],
        on_error: Callable[[MusterError], object],
    ) -> None:
        self._send, self._on_done, self._on_error = send, on_done, on_error
        self._folder = assignment.job.folder
        self._copies: list[_LocalCopy] = []
        self._pending: list[tuple[_LocalCopy, ShippedFile]] = []
        self._file: StagedFile | None = None
        self._failed = False
        self._run_step(lambda: self._compare(assignment))

    def add_chunk(self, data: bytes) -> None:
        """Write the next chunk of the current file. An empty chunk ends that file."""
        if self._pending and not self._failed:
            self._run_step(lambda: self._write(data))

    def _run_step(self, step: Callable[[], None]) -> None:
        """Run `step`, and then finish if no file is pending. Any failure goes to `on_error`."""
        try:
            step()
            if self._pending:
                return
            for copy in self._copies:
                copy.finish(lambda text: self._send(Notice(text)))
        except MusterError as error:
            self._fail(error)
        except OSError as error:
            what = f"cannot receive shipped files: {error.strerror}"
            if error.filename:
                what += f": {error.filename}"
            self._fail(MusterError(what, hint="make room there, or leave large files out with .gitignore"))
        else:
            self._on_done(self._folder)

    def _fail(self, error: MusterError) -> None:
        self._failed = True
        if self._file:
            self._file.discard()
        # Record the files that did arrive, or the next sync would mistake them for the user's and back them up.
        for copy in self._copies:
            with contextlib.suppress(OSError):
                copy.record_written()
        self._on_error(error)

    def _compare(self, assignment: Assignment) -> None:
        """Find the files that this host lacks, and ask for them by their positions in the job's list."""
        wanted, number = [], 0
        for shipment in assignment.shipments:
            target = self._target_path(shipment, assignment.job)
            if shipment.files is None:
                continue
            if not _is_source(target, shipment):
                self._copies.append(copy := _LocalCopy(shipment.files, target))
                copy.prune()
                for index, file in enumerate(shipment.files, number):
                    if copy.needs_transfer(file):
                        wanted.append(index)
                        self._pending.append((copy, file))
            number += len(shipment.files)
        self._pending.reverse()
        if wanted:
            self._send(FilesWanted(tuple(wanted)))

    def _target_path(self, shipment: Shipment, job: Job) -> str:
        """Return where a shipment goes.

        If the job's folder cannot be written, a folder under ~/muster-sync replaces it.
        """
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
        copy, file = self._pending[-1]
        if self._file is None:
            self._file = StagedFile(copy.make_folder(file), file.mode or 0o600)
        self._file.write(data)
        if not data:
            if self._file.digest != file.digest:
                raise changed_during_sync(file.path or copy.target)
            copy.publish(file, self._file.publish)
            self._file = None
            self._pending.pop()


class _LocalCopy:
    """This host's copy of one shipment, which is a folder or a single file."""

    def __init__(self, files: tuple[ShippedFile, ...], target: str) -> None:
        self._files, self.target = files, target
        single = any(not file.path for file in files)
        folder, name = os.path.split(target) if single else (target, "")
        self._ledger = os.path.join(folder, _LEDGER, f"{name or 'files'}.json")
        self._backup_folder = os.path.join(folder, _LEDGER, time.strftime("replaced-%Y%m%d-%H%M%S"), name)
        self._written: set[str] = set()
        self._backup_count = self._bytes = 0
        try:
            with open(self._ledger) as ledger:
                self._earlier: dict[str, str] = dict(json.load(ledger))
        except (OSError, ValueError, TypeError):
            self._earlier = {}

    def prune(self) -> None:
        """Delete the unmodified files of an earlier sync that the source no longer has.

        This comes before any writing, because a path may be changing between a file, a link and a folder.
        """
        needed = {folder for file in self._files for folder in _folders_above(file.path)}
        parents = {os.path.dirname(self._path(path)) for path in [*self._earlier, *(file.path for file in self._files)]}
        for parent in (*parents, os.path.dirname(self._ledger)):
            remove_abandoned(parent)
        for path in self._earlier.keys() - {file.path for file in self._files}:
            folders = _folders_above(path)
            present = (
                None if any(os.path.islink(self._path(folder)) for folder in folders) else self._describe_local(path)
            )
            if present and present.digest == self._earlier[path]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path(path))
                with contextlib.suppress(OSError):
                    for folder in folders:
                        if folder not in needed:
                            os.rmdir(self._path(folder))

    def needs_transfer(self, file: ShippedFile) -> bool:
        """Return whether a file's contents must be sent. A symbolic link has none, and is created here and now."""
        if self._describe_local(file.path) == file:
            return False
        if file.mode is not None:
            return True
        temporary = temporary_name(self.make_folder(file))

        def link(path: str) -> None:
            os.symlink(file.digest, temporary)
            os.replace(temporary, path)

        self.publish(file, link)
        return False

    def make_folder(self, file: ShippedFile) -> str:
        """Create and return the folder for a file, after backing up anything else that has a parent's name."""
        for above in _folders_above(file.path):
            if os.path.lexists(self._path(above)) and not os.path.isdir(self._path(above)):
                self._back_up(above, os.rename)
        folder = os.path.dirname(self._path(file.path))
        os.makedirs(folder, exist_ok=True)
        return folder

    def publish(self, file: ShippedFile, put_at: Callable[[str], object]) -> None:
        """Back up what is in the file's place, unless a sync wrote it, and then call `put_at` with the path."""
        path = self._path(file.path)
        present = self._describe_local(file.path)
        if present and present.digest not in (file.digest, self._earlier.get(file.path)):
            self._back_up(file.path, functools.partial(shutil.copy2, follow_symlinks=False))
        elif file.path and not present and os.path.isdir(path):
            self._back_up(file.path, os.rename)
        put_at(path)
        self._written.add(file.path)
        self._bytes += file.size

    def finish(self, notify: Callable[[str], object]) -> None:
        """Write the ledger, and tell the user what changed."""
        current = {file.path: file.digest for file in self._files}
        # Only the files that a sync wrote here may be replaced or deleted later.
        ours = {path: digest for path, digest in current.items() if path in self._earlier or path in self._written}
        self._write_ledger(ours)
        if self._written:
            notify(f"shipped {formatting.count(len(self._written), 'file')} ({self._bytes:,} bytes) to {self.target}")
        if self._backup_count:
            verb = "is" if self._backup_count == 1 else "are"
            files = formatting.count(self._backup_count, "file")
            notify(f"{files} that differed there {verb} kept in {self._backup_folder}")

    def record_written(self) -> None:
        """Add the files written so far to the ledger, after a failure."""
        self._write_ledger(
            self._earlier | {file.path: file.digest for file in self._files if file.path in self._written}
        )

    def _write_ledger(self, ours: dict[str, str]) -> None:
        if ours != self._earlier:
            os.makedirs(folder := os.path.dirname(self._ledger), exist_ok=True)
            ledger = StagedFile(folder, 0o644)
            ledger.write(json.dumps(ours).encode())
            ledger.publish(self._ledger)

    def _back_up(self, relative: str, move: Callable[[str, str], object]) -> None:
        backup = os.path.normpath(os.path.join(self._backup_folder, relative))
        os.makedirs(os.path.dirname(backup), exist_ok=True)
        move(self._path(relative), backup)
        self._backup_count += 1

    def _path(self, relative: str) -> str:
        return os.path.join(self.target, relative) if relative else self.target

    def _describe_local(self, relative: str) -> ShippedFile | None:
        path = self._path(relative)
        try:
            return describe(self.target, relative) if os.path.isfile(path) or os.path.islink(path) else None
        except FileNotFoundError:
            return None


def temporary_name(folder: str) -> str:
    return os.path.join(folder, _TEMPORARY_PREFIX + os.urandom(6).hex())


def remove_abandoned(folder: str) -> None:
    """Delete old temporary files. A kill between naming a file and renaming it leaves one, as older versions did."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            is_ours = re.fullmatch(re.escape(_TEMPORARY_PREFIX) + "[0-9a-f]{12}", entry.name)
            if is_ours and entry.stat(follow_symlinks=False).st_mtime < time.time() - _ABANDONED_AFTER:
                os.unlink(entry.path)


class StagedFile:
    """A file that is being received. It has no name until it is complete, so a killed writer leaves nothing behind."""

    def __init__(self, folder: str, mode: int) -> None:
        self._folder, self._mode = folder, mode
        self._hash = hashlib.sha256()
        try:
            fd = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError:  # NFS and most FUSE mounts do not support O_TMPFILE
            fd = os.open(name := temporary_name(folder), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            os.unlink(name)
        self._file = open(fd, "r+b")  # noqa: SIM115  (it stays open between pieces)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:32]

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)

    def publish(self, path: str) -> None:
        """Put the file at `path` by an atomic rename, because hosts that share a disk all do this at once."""
        name = temporary_name(self._folder)
        try:
            self._file.flush()
            self._name(name)
            os.replace(name, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(name)
            raise
        finally:
            self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _name(self, name: str) -> None:
        fd = self._file.fileno()
        try:
            os.fchmod(fd, self._mode)
            # Python asks the kernel to follow the link only if it is given `src_dir_fd`. The path is absolute, so the
            # value is ignored.
            os.link(f"/proc/self/fd/{fd}", name, src_dir_fd=fd, follow_symlinks=True)
        except OSError:  # a file that has been unlinked cannot be linked again
            self._file.seek(0)
            with open(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as copy:
                os.fchmod(copy.fileno(), self._mode)
                shutil.copyfileobj(self._file, copy, 1 << 20)
