"""Tell the user's own files from installed libraries and the standard library.

The warm parent may import libraries, but it only ever parses the user's files.
"""

from __future__ import annotations

import functools
import os
import sys

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# The warm parent wraps `open` in a function that calls `is_installed`, so using that one here would never end.
_open = open


def first_path_entry(kind: str, target: str) -> str:
    """Return the folder that Python puts first on `sys.path` for this script or module, after `site` has run."""
    if getattr(sys.flags, "safe_path", False):
        return os.devnull
    return os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))


def is_installed(path: str) -> bool:
    """Return whether a path belongs to an installed library or the standard library. An editable checkout does not."""
    return is_standard(path) or "/site-packages/" in path or "/dist-packages/" in path or _in_target_folder(path)


def is_standard(path: str) -> bool:
    """Return whether a path belongs to the standard library."""
    return path.startswith(STANDARD_LIBRARY) and "-packages/" not in path[len(STANDARD_LIBRARY) :]


def location_of_path(path: str) -> str:
    """Return whose file this is: "standard" (library), "installed" or "user"."""
    if is_standard(path):
        return "standard"
    return "installed" if is_installed(path) else "user"


def _in_target_folder(path: str) -> bool:
    """Return whether `pip install --target` installed this path. pip lists what it installs in RECORD files there."""
    return any(
        path.startswith(entry + os.sep) and path[len(entry) + 1 :].partition(os.sep)[0] in _installed_names(entry)
        for entry in sys.path
    )


@functools.lru_cache(maxsize=None)  # noqa: UP033  (ranks may run Python 3.8)
def _installed_names(folder: str) -> set[str]:
    """Return the top-level files and folders that the RECORD files in `folder` list."""
    names: set[str] = set()
    try:
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                with _open(os.path.join(folder, entry, "RECORD"), errors="replace") as record:
                    names.update(line.partition(",")[0].partition("/")[0] for line in record)
    except OSError:
        pass
    return names


def display_path(path: str) -> str:
    """Return a path for use in messages: relative if it is inside the working directory."""
    folder = os.getcwd().rstrip(os.sep) + os.sep
    return path[len(folder) :] if path.startswith(folder) else path
