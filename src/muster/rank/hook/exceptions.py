"""Describe exceptions and stack frames as plain values, with the fields of the records in `protocol/stacks.py`."""

from __future__ import annotations

import io
import os
import sys
import time

from . import hint_settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType, TracebackType
    from typing import Any

_MAX_FRAMES = 100
_MAX_MESSAGE_LENGTH = 16_000
_OWN_PACKAGES = ("_muster_rank.takeover", "_muster_rank.hook", "_muster_rank.steps")
_NETWORK_MODULES = ("urllib", "http", "requests", "aiohttp", "socket", "ssl", "huggingface_hub", "botocore")

_MAX_FILES = 16
_FRESH_SECONDS = 2.0
_READING_WORDS = ("load", "read", "open", "from_pretrained", "from_file")


def call_or_default(function: Any, default: Any) -> Any:
    """Return `function()`, or `default` if that raises.

    The hook inspects the objects of arbitrary scripts, and an error in doing so must lose only that one detail.
    """
    try:
        return function()
    except Exception:
        return default


def was_uncaught(traceback: TracebackType) -> bool:
    """Return whether the exception with this traceback propagated out of the main module."""
    frame = traceback.tb_frame
    if frame.f_code.co_name == "_run_module_as_main":
        return True
    finished = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
    # A module that caught the exception went on past the instruction that raised it.
    return finished and frame.f_back is None and (frame.f_lasti == traceback.tb_lasti or _is_reraising(frame))


def _is_reraising(frame: FrameType) -> bool:
    """Return whether a finished frame ended by raising again, as after `finally` or `with`, and not by returning."""
    import opcode

    return not opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def describe(exception: BaseException) -> dict[str, Any]:
    """Return the fields of an `Error` for this exception."""
    chain = _chain(exception)
    walked = walk(exception.__traceback__)
    found = describe_frames(walked)
    message = _message(exception)
    if isinstance(exception, SyntaxError) and exception.filename and exception.lineno:
        source = (exception.text or "").strip()[:300]
        found.append({"file": exception.filename, "line": exception.lineno, "function": "<module>", "source": source})
        message = str(exception.msg)
    return {
        "type": type(exception).__name__,
        "message": message,
        "frames": found,
        "causes": [f"{type(cause).__name__}: {_message(cause)[:2000]}" for cause in chain[1:]],
        "address": _failed_url(chain),
        "size": _tensor_size(exception),
        "python": sys.executable,
        "installer": pip_install_command() if any(isinstance(link, ImportError) for link in chain) else None,
        "files": call_or_default(lambda: _files_being_read(exception, walked), []),
        "settings": call_or_default(lambda: hint_settings.settings_in_effect(os.environ), []),
    }


def describe_in_flight(exception: BaseException) -> dict[str, Any] | None:
    """Return the fields of a `HandledException`, for an exception that is still being handled."""
    from . import frame_source

    *_, first = (each for each in _chain(exception) if each is exception or _was_interrupted_by(each, exception))
    if first.__traceback__ is None:
        return None
    return {"error": describe(first), "is_caught": frame_source.is_in_except_block(first.__traceback__.tb_frame)}


def describe_interrupted(exception: BaseException) -> dict[str, Any] | None:
    """Return the fields of a `HandledException` for what was being handled when a collective raised `exception`."""
    return next(
        (describe_in_flight(each) for each in _chain(exception)[1:] if _was_interrupted_by(each, exception)), None
    )


def _was_interrupted_by(earlier: BaseException, later: BaseException) -> bool:
    """Return whether `later` came from torch.distributed while the script was handling its own error, `earlier`."""

    def is_from_distributed(exception: BaseException) -> bool:
        walked = walk(exception.__traceback__)
        return bool(walked) and "/torch/distributed/" in walked[-1][0].f_code.co_filename

    return is_from_distributed(later) and not is_from_distributed(earlier) and not isinstance(earlier, StopIteration)


def pip_install_command() -> str:
    """Return the command that installs a package into this Python, with pip if it has pip and otherwise with uv."""
    import importlib.util
    import shlex

    python = shlex.quote(sys.executable)
    return f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"


def _tensor_size(exception: BaseException) -> str:
    """Return the size and type of the tensor whose collective raised the exception, as in "1024 x float"."""
    for frame, _ in walk(exception.__traceback__)[-1:]:
        if frame.f_code.co_filename.endswith("torch/distributed/distributed_c10d.py"):
            try:
                tensor = frame.f_locals["tensor"]
                return f"{tensor.numel()} x {tensor.type().rpartition('.')[2].removesuffix('Tensor').lower()}"
            except Exception:  # this collective has no `tensor` argument, or the argument is not a tensor
                break
    return ""


