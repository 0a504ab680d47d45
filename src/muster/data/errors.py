"""What the data layer has to say: its error, and its notices."""

import contextlib
import importlib
import numbers
import sys
from collections.abc import Iterator
from typing import Any

from muster import formatting
from muster.errors import UsageError


class DataError(UsageError):
    """The data, or what was asked of it, is wrong."""

    def __str__(self) -> str:
        """In a script this ends a traceback, where nobody calls `render`."""
        return self.render().removeprefix("muster: error: ")


def notice(text: str) -> None:
    sys.stderr.write(f"muster: {text}\n")
    sys.stderr.flush()


def need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = "pip install torch" if module == "torch" else formatting.install("data")
        raise DataError(f"this needs {error.name}, which is not installed", hint=hint) from None


def whole(name: str, value: Any, least: int, most: int = (1 << 31) - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise DataError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}")
    return int(value)


@contextlib.contextmanager
def writing(place: object) -> Iterator[None]:
    """A full or read-only disk is the user's to mend, and no reason for a traceback."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"cannot write to {place}: {error.strerror or error}",
            evidence=str(error.filename or ""),
            hint="make room there, or choose another place (the cache is $MUSTER_CACHE); finished work is kept",
        ) from None
