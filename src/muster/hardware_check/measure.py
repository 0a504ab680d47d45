"""The two measurements. Each runs in a process of its own, so that a hang or a crash costs only that measurement."""

from __future__ import annotations

import datetime
import faulthandler
import json
import os
import select
import signal
import time
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from muster.hardware_check.outliers import CPU

if TYPE_CHECKING:
    from collections.abc import Callable

_GPU_MATRIX, _CPU_MATRIX = 8192, 256
_GPU_BYTES, _CPU_BYTES = 256 << 20, 4 << 20
_GPU_WARM_UP = 2.0  # A GPU reaches its power limit only under load.
_SECONDS = 0.5
_FEWEST_ALL_REDUCES = 3
_MOST_ERROR_CHARACTERS = 500


def in_child(measurement: Callable[[], dict[str, Any]], timeout: float) -> dict[str, Any]:
    """Return the measurement's result, or an "error". This process must not have initialised CUDA."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            faulthandler.enable()
            os.write(writing, json.dumps(_result_or_error(measurement)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], timeout)[0]:
            os.kill(pid, signal.SIGKILL)  # It is not waited for, since it may be stuck in the driver.
            return {"error": f"did not finish in {timeout:g}s"}
        if answer := pipe.read(select.PIPE_BUF):
            return dict(json.loads(answer))
    status = os.waitpid(pid, 0)[1]
    return {"error": f"crashed with signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else "exited early"}


def _result_or_error(measurement: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return measurement()
    except Exception as error:
        return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:_MOST_ERROR_CHARACTERS]}


def matmul() -> dict[str, Any]:
    """Time a matmul on this rank's device, and check its result."""
    device = _device(on_gpu=torch.cuda.is_available())
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        model, uuid = properties.name, str(getattr(properties, "uuid", ""))
        size, dtype, warm_up = _GPU_MATRIX, torch.float16, _GPU_WARM_UP
    else:
        torch.set_num_threads(1)  # Hosts then compare, whatever their numbers of cores and ranks.
        model, uuid, size, dtype, warm_up = CPU, "", _CPU_MATRIX, torch.float32, 0.0
    # Sums of these values are small whole numbers, and so are exact in any order.
    left, right = (torch.randint(-1, 2, (size, size), device=device).to(dtype) for _ in range(2))
    product = torch.empty_like(left)

    def fastest_within(seconds: float) -> float:
        end, times = time.monotonic() + seconds, [_time(lambda: torch.mm(left, right, out=product), device)]
        while time.monotonic() < end:
            times.append(_time(lambda: torch.mm(left, right, out=product), device))
        return min(times)

    fastest_within(warm_up)
    seconds = fastest_within(_SECONDS)
    if not torch.equal(product.cpu().float().sum(dim=1), left.cpu().float() @ right.cpu().float().sum(dim=1)):
        return {"error": "the matmul gave a wrong result"}
    return {"model": model, "uuid": uuid, "flops": 2 * size**3 / seconds}


def all_reduce(name: str, rank: int, size: int, backend: str, timeout: float) -> dict[str, Any]:
    """Time an all-reduce in the process group called `name`, and check its result."""
    limit = datetime.timedelta(seconds=2 * timeout)  # `in_child` ends a hang first, in the same words on each backend.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False, timeout=limit)
    device = _device(on_gpu=backend == "nccl")
    torch.set_num_threads(1)
    dist.init_process_group(backend, store=dist.PrefixStore(name, store), rank=rank, world_size=size, timeout=limit)
    nbytes = _GPU_BYTES if backend == "nccl" else _CPU_BYTES
    values, end = torch.ones(nbytes // 4, device=device), torch.zeros(1, device=device)
    dist.all_reduce(values)  # The first one also connects the ranks.
    is_right = bool((values == size).all())
    values.zero_()
    times: list[float] = []
    began = time.monotonic()
    while len(times) < _FEWEST_ALL_REDUCES or not end.item():
        times.append(_time(lambda: dist.all_reduce(values), device))
        dist.all_reduce(end.fill_(float(time.monotonic() - began > _SECONDS)))  # The ranks agree on when to stop.
    _synchronize(device)
    # A rank that exited now could break the last collective of another.
    store.set(f"{name}/done/{rank}", "")
    store.wait([f"{name}/done/{other}" for other in range(size)])
    if not is_right:
        return {"error": "the all-reduce gave a wrong result"}
    return {"bandwidth": nbytes / min(times) * 2 * (size - 1) / size}


def _device(*, on_gpu: bool) -> Any:
    if not on_gpu:
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def _time(operation: Callable[[], object], device: Any) -> float:
    _synchronize(device)
    began = time.perf_counter()
    operation()
    _synchronize(device)
    return time.perf_counter() - began


def _synchronize(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
