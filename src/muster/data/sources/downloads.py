"""Remote files in the cache: each version is downloaded once, and serves when its source cannot be reached.

An address may hold a password or a token, so it goes into keys only as a hash, and elsewhere only through `public`.
Libraries repeat addresses in their errors, so their texts are never shown.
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
from muster.data.distributed import announce
from muster.data.errors import DataError
from muster.data.sources.names import Entry, Splits

ANSWER_SECONDS = 8.0
BY_HAND = "download it by other means, and give the path of the file or folder in place of the address"

# People paste passwords without escaping them, so after a colon that starts no port, anything goes up to the @.
_CREDENTIALS = re.compile(r"://(?:[^/?#:\[]*:(?!\d*(?:[/?]|$))[^@]*@)?(?:[^/?#]*@)?")

_Result = TypeVar("_Result")


class File(NamedTuple):
    name: str  # as messages show it
    path: str  # as the remote's `download` takes it
    version: str


Listing = dict[str, list[File]]


class RemoteError(DataError):
    def __init__(self, name: str, error: BaseException, hint: str) -> None:
        reason, self.refused = _diagnose(error)
        super().__init__(f"cannot fetch {name}: {reason}", hint=hint)

    def __reduce__(self) -> tuple[object, ...]:
        return partial(DataError, evidence=self.evidence, hint=self.hint), (self.message,)


def public(address: str) -> str:
    """Without user, password, query or fragment."""
    links = re.split(r"::(?=\w+://)", address)
    return "::".join(re.split(r"[?#]", _CREDENTIALS.sub("://", link, count=1))[0] for link in links)


def _diagnose(error: BaseException) -> tuple[str, bool]:
    """The reason, and whether it is the remote's own answer."""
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
            return "no answer in time", False
        if isinstance(link, OSError) and link.strerror and "://" not in link.strerror:
            return os.strerror(link.errno) if link.errno == errno.ECONNREFUSED else link.strerror, False
    return f"the transfer failed ({type(error).__name__})", False


@contextlib.contextmanager
def reaching(name: str, hint: str = BY_HAND) -> Iterator[None]:
    """Each backend has exceptions of its own, with no common root."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        raise RemoteError(name, error, hint) from None


def promptly(ask: Callable[[], _Result]) -> _Result:
    """Backends retry for minutes, and share no setting that would stop them."""
    answers: queue.SimpleQueue[tuple[_Result] | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            answers.put((ask(),))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        answer = answers.get(timeout=ANSWER_SECONDS)
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(answer, Exception):
        raise answer
    return answer[0]


def offer(
    address: str, any_ending: bool, look: Callable[[], Listing], download: Callable[[File, Path], None]
) -> Splits:
    """What is at an address now, or else what was there when it last answered."""
    record = entries.folder("downloads", entries.key_of(["listing", address, any_ending])) / "listing.json"
    try:
        listing = look()
    except RemoteError as failure:
        recalled = {} if failure.refused else _recall(record)
        if not any(all(_copy(address, file).is_file() for file in split) for split in recalled.values()):
            raise
        announce(f"{failure.message}; using the copy in the cache")
        return _entries(recalled, partial(_kept, address, failure))
    files.remember(record, listing)
    return _entries(listing, partial(_fetch, address, download))


def _entries(listing: Listing, fetch: Callable[[File], str]) -> Splits:
    return {split: [Entry(file.name, partial(fetch, file)) for file in found] for split, found in listing.items()}


def _copy(address: str, file: File) -> Path:
    """A file is the same however it was reached, unless by a login or a query that its name leaves out."""
    private = "" if address == public(address) else address
    return entries.folder("downloads", entries.key_of([private, file.name, file.version])) / "file"


def _fetch(address: str, download: Callable[[File, Path], None], file: File) -> str:
    copy = _copy(address, file)
    entries.once(copy.parent, lambda scratch: download(file, scratch / copy.name), file.name)
    return str(copy)


def _kept(address: str, failure: RemoteError, file: File) -> str:
    copy = _copy(address, file)
    if not copy.is_file():
        raise failure
    entries.mark_used(copy.parent)
    return str(copy)


def _recall(record: Path) -> Listing:
    try:
        return {split: [File(*file) for file in found] for split, found in files.recall(record).items()}
    except (TypeError, AttributeError):
        return {}
