"""Which files are the user's. They are parsed, but never run in the warm parent."""

from __future__ import annotations

import functools
import os
import sys

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def first_path_entry(kind: str, target: str) -> str:
    """What Python puts first on `sys.path` for this program, once `site` has run."""
    if getattr(sys.flags, "safe_path", False):
        return os.devnull
    return os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))


def is_installed(path: str) -> bool:
    """An editable checkout is not: it lies outside these folders."""
    return is_standard(path) or "/site-packages/" in path or "/dist-packages/" in path or _in_target_folder(path)


def is_standard(path: str) -> bool:
    return path.startswith(STANDARD_LIBRARY) and "-packages/" not in path[len(STANDARD_LIBRARY) :]


def _in_target_folder(path: str) -> bool:
    """`pip install --target` can make any folder a home of libraries, and lists there what it put in."""
    return any(
        path.startswith(entry + os.sep) and path[len(entry) + 1 :].partition(os.sep)[0] in _recorded(entry)
        for entry in sys.path
    )


@functools.lru_cache(maxsize=None)  # noqa: UP033  (ranks may run Python 3.8)
def _recorded(folder: str) -> set[str]:
    names: set[str] = set()
    try:
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                with open(os.path.join(folder, entry, "RECORD"), errors="replace") as record:
                    names.update(line.partition(",")[0].partition("/")[0] for line in record)
    except OSError:
        pass
    return names


def display(path: str) -> str:
    folder = os.getcwd().rstrip(os.sep) + os.sep
    return path[len(folder) :] if path.startswith(folder) else path
