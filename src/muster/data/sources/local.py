"""Local files, folders and patterns."""

import glob
import os
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from muster.data.errors import DataError
from muster.data.sources import names
from muster.data.sources.names import Entry, Splits


def splits(location: str, any_ending: bool) -> Splits:
    path = os.path.expanduser(location)
    if os.path.isdir(path):
        found = names.unnamed_as_train(names.by_split(list(_walk(path)), location, any_ending))
        return {split: [_entry(os.path.join(location, file)) for file in files] for split, files in found.items()}
    if os.path.lexists(path):
        return {"train": [_entry(location)]}
    return {"train": [_entry(file) for file in names.data_files(_matches(location), location, any_ending)]}


def exists(location: str) -> bool:
    return os.path.lexists(os.path.expanduser(location))


def _entry(name: str) -> Entry:
    return Entry(name, partial(_absolute, name))


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    # Dropping "link/.." from the text of a path would name another file.
    return os.path.realpath(path) if ".." in path else os.path.abspath(path)


def _matches(pattern: str) -> list[str]:
    found = glob.glob(os.path.expanduser(pattern), recursive=True)
    if not found:
        raise DataError(
            f"no file matches {pattern}" if glob.has_magic(pattern) else f"there is no file or folder {pattern}",
            evidence="" if os.path.isabs(os.path.expanduser(pattern)) else f"looked from {os.getcwd()}",
            hint="check the path",
        )
    files = []
    for path in found:
        if not os.path.isdir(path):
            files.append(path)
        elif not pattern.endswith(("**", "**/*")):  # these have matched the folder's files already
            files += [os.path.join(path, file) for file in _walk(path)]
    return files


def _walk(top: str) -> Iterator[str]:
    """Links are followed, but to each folder only once, since they may form a loop."""
    seen = set()
    for folder, folders, files in os.walk(top, onerror=_refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not names.is_hidden(name) and name != "lost+found")
        inside = folder[len(top) :].lstrip("/")
        yield from (os.path.join(inside, name) for name in files if not names.is_hidden(name))


def _refuse(error: OSError) -> NoReturn:
    raise DataError(f"cannot list {error.filename}: {error.strerror}", hint="check its permissions") from None
