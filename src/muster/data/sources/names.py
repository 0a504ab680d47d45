"""What a file's name says: its format, whether it is data at all, and its split."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from muster import formatting
from muster.data.distributed import announce
from muster.data.errors import DataError
from muster.data.formats.registry import KNOWN, format_of

_SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|copying)([._-]\w+)?\.(md|txt|rst)|readme|licen[cs]e|copying|_success|_(common_)?metadata"
    r"|(dataset_infos?|dataset_dict|state|config)\.json|requirements\.txt|thumbs\.db|desktop\.ini|~\$.*"
    r"|.*\.(manifest\.json|bin|idx|lock|crc)",
    re.IGNORECASE,
)
_KEYWORD = r"train(?:ing)?|test(?:ing)?|eval(?:uation)?|val(?:id(?:ation)?)?|dev"
_SPLIT = re.compile(rf"(?<![a-z])({_KEYWORD})(?![a-z])")
_SHARD = re.compile(r"(\w+)-\d{5}-of-(\d{5})\b")


class Entry(NamedTuple):
    """A file that may still be remote, so that only the splits in use are downloaded."""

    name: str
    fetch: Callable[[], str]


Splits = dict[str, list[Entry]]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def is_side_file(path: str) -> bool:
    return bool(_SIDE_FILE.fullmatch(posixpath.basename(path)))


def data_files(paths: Iterable[str], location: str, any_ending: bool) -> list[str]:
    """The data among the files of a folder or a pattern, sorted."""
    files = [path for path in _without_leftovers(sorted(set(paths)), location) if not is_side_file(path)]
    unknown = [] if any_ending else [path for path in files if not format_of(path)]
    if len(unknown) == len(files):
        raise DataError(
            f"there is no data file in {location}",
            evidence=f"of no known format: {formatting.listing(unknown)}" if unknown else "",
            hint=f"{KNOWN}; for another, name the format with --format (format=)",
        )
    if unknown:
        announce(
            f"{location}: passing over {formatting.count(len(unknown), 'file')} of no known format, "
            f"such as {unknown[0]}"
        )
        return [path for path in files if format_of(path)]
    return files


def _without_leftovers(paths: list[str], location: str) -> list[str]:
    """`datasets` leaves the results of `map` beside the shards of a saved set, and they would repeat its rows."""
    present = set(paths)
    saved = {
        folder
        for folder, name in map(posixpath.split, paths)
        if name == "state.json" and posixpath.join(folder, "dataset_info.json") in present
    }
    kept = []
    for path in paths:
        folder, name = posixpath.split(path)
        if folder in saved and name.startswith("cache-"):
            continue
        kept.append(path)
    for folder in saved:
        shards = [_SHARD.match(name) for parent, name in map(posixpath.split, kept) if parent == folder]
        totals = [int(shard[2]) for shard in shards if shard]
        if totals and set(totals) != {len(totals)}:
            raise DataError(
                f"the saved set in {location} has {formatting.count(len(totals), 'shard')} where it "
                f"should have {totals[0]}",
                evidence=f"in {folder}" if folder else "",
                hint="copy it again, or save it again to an empty folder",
            )
    return kept


def by_split(paths: Sequence[str], location: str, any_ending: bool) -> dict[str, list[str]]:
    """The data files of a folder, from paths relative to it. Those that name no split are under ""."""
    files = data_files((path for path in paths if not any(map(is_hidden, path.split("/")))), location, any_ending)
    saved = "dataset_dict.json" in paths
    shards = [_SHARD.match(posixpath.basename(path).lower()) for path in files]
    # The hub's exports put any split's name before the shard number, where other tools put "data" or "part".
    exported = any(shard and _SPLIT.match(shard[1]) for shard in shards)
    splits: dict[str, list[str]] = {}
    for path, shard in zip(files, shards, strict=True):
        if saved and "/" in path:
            split = path.partition("/")[0].lower()
        elif exported and shard and (_SPLIT.match(shard[1]) or not _split_of(path)):
            split = shard[1]
        else:
            split = _split_of(path)
        splits.setdefault(split, []).append(path)
    return splits


def _split_of(path: str) -> str:
    """A folder named only for a split has the first word, then the file: training_data/test.csv is a test file."""
    *folders, name = path.lower().split("/")
    for part in [*filter(_SPLIT.fullmatch, folders), name, *reversed(folders)]:
        if found := _SPLIT.findall(part):
            return str(found[-1])
    return ""


def unnamed_as_train(splits: dict[str, list[str]]) -> dict[str, list[str]]:
    named = {split: paths for split, paths in splits.items() if split}
    if "" in splits:
        train = "training" if "training" in named and "train" not in named else "train"
        named[train] = sorted(named.get(train, []) + splits[""])
    return named
