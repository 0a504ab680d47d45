"""List the data files of a local path, directory or glob pattern."""

import glob
import os
from collections.abc import Iterator
from functools import partial
from typing import NoReturn

from muster.data.errors import DataError
from muster.data.sources import names
from muster.data.sources.names import LazyFile, Splits


def splits(location: str, any_extension: bool) -> Splits:
    """Return the files at a location, by split. With `any_extension`, files of unknown formats are included."""
    path = os.path.expanduser(location)
    if os.path.isdir(path):
        found = names.unnamed_as_train(names.by_split(list(_walk(path)), location, any_extension))
        return {split: [_lazy_file(os.path.join(location, file)) for file in files] for split, files in found.items()}
    if os.path.lexists(path):
        return {"train": [_lazy_file(location)]}
    return {"train": [_lazy_file(file) for file in names.data_files(_matches(location), location, any_extension)]}


def exists(location: str) -> bool:
    """Return whether a location is a local path, even a broken link."""
    return os.path.lexists(os.path.expanduser(location))


def _lazy_file(name: str) -> LazyFile:
    return LazyFile(name, partial(_absolute, name))


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    # `abspath` would drop "link/.." textually, which names another file.
    return os.path.realpath(path) if ".." in path else os.path.abspath(path)


def _matches(pattern: str) -> list[str]:
    found = glob.glob(os.path.expanduser(pattern), recursive=True)
    if not found:
        raise DataError(
            f"no file matches {pattern}" if glob.has_magic(pattern) else f"there is no file or directory {pattern}",
            evidence="" if os.path.isabs(os.path.expanduser(pattern)) else f"the working directory is {os.getcwd()}",
            hint="check the path",
        )
    files = []
    for path in found:
        if not os.path.isdir(path):
            files.append(path)
        elif not pattern.endswith(("**", "**/*")):  # such a pattern already matches the files inside
            files += [os.path.join(path, file) for file in _walk(path)]
    return files


def _walk(top: str) -> Iterator[str]:
    """Yield the files under a directory. Links are followed, but to each directory only once, in case of a loop."""
    seen = set()
    for directory, directories, files in os.walk(top, onerror=_raise_unlistable, followlinks=True):
        real = os.path.realpath(directory)
        if real in seen:
            directories.clear()
            continue
        seen.add(real)
        directories[:] = sorted(name for name in directories if not names.is_hidden(name) and name != "lost+found")
        inside = directory[len(top) :].lstrip("/")
        yield from (os.path.join(inside, name) for name in files if not names.is_hidden(name))


def _raise_unlistable(error: OSError) -> NoReturn:
    raise DataError(f"cannot list {error.filename}: {error.strerror}", hint="check its permissions") from None
