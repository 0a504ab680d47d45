"""Plain values between the agent and its own processes. marshal is built in, and stable for these types."""

from __future__ import annotations

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

HEADER = 4
CONTROL = 3  # the descriptor of a helper's socket to the agent
# A rank writes this to both of its streams before it starts over. On standard error, the reason and a newline follow.
STARTING_OVER = b"\0muster: starting over\0"
# What an agent asks of a hook, from the cheapest to the dearest. LOOK adds the latest collectives to the stack, and
# HISTORY where all recorded ones were called from.
SAMPLE, POSITION, STACK, LOOK, HISTORY = b".", b":", b"s", b"?", b"h"
DEADLINE = b"!"  # a value follows: until when the rank may live, should the agent die
DUMP_SIGNAL = 61  # SIGRTMAX - 3, which nobody else is known to use
ENDED_ON_PURPOSE = (-2, -13, -15)  # a parent ends its children with SIGINT, SIGPIPE or SIGTERM, so these are no deaths

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def with_hook(env: Mapping[str, str], role: str, settings: str = "") -> dict[str, str]:
    """`env`, and what makes a Python process load `rank/boot/sitecustomize.py`, which then takes both out again."""
    path = os.pathsep.join(filter(None, [_BOOT, env.get("PYTHONPATH")]))
    return {**env, "PYTHONPATH": path, "MUSTER_HOOK": f"{role}:{'y' * ('PYTHONPATH' in env)}:{settings}"}


def pack(value: Any) -> bytes:
    body = marshal.dumps(value, 4)
    return len(body).to_bytes(HEADER, "little") + body


def unpack(buffer: bytearray) -> list[Any]:
    """Take the whole packets off the front of `buffer`."""
    values = []
    while len(buffer) >= (end := HEADER + int.from_bytes(buffer[:HEADER], "little")):
        values.append(marshal.loads(buffer[HEADER:end]))
        del buffer[:end]
    return values


def send(fd: int, value: Any) -> None:
    data = memoryview(pack(value))
    while data:
        data = data[os.write(fd, data) :]


def receive(fd: int) -> Any:
    """The next value, or None once the other end has gone."""
    header = _read(fd, HEADER)
    body = header and _read(fd, int.from_bytes(header, "little"))
    return marshal.loads(body) if body else None


def _read(fd: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            more = os.read(fd, size - len(data))
        except ConnectionError:
            return b""
        if not more:
            return b""
        data += more
    return data
