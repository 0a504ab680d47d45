"""Schedules notices for a wait that has no deadline, or a long one."""

from collections.abc import Callable

from muster import formatting
from muster.system.event_loop import Loop

FIRST_NOTICE = 10.0
_LONGEST_GAP = 600.0


def next_notice(waited: float) -> float:
    """Return how long the wait will have lasted at its next notice. The gaps grow, so hours do not fill the screen."""
    return waited + min(max(2 * waited, FIRST_NOTICE), _LONGEST_GAP)


def remind(loop: Loop, say: Callable[[str], bool], waited: float = 0.0) -> None:
    """Call `say` at growing intervals with the time waited so far, for as long as it returns true."""
    due = next_notice(waited)

    def on_due() -> None:
        if say(formatting.duration(due)):
            remind(loop, say, due)

    loop.after(due - waited, on_due)
