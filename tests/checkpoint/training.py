"""A small training script that uses `muster.checkpoint` as a user would, and can bring faults on itself.

Its one argument is JSON: a list of the options of `train`. Rank 0 prints one line of JSON for each.
"""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import muster
from muster import checkpoint, data
from muster.checkpoint.snapshots.slot import Slot
from muster.checkpoint.state import tensors

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.set_num_threads(1)  # Sums depend on the number of threads, which depends on the ranks per host.
tensors._SHARE_BYTES = 256  # so that these small tensors are divided as large ones are


class Net(nn.Module):
    """Its layers run in another order than they are declared in, so DDP rebuilds its buckets."""

    def __init__(self, width):
        super().__init__()
        self.last, self.first, self.middle = nn.Linear(width, 1), nn.Linear(8, width), nn.Linear(width, width)
        self.norm, self.drop = nn.BatchNorm1d(width), nn.Dropout(0.2)

    def forward(self, rows):
        return self.last(self.drop(self.middle(self.norm(self.first(rows)).relu())))


class DividedMomentum(torch.optim.Optimizer):
    """Each rank keeps the momentum of some parameters only, and sends their new values to the others."""

    def step(self):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            if index % RANKS == RANK:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter.detach().sub_(momentum.lerp_(parameter.grad, 0.1), alpha=self.param_groups[0]["lr"])
            dist.broadcast(parameter.detach(), index % RANKS)


def build(kind, width):
    torch.manual_seed(0)
    model = Net(width)
    if kind in ("ddp", "divided", "zero"):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
    if kind in ("fsdp", "hsdp"):
        mesh = init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("copies", "shards")) if kind == "hsdp" else None
        for each in (model.first, model.middle, model):
            fully_shard(each, mesh=mesh or init_device_mesh("cpu", (RANKS,)))
    return model


def digest(model, optimizer):
    """Of the weights and Adam's moments, however they are sharded."""
    found = hashlib.sha256()
    for parameter in model.parameters():
        for each in (parameter, *(value for _, value in sorted(optimizer.state.get(parameter, {}).items()))):
            found.update((each.full_tensor() if isinstance(each, DTensor) else each).detach().numpy().tobytes())
    return found.hexdigest()


def bring(fault, step, model):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "kill in the snapshot":
        Slot.seal = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raise":
        raise ValueError("bad batch")
    elif fault == "report nan":
        muster.progress(step, loss=float("nan"))
        sys.exit(1)
    elif fault == "diverge":
        next(model.parameters()).detach().fill_(float("nan"))
    elif fault.startswith("print("):  # a statement of the scripted GPU driver
        exec(fault)
        raise RuntimeError("CUDA error")
    elif fault == "wait":
        Path(f"waiting-{step}").touch()
        while not Path(f"go-{step}").exists():
            time.sleep(0.01)


def train(directory, steps=8, kind="ddp", width=37, faults=(), pause=0.0, final_save=True, **options):
    """Each of `faults` is [attempt, rank, step, fault], and comes just before that step is reported."""
    model = build(kind, width)
    if kind == "divided":
        optimizer = DividedMomentum(model.parameters(), {"lr": 0.01})
    elif kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 7], 0.5)
    rows = np.random.default_rng(0).standard_normal((60, 8), np.float32)
    loader = data.Loader([{"rows": row} for row in rows], 12, seed=1)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(RANK)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with checkpoint.Saver(directory, state, **options) as saver:
        step = first = saver.load()
        if RANK == 0:
            print(f"attempt {muster.attempt()} starts at step {first}", file=sys.stderr, flush=True)
        batches = (batch for _ in range(1000) for batch in loader)
        while step < steps:
            noise = random.random() + np.random.random()
            (model(next(batches)["rows"]) - noise).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step += 1
            time.sleep(pause)
            step += RANK * (kind == "miscounted")
            for fault in (fault for *when, fault in faults if when == [muster.attempt(), RANK, step]):
                bring(fault, step, model)
            if saver.step(step):
                break
        if final_save:
            saver.save()
    return {"first": first, "last": step, "digest": digest(model, optimizer)}


if __name__ == "__main__":
    if RANKS > 1:
        dist.init_process_group("gloo")
    for case in json.loads(sys.argv[1]):
        try:
            result = train(**case)
        except checkpoint.CheckpointError as error:
            result = {"error": str(error)}
        if RANK == 0:
            print(json.dumps(result), flush=True)
    if RANKS > 1:
        dist.barrier()
        os._exit(0)
