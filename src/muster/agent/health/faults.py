"""Deciding what readings of the hardware mean. Nothing here does I/O.

Only three things are fatal, and only on a GPU that the job uses: a lost GPU, a broken driver, and an uncorrected ECC
error or a fatal Xid that is new or still awaits a reset. Everything else also occurs in healthy jobs. It is a warning
if it is likely to slow or break the job, and otherwise a note, which only a verdict or `muster check` shows.
"""

from collections.abc import Iterator, Mapping

from muster import formatting
from muster.agent.health.readings import GpuReading, PortReading, Reading
from muster.protocol.hardware import Fault, Severity

DRIVER = "the NVIDIA driver"

# The Xids after which NVIDIA's Xid catalog says to reset the GPU or reboot the host. Of that list, those that a program
# can cause (109) or that only announce something (155, 156) are left out.
FATAL_XIDS = {
    79: "fell off the bus",
    48: "had a double-bit ECC error",
    95: "had an uncontained memory error",
    140: "had an ECC error that it could not recover from",
    64: "failed to remap faulty memory",
    46: "stopped processing",
    62: "halted",
    110: "had a security fault",
    119: "stopped answering the driver",
    120: "had an error in its system processor",
    136: "failed to train a link",
    143: "failed to initialize",
    158: "timed out",
}
_OTHER_XIDS = {
    13: "a graphics engine exception, which a bug in a kernel can cause",
    31: "a memory page fault, which a bug in a kernel can cause",
    63: "a remapping of faulty memory",
    74: "an NVLink error",
    92: "a high rate of corrected ECC errors",
    94: "a contained memory error",
    109: "a context switch timeout",
}
_ROUTINE_XIDS = (43, 45)  # The driver logs these whenever a process is killed in the middle of its work.

# nvmlDeviceGpuRecoveryAction_t. With any other value, such as "drain and reset", the GPU can still be used.
_RESET_ACTIONS = {1: "a GPU reset", 2: "a reboot", 6: "a bus reset", 7: "a reboot"}
# The bits of nvmlClocksEventReasons that mean trouble. The power cap is not one: busy GPUs are usually at their cap.
_SLOWDOWNS = {
    0x40: "hardware thermal slowdown",
    0x20: "software thermal slowdown",
    0x80: "power brake",
    0x08: "hardware slowdown",
}


def describe(index: int, gpu: GpuReading, driver_version: str) -> str:
    """Return the line by which a provider can identify the GPU."""
    labelled = {"UUID": gpu.uuid, "serial": gpu.serial, "PCI": gpu.pci, "driver": driver_version}
    parts = [gpu.name, *(f"{label} {value}" for label, value in labelled.items() if value)]
    return f"GPU {index}: {', '.join(filter(None, parts))}"


def slowdown(gpu: GpuReading) -> str:
    """Return why the GPU is throttled, or "" if it is not."""
    return next((name for bit, name in _SLOWDOWNS.items() if gpu.clock_reasons & bit), "")


def find_faults(now: Reading, before: Reading | None, in_use: Mapping[int, tuple[int, ...]]) -> list[Fault]:
    """Return the faults in a reading. `before` is the reading from before the attempt, and None for the first one.

    `in_use` has the GPUs that the job uses, each with the local ranks that are taken to run on it.
    """
    faults = list(_driver_faults(now))
    most_links = max((gpu.nvlinks_up or 0 for gpu in now.gpus), default=0)
    for index, local_ranks in in_use.items():
        gpu, earlier = now.gpus[index], before.gpus[index] if before else None
        identity = describe(index, gpu, now.driver_version)
        fatal = _fatal_fault(gpu, earlier)
        found = [fatal] if fatal else [*_memory_faults(gpu), *_other_faults(gpu, earlier, most_links)]
        for fault in found:
            evidence = (identity, *fault.evidence)
            faults.append(fault._replace(subject=f"GPU {index}", local_ranks=local_ranks, evidence=evidence))
    return faults + list(_port_faults(now.ports, before.ports if before else ()))


def _driver_faults(now: Reading) -> Iterator[Fault]:
    if now.driver_error:
        yield Fault("fatal", DRIVER, "is broken", evidence=(now.driver_error,), persists=True)
    elif now.driver_doubt:
        yield Fault("warning", DRIVER, f"may be broken: {now.driver_doubt}")
    elif now.blocked:
        about = "" if now.blocked_gpu is None else f" for GPU {now.blocked_gpu}"
        yield Fault("warning", DRIVER, f"does not answer: {now.blocked} has not returned{about}")


def _new_xids(gpu: GpuReading, earlier: GpuReading | None) -> dict[int, str]:
    """Return each Xid since the earlier reading, with its line of the kernel log if there is one."""
    xids: dict[int, str] = {}
    for xid, line in gpu.xids[len(earlier.xids) if earlier else 0 :]:
        xids[xid] = xids.get(xid) or line
    return xids


