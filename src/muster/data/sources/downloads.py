"""Cache remote files: each version is downloaded once, and is used again when its server cannot be reached."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from muster.data.cache import entries, files, lease
from muster.data.distributed import notice_on_rank_zero
from muster.data.errors import DataError
from muster.data.remote.errors import RemoteError
from muster.data.remote.transfer import cached_copy, copy_path
from muster.data.sources.names import LazyFile, Splits

_SHARED_FOR = 300.0  # Seconds for which the ranks of a job use the answer that one of them got.


class File(NamedTuple):
    """One version of a remote file."""

    name: str  # for messages
    path: str  # for the `download` function of its source
    version: str
    local_copy: str = ""  # where another program's cache has this version, if it does


Listing = dict[str, list[File]]


class _Answer(NamedTuple):
    """What asking the server gave: a listing, or the error's message, evidence and hint."""

    at: float
    listing: Listing
    error: list[str] = []  # noqa: RUF012
    is_outage: bool = False


_used_answers: set[tuple[Path, float]] = set()


def list_or_use_cached(
    address: str,
    any_extension: bool,
    list_files: Callable[[], Listing],
    download: Callable[[File, Path], None],
    list_offline: Callable[[], Listing] = dict,
) -> Splits:
    """Return the files at a URL. Without its server, return those in the cache, or else `list_offline()`."""
    folder = entries.entry_path("downloads", entries.cache_key(["listing", address, any_extension]))
    answer = _ask_once(folder, list_files)
    if not answer.error:
        return _lazy_files(answer.listing, partial(_fetch, address, download))
    message, evidence, hint = answer.error
    failure = DataError(message, evidence=evidence, hint=hint)
    cached = _read_listing(files.try_read_json(folder / "listing.json")) if answer.is_outage else {}
    if any(all(_copy_of(address, file) for file in split) for split in cached.values()):
        notice_on_rank_zero(f"{message}; using the copy in the cache")
    elif not (cached := list_offline() if answer.is_outage else {}):
        raise failure
    return _lazy_files(cached, partial(_copy_or_raise, address, failure))


def _ask_once(folder: Path, list_files: Callable[[], Listing]) -> _Answer:
    """Ask the server, unless another process has done so since this one started. Servers limit their requests."""
    record = folder / "answer.json"
    answers: list[_Answer] = []

    def read() -> bool:
        found, since = files.try_read_json(record), max(lease.process_start_time(), time.time() - _SHARED_FOR)
        if isinstance(found, list) and found[0] > since and (record, found[0]) not in _used_answers:
            answers.append(_Answer(found[0], _read_listing(found[1]), *found[2:]))
        return bool(answers)

    def ask() -> None:
        try:
            files.try_write_json(folder / "listing.json", listing := list_files())
            answers.append(_Answer(time.time(), listing))
        except DataError as error:
            is_outage = isinstance(error, RemoteError) and not error.refused
            answers.append(_Answer(time.time(), {}, [error.message, error.evidence, error.hint], is_outage))
        files.try_write_json(record, answers[0])

    try:
        lease.Lease(folder.with_name(f".{folder.name}.lease")).run_once(read, ask, entries.waiting_notice("a listing"))
    except OSError:  # A cache that is read-only may still have the files.
        ask()
    _used_answers.add((record, answers[0].at))
    return answers[0]


def _lazy_files(listing: Listing, fetch: Callable[[File], str]) -> Splits:
    return {split: [LazyFile(file.name, partial(fetch, file)) for file in found] for split, found in listing.items()}


def _fetch(address: str, download: Callable[[File, Path], None], file: File) -> str:
    return _copy_of(address, file) or str(cached_copy(address, file.name, file.version, partial(download, file)))


def _copy_of(address: str, file: File) -> str:
    """Return the path of a copy that is on this disk, or ""."""
    if (copy := copy_path(address, file.name, file.version)).is_file():
        entries.mark_used(copy.parent)
        return str(copy)
    return file.local_copy if Path(file.local_copy).is_file() else ""


def _copy_or_raise(address: str, failure: DataError, file: File) -> str:
    if not (copy := _copy_of(address, file)):
        raise failure
    return copy


def _read_listing(found: Any) -> Listing:
    try:
        return {split: [File(*file) for file in listed] for split, listed in found.items()}
    except (TypeError, AttributeError):
        return {}
