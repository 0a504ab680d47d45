"""Finds which of another host's addresses really lead to it.

A name may resolve to loopback, and an address such as docker0's exists on every host, so only an answer counts: each
host listens on a port of its own, and replies with a nonce.
"""

import contextlib
import os
import socket
from collections.abc import Callable

from muster.protocol.commands import ProbeTarget
from muster.protocol.events import Probed, ProbeResult
from muster.system import network, tcp
from muster.system.event_loop import Loop

PATIENCE = 8.0  # room for three lost SYNs
_STRAGGLER_WAIT = 0.1  # once one address has answered; the rest may be dead ends that never will


class Prober:
    def __init__(self, loop: Loop, host_index: int, addresses: tuple[str, ...]) -> None:
        self._loop = loop
        self._listener = tcp.listen(0)
        self.target = ProbeTarget(host_index, addresses, self._listener.getsockname()[1], os.urandom(8).hex())
        loop.on_readable(self._listener.fileno(), self._answer)

    def close(self) -> None:
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()

    def probe(self, targets: tuple[ProbeTarget, ...], on_done: Callable[[Probed], object]) -> None:
        _Round(self._loop, targets, on_done)

    def _answer(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            connection.send(self.target.nonce.encode())


class _Round:
    def __init__(self, loop: Loop, targets: tuple[ProbeTarget, ...], on_done: Callable[[Probed], object]) -> None:
        self._loop = loop
        self._on_done: Callable[[Probed], object] | None = on_done
        self._reached: list[ProbeResult] = []
        self._unreached = {target.host for target in targets}
        self._open = 1
        loop.after(PATIENCE, self._finish)
        for target in targets:
            for name in target.addresses:
                for address in network.resolve(name)[:1]:
                    self._try(target, name, address)
        self._count_off()

    def _try(self, target: ProbeTarget, name: str, address: str) -> None:
        def on_connected(connection: socket.socket | OSError) -> None:
            if isinstance(connection, OSError):
                self._count_off()
            else:
                self._loop.on_readable(connection.fileno(), lambda: on_answer(connection))

        def on_answer(connection: socket.socket) -> None:
            self._loop.on_readable(connection.fileno(), None)
            with connection, contextlib.suppress(OSError):
                if connection.recv(64) == target.nonce.encode():
                    self._reached.append(
                        ProbeResult(target.host, name, tcp.plain_address(connection.getsockname()), address)
                    )
                    self._unreached.discard(target.host)
            if not self._unreached:
                self._loop.after(_STRAGGLER_WAIT, self._finish)
            self._count_off()

        self._open += 1
        tcp.dial(self._loop, address, target.port, PATIENCE, on_connected)

    def _count_off(self) -> None:
        self._open -= 1
        if not self._open:
            self._finish()

    def _finish(self) -> None:
        on_done, self._on_done = self._on_done, None
        if on_done:
            on_done(Probed(tuple(self._reached)))
