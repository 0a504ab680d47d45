"""NVIDIA's management library, called through ctypes. Only the probe process may use this module.

Names, constants and layouts follow nvml.h of driver 580. A function that an older driver lacks, or that a GPU does not
support, is skipped.
"""

import ctypes
import time
from ctypes import byref, c_uint, c_ulonglong, c_void_p
from typing import Any

from muster.agent.health.readings import GpuReading

LIBRARY = "libnvidia-ml.so.1"

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED = 3, 4, 9
_FUNCTION_NOT_FOUND = 13
GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH, UNKNOWN = 15, 16, 18, 999
_ERROR_NAMES = {
    8: "INSUFFICIENT_POWER",
    DRIVER_NOT_LOADED: "DRIVER_NOT_LOADED",
    10: "TIMEOUT",
    11: "IRQ_ISSUE",
    GPU_IS_LOST: "GPU_IS_LOST",
    RESET_REQUIRED: "RESET_REQUIRED",
    17: "OPERATING_SYSTEM",
    VERSION_MISMATCH: "LIB_RM_VERSION_MISMATCH",
    27: "NOT_READY",
    UNKNOWN: "UNKNOWN",
}
# These errors of nvmlDeviceGetHandleByIndex mean that the GPU is there and cannot be used.
_UNUSABLE = (8, 11, GPU_IS_LOST, RESET_REQUIRED, UNKNOWN)

_XID_EVENT = 0x8
_RECOVERY_ACTION_FIELD = 230
_UNCORRECTED, _VOLATILE, _SM_CLOCK = 1, 0, 1
_FABRIC_NOT_SUPPORTED, _FABRIC_COMPLETED = 0, 3
_MAX_NVLINKS, _MAX_PROCESSES, _MAX_EVENTS = 36, 256, 256
_NOT_AVAILABLE = (1 << 64) - 1


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Pci = _struct(
    legacy_id=ctypes.c_char * 16, domain=c_uint, bus=c_uint, device=c_uint, ids=c_uint * 2, bus_id=ctypes.c_char * 32
)
_Memory = _struct(total=c_ulonglong, free=c_ulonglong, used=c_ulonglong)
_Process = _struct(pid=c_uint, memory=c_ulonglong, instances=c_uint * 2)
_Field = _struct(id=c_uint, scope=c_uint, times=ctypes.c_int64 * 2, type=c_uint, result=c_uint, value=c_ulonglong)
_Event = _struct(device=c_void_p, type=c_ulonglong, data=c_ulonglong, instances=c_uint * 2)
_Fabric = _struct(cluster=ctypes.c_ubyte * 16, status=c_uint, clique=c_uint, state=ctypes.c_ubyte)


def error_name(code: int) -> str:
    """Return the name of one of NVML's return codes."""
    return f"NVML_ERROR_{_ERROR_NAMES[code]}" if code in _ERROR_NAMES else f"NVML error {code}"


