"""Files, folders and patterns behind a URL, through fsspec."""

import re
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

from muster.data.errors import DataError, need
from muster.data.formats import registry
from muster.data.progress import Progress
from muster.data.sources import downloads, names
from muster.data.sources.downloads import File, Listing
from muster.data.sources.names import Splits

_STALL_SECONDS = 30
# The names under which backends report what changes when a file does.
_STAMPS = ("etag", "content-md5", "digest", "md5hash", "generation", "last-modified", "lastmodified", "last_modified")
_TIMES = ("mtime", "updated", "modify", "created")


def splits(address: str, any_ending: bool) -> Splits:
    remote = _Remote(address, any_ending)
    return downloads.offer(address, any_ending, remote.look, remote.download)


class _Remote:
    def __init__(self, address: str, any_ending: bool) -> None:
        self._address, self._any_ending = address, any_ending
        self._name = downloads.public(address)
        self._web = address.lower().startswith(("http://", "https://"))
        self._pattern = "*" in self._name
        need("fsspec")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        options = _web_options() if self._web else {}
        try:
            system, path = need("fsspec.core").url_to_fs(self._address, **options)
        except (ImportError, ValueError) as error:
            known = isinstance(error, ImportError)
            raise DataError(
                f"cannot open {self._name}: {error if known else 'fsspec does not know this kind of address'}",
                hint=f"{'install that package' if known else 'check the address'}, or {downloads.BY_HAND}",
            ) from None
        system.invalidate_cache()
        return system, path

    @property
    def _root(self) -> str:
        """The folder that listed paths are relative to."""
        return _folder_of(self._opened[1], self._pattern)

    def look(self) -> Listing:
        with downloads.reaching(self._name):
            system, path = downloads.promptly(lambda: self._opened)
            info = downloads.promptly(lambda: system.info(self._root if self._pattern else path))
            if self._pattern:
                found = self._relative(system.glob(path, detail=True))
                grouped = {"train": names.data_files(found, self._name, self._any_ending)}
            elif self._is_folder(info):
                found = self._relative(system.find(self._root, detail=True))
                grouped = names.unnamed_as_train(names.by_split(list(found), self._name, self._any_ending))
            else:
                return {"train": [File(self._name, "", _version(info))]}
            return {split: [self._file(path, found[path]) for path in paths] for split, paths in grouped.items()}

    def _is_folder(self, info: dict[str, Any]) -> bool:
        if info.get("mimetype") != "text/html":
            return bool(info["type"] == "directory")
        if registry.format_of(self._name):
            raise DataError(
                f"{self._name} gives a web page, not the file",
                hint=f"use the address of the raw file, or {downloads.BY_HAND}",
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
            info = downloads.promptly(lambda: self._opened[0].info(self._root + path))
        return File(_folder_of(self._name, self._pattern) + path, path, _version(info))

    def download(self, file: File, target: Path) -> None:
        system, path = self._opened

        def report(size: int | None, value: int, **_: object) -> None:
            if size:
                if not shown:
                    shown.append(Progress("downloading", size))
                shown[0].reach(value)

        shown: list[Progress] = []
        callback = need("fsspec.callbacks").Callback(hooks={"progress": report})
        try:
            with downloads.reaching(file.name):
                system.get_file(self._root + file.path if file.path else path, str(target), callback=callback)
        finally:
            for progress in shown:
                progress.__exit__()


def _folder_of(address: str, pattern: bool) -> str:
    return address[: address.rfind("/", 0, address.index("*")) + 1] if pattern else address.rstrip("/") + "/"


def _web_options() -> dict[str, Any]:
    timeout = need("aiohttp").ClientTimeout(total=None, sock_connect=downloads.ANSWER_SECONDS, sock_read=_STALL_SECONDS)
    # Some servers label a .gz file as gzip-encoded, and it must arrive as it is stored.
    client = {"timeout": timeout, "trust_env": True, "auto_decompress": False}
    return {"client_kwargs": client, "headers": {"Accept-Encoding": "identity"}}


def _version(info: dict[str, Any]) -> str:
    """With nothing to tell one version from the next, no copy can be trusted while the remote answers."""
    known = {key.lower(): value for key, value in info.items() if value is not None}
    stamps = [str(known[key]) for key in ("size", *_STAMPS, *_TIMES) if key in known]
    return " ".join(stamps) or uuid.uuid4().hex
