"""Parses, compares and formats Python tracebacks and faulthandler's crash dumps.

The hook in a rank usually reports an exception as data. Parsing is for when it could not, and for the traceback that a
DataLoader worker sends as text.
"""

import re

from muster.diagnosis import known_errors
from muster.protocol.stacks import Error, Frame

_HEADING = "Traceback (most recent call last):"
_FRAME = r'  File "(.+)", line (\d+)(?:,? in (.+))?'
_LINES_AFTER = 12  # A traceback that is followed by more lines than this did not end the process.


def lines_of(text: str) -> list[str]:
    """Split output into lines as a terminal would show them, without colour or torch's `[rank0]:` prefix."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    return [re.sub(r"^\[rank\d+\]: ?", "", line.rstrip().rpartition("\r")[2]) for line in text.split("\n")]


def parse_traceback(text: str, lines_after: float = _LINES_AFTER) -> Error | None:
    """Return the exception whose traceback ends `text`, or None if there is none."""
    # srun reports a task's exit in the middle of the traceback that it is still passing on.
    lines = [line for line in lines_of(text.rstrip()) if not line.startswith(("srun: ", "slurmstepd: "))]
    start = next((i for i in reversed(range(len(lines))) if lines[i].endswith(_HEADING)), None)
    if start is None:
        return None
    frames: list[Frame] = []
    for index, line in enumerate(lines[start + 1 :], start + 1):
        if found := re.fullmatch(_FRAME, line):
            frames.append(Frame(found[1], int(found[2][:9]), found[3] or "<module>"))
        elif line.startswith(" "):
            if frames and not frames[-1].source:
                frames[-1] = frames[-1]._replace(source=line.strip())
        elif (found := re.fullmatch(r"([\w.<>]+)(?:: ?(.*))?", line)) and len(lines) - index <= lines_after:
            return Error(found[1].rpartition(".")[2], found[2] or "", tuple(frames))
        else:
            break
    return None


def parse_crash(text: str) -> tuple[Frame, ...]:
    """Return the stack of the thread that crashed, from faulthandler's dump.

    If a native thread crashed, return the main thread's stack.
    """
    _, fatal, dump = text.rpartition("Fatal Python error:")
    threads: list[tuple[bool, list[Frame]]] = []
    for line in lines_of(dump) if fatal else ():
        if line.endswith("(most recent call first):"):
            threads.append((line.startswith("Current"), []))
        elif threads and (found := re.fullmatch(_FRAME, line)):
            threads[-1][1].append(Frame(found[1], int(found[2][:9]), found[3] or ""))
    stacks = [frames for current, frames in threads if current and frames] or [f for _, f in threads if f]
    return tuple(reversed(stacks[-1])) if stacks else ()


def unwrap(error: Error) -> tuple[Error, str | None]:
    """Return the original exception and the name of its process, if a DataLoader or `mp.spawn` re-raised a child's.

    Any other exception is returned unchanged, with None.
    """
    found = re.match(r"['\"]?Caught \w+ in ([^\n]+?)\.\n", error.message)
    found = found or re.match(r"\s*-- (Process \d+) terminated with the following error:", error.message)
    original = found and parse_traceback(error.message, float("inf"))
    if not found or not original:
        return error, None
    unwrapped = error._replace(type=original.type, message=original.message, frames=error.frames + original.frames)
    return unwrapped, found[1].replace("Process ", "process ")


def is_user_code(frame: Frame) -> bool:
    """Return whether the frame is outside installed packages, the standard library and Muster's hook."""
    return not re.search(r"^<|/(site|dist)-packages/|/lib(64)?/python3|/muster/rank/", frame.file)


def user_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """Return the innermost frame in the user's code or, if there is none, the innermost frame."""
    own = list(filter(is_user_code, frames))
    return (own or frames)[-1] if frames else None


def location(frame: Frame, folder: str) -> str:
    """Return `file:line`, with the path relative to the job's directory or to the directory of installed packages."""
    file = frame.file.removeprefix(folder.rstrip("/") + "/").removeprefix("./")
    return f"{re.split(r'-packages/|/lib(?:64)?/python3[.0-9]*/', file)[-1]}:{frame.line}"


def frame_lines(frame: Frame, folder: str) -> list[str]:
    """Format a frame as its location and function, followed by its source line if that is known."""
    heading = f"{location(frame, folder)} in {frame.function}"
    return [heading, f"    {frame.source}"] if frame.source else [heading]


def summary(error: Error) -> str:
    """Return the exception's type and the first line of its message."""
    first = error.message.strip().partition("\n")[0]
    return f"{error.type}: {first}" if first else error.type


def signature(error: Error) -> known_errors.Signature | None:
    """Return the row of `known_errors` that matches the exception, if any."""
    # The message says only that `make` is missing or failed. The stack shows that Megatron ran it.
    if any(frame.function.startswith("compile_helper") and "megatron/" in frame.file for frame in error.frames):
        return None if error.type == "KeyboardInterrupt" else known_errors.NO_MEGATRON_HELPERS
    # An earlier exception in the chain may have been handled, so it is not taken for the cause. But a lost connection
    # or a timeout anywhere in the chain explains whatever was raised after it.
    own = known_errors.match(f"{error.type}: {error.message}")
    earlier = known_errors.match("\n".join(error.causes))
    return own or (earlier if earlier and earlier.role != "cause" else None)


def is_symptom(error: Error) -> bool:
    """Return whether the exception is a lost connection or a timeout, which another rank probably caused."""
    found = signature(error)
    return found is not None and found.role != "cause"


def identity(error: Error) -> tuple[object, ...]:
    """Return a key that is equal for the same exception on different ranks.

    Numbers are left out of it, because the ranks' messages differ in rank numbers, sizes and addresses.
    """
    error, _ = unwrap(error)
    if error.type == "KeyboardInterrupt":
        return (error.type,)
    frame = user_frame(error.frames)
    return frame and (frame.file.rpartition("/")[2], frame.line), re.sub(r"0x[0-9a-f]+|\d+", "", summary(error))
