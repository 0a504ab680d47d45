"""What a state machine asks the loop around it to do."""

from typing import NamedTuple

from muster import formatting
from muster.protocol.commands import Command
from muster.protocol.events import Event, Notice

LEADER = -1  # A follower knows its connection to the leader by this number.


class Send(NamedTuple):
    """Send a message to a host."""

    host: int
    message: Command | Event


class Record(NamedTuple):
    """Record an event in the run, and show it."""

    event: Event
    is_leaders: bool = False  # The event comes from the leader, and a follower only repeats it.


Action = Send | Record


def say(text: str) -> Record:
    """Return the action that shows a notice."""
    return Record(Notice(formatting.printable(text)))
