"""This host's GPUs and CPU cores, found without initialising CUDA in the agent."""

import functools
import os
from collections.abc import Mapping

from muster.agent.health import process
from muster.agent.health.kernel import Kernel
from muster.agent.health.readings import Reading
from muster.errors import MusterError, UsageError
from muster.job import devices
from muster.job.model import Binding

# Accelerators that only torch can count: AMD, Intel, Gaudi and Ascend.
_OTHER_ACCELERATORS = ("/dev/kfd", "/sys/module/xe", "/sys/module/i915", "/dev/accel", "/dev/davinci_manager")


class Hardware:
    """Counts and measures this host's devices. What NVML cannot tell is asked of torch, in a subprocess of `python`."""

    def __init__(self, python: str, env: Mapping[str, str]) -> None:
        self._python, self._env = python, env
        self.probe = process.start_if_useful(env)  # It lists the GPUs while the agent does other things.

    @functools.cached_property
    def listing(self) -> Reading:
        """The NVIDIA GPUs, or why they cannot be listed. The first use waits for the driver."""
        return self.probe.wait_for_listing() if self.probe else Reading()

    @functools.cached_property
    def mask_variable(self) -> str:
        """The environment variable that chooses the GPUs. On AMD, torch ignores CUDA's if HIP's is set."""
        is_hip = devices.HIP_VISIBLE_DEVICES in self._env and Kernel(self._env).has_amd_driver()
        return devices.HIP_VISIBLE_DEVICES if is_hip and not self.listing.gpus else devices.VISIBLE_DEVICES

    @property
    def mig_devices(self) -> list[str]:
        """The UUIDs of all MIG instances."""
        return [uuid for gpu in self.listing.gpus for uuid in gpu.mig_devices]

    @property
    def has_other_accelerators(self) -> bool:
        """Whether the host has devices that only torch can count."""
        return any(map(os.path.exists, _OTHER_ACCELERATORS))

    def gpus(self) -> list[str]:
        """Return the UUID of each GPU by physical id, or "" where it is not known. A lost GPU keeps its place."""
        return self._gpus

    @functools.cached_property
    def _gpus(self) -> list[str]:
        if self.mig_devices and self.mask_variable not in self._env:
            return self.mig_devices[:1]  # CUDA then shows a process only the first instance, and no whole GPU.
        if self.listing.gpus or not Kernel(self._env).has_amd_driver():
            return [gpu.uuid for gpu in self.listing.gpus]
        try:
            return ["" for _ in range(int(self._ask_torch("torch.cuda.device_count()", unmasked=True)))]
        except MusterError:
            return []

    def index_of(self, entry: str) -> int | None:
        """Return the place in `listing` of the GPU that an entry of the mask names, or of its MIG instance's GPU."""
        name = self.gpus()[int(entry)] if entry.isdecimal() and int(entry) < len(self.gpus()) else entry
        for index, gpu in enumerate(self.listing.gpus):
            if name and any(uuid.startswith(name) for uuid in (gpu.uuid, *gpu.mig_devices)):
                return index
        if entry.isdecimal():
            return int(entry) if int(entry) < len(self.listing.gpus) else None
        # A lost GPU does not tell its UUID, so it may be the one that the entry names.
        return next((index for index, gpu in enumerate(self.listing.gpus) if gpu.error and not gpu.uuid), None)

    def count(self, kind: str) -> int:
        """Return the number of ranks that torchrun's `--nproc-per-node KIND` means on this host."""
        cpus = len(os.sched_getaffinity(0))
        if kind == "cpu":
            return cpus
        if kind in ("gpu", "auto") and self.listing.driver_error:
            return 1  # The health check refuses the job, and says why.
        if kind in ("gpu", "auto"):
            number = len(devices.visible(self._env.get(self.mask_variable), self.gpus)) if self.gpus() else 0
            if kind == "auto" and not self.gpus() and self.has_other_accelerators:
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

        `unmasked` ignores CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES.
        """
        import subprocess

        masks = devices.VISIBLE_DEVICES, devices.HIP_VISIBLE_DEVICES
        env = {name: value for name, value in self._env.items() if not (unmasked and name in masks)}
        argv = [self._python, "-c", f"{setup}; print(); print({expression})"]
        result = subprocess.run(argv, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if result.returncode:
            raise MusterError(
                "cannot ask torch about this host's devices", evidence=result.stderr.strip().rpartition("\n")[2]
            )
        return result.stdout.split()[-1]


def _one_cpu_per_core(cpus: set[int]) -> list[int]:
    cores: dict[str, int] = {}
    for cpu in sorted(cpus):
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as siblings:
                cores.setdefault(siblings.read(), cpu)
        except OSError:
            cores[str(cpu)] = cpu
    return list(cores.values())
