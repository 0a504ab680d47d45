"""Take one sample of the training thread's stack."""

from __future__ import annotations

import sys

from ..hook import activity, compiling, exceptions, flight_recorder, stacks

# The hook needs the GIL to see a stack, and running Python gives it up only after 5 ms. Shorter stretches of Python
# would never be seen, and their time would go to the next call that releases the GIL.
_SWITCH_INTERVAL = 0.0001


class _State:
    """The script's own switch interval, while a profile is being taken."""

    switch_interval: float | None = None


def sample(main_thread: int, *, has_own_group: bool) -> tuple[str, tuple[tuple[str, int, str, str], ...]]:
    """Return the rank's activity, and the file, line, function and source of each frame, outermost first."""
    if _State.switch_interval is None:
        _State.switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL)
    is_unfinished = has_own_group and exceptions.call_or_default(flight_recorder.counters, (0, False))[1]
    walked = stacks.training_stack(main_thread)
    innermost = walked[-1][0] if walked else None
    doing = activity.classify(innermost, has_unfinished_collective=is_unfinished)
    if compiling.is_compiling(innermost):
        doing = "compiling"
    frames = exceptions.describe_frames(walked)
    return doing, tuple((each["file"], each["line"], each["function"], each["source"]) for each in frames)


def end() -> None:
    """Restore the switch interval."""
    if _State.switch_interval is not None:
        sys.setswitchinterval(_State.switch_interval)
        _State.switch_interval = None
