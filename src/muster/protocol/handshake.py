"""The messages with which a host joins a rendezvous."""

from typing import NamedTuple

from muster.protocol.message import message


@message
class Greeting(NamedTuple):
    protocol: int
    nonce: str
    instance: str


@message
class Hello(NamedTuple):
    run_id: str
    node_rank: int | None
    size: str
    program: str
    name: str
    run: str
    nonce: str
    proof: str


@message
class Welcome(NamedTuple):
    proof: str


@message
class Rejected(NamedTuple):
    text: str
    hint: str = ""


Handshake = Greeting | Hello | Welcome | Rejected
