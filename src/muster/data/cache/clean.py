"""What may be deleted: only what can be told, by its name or its content, to be ours or Megatron's."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from muster.data.cache import entries, files, lease
from muster.data.corpus import manifest
from muster.data.corpus.reader import MAGIC, naming_hint, prefix_of, workshop_of
from muster.data.errors import DataError, writing

_KINDS = ("corpora", "orders", "downloads", "tokenizers", "digests")
# $MUSTER_CACHE may name a folder where the user keeps a `corpora` or `downloads` of their own.
_ENTRY = re.compile(r"\.*([0-9a-f]{32})(\.lease\.\d+|\..*\.tmp)?")


class Removable(NamedTuple):
    path: Path
    size: int
    busy: bool


def in_cache(unused_for: float) -> list[Removable]:
    paths = [path for kind in _KINDS for path in sorted((entries.root() / kind).glob("*"))]
    found = [(match[1], _removable(path)) for path in paths if (match := _ENTRY.fullmatch(path.name))]
    busy = {key for key, entry in found if entry.busy}
    return [entry._replace(busy=key in busy) for key, entry in found if files.age(entry.path) >= unused_for]


def of_corpus(name: str, *, itself: bool) -> list[Removable]:
    """What interrupted builds left, the indices that Megatron cached beside it and, if asked, the corpus."""
    prefix = prefix_of(name)
    workshop = workshop_of(prefix) if Path(prefix).name else None
    is_corpus = _is_corpus(prefix)
    if not workshop or not (is_corpus or workshop.exists()):
        raise DataError(f"there is no corpus {prefix}", hint=naming_hint(prefix))
    paths = [workshop, *Path(prefix).glob("cache/*_indices")]
    if itself and is_corpus:
        paths += [Path(f"{prefix}.idx"), Path(f"{prefix}.bin"), manifest.path(prefix)]
    busy = _removable(workshop).busy
    return [_removable(path)._replace(busy=busy) for path in paths if os.path.lexists(path)]


def remove(path: Path) -> None:
    """A folder is renamed first, so that nobody opens half of it."""
    with writing(path.parent), contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(files.scratch_name(path)))
        else:
            path.unlink()


def _is_corpus(prefix: str) -> bool:
    """Damaged or not. A `.bin` alone could be anything, such as a model's weights."""
    with contextlib.suppress(OSError), open(f"{prefix}.idx", "rb") as index:
        if index.read(len(MAGIC)) == MAGIC:
            return True
    with contextlib.suppress(DataError):
        return manifest.read(prefix) is not None
    return False


def _removable(path: Path) -> Removable:
    inside = [path, *(Path(folder, name) for folder, _, names in os.walk(path) for name in names)]
    size = 0
    for each in inside:
        with contextlib.suppress(OSError):
            size += each.lstat().st_size * each.is_file()
    return Removable(path, size, any(".lease." in each.name and lease.in_use(each) for each in inside))
