"""Cache remote files: each version is downloaded once, and is used again when its server cannot be reached.

A URL may hold a password or a token. So it enters cache keys only as a hash, and messages only through `redact`.
Libraries repeat URLs in their exceptions, so the text of those is never shown.
"""

import contextlib
import errno
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from muster.data.cache import entries, files
from muster.data.distributed import notice_on_rank_zero
from muster.data.errors import DataError
from muster.data.sources.names import LazyFile, Splits

TIMEOUT_SECONDS = 8.0
MANUAL_DOWNLOAD_HINT = "download it by other means, and pass its local path instead of the URL"

# Users paste passwords without escaping them. So after a colon that does not start a port, match anything up to the @.
_CREDENTIALS = re.compile(r"://(?:[^/?#:\[]*:(?!\d*(?:[/?]|$))[^@]*@)?(?:[^/?#]*@)?")

_Result = TypeVar("_Result")


class File(NamedTuple):
    """One version of a remote file."""

    name: str  # for messages
    path: str  # for the `download` function of its source
    version: str


Listing = dict[str, list[File]]


class RemoteError(DataError):
    """A failure to list or download. `refused` is true if the server answered, as with a 404."""

    def __init__(self, name: str, error: BaseException, hint: str) -> None:
        reason, self.refused = _diagnose(error)
        super().__init__(f"cannot fetch {name}: {reason}", hint=hint)

    def __reduce__(self) -> tuple[object, ...]:
        return partial(DataError, evidence=self.evidence, hint=self.hint), (self.message,)


def redact(address: str) -> str:
    """Return a URL without its user name, password, query and fragment."""
    links = re.split(r"::(?=\w+://)", address)
    return "::".join(re.split(r"[?#]", _CREDENTIALS.sub("://", link, count=1))[0] for link in links)


def _diagnose(error: BaseException) -> tuple[str, bool]:
    """Return the reason for a failure, and whether the reason is a definite answer from the server."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for link in chain:
        status = getattr(getattr(link, "response", None), "status_code", None) or getattr(link, "status", None)
        if isinstance(status, int) and status >= 400:
            meaning = {401: " (no access)", 403: " (no access)", 404: " (not found)"}.get(status, "")
            return f"the server answered {status}{meaning}", status < 500 and status not in (408, 429)
    for link in reversed(chain):
        if isinstance(link, FileNotFoundError | PermissionError):
            return "it does not exist" if isinstance(link, FileNotFoundError) else "no access", True
        if "Timeout" in type(link).__name__:
            return "the request timed out", False
        if isinstance(link, OSError) and link.strerror and "://" not in link.strerror:
            return os.strerror(link.errno) if link.errno == errno.ECONNREFUSED else link.strerror, False
    return f"the transfer failed ({type(error).__name__})", False


@contextlib.contextmanager
def remote_errors(name: str, hint: str = MANUAL_DOWNLOAD_HINT) -> Iterator[None]:
    """Turn any exception in the block, except a full disk, into a `RemoteError`.

    Each fsspec backend has its own exceptions, with no common base class.
    """
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        raise RemoteError(name, error, hint) from None


def call_with_timeout(function: Callable[[], _Result]) -> _Result:
    """Call a function, and raise `TimeoutError` if it takes longer than `TIMEOUT_SECONDS`.

    The backends retry for minutes, and have no common setting that would stop them.
    """
    answers: queue.SimpleQueue[tuple[_Result] | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            answers.put((function(),))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        answer = answers.get(timeout=TIMEOUT_SECONDS)
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(answer, Exception):
        raise answer
    return answer[0]


def list_or_use_cached(
    address: str, any_extension: bool, list_files: Callable[[], Listing], download: Callable[[File, Path], None]
) -> Splits:
    """Return the files at a URL, or the files that were cached from it if the server cannot be reached."""
    record = entries.entry_path("downloads", entries.cache_key(["listing", address, any_extension])) / "listing.json"
    try:
        listing = list_files()
    except RemoteError as failure:
        cached = {} if failure.refused else _read_listing(record)
        if not any(all(_copy_path(address, file).is_file() for file in split) for split in cached.values()):
            raise
        notice_on_rank_zero(f"{failure.message}; using the copy in the cache")
        return _lazy_files(cached, partial(_cached_copy, address, failure))
    files.try_write_json(record, listing)
    return _lazy_files(listing, partial(_fetch, address, download))


def _lazy_files(listing: Listing, fetch: Callable[[File], str]) -> Splits:
    return {split: [LazyFile(file.name, partial(fetch, file)) for file in found] for split, found in listing.items()}


def _copy_path(address: str, file: File) -> Path:
    """Return the path of a remote file's copy in the cache.

    URLs that lead to the same file share a copy, unless they have credentials or a query, which the name omits.
    """
    private = "" if address == redact(address) else address
    return entries.entry_path("downloads", entries.cache_key([private, file.name, file.version])) / "file"


def _fetch(address: str, download: Callable[[File, Path], None], file: File) -> str:
    copy = _copy_path(address, file)
    entries.build_once(copy.parent, lambda scratch: download(file, scratch / copy.name), file.name)
    return str(copy)


def _cached_copy(address: str, failure: RemoteError, file: File) -> str:
    copy = _copy_path(address, file)
    if not copy.is_file():
        raise failure
    entries.mark_used(copy.parent)
    return str(copy)


def _read_listing(record: Path) -> Listing:
    try:
        return {
            split: [File(name, path, version) for name, path, version in found]
            for split, found in files.try_read_json(record).items()
        }
    except (TypeError, AttributeError):
        return {}
