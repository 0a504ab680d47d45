"""The messages about a rank that is paused in pdb, and those that carry its prompt to `muster debug`."""

from typing import Literal, NamedTuple

from muster import formatting
from muster.protocol.message import message


@message
class Paused(NamedTuple):
    """A process of this rank has stopped at a debugger's prompt. Each step in the debugger is a new pause."""

    rank: int
    where: str  # As in "train.py:22".
    is_served: bool = True  # False if the debugger reads the job's stdin, or has a connection of its own.


@message
class Resumed(NamedTuple):
    """No process of this rank is at a debugger's prompt any more."""

    rank: int


@message
class DebuggerInput(NamedTuple):
    """What `muster debug` sends to a paused rank. A line is Python code, which the rank runs."""

    rank: int
    kind: Literal["attach", "line", "detach"]
    text: str = ""
    inner: str = ""  # The control endpoint of the nested job that has the rank.


@message
class DebuggerOutput(NamedTuple):
    """What `muster debug` is sent. After "prompt" the rank waits for a line, and "closed" says why no more follows."""

    rank: int
    kind: Literal["text", "prompt", "closed"]
    text: str


def describe_pauses(pauses: list[Paused], *, on: str = "", is_over: bool = False) -> str:
    """Say which ranks are paused, and where. `on` names their hosts."""
    ranks = formatting.ranks(sorted(each.rank for each in pauses)) + (f" on {on}" if on else "")
    singular, plural = ("was", "were") if is_over else ("is", "are")
    places = formatting.listing(list(dict.fromkeys(each.where[-200:] for each in pauses)), 3)
    return f"{ranks} {singular if len(pauses) == 1 else plural} paused at {places}"
