"""What the probe process reads. A field keeps its default where the driver, the GPU or the kernel cannot tell."""

from typing import Any, NamedTuple


class GpuReading(NamedTuple):
    """The state of one GPU."""

    uuid: str = ""
    name: str = ""
    serial: str = ""
    pci: str = ""  # As the kernel log spells it: 0000:3b:00.
    mig_devices: tuple[str, ...] = ()  # The UUIDs of its MIG instances.
    error: str = ""  # The NVML error which shows that the GPU is lost or needs a reset.

    # These are read every second.
    utilization: int | None = None
    memory_used: int = 0
    memory_total: int = 0
    processes: dict[int, int] = {}  # noqa: RUF012  (the bytes that each pid holds)
    clock: int = 0  # Of the SMs, in MHz.
    clock_reasons: int = 0  # NVML's bits for why the clock is below its maximum.

    # These are read by a full check.
    uncorrected_ecc: int = 0  # Since the driver was loaded or the GPU was reset.
    remap_pending: bool = False  # Faulty memory is to be replaced at the next reset.
    remap_failed: bool = False
    recovery_action: int = 0  # What the driver asks for. `faults.py` has the values.
    nvlinks_up: int | None = None
    fabric_error: str = ""

    # Each Xid since the probe started, with its line of the kernel log if that can be read.
    xids: tuple[tuple[int, str], ...] = ()


class PortReading(NamedTuple):
    """The state of one InfiniBand or RoCE port."""

    name: str  # As NCCL_IB_HCA spells it: mlx5_0:1.
    state: str
    is_cabled: bool
    rate: str
    times_down: int


class Reading(NamedTuple):
    """The state of the host. GPUs are in the order of their physical ids, and a lost GPU keeps its place."""

    gpus: tuple[GpuReading, ...] = ()
    ports: tuple[PortReading, ...] = ()
    driver_version: str = ""
    driver_error: str = ""  # Why the driver cannot be used on a host that has NVIDIA GPUs.
    driver_doubt: str = ""  # Why it may be broken, where that is not certain.
    blocked: str = ""  # The call that has not returned. The other fields are then from before it.
    blocked_gpu: int | None = None
    check: int = 0  # The number of the latest request that a full check has answered.

    def to_plain(self) -> dict[str, Any]:
        """Return the reading as built-in types, which `marshal` can write."""
        return self._asdict() | {"gpus": list(map(tuple, self.gpus)), "ports": list(map(tuple, self.ports))}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Reading":
        """Reverse `to_plain`."""
        gpus, ports = tuple(map(GpuReading._make, plain["gpus"])), tuple(map(PortReading._make, plain["ports"]))
        return cls(**plain)._replace(gpus=gpus, ports=ports)
