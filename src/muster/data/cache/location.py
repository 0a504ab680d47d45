"""Where the cache is."""

import os
from pathlib import Path

from muster import paths
from muster.data.errors import DataError


def cache_dir() -> Path:
    """Return the cache directory: `$MUSTER_CACHE`, or else `muster` in the XDG cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "muster")
    chosen = paths.for_output(os.environ.get("MUSTER_CACHE", ""), "MUSTER_CACHE", DataError)
    return Path(chosen or paths.in_home(str(default))).absolute()
