"""This host's GPUs and CPU cores, found through NVML and without initialising CUDA."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Mapping, Sequence

from muster.errors import MusterError, UsageError
from muster.job import devices
from muster.job.model import Binding

# Accelerators that only torch can count: AMD, Intel, Gaudi and Ascend.
_OTHER_ACCELERATORS = ("/dev/kfd", "/sys/module/xe", "/sys/module/i915", "/dev/accel", "/dev/davinci_manager")


class Hardware:
    """Counts and measures this host's devices. What NVML cannot tell is asked of torch, in a subprocess of `python`."""

    def __init__(self, python: str, env: Mapping[str, str]) -> None:
        self._python, self._env = python, env
        self.used: dict[str, tuple[int, int]] = {}  # (used, total) bytes by physical id, filled in when GPUs are listed

    def gpus(self) -> list[str]:
        """Return the UUID of each GPU by physical id, or "" where it is not known."""
        return self._gpus

    @functools.cached_property
    def nvidia_gpus(self) -> list[str]:
        return _nvidia_gpus(self.used)

    @functools.cached_property
    def _gpus(self) -> list[str]:
        if self.nvidia_gpus or not os.path.exists("/dev/kfd"):
            return self.nvidia_gpus
        try:
            return ["" for _ in range(int(self._ask_torch("torch.cuda.device_count()", unmasked=True)))]
        except MusterError:
            return []

    def is_any_busy(self, gpus: Sequence[str]) -> bool:
        """Return whether one of these GPUs has just run a kernel. A GPU that cannot be queried counts as busy."""
        return any(self.load(gpu)[0] != 0 for gpu in gpus)

    def load(self, gpu: str) -> tuple[int | None, int]:
        """Return a GPU's recent utilisation in percent, or None if it cannot be queried, and its bytes in use."""
        handle, rates, memory = ctypes.c_void_p(), (ctypes.c_uint * 2)(), (ctypes.c_ulonglong * 3)()
        with contextlib.suppress(OSError, AttributeError, ValueError, IndexError):
            nvml, uuid = self._nvml, self._gpus[int(devices.physical(gpu, self.gpus))].encode()
            found = uuid and not nvml.nvmlDeviceGetHandleByUUID(uuid, ctypes.byref(handle))
            if found and not nvml.nvmlDeviceGetUtilizationRates(handle, rates):
                with contextlib.suppress(AttributeError):
                    nvml.nvmlDeviceGetMemoryInfo(handle, memory)
                return rates[0], memory[2]
        return None, 0

    @functools.cached_property
    def _nvml(self) -> ctypes.CDLL:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        nvml.nvmlInit_v2()
        return nvml

    def count(self, kind: str) -> int:
        """Return the number of ranks that torchrun's `--nproc-per-node KIND` means on this host."""
        cpus = len(os.sched_getaffinity(0))
        if kind == "cpu":
            return cpus
        if kind in ("gpu", "auto"):
            number = len(devices.visible(self._env.get(devices.VISIBLE_DEVICES), self.gpus)) if self.gpus() else 0
            if kind == "auto" and not self.gpus() and any(map(os.path.exists, _OTHER_ACCELERATORS)):
                number = int(
                    self._ask_torch("torch.accelerator.device_count() if hasattr(torch, 'accelerator') else 0")
                )
        else:
            number = int(self._ask_torch(f"getattr(getattr(torch, {kind!r}, 0), 'device_count', int)()"))
        if not number and kind != "auto":
            raise UsageError(
                f"--nproc-per-node {kind}: no such device is visible",
                hint="give a number of ranks, or one of auto, cpu, gpu and xpu",
            )
        return number or cpus

    def bind(self, binding: Binding, ranks: int) -> list[list[int]]:
        """Return the CPUs that each local rank is bound to."""
        if binding.mode != "cores":
            options = f"b.NumaOptions(affinity_mode=b.AffinityMode({binding.mode!r}))"
            cpus = f"b._get_validated_logical_cpus_to_bind_to(gpu_index=i, numa_options={options})"
            answer = self._ask_torch(
                f"';'.join(','.join(map(str, {cpus})) for i in range({ranks}))", "import torch.numa.binding as b"
            )
            return [[int(cpu) for cpu in part.split(",")] for part in answer.split(";")]
        allowed = os.sched_getaffinity(0)
        cores = list(binding.cores) or _one_cpu_per_core(allowed)
        if not allowed.issuperset(cores) or len(cores) < ranks:
            raise UsageError(
                f"cannot bind {ranks} ranks to the cores {','.join(map(str, cores))}",
                evidence=f"each rank needs one of its own, out of {','.join(map(str, sorted(allowed)))}",
                hint="change --bind_core_list, or start fewer ranks",
            )
        each = len(cores) // ranks
        return [cores[each * rank : each * (rank + 1)] for rank in range(ranks)]

    def _ask_torch(self, expression: str, setup: str = "import torch", *, unmasked: bool = False) -> str:
        """Evaluate an expression under the ranks' Python, and return its text.

        `unmasked` ignores CUDA_VISIBLE_DEVICES.
        """
        import subprocess

        env = {name: value for name, value in self._env.items() if not (unmasked and name == devices.VISIBLE_DEVICES)}
        argv = [self._python, "-c", f"{setup}; print(); print({expression})"]
        result = subprocess.run(argv, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if result.returncode:
            raise MusterError(
                "cannot ask torch about this host's devices", evidence=result.stderr.strip().rpartition("\n")[2]
            )
        return result.stdout.split()[-1]


def _nvidia_gpus(used: dict[str, tuple[int, int]]) -> list[str]:
    """Return the UUID of each NVIDIA GPU, and record its memory in `used`."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    count, handle, uuid = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    found: list[str] = []
    memory = (ctypes.c_ulonglong * 3)()  # total, free, used
    for index in range(count.value):
        # A GPU that a cgroup hides gives no handle, and CUDA does not number it.
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            if hasattr(nvml, "nvmlDeviceGetMemoryInfo") and not nvml.nvmlDeviceGetMemoryInfo(handle, memory):
                used[str(len(found))] = memory[2], memory[0]
            found.append("" if nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid)) else uuid.value.decode())
    nvml.nvmlShutdown()
    return found


def _one_cpu_per_core(cpus: set[int]) -> list[int]:
    cores: dict[str, int] = {}
    for cpu in sorted(cpus):
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as siblings:
                cores.setdefault(siblings.read(), cpu)
        except OSError:
            cores[str(cpu)] = cpu
    return list(cores.values())
