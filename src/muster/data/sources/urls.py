"""List and download the files, directories and patterns behind a URL, through fsspec."""

import re
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

from muster.data.errors import DataError, require
from muster.data.formats import registry
from muster.data.progress import Progress
from muster.data.sources import downloads, names
from muster.data.sources.downloads import File, Listing
from muster.data.sources.names import Splits

_STALL_SECONDS = 30
# The keys of fsspec's file info whose values change when the file does. Each backend uses its own.
_VERSION_KEYS = (
    "etag",
    "content-md5",
    "digest",
    "md5hash",
    "generation",
    "last-modified",
    "lastmodified",
    "last_modified",
)
_TIME_KEYS = ("mtime", "updated", "modify", "created")


def splits(address: str, any_extension: bool) -> Splits:
    """Return the files at a URL, by split."""
    remote = _Remote(address, any_extension)
    return downloads.list_or_use_cached(address, any_extension, remote.list_files, remote.download)


class _Remote:
    """A URL, and the fsspec file system that serves it."""

    def __init__(self, address: str, any_extension: bool) -> None:
        self._address, self._any_extension = address, any_extension
        self._name = downloads.redact(address)
        self._web = address.lower().startswith(("http://", "https://"))
        self._pattern = "*" in self._name
        require("fsspec")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        options = _web_options() if self._web else {}
        try:
            system, path = require("fsspec.core").url_to_fs(self._address, **options)
        except (ImportError, ValueError) as error:
            known = isinstance(error, ImportError)
            raise DataError(
                f"cannot open {self._name}: {error if known else 'fsspec does not know this kind of URL'}",
                hint=f"{'install that package' if known else 'check the URL'}, or {downloads.MANUAL_DOWNLOAD_HINT}",
            ) from None
        system.invalidate_cache()
        return system, path

    @property
    def _root(self) -> str:
        """The directory that listed paths are relative to."""
        return _directory_of(self._opened[1], self._pattern)

    def list_files(self) -> Listing:
        """List the data files at the URL, by split."""
        with downloads.remote_errors(self._name):
            system, path = downloads.call_with_timeout(lambda: self._opened)
            info = downloads.call_with_timeout(lambda: system.info(self._root if self._pattern else path))
            if self._pattern:
                found = self._relative(system.glob(path, detail=True))
                grouped = {"train": names.data_files(found, self._name, self._any_extension)}
            elif self._is_directory(info):
                found = self._relative(system.find(self._root, detail=True))
                grouped = names.unnamed_as_train(names.by_split(list(found), self._name, self._any_extension))
            else:
                return {"train": [File(self._name, "", _version(info))]}
            return {split: [self._file(path, found[path]) for path in paths] for split, paths in grouped.items()}

    def _is_directory(self, info: dict[str, Any]) -> bool:
        if info.get("mimetype") != "text/html":
            return bool(info["type"] == "directory")
        if registry.format_of(self._name):
            raise DataError(
                f"{self._name} gives a web page, not the file",
                hint=f"use the URL of the raw file, or {downloads.MANUAL_DOWNLOAD_HINT}",
            )
        return True

    def _relative(self, found: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        root = self._root.lstrip("/")
        inside = {path.lstrip("/").removeprefix(root): info for path, info in found.items() if info["type"] == "file"}
        # An index page also links to itself, sorted in other ways.
        return {
            path: info
            for path, info in inside.items()
            if not any(map(names.is_hidden, path.split("/"))) and not (self._web and re.search("[?#]|://", path))
        }

    def _file(self, path: str, info: dict[str, Any]) -> File:
        if self._web:  # an index page gives only names
            info = downloads.call_with_timeout(lambda: self._opened[0].info(self._root + path))
        return File(_directory_of(self._name, self._pattern) + path, path, _version(info))

    def download(self, file: File, target: Path) -> None:
        """Download one file, showing its progress."""
        system, path = self._opened

        with Progress("downloading", 0) as progress, downloads.remote_errors(file.name):

            def report(size: int | None, value: int, **_: object) -> None:
                if size:
                    progress.total = size
                    progress.reach(value)

            callback = require("fsspec.callbacks").Callback(hooks={"progress": report})
            system.get_file(self._root + file.path if file.path else path, str(target), callback=callback)


def _directory_of(address: str, pattern: bool) -> str:
    return address[: address.rfind("/", 0, address.index("*")) + 1] if pattern else address.rstrip("/") + "/"


def _web_options() -> dict[str, Any]:
    timeout = require("aiohttp").ClientTimeout(
        total=None, sock_connect=downloads.TIMEOUT_SECONDS, sock_read=_STALL_SECONDS
    )
    # Some servers label a .gz file as gzip-encoded, and it must arrive as it is stored.
    client = {"timeout": timeout, "trust_env": True, "auto_decompress": False}
    return {"client_kwargs": client, "headers": {"Accept-Encoding": "identity"}}


def _version(info: dict[str, Any]) -> str:
    """Return a string that changes when a remote file does.

    If the server reports nothing of the kind, the string is random, so that no cached copy is trusted.
    """
    known = {key.lower(): value for key, value in info.items() if value is not None}
    values = [str(known[key]) for key in ("size", *_VERSION_KEYS, *_TIME_KEYS) if key in known]
    return " ".join(values) or uuid.uuid4().hex
