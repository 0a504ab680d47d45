"""The messages with which a host joins a rendezvous. `engines/rendezvous.py` describes the exchange."""

from typing import NamedTuple

from muster.protocol.message import message


@message
class Greeting(NamedTuple):
    """The leader's first message on a new connection."""

    protocol: int
    nonce: str
    instance: str  # Random for each leader, so that a leader can tell when it has connected to itself.


@message
class Hello(NamedTuple):
    """A follower's request to join."""

    run_id: str  # The value of --rdzv-id.
    node_rank: int | None
    size: str  # The value of --nnodes, as "4" or "2:4".
    program: str
    name: str  # The follower's host name.
    run: str  # The name of the follower's own run.
    nonce: str
    proof: str  # An HMAC of both nonces with the job's token. It is empty without a token.


@message
class Welcome(NamedTuple):
    """The leader has admitted the follower, and proves that it has the token too."""

    proof: str


@message
class Rejected(NamedTuple):
    """The leader has refused the follower."""

    text: str
    hint: str = ""


Handshake = Greeting | Hello | Welcome | Rejected
