"""Keep the memory that holds the snapshots of `muster.checkpoint`, so that it outlives the ranks.

Each slot is an anonymous file, which the kernel frees when the agent and the ranks have gone, however they end. The
ranks fill the slots, and the agent reads only their labels. `checkpoint/snapshots/slot.py` describes a slot.
"""

import contextlib
import json
import os
import socket
from collections.abc import Callable
from typing import Any

from muster.agent.monitor.oom import MemoryMonitor
from muster.protocol.snapshots import HeldSnapshot, SnapshotId, SnapshotWritten, WriteSnapshot
from muster.system import processes
from muster.system.event_loop import Loop
from muster.system.sockets import accept_same_user, listen_unix

_LABEL_BYTES = 256
_SHARE_LEFT_FREE = 0.1  # of the memory limit, for the ranks to grow into


class _Series:
    """The slots for one checkpoint directory."""

    def __init__(self) -> None:
        self.owners: dict[int, int] = {}  # the local rank that looks after each slot, by file descriptor
        self.generation = 0  # the newest that this job has begun
        self.writer: list[str] = []  # the command that writes slots as a save
        self.is_finished = False


class SnapshotMemory:
    """Hands slots to this host's ranks. They find its socket through `key`, which is on their progress pages."""

    def __init__(self, loop: Loop, memory: MemoryMonitor) -> None:
        self._loop, self._memory = loop, memory
        self._series: dict[int, _Series] = {}
        self.key = int.from_bytes(os.urandom(7), "little") + 1
        self._listener = listen_unix(f"muster-snapshots-{self.key:x}", socket.SOCK_SEQPACKET)
        self._connections: set[socket.socket] = set()
        loop.on_readable(self._listener.fileno(), self._accept)

    @property
    def is_in_use(self) -> bool:
        """Whether any rank has used `muster.checkpoint`."""
        return bool(self._series)

    def held(self) -> tuple[HeldSnapshot, ...]:
        """Return the snapshots of which this host has whole parts."""
        parts: dict[tuple[SnapshotId, int], set[int]] = {}
        for number, series in self._series.items():
            for label in filter(None, map(_label, series.owners)):
                snapshot = SnapshotId(number, label["generation"], label["step"])
                parts.setdefault((snapshot, label["ranks"]), set()).add(label["rank"])
        return tuple(HeldSnapshot(snapshot, ranks, tuple(sorted(own))) for (snapshot, ranks), own in parts.items())

    def write(self, command: WriteSnapshot, env: dict[str, str], send: Callable[[SnapshotWritten], object]) -> None:
        """Start the process that writes parts of a snapshot as a save, and report when it has ended."""
        snapshot, output = command.snapshot, bytearray()
        series = self._series.get(snapshot.series, _Series())
        slots = {
            label["rank"]: slot
            for slot in series.owners
            if (label := _label(slot)) and (label["generation"], label["step"]) == (snapshot.generation, snapshot.step)
        }
        if not command.parts or not slots.keys() >= set(command.parts):
            send(SnapshotWritten(snapshot, problem="this host no longer has it"))
            return
        reading, writing = os.pipe()

        def on_output() -> None:
            output.extend(more := os.read(reading, 1 << 16))
            if not more:
                self._loop.on_readable(reading, None)
                os.close(reading)
                send(_outcome(snapshot, output.decode(errors="replace")))

        numbered = {number: slots[part] for number, part in enumerate(command.parts, 3)}
        argv = [*series.writer, str(series.generation), *map(str, numbered)]
        try:
            processes.spawn(argv, env, {1: writing, 2: writing, **numbered})
        except OSError as error:
            output.extend(f"cannot start {argv[0]}: {error.strerror}".encode())
        os.close(writing)
        self._loop.on_readable(reading, on_output)

    def close(self) -> None:
        """Free all memory, and stop listening."""
        for each in (self._listener, *self._connections):
            self._loop.on_readable(each.fileno(), None)
            each.close()
        for series in self._series.values():
            _release(series, list(series.owners))

    def _accept(self) -> None:
        while accepted := accept_same_user(self._listener):
            self._serve(accepted[0])

    def _serve(self, connection: socket.socket) -> None:
        series, owner = _Series(), 0

        def on_request() -> None:
            nonlocal series, owner
            try:
                request = json.loads(connection.recv(1 << 16))
                if request["request"] == "open":
                    series, owner = self._series.setdefault(request["series"], _Series()), request["owner"]
                socket.send_fds(connection, [b"."], self._answer(request, series, owner))
            except (OSError, ValueError, LookupError):  # The rank has ended.
                self._loop.on_readable(connection.fileno(), None)
                self._connections.remove(connection)
                connection.close()

        self._connections.add(connection)
        self._loop.on_readable(connection.fileno(), on_request)

    def _answer(self, request: dict[str, Any], series: _Series, owner: int) -> list[int]:
        """Carry out a request, and return the slots to send back."""
        match request["request"]:
            case "open":
                series.writer = request["writer"]
                return [slot for slot, earlier in series.owners.items() if earlier % request["owners"] == owner]
            case "begin":
                series.generation, series.is_finished = request["generation"], False
            case "allocate":
                return self._allocate(series, owner, request["size"])
            case "release":
                _release(series, [slot for slot in series.owners if os.fstat(slot).st_ino == request["slot"]])
            case "finish":
                series.is_finished = True
        return []

    def _allocate(self, series: _Series, owner: int, size: int) -> list[int]:
        for other in self._series.values():
            if other.is_finished and other is not series:
                _release(other, list(other.owners))
        limit, room = self._memory.room()
        # Slots that other ranks have just been given do not count as used until their pages are touched.
        statuses = [os.fstat(slot) for each in self._series.values() for slot in each.owners]
        promised = sum(max(status.st_size - status.st_blocks * 512, 0) for status in statuses)
        if size > room - promised - limit * _SHARE_LEFT_FREE:
            return []
        slot = os.memfd_create("muster-snapshot")
        try:
            os.ftruncate(slot, size)
        except OSError:  # as under `ulimit -f`
            os.close(slot)
            return []
        series.owners[slot] = owner
        return [slot]


def _label(slot: int) -> dict[str, int] | None:
    line = os.pread(slot, _LABEL_BYTES, 0).partition(b"\n")[0]
    return json.loads(line) if line.startswith(b"{") else None


def _release(series: _Series, slots: list[int]) -> None:
    for slot in slots:
        del series.owners[slot]
        os.close(slot)


def _outcome(snapshot: SnapshotId, output: str) -> SnapshotWritten:
    lines = output.strip().splitlines() or ["the process that was writing it was killed"]
    for line in reversed(lines):
        with contextlib.suppress(ValueError, TypeError):
            return SnapshotWritten(snapshot, **json.loads(line))
    return SnapshotWritten(snapshot, problem=lines[-1][:200])
