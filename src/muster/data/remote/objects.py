"""Opening a URL with fsspec, and reading parts of the file there."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Any

from muster.data.errors import DataError, require
from muster.data.remote import errors

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://")
_STALL_SECONDS = 30
_CONNECTIONS = 64
_SILENCE_NOTICE = 15.0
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
    "mtime",
    "updated",
    "modify",
    "created",
)


def is_url(location: "str | os.PathLike[str]") -> bool:
    """Return whether a location names a file through a protocol such as s3:// or https://."""
    return bool(_URL.match(os.fspath(location)))


def is_web(address: str) -> bool:
    """Return whether a URL is that of a plain web server."""
    return address.lower().startswith(("http://", "https://"))


def open_url(address: str) -> tuple[Any, str]:
    """Return the fsspec file system that serves a URL, and the path in it."""
    require("fsspec")
    try:
        system, path = require("fsspec.core").url_to_fs(address, **_options(address))
    except (ImportError, ValueError) as error:
        known = isinstance(error, ImportError)
        raise DataError(
            f"cannot open {errors.redact(address)}: {error if known else 'fsspec does not know this kind of URL'}",
            hint=f"{'install that package' if known else 'check the URL'}, or {errors.MANUAL_DOWNLOAD_HINT}",
        ) from None
    system.invalidate_cache()
    return system, path


def _options(address: str) -> dict[str, Any]:
    if is_web(address):
        timeouts = {"total": None, "sock_connect": errors.TIMEOUT_SECONDS, "sock_read": _STALL_SECONDS}
        # Some servers label a .gz file as gzip-encoded, and it must arrive as it is stored.
        client = {"timeout": require("aiohttp").ClientTimeout(**timeouts), "trust_env": True, "auto_decompress": False}
        return {"client_kwargs": client, "headers": {"Accept-Encoding": "identity"}}
    if address.startswith(("s3://", "s3a://")):  # By default there are only ten connections.
        own = require("fsspec.config").conf.get("s3", {}).get("config_kwargs", {})
        return {"config_kwargs": {"max_pool_connections": _CONNECTIONS} | own}
    return {}


def callback(hooks: dict[str, Any]) -> Any:
    """Return fsspec's object for reporting a transfer's progress."""
    return require("fsspec.callbacks").Callback(hooks=hooks)


def version_of(info: dict[str, Any]) -> str:
    """Return a string that changes when a remote file does, or "" if the server reports no more than the size."""
    known = {key.lower(): value for key, value in info.items() if value is not None}
    values = [str(known[key]) for key in ("size", *_VERSION_KEYS) if key in known]
    return " ".join(values) if known.keys() & _VERSION_KEYS else ""


class RemoteFile:
    """One version of a remote file. Its methods raise the backend's own errors, for `errors.patiently` to judge."""

    def __init__(self, system: Any, path: str, name: str) -> None:
        self.system, self.path, self.name = system, path, name
        info = errors.call_with_timeout(self._info)
        self.size: int | None = info.get("size")
        self.version = version_of(info)

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Read several parts, all at once if the backend can."""
        starts, stops = map(list, zip(*ranges, strict=True))
        # A backend may spend minutes on retries of its own before it fails.
        silence = threading.Timer(_SILENCE_NOTICE, errors.notice_of_outage, [f"still waiting for {self.name}"])
        silence.daemon = True
        silence.start()
        try:
            parts: list[Any] = self.system.cat_ranges([self.path] * len(ranges), starts, stops)
        finally:
            silence.cancel()
        for part, (start, stop) in zip(parts, ranges, strict=True):
            if isinstance(part, Exception) or len(part) != stop - start:
                self.check_unchanged()
                raise part if isinstance(part, Exception) else self._wrong_length(len(part))
        return parts

    def check_unchanged(self) -> None:
        """Raise a `DataError` if the file has been replaced since this object was made."""
        info = self._info()
        if (info.get("size"), version_of(info)) != (self.size, self.version):
            hint = "start again; and write a new version of data under a new name, while jobs read the old one"
            raise DataError(f"{self.name} changed while it was being read", hint=hint)

    def _wrong_length(self, length: int) -> Exception:
        if length == self.size:
            return DataError(
                f"the server of {self.name} cannot send a part of a file", hint=errors.MANUAL_DOWNLOAD_HINT
            )
        return ConnectionError(0, "the transfer was cut short")

    def _info(self) -> dict[str, Any]:
        self.system.invalidate_cache()
        info: dict[str, Any] = self.system.info(self.path)
        return info
