"""When a host checks its hardware, and what it tells the coordinator."""

import socket
from collections.abc import Callable

from muster.agent.connection import Uplink
from muster.agent.health.monitor import HealthMonitor
from muster.protocol.events import Checked
from muster.protocol.hardware import Fault, HealthReport, MemoryFreed


class HealthChecks:
    """Makes the check before the first attempt by itself, and later ones when the coordinator asks.

    With `is_lenient`, as under --no-check, a fault that the host had before the job began is never fatal.
    """

    def __init__(self, monitor: HealthMonitor, uplink: Uplink, *, is_lenient: bool) -> None:
        self._monitor, self._uplink, self._is_lenient = monitor, uplink, is_lenient
        self._accepted: set[tuple[str, str]] = set()
        self._first_sent: set[Fault] = set()
        self._is_first_done = False
        self._held_back: Checked | None = None
        self._has_sent_preflight = False
        monitor.check(self._on_first_check)

    def send_with_preflight(self, checked: Checked, when_needed: Callable[[Callable[[], object]], object]) -> None:
        """Send preflight's result after the first check's, but no later than `when_needed` calls back.

        The coordinator starts the job on that result, so the check delays only a start that is waiting anyway. A check
        that takes longer is reported when it is done, and may then end the attempt.
        """
        self._held_back = checked
        if self._is_first_done:
            self._send_preflight()
        else:
            when_needed(self._send_preflight)

    def answer(self, *, ranks_have_ended: bool) -> None:
        """Check the hardware for the coordinator."""
        self._monitor.check(lambda: self._send_answer(ranks_have_ended))

    def _on_first_check(self) -> None:
        self._is_first_done = True
        if self._has_sent_preflight:
            self._send_first_faults()
        else:
            self._send_preflight()

    def _send_preflight(self) -> None:
        if checked := self._held_back:
            self._held_back, self._has_sent_preflight = None, True
            self._send_first_faults()
            self._uplink.send(checked)

    def _send_first_faults(self) -> None:
        faults = self._monitor.faults()
        if self._is_lenient:
            self._accepted |= {(fault.subject, fault.text) for fault in faults}
        new = [fault for fault in faults if fault not in self._first_sent]
        self._first_sent.update(new)
        if new:
            self._uplink.send(HealthReport(tuple(map(self._softened, new)), is_answer=False))

    def _send_answer(self, ranks_have_ended: bool) -> None:
        report = self._monitor.report(ranks_have_ended=ranks_have_ended)
        self._uplink.send(report._replace(faults=tuple(map(self._softened, report.faults))))
        if report.held_memory:
            self._monitor.when_memory_is_free(lambda: self._uplink.send(MemoryFreed()))

    def _softened(self, fault: Fault) -> Fault:
        is_accepted = fault.severity == "fatal" and (fault.subject, fault.text) in self._accepted
        return fault._replace(severity="warning") if is_accepted else fault


def warn_of_fatal_faults(monitor: HealthMonitor, uplink: Uplink) -> None:
    """Warn a command or a task, which may need no GPU, or may train with no launch that would check the host."""
    for fault in monitor.faults():
        if fault.severity == "fatal":
            uplink.notify(f"warning: {fault.sentence(socket.gethostname())}")
