"""Messages between the agent and the processes that it starts: ranks, the warm parent and preflight.

A packet is a 4-byte length followed by a value in `marshal` format. `marshal` is built into the interpreter, so it
costs no import, and its format for plain values is the same in every supported Python.
"""

from __future__ import annotations

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_HEADER_BYTES = 4
CONTROL_FD = 3  # the file descriptor on which the warm parent or preflight talks to the agent
# A warm rank writes this to stdout and stderr before it runs the script again from the top without preloaded libraries.
# On stderr, the reason and a newline follow.
RERUN_MARKER = b"\0muster: starting over\0"
# The agent's requests to a hook, from the cheapest to the most expensive. SAMPLE asks for progress counters, POSITION
# adds file names and line numbers, and STACK asks for the full stack. COLLECTIVES adds the latest collectives to the
# stack, and HISTORY also adds the call site of every recorded collective.
SAMPLE, POSITION, STACK, COLLECTIVES, HISTORY = b".", b":", b"s", b"?", b"h"
DEADLINE = b"!"  # followed by a packet with the time until which the rank may keep running if the agent dies
PROFILE = b"p"  # followed by a packet with a request for `rank/profiling/`
DUMP_SIGNAL = 61  # makes faulthandler dump all stacks; it is SIGRTMAX - 3, which no known library uses
# Parents stop their children with SIGINT, SIGPIPE or SIGTERM, so these return codes are not reported as crashes.
DELIBERATE_EXIT_CODES = (-2, -13, -15)

_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def with_hook(env: Mapping[str, str], role: str, settings: str = "") -> dict[str, str]:
    """Return `env` plus the environment variables that make Python load `rank/boot/sitecustomize.py`.

    That file removes them again. `role` is "rank", "worker" or "parent".
    """
    path = os.pathsep.join(filter(None, [_BOOT_FOLDER, env.get("PYTHONPATH")]))
    had_path = "y" if "PYTHONPATH" in env else ""
    return {**env, "PYTHONPATH": path, "MUSTER_HOOK": f"{role}:{had_path}:{settings}"}


def is_live_descendant(pid: int) -> bool:
    """Return whether `pid` is a live descendant of this process. A pid received earlier may have been reused."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, parent = file.read(1024).rpartition(b")")[2].split()[:2]
    except (OSError, ValueError):
        return False
    return state != b"Z" and (int(parent) == os.getpid() or is_live_descendant(int(parent)))


def pack(value: Any) -> bytes:
    """Encode a value as one packet."""
    body = marshal.dumps(value, 4)
    return len(body).to_bytes(_HEADER_BYTES, "little") + body


def unpack(buffer: bytearray) -> list[Any]:
    """Remove the complete packets from the front of `buffer`, and return their values."""
    values = []
    while len(buffer) >= (end := _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")):
        values.append(marshal.loads(buffer[_HEADER_BYTES:end]))
        del buffer[:end]
    return values


def send(fd: int, value: Any) -> None:
    """Write a value to `fd` as one packet, blocking until all of it is written."""
    data = memoryview(pack(value))
    while data:
        data = data[os.write(fd, data) :]


def receive(fd: int) -> Any:
    """Wait for the next packet on `fd` and return its value, or None if the other end has closed."""
    header = _read_exactly(fd, _HEADER_BYTES)
    body = header and _read_exactly(fd, int.from_bytes(header, "little"))
    return marshal.loads(body) if body else None


def _read_exactly(fd: int, size: int) -> bytes:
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
