"""Resolve the inputs that a user names to files on the local disk, downloading remote ones."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from muster import formatting
from muster.data.distributed import notice_on_rank_zero, rank_info
from muster.data.errors import DataError
from muster.data.formats import registry, streams
from muster.data.formats.base import Source
from muster.data.formats.registry import FORMATS, identify
from muster.data.remote.errors import redact
from muster.data.remote.objects import is_url
from muster.data.sources import local
from muster.data.sources.names import LazyFile, Splits

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(?:/\*\*)?")
_WITH_SPLITS = re.compile(r"([^?]+):(\w[\w.-]*(?:,\w[\w.-]*)?)")
_ONLY_A_SERVER = re.compile(r"\w+://[^/]*:\d+")
# `datasets` gives a split one name, whichever of these its files have.
_SPLIT_NAMES = {"training": "train", "testing": "test", "eval": "test", "evaluation": "test"}
_SPLIT_NAMES |= dict.fromkeys(("valid", "val", "dev"), "validation")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def as_list(inputs: Paths) -> list[str]:
    """Return one path or a list of paths as a list of strings."""
    paths = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise DataError(
            f"expected a path or a list of paths, not {repr(inputs)[:80]}",
            hint="name a file, a directory, a URL or a dataset on the Hugging Face Hub",
        )
    return [os.fspath(each) for each in paths]


def find(inputs: Paths, *, format: str | None = None) -> list[Source]:
    """Return the files of all inputs, in order.

    A dataset with several splits gives its train split, unless the input is written `LOCATION:split`.
    """
    if format is not None and format not in FORMATS:
        raise DataError(f"unknown format {format!r}", hint=f"choose from {', '.join(FORMATS)}")
    chosen = []
    for argument in as_list(inputs):
        location, wanted = parse_splits(argument)
        shown, splits = _list_location(location, any_extension=format is not None)
        chosen += [file for split in wanted or [""] for file in _choose(splits, split, shown)]
    return _fetched(chosen, format)


def _fetched(files: list[LazyFile], format: str | None) -> list[Source]:
    """Download several files at a time. Each rank begins at another, so that they share the work."""
    if remote := [file for file in files if is_url(file.name)]:
        from muster.data.remote.transfer import in_parallel

        rank, world_size, _ = rank_info()
        first = len(remote) * rank // world_size
        in_parallel(lambda file: file.fetch(), remote[first:] + remote[:first])
    return [identify(file.name, file.fetch(), format) for file in files]


def find_splits(location: str) -> Mapping[str, list[Source]]:
    """Return the files of each split of a dataset, by the split's lower-case name.

    Files whose names show no split belong to "train".
    """
    return _OnDemand(_list_location(os.fspath(location), any_extension=False)[1])


class _OnDemand(Mapping[str, list[Source]]):
    """A mapping of splits that downloads and inspects a split's files only when the split is looked up."""

    def __init__(self, splits: Splits) -> None:
        self._splits = splits

    def __getitem__(self, split: str) -> list[Source]:
        return _fetched(self._splits[split], None)

    def __contains__(self, split: object) -> bool:
        return split in self._splits

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)


def parse_splits(argument: str) -> tuple[str, list[str]]:
    """Split `LOCATION:split` or `LOCATION:split,split` into the location and the names, of which there may be none."""
    match = _WITH_SPLITS.fullmatch(argument)
    if not match or local.exists(argument) or _ONLY_A_SERVER.fullmatch(argument):
        return argument, []
    return match[1], match[2].lower().split(",")


def _list_location(location: str, any_extension: bool) -> tuple[str, Splits]:
    """Return a location as messages may show it, without credentials, and the files that it holds."""
    if location == "-":
        raise streams.not_a_file("standard input")
    if not location or "\0" in location:
        raise DataError(
            f"{location!r} is not the name of an input", hint="check for an unset shell variable in the command"
        )
    location = location.removeprefix("file://")
    if local.exists(location) or not (is_url(location) or _is_hub_name(location)):
        return location, local.splits(location, any_extension)

    from muster.data.sources import hub, urls

    is_hub = location.startswith(hub.PREFIX) or not is_url(location)
    return redact(location), (hub if is_hub else urls).splits(location, any_extension)


def _is_hub_name(location: str) -> bool:
    match = _HUB_NAME.fullmatch(location)
    if not match or registry.format_of(location) or registry.compression_of(location):
        return False
    return not os.path.lexists(match[1])


def _choose(splits: Splits, wanted: str, location: str) -> list[LazyFile]:
    """Return the files of the wanted split, or of the train split if none is named."""
    if not wanted and len(splits) == 1:
        return next(iter(splits.values()))
    split = wanted or ("training" if "training" in splits and "train" not in splits else "train")
    if split not in splits and _SPLIT_NAMES.get(split) in splits and is_url(splits[_SPLIT_NAMES[split]][0].name):
        split = _SPLIT_NAMES[split]
    others = [name for name in splits if name != split]
    if split not in splits:
        raise DataError(
            f"{location} has no split {split!r}",
            evidence=f"its splits: {formatting.listing(others, 20)}",
            hint=f"name one, as in {location}:{others[0]}",
        )
    if not wanted:
        notice_on_rank_zero(
            f"{location}: reading the {split} split and not {formatting.listing(others)}; "
            f"pass {location}:{others[0]} for that split, or '{location.rstrip('/')}/**' for all files"
        )
    return splits[split]
