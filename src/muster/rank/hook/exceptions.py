"""Exceptions and stacks as plain values, with the fields of `events.Error` and `events.Frame`."""

from __future__ import annotations

import os
import sys

from . import advice, files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

_MOST_FRAMES = 100
_MOST_TEXT = 16_000
_OWN_PACKAGES = ("_muster_rank.takeover", "_muster_rank.hook")
_NETWORK_MODULES = ("urllib", "http", "requests", "aiohttp", "socket", "ssl", "huggingface_hub", "botocore")


def attempt(question: Any, otherwise: Any) -> Any:
    """The hook looks into any script's objects, and a fault there must cost only that one answer."""
    try:
        return question()
    except Exception:
        return otherwise


def reached_top(traceback: TracebackType) -> bool:
    frame = traceback.tb_frame
    if frame.f_code.co_name == "_run_module_as_main":
        return True
    finished = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
    # A module that caught the exception went on past the instruction that raised it.
    return finished and frame.f_back is None and (frame.f_lasti == traceback.tb_lasti or _reraising(frame))


def _reraising(frame: FrameType) -> bool:
    """After `finally` or `with`, a frame ends on the instruction that raised again, and not on a return."""
    import opcode

    return not opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def error(exception: BaseException) -> dict[str, Any]:
    chain = _chain(exception)
    walked = walk(exception.__traceback__)
    found = frames(walked)
    message = _text(exception)
    if isinstance(exception, SyntaxError) and exception.filename and exception.lineno:
        source = (exception.text or "").strip()[:300]
        found.append({"file": exception.filename, "line": exception.lineno, "function": "<module>", "source": source})
        message = str(exception.msg)
    return {
        "type": type(exception).__name__,
        "message": message,
        "frames": found,
        "causes": [f"{type(cause).__name__}: {_text(cause)[:2000]}" for cause in chain[1:]],
        "address": _address(chain),
        "size": _size(exception),
        "python": sys.executable,
        "installer": installer() if any(isinstance(link, ImportError) for link in chain) else None,
        "files": attempt(lambda: files.involved_in(exception, walked), []),
        "settings": attempt(lambda: advice.settings_in_effect(os.environ), []),
    }


def in_flight(exception: BaseException) -> dict[str, Any] | None:
    """Return the fields of an `events.InFlight`, for an exception that is still being handled."""
    from . import source

    *_, first = (each for each in _chain(exception) if each is exception or _is_cut_off_by(each, exception))
    if first.__traceback__ is None:
        return None
    return {"error": error(first), "is_caught": source.is_in_except_block(first.__traceback__.tb_frame)}


def interrupted_by(exception: BaseException) -> dict[str, Any] | None:
    """Return the same for the exception that was being handled when a collective raised this one."""
    return next((in_flight(each) for each in _chain(exception)[1:] if _is_cut_off_by(each, exception)), None)


def _is_cut_off_by(earlier: BaseException, later: BaseException) -> bool:
    def is_from_distributed(exception: BaseException) -> bool:
        walked = walk(exception.__traceback__)
        return bool(walked) and "/torch/distributed/" in walked[-1][0].f_code.co_filename

    return is_from_distributed(later) and not is_from_distributed(earlier) and not isinstance(earlier, StopIteration)


def installer() -> str:
    import importlib.util
    import shlex

    python = shlex.quote(sys.executable)
    return f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"


def _size(exception: BaseException) -> str:
    for frame, _ in walk(exception.__traceback__)[-1:]:
        if frame.f_code.co_filename.endswith("torch/distributed/distributed_c10d.py"):
            try:
                tensor = frame.f_locals["tensor"]
                return f"{tensor.numel()} x {tensor.type().rpartition('.')[2].removesuffix('Tensor').lower()}"
            except Exception:  # this call has no tensor, or was given something else for one
                break
    return ""


def _chain(exception: BaseException) -> list[BaseException]:
    chain = [exception]
    while len(chain) < 10:
        last = chain[-1]
        cause = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if cause is None:
            break
        chain.append(cause)
    return chain


def _text(exception: BaseException) -> str:
    try:
        text = str.__str__(str(exception))  # marshal refuses a subclass, such as torch's KeyErrorMessage
    except Exception:
        return "(its message could not be made)"
    half = _MOST_TEXT // 2
    return text if len(text) <= _MOST_TEXT else f"{text[:half]}\n...\n{text[-half:]}"


def walk(traceback: TracebackType | None) -> list[tuple[FrameType, int]]:
    walked = []
    while traceback is not None:
        walked.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return walked


def frames(walked: list[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    import linecache

    walked = [each for each in walked if each[0].f_globals.get("__package__") not in _OWN_PACKAGES]
    if len(walked) > _MOST_FRAMES:
        walked = walked[: _MOST_FRAMES // 2] + walked[-_MOST_FRAMES // 2 :]
    return [
        {
            "file": frame.f_code.co_filename,
            "line": line or 0,
            "function": frame.f_code.co_name,
            "source": linecache.getline(frame.f_code.co_filename, line or 0).strip()[:300],
        }
        for frame, line in walked
    ]


def _address(chain: list[BaseException]) -> str | None:
    """What a failed download was fetching. Many such errors do not say, but the frames that raised them know."""
    for exception in chain:
        networking = type(exception).__module__.startswith(_NETWORK_MODULES)
        passed = [frame for frame, _ in walk(exception.__traceback__)]
        passed = [frame for frame in passed if str(frame.f_globals.get("__name__")).startswith(_NETWORK_MODULES)]
        if not networking and not (passed and isinstance(exception, OSError)):
            continue
        candidates = [vars(exception).get("url")]
        candidates += [frame.f_locals.get(name) for frame in passed for name in ("url", "fullurl", "request", "req")]
        for candidate in candidates:
            text = str(getattr(candidate, "full_url", None) or getattr(candidate, "url", candidate))
            scheme, _, rest = text.partition("://")
            if rest and scheme.isalnum():
                host, slash, path = rest.partition("?")[0].partition("/")
                return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:500]
    return None
