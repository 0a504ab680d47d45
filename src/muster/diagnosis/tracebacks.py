"""Reading Python's tracebacks and crash dumps, for when the hook could not report or the error came from a worker."""

import re

from muster.diagnosis import known_errors
from muster.protocol.stacks import Error, Frame

_HEADING = "Traceback (most recent call last):"
_FRAME = r'  File "(.+)", line (\d+)(?:,? in (.+))?'
_LINES_AFTER = 12  # a traceback followed by more than this was not the process's last word


def lines_of(text: str) -> list[str]:
    """As a terminal would show them, without colour or torch's rank prefix."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    return [re.sub(r"^\[rank\d+\]: ?", "", line.rstrip().rpartition("\r")[2]) for line in text.split("\n")]


def parse_traceback(text: str, lines_after: float = _LINES_AFTER) -> Error | None:
    """The traceback that `text` ends with."""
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
    """The stack in faulthandler's dump: the thread that crashed or, if that was a native one, the main thread."""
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
    """Return the real error, and its process, where a DataLoader or `mp.spawn` raised a child's error again."""
    found = re.match(r"['\"]?Caught \w+ in ([^\n]+?)\.\n", error.message)
    found = found or re.match(r"\s*-- (Process \d+) terminated with the following error:", error.message)
    inner = found and parse_traceback(error.message, float("inf"))
    if not found or not inner:
        return error, None
    return error._replace(type=inner.type, message=inner.message, frames=error.frames + inner.frames), found[1].replace(
        "Process ", "process "
    )


def is_own(frame: Frame) -> bool:
    return not re.search(r"^<|/(site|dist)-packages/|/lib(64)?/python3|/muster/rank/", frame.file)


def own_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame in the user's own code, else the innermost."""
    own = list(filter(is_own, frames))
    return (own or frames)[-1] if frames else None


def summary(error: Error) -> str:
    first = error.message.strip().partition("\n")[0]
    return f"{error.type}: {first}" if first else error.type


def signature(error: Error) -> known_errors.Signature | None:
    # That make is missing says nothing of who wanted it.
    if any(frame.function.startswith("compile_helper") and "megatron/" in frame.file for frame in error.frames):
        return None if error.type == "KeyboardInterrupt" else known_errors.NO_MEGATRON_HELPERS
    # An older failure in the chain may have been handled, but a lost peer anywhere in it explains the rest.
    own = known_errors.match(f"{error.type}: {error.message}")
    earlier = known_errors.match("\n".join(error.causes))
    return own or (earlier if earlier and earlier.role != "cause" else None)


def is_symptom(error: Error) -> bool:
    found = signature(error)
    return found is not None and found.role != "cause"


def identity(error: Error) -> tuple[object, ...]:
    """Equal for the same error on different ranks, whose messages differ in rank numbers, sizes and addresses."""
    error, _ = unwrap(error)
    if error.type == "KeyboardInterrupt":
        return (error.type,)
    frame = own_frame(error.frames)
    return frame and (frame.file.rpartition("/")[2], frame.line), re.sub(r"0x[0-9a-f]+|\d+", "", summary(error))
