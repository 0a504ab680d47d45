"""The messages with which a host joins a rendezvous."""

from typing import NamedTuple


class Greeting(NamedTuple):
    protocol: int
    nonce: str
    instance: str


class Hello(NamedTuple):
    run_id: str
    node_rank: int | None
    size: str
    program: str
    name: str
    run: str
    nonce: str
    proof: str


class Welcome(NamedTuple):
    proof: str


class Rejected(NamedTuple):
    text: str
    hint: str = ""


Handshake = Greeting | Hello | Welcome | Rejected
