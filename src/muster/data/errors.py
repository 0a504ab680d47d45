"""`DataError`, and helpers that check arguments, import optional libraries and print notices."""

import contextlib
import importlib
import numbers
import sys
from collections.abc import Iterator
from typing import Any

from muster import formatting
from muster.errors import UsageError


class DataError(UsageError):
    """An error in the data, or in the arguments that describe it.

    `str(error)` includes the evidence and the hint, so an uncaught error shows them at the end of its traceback.

    Args:
        message: What failed, and where. Also available as `error.message`.
        evidence: Details that show the cause, such as the saved and the current value. Also `error.evidence`.
        hint: What to do next. Also `error.hint`.

    Example:
        ```python
        from muster import data

        try:
            corpus = data.open("web_text_document")
        except data.DataError as error:
            print(error.message, error.hint)
        ```
    """

    def __str__(self) -> str:
        """Include the evidence and the hint, since nothing calls `render` when the error ends a user's script."""
        return self.render().removeprefix("muster: error: ")


def notice(text: str) -> None:
    """Print one line to stderr, from this process."""
    sys.stderr.write(f"muster: {text}\n")
    sys.stderr.flush()


def require(module: str) -> Any:
    """Import an optional library, or raise a `DataError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = "pip install torch" if module == "torch" else formatting.install("data")
        raise DataError(f"muster.data needs the package {error.name}, which is not installed", hint=hint) from None


def check_integer(name: str, value: Any, minimum: int, maximum: int = (1 << 31) - 1) -> int:
    """Return the argument `name` as an `int`, or raise a `DataError` if it is not an integer within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise DataError(f"{name} must be an integer from {minimum:,} to {maximum:,}, not {value!r}")
    return int(value)


@contextlib.contextmanager
def explain_write_errors(location: object) -> Iterator[None]:
    """Turn an `OSError` in the block into a `DataError`.

    A full or read-only disk is for the user to fix, and a traceback would not help.
    """
    try:
        yield
    except OSError as error:
        raise DataError(
            f"cannot write to {location}: {error.strerror or error}",
            evidence=str(error.filename or ""),
            hint="free some space there, or write elsewhere (the environment variable MUSTER_CACHE sets the cache "
            "directory); finished work is kept",
        ) from None
