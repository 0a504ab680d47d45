"""Find out which of another host's addresses really reach that host.

A name may resolve to loopback, and an address such as docker0's exists on every host. So only a reply counts: each host
listens on a port of its own, and answers each connection with a random nonce.
"""

import contextlib
import os
import socket
from collections.abc import Callable

from muster.protocol.commands import ProbeTarget
from muster.protocol.events import Probed, ProbeResult
from muster.system import network, sockets
from muster.system.event_loop import Loop

_TIMEOUT = 8.0  # seconds; enough for three lost SYNs
_STRAGGLER_WAIT = 0.1  # the wait after every host has answered; its other addresses may never answer


class AddressProber:
    """Answers other hosts' probes, and probes their addresses on request."""

    def __init__(self, loop: Loop, host_index: int, addresses: tuple[str, ...]) -> None:
        self._loop = loop
        self._listener = sockets.listen_tcp(0)
        self.target = ProbeTarget(host_index, addresses, self._listener.getsockname()[1], os.urandom(8).hex())
        loop.on_readable(self._listener.fileno(), self._answer)

    def close(self) -> None:
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()

    def probe(self, targets: tuple[ProbeTarget, ...], on_done: Callable[[Probed], object]) -> None:
        """Try every address of every target at once, and call `on_done` with those that answered."""
        _ProbeRound(self._loop, targets, on_done)

    def _answer(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            connection.send(self.target.nonce.encode())


class _ProbeRound:
    """One set of concurrent connection attempts."""

    def __init__(self, loop: Loop, targets: tuple[ProbeTarget, ...], on_done: Callable[[Probed], object]) -> None:
        self._loop = loop
        self._on_done: Callable[[Probed], object] | None = on_done
        self._reached: list[ProbeResult] = []
        self._unreached = {target.host for target in targets}
        self._pending = 1
        loop.after(_TIMEOUT, self._finish)
        for target in targets:
            for name in target.addresses:
                for address in network.resolve(name)[:1]:
                    self._connect(target, name, address)
        self._finish_one()

    def _connect(self, target: ProbeTarget, name: str, address: str) -> None:
        def on_connected(connection: socket.socket | OSError) -> None:
            if isinstance(connection, OSError):
                self._finish_one()
            else:
                self._loop.on_readable(connection.fileno(), lambda: self._read_nonce(connection, target, name, address))

        self._pending += 1
        sockets.connect_tcp(self._loop, address, target.port, _TIMEOUT, on_connected)

    def _read_nonce(self, connection: socket.socket, target: ProbeTarget, name: str, address: str) -> None:
        self._loop.on_readable(connection.fileno(), None)
        with connection, contextlib.suppress(OSError):
            if connection.recv(64) == target.nonce.encode():
                source = sockets.plain_address(connection.getsockname())
                self._reached.append(ProbeResult(target.host, name, source, address))
                self._unreached.discard(target.host)
        if not self._unreached:
            self._loop.after(_STRAGGLER_WAIT, self._finish)
        self._finish_one()

    def _finish_one(self) -> None:
        self._pending -= 1
        if not self._pending:
            self._finish()

    def _finish(self) -> None:
        on_done, self._on_done = self._on_done, None
        if on_done:
            on_done(Probed(tuple(self._reached)))
