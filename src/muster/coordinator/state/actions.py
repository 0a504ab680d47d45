"""What a state machine asks of the loop around it."""

from typing import NamedTuple

from muster import formatting
from muster.protocol.commands import Command
from muster.protocol.events import Event, Notice

LEADER = -1  # the host at the other end of a follower's stream


class Send(NamedTuple):
    host: int
    message: Command | Event


class Record(NamedTuple):
    event: Event
    is_leaders: bool = False  # a follower only repeats it


Action = Send | Record


def say(text: str) -> Record:
    return Record(Notice(formatting.printable(text)))
