"""Find and remove the files that `muster data clean` may delete.

A path is listed only if its name or its content shows that Muster or Megatron wrote it.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from muster.data.cache import entries, files, lease, usage
from muster.data.corpus import manifest
from muster.data.corpus.reader import MAGIC, build_dir_of, prefix_hint, prefix_of
from muster.data.errors import DataError, explain_write_errors
from muster.data.remote.errors import redact
from muster.data.remote.objects import is_url

_KINDS = ("corpora", "orders", "downloads", "tokenizers", "digests", "blocks")
# $MUSTER_CACHE may name a directory where the user keeps a `corpora` or `downloads` of their own.
_ENTRY = re.compile(r"\.*([0-9a-f]{32})(\.lease\.\d+|\.partial|\..*\.tmp)?")


class Removable(NamedTuple):
    """A file or directory that can be deleted."""

    path: Path
    size: int
    busy: bool  # a build or a running job is using it


def in_cache(unused_for: float) -> list[Removable]:
    """List the cache entries that have not been used for `unused_for` seconds."""
    paths = [path for kind in _KINDS for path in sorted((entries.cache_dir() / kind).glob("*"))]
    found = [(match[1], _removable(path)) for path in paths if (match := _ENTRY.fullmatch(path.name))]
    busy = {key for key, entry in found if entry.busy} | usage.held()
    return [entry._replace(busy=key in busy) for key, entry in found if files.age(entry.path) >= unused_for]


def of_corpus(name: str, *, include_corpus: bool) -> list[Removable]:
    """List a corpus's interrupted builds and the indices that Megatron cached for it.

    With `include_corpus`, also list the corpus's own files.
    """
    if is_url(name):
        raise DataError(
            f"{redact(name)} is a URL, and Muster deletes only local files", hint="use the store's own tools"
        )
    prefix = prefix_of(name)
    build_dir = build_dir_of(prefix) if Path(prefix).name else None
    is_corpus = _is_corpus(prefix)
    if not build_dir or not (is_corpus or build_dir.exists()):
        raise DataError(f"there is no corpus {prefix}", hint=prefix_hint(prefix))
    paths = [build_dir, *Path(prefix).glob("cache/*_indices")]
    if include_corpus and is_corpus:
        paths += [Path(f"{prefix}.idx"), Path(f"{prefix}.bin"), manifest.path(prefix)]
    busy = _removable(build_dir).busy or usage.name_of(Path(f"{prefix}.idx")) in usage.held()
    return [_removable(path)._replace(busy=busy) for path in paths if os.path.lexists(path)]


def remove(path: Path) -> None:
    """Delete a file or a directory. A directory is renamed first, so that no process opens half of it."""
    with explain_write_errors(path.parent), contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(files.temporary_path(path)))
        else:
            path.unlink()


def _is_corpus(prefix: str) -> bool:
    """Return whether a prefix names a corpus, even a damaged one.

    A `.bin` file alone does not count: it could be anything, such as a model's weights.
    """
    with contextlib.suppress(OSError), open(f"{prefix}.idx", "rb") as index:
        if index.read(len(MAGIC)) == MAGIC:
            return True
    with contextlib.suppress(DataError):
        return manifest.read(prefix) is not None
    return False


def _removable(path: Path) -> Removable:
    inside = [path, *(Path(directory, name) for directory, _, names in os.walk(path) for name in names)]
    size = 0
    for each in inside:
        with contextlib.suppress(OSError):
            if each.is_file():
                size += each.lstat().st_size
    return Removable(path, size, any(".lease." in each.name and lease.in_use(each) for each in inside))