class Nvml:
    """The library, and a handle for each GPU. Creating this raises `OSError` if the library is not installed."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)
        self._handles: list[c_void_p | None] = []
        self._events: c_void_p | None = None
        self._errors: dict[int, str] = {}
        # The function under way, its GPU, and when it was called. Another thread reads this.
        self.current_call: tuple[str, int | None, float] | None = None

    def initialize(self) -> int:
        """Connect to the driver, and return NVML's code, which is 0 for success."""
        return self._call("nvmlInit_v2", None)

    def driver_version(self) -> str:
        """Return the version of the loaded driver."""
        text = ctypes.create_string_buffer(96)
        return "" if self._call("nvmlSystemGetDriverVersion", None, text, len(text)) else _decoded(text)

    def list_gpus(self) -> list[GpuReading]:
        """Return the identity and the memory of each GPU that this process is allowed to see."""
        count = c_uint()
        found: list[GpuReading] = []
        self._call("nvmlDeviceGetCount_v2", None, byref(count))
        for position in range(count.value):
            handle, index = c_void_p(), len(found)
            code = self._call("nvmlDeviceGetHandleByIndex_v2", index, position, byref(handle))
            if code in _UNUSABLE:
                self._handles.append(None)
                self._errors[index] = error_name(code)
                found.append(GpuReading(error=self._errors[index]))
            elif not code:  # Any other GPU is hidden by a cgroup, and CUDA does not number it.
                self._handles.append(handle)
                found.append(self._identify(index))
        return found

    def sample(self, index: int, gpu: GpuReading) -> GpuReading:
        """Return the reading with the GPU's present load, memory, processes and clock."""
        rates, reasons = (c_uint * 2)(), c_ulonglong()
        has_rates = self._ask("GetUtilizationRates", index, rates)
        # Drivers before 535 have only the second name.
        if not self._ask("GetCurrentClocksEventReasons", index, byref(reasons)):
            self._ask("GetCurrentClocksThrottleReasons", index, byref(reasons))
        gpu = self._with_memory(index, gpu)
        return gpu._replace(
            utilization=rates[0] if has_rates else None,
            processes=self._processes(index),
            clock=self._number("GetClockInfo", index, _SM_CLOCK) or 0,
            clock_reasons=reasons.value,
            error=self._errors.get(index, ""),
        )

    def check(self, index: int, gpu: GpuReading) -> GpuReading:
        """Return the reading with everything that bears on the GPU's health."""
        ecc, field = c_ulonglong(), _Field(id=_RECOVERY_ACTION_FIELD)
        corrected, uncorrected, pending, failed = c_uint(), c_uint(), c_uint(), c_uint()
        has_ecc = self._ask("GetTotalEccErrors", index, _UNCORRECTED, _VOLATILE, byref(ecc))
        if not self._ask("GetRemappedRows", index, *map(byref, (corrected, uncorrected, pending, failed))):
            self._ask("GetRetiredPagesPendingStatus", index, byref(pending))  # GPUs before Ampere retire pages.
        has_action = self._ask("GetFieldValues", index, 1, byref(field)) and not field.result
        return self.sample(index, gpu)._replace(
            uncorrected_ecc=ecc.value if has_ecc else gpu.uncorrected_ecc,
            remap_pending=bool(pending.value),
            remap_failed=bool(failed.value),
            recovery_action=field.value & 0xFFFFFFFF if has_action else 0,
            nvlinks_up=self._nvlinks_up(index),
            fabric_error=self._fabric_error(index),
            error=self._errors.get(index, ""),
        )

    def listen_for_xids(self, indexes: list[int]) -> None:
        """Have the driver queue the Xid events of these GPUs. Unlike the kernel log, this needs no privilege."""
        events = c_void_p()
        if not self._call("nvmlEventSetCreate", None, byref(events)):
            self._events = events
            for index in indexes:
                self._ask("RegisterEvents", index, c_ulonglong(_XID_EVENT), events)

    def take_xids(self) -> list[tuple[int, int]]:
        """Return the GPU and the number of each Xid that has been queued since the last call."""
        indexes = {handle.value: index for index, handle in enumerate(self._handles) if handle is not None}
        found, event = [], _Event()
        for _ in range(_MAX_EVENTS):
            if self._events is None or self._call("nvmlEventSetWait_v2", None, self._events, byref(event), 0):
                break
            if event.type == _XID_EVENT and event.device in indexes:
                found.append((indexes[event.device], event.data))
        return found

    def _identify(self, index: int) -> GpuReading:
        pci = _Pci()
        has_pci = self._ask("GetPciInfo_v3", index, byref(pci))
        gpu = GpuReading(
            uuid=self._text("GetUUID", index),
            name=self._text("GetName", index),
            serial=self._text("GetSerial", index),
            pci=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if has_pci else "",
            mig_devices=self._mig_devices(index),
        )
        return self._with_memory(index, gpu)._replace(error=self._errors.get(index, ""))

    def _mig_devices(self, index: int) -> tuple[str, ...]:
        current, pending = c_uint(), c_uint()
        if not self._ask("GetMigMode", index, byref(current), byref(pending)) or not current.value:
            return ()
        found, handle, uuid = [], c_void_p(), ctypes.create_string_buffer(96)
        for slot in range(self._number("GetMaxMigDeviceCount", index) or 0):
            is_filled = self._ask("GetMigDeviceHandleByIndex", index, slot, byref(handle))
            if is_filled and not self._call("nvmlDeviceGetUUID", index, handle, uuid, len(uuid)):
                found.append(_decoded(uuid))
        return tuple(found)

    def _with_memory(self, index: int, gpu: GpuReading) -> GpuReading:
        memory = _Memory()
        if self._ask("GetMemoryInfo", index, byref(memory)):
            return gpu._replace(memory_used=memory.used, memory_total=memory.total)
        return gpu

    def _processes(self, index: int) -> dict[int, int]:
        count, processes = c_uint(_MAX_PROCESSES), (_Process * _MAX_PROCESSES)()
        for name in ("GetComputeRunningProcesses_v3", "GetComputeRunningProcesses_v2"):
            if self._ask(name, index, byref(count), processes):
                listed = processes[: count.value]
                return {each.pid: 0 if each.memory == _NOT_AVAILABLE else each.memory for each in listed}
            count.value = _MAX_PROCESSES
        return {}

    def _nvlinks_up(self, index: int) -> int | None:
        states = [self._number("GetNvLinkState", index, link) for link in range(_MAX_NVLINKS)]
        known = [state for state in states if state is not None]
        return sum(known) if known else None

    def _fabric_error(self, index: int) -> str:
        fabric = _Fabric()
        if not self._ask("GetGpuFabricInfo", index, byref(fabric)) or fabric.state == _FABRIC_NOT_SUPPORTED:
            return ""
        if fabric.state != _FABRIC_COMPLETED:
            return "its registration has not finished"
        return f"its registration failed with {error_name(fabric.status)}" if fabric.status else ""

    def _text(self, name: str, index: int) -> str:
        text = ctypes.create_string_buffer(96)
        return _decoded(text) if self._ask(name, index, text, len(text)) else ""

    def _number(self, name: str, index: int, *arguments: int) -> int | None:
        number = c_uint()
        return number.value if self._ask(name, index, *arguments, byref(number)) else None

    def _ask(self, name: str, index: int, *arguments: Any) -> bool:
        """Call nvmlDevice<name> for one GPU, and return whether it succeeded. Remember if the GPU turns out lost."""
        handle = self._handles[index]
        if handle is None:
            return False
        code = self._call(f"nvmlDevice{name}", index, handle, *arguments)
        if code in (GPU_IS_LOST, RESET_REQUIRED):
            self._errors[index] = error_name(code)
        return not code

    def _call(self, name: str, index: int | None, *arguments: Any) -> int:
        function = getattr(self._library, name, None)
        if function is None:
            return _FUNCTION_NOT_FOUND
        self.current_call = name, index, time.monotonic()
        code: int = function(*arguments)
        self.current_call = None
        return code


def count_with_cuda() -> int:
    """Return how many GPUs CUDA itself can use. NVML may be broken where CUDA, which ranks need, is not."""
    count = ctypes.c_int()
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        return 0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)) else count.value
    except (OSError, AttributeError):
        return 0


def _decoded(text: "ctypes.Array[ctypes.c_char]") -> str:
    return text.value.decode(errors="replace")