def _fatal_fault(gpu: GpuReading, earlier: GpuReading | None) -> Fault | None:
    xids = _new_xids(gpu, earlier)
    new_errors = gpu.uncorrected_ecc - earlier.uncorrected_ecc if earlier else 0
    action = _RESET_ACTIONS.get(gpu.recovery_action)
    ecc_awaits_reset = gpu.uncorrected_ecc > 0 and (gpu.remap_pending or gpu.remap_failed or gpu.recovery_action > 0)
    evidence = _fatal_evidence(gpu, xids)

    def fatal(text: str, *, persists: bool = True) -> Fault:
        return Fault("fatal", "", text, evidence=evidence, persists=persists)

    if xid := next((xid for xid in FATAL_XIDS if xid in xids), None):
        return fatal(f"{FATAL_XIDS[xid]} (Xid {xid})")
    if gpu.error:
        return fatal("needs a reset" if "RESET" in gpu.error else "is lost")
    if new_errors > 0:
        return fatal("had an uncorrected ECC error", persists=ecc_awaits_reset)
    if ecc_awaits_reset:
        return fatal("has had an uncorrected ECC error, and still awaits a reset")
    return fatal(f"has had a fault, and still awaits {action}") if action else None


def _fatal_evidence(gpu: GpuReading, xids: dict[int, str]) -> tuple[str, ...]:
    lines = [line or f"NVML reported Xid {xid}" for xid, line in xids.items() if xid not in _ROUTINE_XIDS][:6]
    if gpu.error:
        lines.append(f"NVML answers {gpu.error}")
    if gpu.uncorrected_ecc:
        lines.append(f"uncorrected ECC errors since the last reset: {gpu.uncorrected_ecc}")
    if gpu.remap_failed or gpu.remap_pending:
        lines.append(f"row remapping: {'failed' if gpu.remap_failed else 'pending'}")
    if action := _RESET_ACTIONS.get(gpu.recovery_action):
        lines.append(f"the driver asks for {action}")
    return tuple(lines)


def _memory_faults(gpu: GpuReading) -> Iterator[Fault]:
    if gpu.remap_failed:
        yield Fault("warning", "", "has failed to remap faulty memory")
    elif gpu.remap_pending:
        yield Fault("warning", "", "has faulty memory that will be remapped only at its next reset")
    elif gpu.recovery_action:
        yield Fault("warning", "", "is to be drained and reset, says the driver")
    if gpu.uncorrected_ecc:
        errors = formatting.count(gpu.uncorrected_ecc, "uncorrected ECC error")
        yield Fault("note", "", f"had {errors} before this attempt")


def _other_faults(gpu: GpuReading, earlier: GpuReading | None, most_links: int) -> Iterator[Fault]:
    for xid, line in list(_new_xids(gpu, earlier).items())[:6]:
        if xid not in _ROUTINE_XIDS:
            meaning = f", {_OTHER_XIDS[xid]}" if xid in _OTHER_XIDS else ""
            yield Fault("warning", "", f"logged Xid {xid}{meaning}", evidence=(line,) if line else ())
    if gpu.fabric_error:
        yield Fault("warning", "", f"is not on the NVLink fabric: {gpu.fabric_error}; check nvidia-fabricmanager")
    had_links = earlier.nvlinks_up or 0 if earlier else 0
    if gpu.nvlinks_up is not None and gpu.nvlinks_up < max(had_links, most_links):
        # Where bridges join only some GPUs, they differ by design.
        severity: Severity = "warning" if gpu.nvlinks_up < had_links else "note"
        yield Fault(severity, "", f"has {gpu.nvlinks_up} of {max(had_links, most_links)} NVLinks up")
    if reason := slowdown(gpu):
        yield Fault("note", "", f"is throttled to {gpu.clock} MHz by {reason}")


def _port_faults(ports: tuple[PortReading, ...], earlier: tuple[PortReading, ...]) -> Iterator[Fault]:
    """A port that was never up is only a note, because many hosts have adapters that are not cabled."""
    before = {port.name: port for port in earlier}
    for port in ports:
        subject, was = f"InfiniBand port {port.name}", before.get(port.name, port)
        if port.state != "ACTIVE":
            went_down = was.state == "ACTIVE"
            if went_down or port.is_cabled or port.times_down:
                yield Fault("warning" if went_down else "note", subject, f"is {port.state}, not ACTIVE")
        elif port.times_down > was.times_down:
            times = formatting.count(port.times_down - was.times_down, "time")
            yield Fault("warning", subject, f"went down {times} during this attempt")
        elif was.state == "ACTIVE" and port.rate != was.rate:
            yield Fault("warning", subject, f"changed its rate from {was.rate} to {port.rate}")
