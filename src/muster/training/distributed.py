"""The ranks of one job, under any launcher or none."""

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

_ECHO_WAIT = 3.0
_MEETING = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Preempted(Exception):
    """Training has been saved, and is to go no further."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


class World:
    def __init__(self) -> None:
        self.rank, self.size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device("cpu")

    def join(self) -> None:
        """Call once the data is ready, so that no collective waits for its preparation."""
        lacking = [name for name in _MEETING if name not in os.environ]
        if lacking and (ranks := max(distributed.place()[1], self.size)) > 1:
            raise UsageError(
                f"this is one of {ranks} processes that cannot meet, and each would train by itself",
                evidence=f"not set: {', '.join(lacking)}",
                hint="start the recipe with `muster run` or torchrun, in place of a bare srun or mpirun",
            )
        if torch.cuda.is_available():
            local_rank, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
            if local_rank >= count:
                hint = "start one rank per GPU, or hide them all with CUDA_VISIBLE_DEVICES= to train on CPU"
                raise UsageError(f"local rank {local_rank} has no GPU: this host shows {count}", hint=hint)
            self.device = torch.device("cuda", local_rank)
            torch.cuda.set_device(self.device)
        backend = "cpu:gloo,cuda:nccl" if self.on_gpu else "gloo"
        alone = {"store": dist.HashStore()} if lacking else {}
        if not dist.is_initialized():
            dist.init_process_group(backend, rank=self.rank, world_size=self.size, **alone)

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def notice(self, text: str) -> None:
        if self.rank == 0:
            print(f"muster: {text}", file=sys.stderr, flush=True)

    def sum(self, *values: float) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(total)
        return list(total.tolist())

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        """Every rank's, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group)
        return values


def _end_without_traceback(error: MusterError) -> None:
    """The error is to reach the top, where Muster's launcher finds it for the verdict."""
    text = error.render()
    error.args = (text.removeprefix("muster: error: "),)

    def show(*_: object) -> None:
        sys.excepthook = sys.__excepthook__  # with any other, the launcher cannot be sure that the rank has failed
        sys.stdout.flush()
        print(text, file=sys.stderr, flush=True)

    sys.excepthook = show
    # This runs before threads are joined: a checkpoint's thread may be waiting for ranks that have gone.
    vars(threading)["_register_atexit"](os._exit, error.exit_code)


def run(recipe: Callable[[World], None]) -> NoReturn:
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        # Each large tensor on the CPU is fresh memory, and faulting that in by small pages takes a tenth of a step.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    world, code = World(), 0
    try:
        recipe(world)
    except Preempted as stop:
        code = stop.exit_code
    except MusterError as error:
        # Every rank meets most errors. The launcher stops the others once the first has spoken.
        time.sleep(_ECHO_WAIT * (world.rank != 0))
        _end_without_traceback(error)
        raise
    if dist.is_initialized():
        gc.collect()  # torch can deadlock at exit if a DDP object is the last to hold its group
        dist.destroy_process_group()
    sys.exit(code)
