"""What the names of a dataset's files say: which are data, and which split each belongs to."""

import collections
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from muster import formatting
from muster.data.distributed import notice_on_rank_zero
from muster.data.errors import DataError
from muster.data.formats.registry import KNOWN_EXTENSIONS, format_of

_SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|copying)([._-]\w+)?\.(md|txt|rst)|readme|licen[cs]e|copying|_success|_(common_)?metadata"
    r"|(dataset_infos?|dataset_dict|state|config)\.json|requirements\.txt|thumbs\.db|desktop\.ini|~\$.*"
    r"|.*\.(manifest\.json|bin|idx|lock|crc)",
    re.IGNORECASE,
)
_KEYWORD = r"train(?:ing)?|test(?:ing)?|eval(?:uation)?|val(?:id(?:ation)?)?|dev"
_SPLIT = re.compile(rf"(?<![a-z])({_KEYWORD})(?![a-z])")
_SHARD = re.compile(r"(\w+)-\d{5}-of-(\d{5})\b")


class LazyFile(NamedTuple):
    """A file that may still be remote. `fetch` returns its local path, so only the splits in use are downloaded."""

    name: str
    fetch: Callable[[], str]


Splits = dict[str, list[LazyFile]]


def is_hidden(name: str) -> bool:
    """Return whether a file or directory is hidden, or was left by an operating system or by Python."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def is_side_file(path: str) -> bool:
    """Return whether a file only accompanies data, as a README, a license or a lock file does."""
    return bool(_SIDE_FILE.fullmatch(posixpath.basename(path)))


def data_files(paths: Iterable[str], location: str, any_extension: bool) -> list[str]:
    """Return the data files among `paths`, sorted, or raise a `DataError` if there are none."""
    files = [path for path in _without_leftovers(sorted(set(paths)), location) if not is_side_file(path)]
    unknown = [] if any_extension else [path for path in files if not format_of(path)]
    if len(unknown) == len(files):
        raise DataError(
            f"there is no data file in {location}",
            evidence=f"these have no known extension: {formatting.listing(unknown)}" if unknown else "",
            hint=f"{KNOWN_EXTENSIONS}; for any other, name the format with --format (format= in Python)",
        )
    if unknown:
        notice_on_rank_zero(
            f"{location}: skipping {formatting.count(len(unknown), 'file')} of unknown format, such as {unknown[0]}"
        )
        return [path for path in files if format_of(path)]
    return files


def _without_leftovers(paths: list[str], location: str) -> list[str]:
    """Remove the `map` caches that `datasets` leaves in a saved dataset, since they repeat its rows.

    Also check that the saved dataset has all its shards.
    """
    present = set(paths)
    saved = {
        directory
        for directory, name in map(posixpath.split, paths)
        if name == "state.json" and posixpath.join(directory, "dataset_info.json") in present
    }
    kept = []
    for path in paths:
        directory, name = posixpath.split(path)
        if directory in saved and name.startswith("cache-"):
            continue
        kept.append(path)
    for directory in saved:
        shards = [_SHARD.match(name) for parent, name in map(posixpath.split, kept) if parent == directory]
        totals = [int(shard[2]) for shard in shards if shard]
        if totals and set(totals) != {len(totals)}:
            raise DataError(
                f"the saved dataset {location} has {formatting.count(len(totals), 'shard')}, "
                f"but should have {totals[0]}",
                evidence=f"in {directory}" if directory else "",
                hint="copy it again, or save it again to an empty directory",
            )
    return kept


def check_all_shards(paths: Sequence[str], location: str) -> None:
    """Raise a `DataError` if files with names such as train-00003-of-00008 are fewer than those names say."""
    shards = [(posixpath.dirname(path), _SHARD.match(posixpath.basename(path))) for path in paths]
    counts = collections.Counter((directory, shard[1], int(shard[2])) for directory, shard in shards if shard)
    for (_, stem, total), count in counts.items():
        if count < total:
            hint = "download the rest; or name the files that are there with a pattern"
            raise DataError(f"{location} has only {count:,} of the {total:,} files of {stem}", hint=hint)


def by_split(paths: Sequence[str], location: str, any_extension: bool) -> dict[str, list[str]]:
    """Group a directory's data files by split, given their relative paths. Files that name none are under ""."""
    files = data_files((path for path in paths if not any(map(is_hidden, path.split("/")))), location, any_extension)
    saved = "dataset_dict.json" in paths
    shards = [_SHARD.match(posixpath.basename(path).lower()) for path in files]
    # The Hub's exports put the split's name before the shard number. Other tools put "data" or "part" there.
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
    """Return the split that a path names, or "".

    A directory named exactly for a split decides first, then the file's name: training_data/test.csv is a test file.
    """
    *directories, name = path.lower().split("/")
    for part in [*filter(_SPLIT.fullmatch, directories), name, *reversed(directories)]:
        if found := _SPLIT.findall(part):
            return str(found[-1])
    return ""


def unnamed_as_train(splits: dict[str, list[str]]) -> dict[str, list[str]]:
    """Add the files that name no split to the train split."""
    named = {split: paths for split, paths in splits.items() if split}
    if "" in splits:
        train = "training" if "training" in named and "train" not in named else "train"
        named[train] = sorted(named.get(train, []) + splits[""])
    return named
