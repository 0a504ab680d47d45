"""What a state machine asks of the loop around it."""

from typing import NamedTuple

from muster.agent.events import Command, Event

LEADER = -1  # the host at the other end of a follower's stream


class Send(NamedTuple):
    host: int
    message: Command | Event


class Record(NamedTuple):
    event: Event


Action = Send | Record
