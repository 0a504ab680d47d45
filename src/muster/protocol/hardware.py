"""What a host reports of its hardware."""

from typing import Literal, NamedTuple

from muster.protocol.message import message

# A warning is shown when it is found. A note is shown only in a verdict, and by `muster check`.
Severity = Literal["fatal", "warning", "note"]


class Fault(NamedTuple):
    """Something wrong with one part of a host. Its sentence is `subject`, the host's name, and `text`."""

    severity: Severity
    subject: str  # As in "GPU 5".
    text: str  # As in "fell off the bus (Xid 79)".
    local_ranks: tuple[int, ...] = ()  # The ranks that are taken to use that part.
    evidence: tuple[str, ...] = ()  # Lines for the host's provider.
    persists: bool = False  # The fault stays until the GPU is reset, so another attempt on the host cannot work.

    def sentence(self, host: str) -> str:
        """Return the fault in words."""
        return f"{self.subject} on {host} {self.text}"


@message
class HealthReport(NamedTuple):
    """The result of a host's check of its hardware."""

    faults: tuple[Fault, ...] = ()
    devices: dict[str, str] = {}  # noqa: RUF012  (the line that identifies each local rank's GPU)
    held_memory: str = ""  # Says which GPU still holds the memory of ended ranks. `MemoryFreed` follows if that ends.
    is_answer: bool = True  # False for faults that the host reports unasked.

    @property
    def is_fatal(self) -> bool:
        return any(fault.severity == "fatal" for fault in self.faults)


@message
class MemoryFreed(NamedTuple):
    """The GPU memory that a `HealthReport` found held is free again."""
