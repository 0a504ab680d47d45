"""Which files an exception was about, in case another rank was writing one of them."""

from __future__ import annotations

import io
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

_MOST_FILES = 16
_JUST_NOW = 2.0
_READING_WORDS = ("load", "read", "open", "from_pretrained", "from_file")


def involved_in(exception: BaseException, walked: list[tuple[FrameType, int]]) -> list[dict[str, object]]:
    """Return the files that the failing call was reading, with the fields of `events.ReadFile`."""
    named = [exception.filename] if isinstance(exception, OSError) and exception.filename else []
    paths = dict.fromkeys(os.path.realpath(path) for path in map(_as_path, named) if path)
    if not paths:
        existing = (path for path in map(_as_path, _arguments(walked[-12:])) if path and os.path.exists(path))
        paths = dict.fromkeys(map(os.path.realpath, existing))
    here = os.getcwd() + os.sep
    wanted = [path for path in paths if not here.startswith(path.rstrip(os.sep) + os.sep) and not path.endswith(".py")]
    return [{"path": path, "is_fresh": _was_just_written(path)} for path in wanted[:_MOST_FILES]]


def _arguments(walked: list[tuple[FrameType, int]]) -> Iterator[object]:
    """Yield the variables and constants that are named on those lines of the traceback which read something."""
    import linecache
    import re

    for frame, number in walked:
        line = linecache.getline(frame.f_code.co_filename, number or 0)
        if any(word in line or word in frame.f_code.co_name for word in _READING_WORDS):
            code = frame.f_code
            names = {*re.findall(r"\w+", line), *code.co_varnames[: code.co_argcount]}
            yield from (scope[name] for scope in (frame.f_locals, frame.f_globals) for name in names if name in scope)
            yield from (each for each in code.co_consts if isinstance(each, str) and each in line)


def _as_path(value: object) -> str:
    if issubclass(type(value), io.IOBase):
        value = getattr(value, "name", None)
    path = os.fsdecode(value) if issubclass(type(value), (str, os.PathLike)) else ""  # type: ignore[arg-type]
    return str.__str__(path) if len(path) < 4096 and "\0" not in path else ""


def _was_just_written(path: str) -> bool:
    try:
        return os.path.isfile(path) and abs(time.time() - os.stat(path).st_mtime) < _JUST_NOW
    except OSError:
        return False
