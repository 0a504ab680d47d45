"""The few file operations that saves need. None renames or appends, so they work on bucket mounts and object stores."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from muster import paths
from muster.data.remote import errors, objects

_WAIT_FOR_STORE = 120.0


class StorageFailure(Exception):
    """A file operation has failed. The text says why, and never holds a URL's credentials."""


class Storage:
    """A folder, or a prefix in an object store. Names are relative to it."""

    def __init__(self, location: "str | os.PathLike[str]") -> None:
        self.is_local = not objects.is_url(location)
        if self.is_local:
            self.location = self.name = os.path.abspath(paths.for_output(location, "the checkpoint directory"))
            self._system, self._root = LocalFileSystem(), self.location
        else:
            self.location = os.fspath(location).rstrip("/")
            self.name = errors.redact(self.location)
            self._system, self._root = objects.open_url(self.location)

    def names(self, folder: str = "") -> list[str]:
        """List a folder, which need not exist."""

        def names() -> list[str]:
            self._system.invalidate_cache()
            try:
                return sorted(
                    path.rstrip("/").rpartition("/")[2] for path in self._system.ls(self._path(folder), detail=False)
                )
            except (FileNotFoundError, NotADirectoryError):
                return []

        found: list[str] = self._patiently(names)
        return found

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """Return a file or a range of it, or None if it does not exist. A negative position counts from its end."""

        def read() -> bytes | None:
            try:
                return self._system.cat_file(self._path(name), start=start, end=end)  # type: ignore[no-any-return]
            except (FileNotFoundError, NotADirectoryError):
                return None

        found: bytes | None = self._patiently(read)
        return found

    @contextlib.contextmanager
    def writing(self, name: str, mode: str = "wb") -> Iterator[IO[bytes]]:
        """Open a new file. It is durable once the block has ended."""
        path = self._path(name)
        with self._explained():
            if not self.is_local:
                with self._system.open(path, mode) as file:
                    yield file
                return
            with contextlib.suppress(FileExistsError):  # A file is in the folder's place, which `open` then says.
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, mode) as file:
                yield file
                file.flush()
                _sync(file.fileno())
            for folder in (os.path.dirname(path), self._root):
                descriptor = os.open(folder, os.O_RDONLY)
                with contextlib.suppress(OSError):  # Some network file systems neither support this nor need it.
                    os.fsync(descriptor)
                os.close(descriptor)

    def create(self, name: str, content: bytes) -> bool:
        """Write a small file unless it exists, and return whether it was written."""
        try:
            with self.writing(name, "xb") as file:
                file.write(content)
        except FileExistsError:
            return False
        return True

    def remove(self, name: str) -> None:
        """Remove a file or a folder, as far as that is possible. Another host may be removing it too."""
        with contextlib.suppress(StorageFailure), self._explained():
            self._system.invalidate_cache()
            self._system.rm(self._path(name), recursive=True)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else str(self._root)

    def _patiently(self, function: Any) -> Any:
        with self._explained():
            return function() if self.is_local else errors.patiently(function, self.name, _WAIT_FOR_STORE)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise
        except errors.RemoteError as error:
            raise StorageFailure(error.message.rpartition(f"{self.name}: ")[2]) from None
        except Exception as error:  # Each fsspec backend has its own exceptions, and torch.save wraps the file's.
            raise StorageFailure(errors.diagnose(error)[0] if not self.is_local else _local_reason(error)) from None


def _local_reason(error: BaseException) -> str:
    while not isinstance(error, OSError) and error.__context__:
        error = error.__context__
    return getattr(error, "strerror", None) or str(error).partition("\n")[0]


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # as on some FUSE mounts
            raise
