"""From the inputs as typed to files on disk."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from muster import formatting
from muster.data.distributed import announce
from muster.data.errors import DataError
from muster.data.formats import registry, streams
from muster.data.formats.base import Source
from muster.data.formats.registry import FORMATS, identify
from muster.data.sources import local
from muster.data.sources.names import Entry, Splits

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://")
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(?:/\*\*)?")
_WITH_SPLIT = re.compile(r"([^?]+):([A-Za-z][\w.-]*)")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def listed(inputs: Paths) -> list[str]:
    paths = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise DataError(
            f"expected a path or a list of paths, not {repr(inputs)[:80]}",
            hint="name a file, a folder, a URL or a set on the hub",
        )
    return [os.fspath(each) for each in paths]


def find(inputs: Paths, *, format: str | None = None) -> list[Source]:
    """The files of all inputs, in order. A set with splits gives its train split, and `LOCATION:split` another."""
    if format is not None and format not in FORMATS:
        raise DataError(f"there is no format {format!r}", hint=f"choose from {', '.join(FORMATS)}")
    sources = []
    for typed in listed(inputs):
        location, split = _parse(typed)
        shown, splits = _look(location, any_ending=format is not None)
        sources += [identify(entry.name, entry.fetch(), format) for entry in _choose(splits, split, shown)]
    return sources


def find_splits(location: str) -> Mapping[str, list[Source]]:
    """Every split of a folder or a set, by its name in lower case. Files that name none are "train"."""
    return _OnDemand(_look(os.fspath(location), any_ending=False)[1])


class _OnDemand(Mapping[str, list[Source]]):
    """A split is downloaded and opened only when it is asked for."""

    def __init__(self, splits: Splits) -> None:
        self._splits = splits

    def __getitem__(self, split: str) -> list[Source]:
        return [identify(entry.name, entry.fetch(), None) for entry in self._splits[split]]

    def __contains__(self, split: object) -> bool:
        return split in self._splits

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)


def _parse(typed: str) -> tuple[str, str]:
    match = _WITH_SPLIT.fullmatch(typed)
    return (match[1], match[2].lower()) if match and not local.exists(typed) else (typed, "")


def _look(location: str, any_ending: bool) -> tuple[str, Splits]:
    """The location as messages may show it, and what is there."""
    if location == "-":
        raise streams.not_a_file("standard input")
    if not location or "\0" in location:
        raise DataError(f"{location!r} is not the name of an input", hint="check for a variable that is not set")
    location = location.removeprefix("file://")
    if local.exists(location) or not (_URL.match(location) or _is_hub_name(location)):
        return location, local.splits(location, any_ending)

    from muster.data.sources import downloads, hub, urls

    is_hub = location.startswith(hub.PREFIX) or not _URL.match(location)
    return downloads.public(location), (hub if is_hub else urls).splits(location, any_ending)


def _is_hub_name(location: str) -> bool:
    match = _HUB_NAME.fullmatch(location)
    if not match or registry.format_of(location) or registry.compression_of(location):
        return False
    return not os.path.lexists(match[1])


def _choose(splits: Splits, wanted: str, location: str) -> list[Entry]:
    if not wanted and len(splits) == 1:
        return next(iter(splits.values()))
    split = wanted or ("training" if "training" in splits and "train" not in splits else "train")
    others = [name for name in splits if name != split]
    if split not in splits:
        raise DataError(
            f"{location} has no split {split!r}",
            evidence=f"its splits: {formatting.listing(others, 20)}",
            hint=f"name one, as in {location}:{others[0]}",
        )
    if not wanted:
        announce(
            f"{location}: reading the {split} split and not {formatting.listing(others)}; "
            f"{location}:{others[0]} names another, and a pattern such as '{location.rstrip('/')}/**' takes all"
        )
    return splits[split]
