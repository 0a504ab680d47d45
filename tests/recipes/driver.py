"""Runs several recipes' commands in one job, since importing their libraries takes longer than they do."""

import contextlib
import importlib
import io
import json
import shutil
import sys

import peft  # noqa: F401
import torch.distributed as dist
from transformers import AutoModelForCausalLM  # noqa: F401

from muster.errors import MusterError
from muster.training.distributed import World

results = {}
with open(sys.argv[1]) as file:
    cases = json.load(file)
for name, (recipe, argv, copy) in cases.items():
    world, said, error = World(), io.StringIO(), None
    if copy:
        world.join()
        dist.barrier()
        if world.rank == 0:
            shutil.copytree(*copy)
        dist.barrier()
    sys.argv[1:] = argv
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            importlib.import_module(f"muster.recipes.{recipe}").main(world)
    except MusterError as refusal:
        error = refusal.render()
    results[name] = {"said": said.getvalue(), "error": error}
if world.rank == 0:
    with open("results.json", "w") as file:
        json.dump(results, file)
