"""List and download the files, directories and patterns behind a URL, through fsspec."""

import re
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

from muster.data.errors import DataError, require
from muster.data.formats import registry
from muster.data.remote import errors, objects, transfer
from muster.data.sources import downloads, names
from muster.data.sources.downloads import File, Listing
from muster.data.sources.names import Splits


def splits(address: str, any_extension: bool) -> Splits:
    """Return the files at a URL, by split."""
    remote = _Remote(address, any_extension)
    return downloads.list_or_use_cached(address, any_extension, remote.list_files, remote.download)


class _Remote:
    """A URL, and the fsspec file system that serves it."""

    def __init__(self, address: str, any_extension: bool) -> None:
        self._address, self._any_extension = address, any_extension
        self._name = errors.redact(address)
        self._web = objects.is_web(address)
        self._pattern = "*" in self._name
        require("fsspec")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        return objects.open_url(self._address)

    @property
    def _root(self) -> str:
        """The directory that listed paths are relative to."""
        return _directory_of(self._opened[1], self._pattern)

    def list_files(self) -> Listing:
        """List the data files at the URL, by split."""
        with errors.remote_errors(self._name):
            system, path = errors.call_with_timeout(lambda: self._opened)
            info = errors.call_with_timeout(lambda: system.info(self._root if self._pattern else path))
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
                hint=f"use the URL of the raw file, or {errors.MANUAL_DOWNLOAD_HINT}",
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
            info = errors.call_with_timeout(lambda: self._opened[0].info(self._root + path))
        return File(_directory_of(self._name, self._pattern) + path, path, _version(info))

    def download(self, file: File, target: Path) -> None:
        """Download one file."""
        system, path = self._opened
        transfer.download(system, self._root + file.path if file.path else path, file.name, target)


def _directory_of(address: str, pattern: bool) -> str:
    return address[: address.rfind("/", 0, address.index("*")) + 1] if pattern else address.rstrip("/") + "/"


def _version(info: dict[str, Any]) -> str:
    """If the server says nothing of a file's version, this is random, so that no cached copy is trusted."""
    return objects.version_of(info) or uuid.uuid4().hex