def _chain(exception: BaseException) -> list[BaseException]:
    """Return the exception followed by its causes, as far as Python would print them."""
    chain = [exception]
    while len(chain) < 10:
        last = chain[-1]
        cause = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if cause is None:
            break
        chain.append(cause)
    return chain


def _message(exception: BaseException) -> str:
    try:
        text = str.__str__(str(exception))  # marshal refuses a subclass, such as torch's KeyErrorMessage
    except Exception:
        return "(calling str() on the exception failed)"
    half = _MAX_MESSAGE_LENGTH // 2
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:half]}\n...\n{text[-half:]}"


def walk(start: TracebackType | FrameType | None) -> list[tuple[FrameType, int]]:
    """Return each frame and its line number, outermost first, of a traceback or of the stack that ends in a frame."""
    walked: list[tuple[FrameType, int]] = []
    link: Any = start
    while link is not None:
        if hasattr(link, "tb_frame"):
            walked.append((link.tb_frame, link.tb_lineno))
            link = link.tb_next
        else:
            walked.insert(0, (link, link.f_lineno))
            link = link.f_back
    return walked


def describe_frames(walked: list[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    """Return the fields of a `Frame` for each frame, except Muster's own and the middle of a deep stack."""
    import linecache

    walked = [each for each in _above_debugger(walked) if each[0].f_globals.get("__package__") not in _OWN_PACKAGES]
    if len(walked) > _MAX_FRAMES:
        walked = walked[: _MAX_FRAMES // 2] + walked[-_MAX_FRAMES // 2 :]
    return [
        {
            "file": frame.f_code.co_filename,
            "line": line or 0,
            "function": frame.f_code.co_name,
            "source": linecache.getline(frame.f_code.co_filename, line or 0).strip()[:300],
        }
        for frame, line in walked
    ]


def _above_debugger(walked: list[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Cut the stack of a rank that is at pdb's prompt, so that it ends at the line where the rank is paused."""
    modules = [frame.f_globals.get("__name__") for frame, _ in walked]
    if f"{__package__}.debugger" not in modules:
        return walked
    end = modules.index(f"{__package__}.debugger")
    while end > 1 and (modules[end - 1] in ("bdb", "pdb") or walked[end - 1][0].f_code.co_name == "interaction"):
        end -= 1
    return walked[:end]


def _failed_url(chain: list[BaseException]) -> str | None:
    """Return the URL of a failed download, without credentials or query.

    Many network errors do not name the URL, but the frames that raised them hold it in a local variable.
    """
    for exception in chain:
        networking = type(exception).__module__.startswith(_NETWORK_MODULES)
        network_frames = [frame for frame, _ in walk(exception.__traceback__)]
        network_frames = [
            frame for frame in network_frames if str(frame.f_globals.get("__name__")).startswith(_NETWORK_MODULES)
        ]
        if not networking and not (network_frames and isinstance(exception, OSError)):
            continue
        candidates = [vars(exception).get("url")]
        candidates += [
            frame.f_locals.get(name) for frame in network_frames for name in ("url", "fullurl", "request", "req")
        ]
        for candidate in candidates:
            text = str(getattr(candidate, "full_url", None) or getattr(candidate, "url", candidate))
            scheme, _, rest = text.partition("://")
            if rest and scheme.isalnum():
                host, slash, path = rest.partition("?")[0].partition("/")
                return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:500]
    return None


def _files_being_read(exception: BaseException, walked: list[tuple[FrameType, int]]) -> list[dict[str, object]]:
    """Return the files that the failing call was reading, with the fields of an `InputFile`.

    The diagnosis uses them to tell whether another rank was writing one of those files at the time.
    """
    named = [exception.filename] if isinstance(exception, OSError) and exception.filename else []
    paths = dict.fromkeys(os.path.realpath(path) for path in map(_as_path, named) if path)
    if not paths:
        existing = (
            path for path in map(_as_path, _values_on_reading_lines(walked[-12:])) if path and os.path.exists(path)
        )
        paths = dict.fromkeys(map(os.path.realpath, existing))
    here = os.getcwd() + os.sep
    wanted = [path for path in paths if not here.startswith(path.rstrip(os.sep) + os.sep) and not path.endswith(".py")]
    return [{"path": path, "is_fresh": _was_just_written(path)} for path in wanted[:_MAX_FILES]]


def _values_on_reading_lines(walked: list[tuple[FrameType, int]]) -> Iterator[object]:
    """Yield the variables and constants that appear on those lines of the traceback that read or load something."""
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
        return os.path.isfile(path) and abs(time.time() - os.stat(path).st_mtime) < _FRESH_SECONDS
    except OSError:
        return False
