"""Set up `torch.distributed` for a recipe, under any launcher or none, and run the recipe's main function."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from muster.data import distributed
from muster.errors import MusterError, UsageError

_ERROR_DELAY = 3.0  # seconds that other ranks wait, so that rank 0 reports an error first
_RENDEZVOUS_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Preempted(Exception):
    """Raised once training has stopped on request, after saving a checkpoint if it can."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


class World:
    """This process's rank and device, the world size, and small collectives over all ranks."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device("cpu")

    def join(self) -> None:
        """Choose this rank's device, and initialize the process group.

        Call this once the data is ready, so that no collective times out while data is being prepared.
        """
        missing = [name for name in _RENDEZVOUS_VARIABLES if name not in os.environ]
        if missing and (ranks := max(distributed.rank_info().world_size, self.size)) > 1:
            raise UsageError(
                f"{ranks} processes were started, but init_process_group cannot connect them",
                evidence=f"these environment variables are not set: {', '.join(missing)}",
                hint="start the recipe with `muster run` or torchrun, not directly with srun or mpirun",
            )
        if torch.cuda.is_available():
            local_rank, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
            if local_rank >= count:
                hint = "start one rank per GPU, or hide them all with CUDA_VISIBLE_DEVICES= to train on CPU"
                raise UsageError(
                    f"local rank {local_rank} has no GPU: torch.cuda.device_count() is {count} on this host", hint=hint
                )
            self.device = torch.device("cuda", local_rank)
            torch.cuda.set_device(self.device)
        backend = "cpu:gloo,cuda:nccl" if self.on_gpu else "gloo"
        alone = {"store": dist.HashStore()} if missing else {}
        if not dist.is_initialized():
            dist.init_process_group(backend, rank=self.rank, world_size=self.size, **alone)

    @property
    def on_gpu(self) -> bool:
        """Whether this rank trains on a GPU."""
        return bool(self.device.type == "cuda")

    def say(self, text: str) -> None:
        """Print a line to stdout on rank 0."""
        if self.rank == 0:
            print(text, flush=True)

    def notice(self, text: str) -> None:
        """Print a notice to stderr on rank 0."""
        if self.rank == 0:
            print(f"muster: {text}", file=sys.stderr, flush=True)

    def sum(self, *values: float) -> list[float]:
        """Return the sum of each value over all ranks."""
        return self.start_sum(*values)()

    def start_sum(self, *values: float) -> Callable[[], list[float]]:
        """Start to sum each value over all ranks, and return a function that waits for the sums."""
        total = torch.tensor(values, dtype=torch.float64)
        work = dist.all_reduce(total, async_op=True) if self.size > 1 else None

        def wait() -> list[float]:
            if work:
                work.wait()
            return list(total.tolist())

        return wait

    def to_device(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values` with its tensors on this rank's device, without waiting for the device."""
        return {
            name: value.to(self.device, non_blocking=True) if isinstance(value, torch.Tensor) else value
            for name, value in values.items()
        }

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        """Return every rank's value, in rank order, on every rank."""
        values: list[Any] = [value for _ in range(self.size)]
        if self.size > 1:
            dist.all_gather_object(values, value, group)
        return values


def _end_without_traceback(error: MusterError) -> None:
    """Arrange for an error to be printed without a traceback, and to set the exit code.

    The error must still be raised to the top level, where Muster's launcher finds it for the verdict.
    """
    text = error.render()
    error.args = (text.removeprefix("muster: error: "),)

    def show(*_: object) -> None:
        sys.excepthook = sys.__excepthook__  # with a custom hook, the launcher cannot be sure that the rank failed
        sys.stdout.flush()
        print(text, file=sys.stderr, flush=True)

    sys.excepthook = show
    # This runs before threads are joined: a checkpoint's thread may be waiting for ranks that have gone.
    vars(threading)["_register_atexit"](os._exit, error.exit_code)


def run(recipe: Callable[[World], None]) -> NoReturn:
    """Call a recipe's main function, and exit with the right code."""
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        # Each large tensor on the CPU is fresh memory, and faulting that in by small pages takes a tenth of a step.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    world, code = World(), 0
    try:
        recipe(world)
    except Preempted as stop:
        code = stop.exit_code
    except MusterError as error:
        # Most errors occur on every rank. Rank 0 reports first, and the launcher then stops the others.
        if world.rank != 0:
            time.sleep(_ERROR_DELAY)
        _end_without_traceback(error)
        raise
    if dist.is_initialized():
        gc.collect()  # torch can deadlock at exit if a DDP object is the last to hold its group
        dist.destroy_process_group()
    sys.exit(code)
