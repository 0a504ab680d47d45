"""Estimate the memory that training takes on each device, before any weight is loaded.

The weights, their gradients and Adam's moments can be counted, so a job is refused if they alone do not fit.
Activations depend on the kernels and on the data, so their estimate only ever leads to a warning.
"""

import itertools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from muster import formatting
from muster.errors import UsageError
from muster.training import lora, parallel
from muster.training.distributed import World

# A block keeps about this many values for the backward pass, for each token and each unit of the hidden size.
_KEPT_BY_A_BLOCK = 18


class Setup(NamedTuple):
    """The settings that decide how much memory training takes."""

    sharding: parallel.Sharding
    shards: int  # the ranks that share one copy of the model, if it is sharded
    precision: str
    tokens: int  # in a micro-batch, at most
    recompute: bool = False
    offload: bool = False
    only_lora: bool = False  # estimate as if only small adapters were trained
    reference: bool = False  # whether there is a second, frozen copy of the model


class Estimate(NamedTuple):
    """The bytes that one rank needs on its device."""

    state: int
    activations: int


def estimate(model: Any, setup: Setup) -> Estimate:
    """Estimate the memory for training a model, which may be on the meta device."""
    computed, frozen_bytes = (4 if setup.precision == "fp32" else 2), (2 if setup.precision == "bf16" else 4)
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and (lora.is_adapter(name) or not setup.only_lora)
    )
    frozen = total - trained + (total if setup.reference and not setup.only_lora else 0)
    state = 16 * trained + frozen_bytes * frozen  # a weight, its gradient and two moments, all in fp32

    blocks = [sum(parameter.numel() for parameter in block.parameters()) for block in parallel.blocks_of(model)]
    if setup.offload or (setup.sharding != "replicated" and setup.shards > 1):
        # FSDP keeps the weights outside the blocks whole, and those of the current block.
        whole = total if setup.sharding == "gradients" else total - sum(blocks) + max(blocks, default=0)
        state = (0 if setup.offload else state // setup.shards) + computed * whole

    config, layers = model.config.get_text_config(), max(len(blocks), 1)
    kept = layers + _KEPT_BY_A_BLOCK if setup.recompute else layers * _KEPT_BY_A_BLOCK
    logits = config.vocab_size if model.get_output_embeddings() is not None else 0
    return Estimate(state, setup.tokens * (kept * config.hidden_size + logits) * computed)


def check(model: Any, setup: Setup, remedies: dict[str, dict[str, Any]], world: World) -> None:
    """Print the estimate. If training cannot fit, or may not, say which flags would make it.

    `remedies` has the changes that each flag makes to `setup`. Those that alter the result of training come last.
    """
    capacity, needed = min(world.gather(_capacity(world))), estimate(model, setup)
    where = "GPU" if world.on_gpu else "rank"
    summary = (
        f"each {where} needs {formatting.size(needed.state)} for weights and the optimizer, and about "
        f"{formatting.size(needed.activations)} for activations, of its {formatting.size(capacity)}"
    )
    if sum(needed) <= capacity:
        if sum(needed) > capacity / 4:
            world.notice(summary)
        return
    hint = advice(model, setup, remedies, capacity)
    if needed.state > capacity:
        raise UsageError("this model does not fit in memory", evidence=summary, hint=hint)
    world.notice(f"warning: training may run out of memory: {summary}; {hint}")


def advice(model: Any, setup: Setup, remedies: dict[str, dict[str, Any]], capacity: int) -> str:
    """Name the smallest sets of flags with which training would fit, or else the number of ranks that it needs."""

    def fits(flags: tuple[str, ...], **more: Any) -> bool:
        changes = {name: value for flag in flags for name, value in remedies[flag].items()}
        return sum(estimate(model, setup._replace(**changes | more))) <= capacity

    useful = [flag for flag, changes in remedies.items() if setup._replace(**changes) != setup]
    found: list[tuple[str, ...]] = []
    for size in range(1, len(useful) + 1):
        for flags in itertools.combinations(useful, size):
            if fits(flags) and not any(set(smaller) <= set(flags) for smaller in found):
                found.append(flags)
    if found:
        return "it should fit with " + "; or with ".join(" ".join(flags) for flags in found[:2])
    if world_size := next((2**power for power in range(1, 13) if fits(tuple(useful), shards=2**power)), None):
        return f"it should fit on {world_size} ranks of this size" + (f", with {' '.join(useful)}" if useful else "")
    return "use a smaller model, or shorter samples"


def _capacity(world: World) -> int:
    """Return the bytes of this rank's GPU, or its share of the host's memory."""
    return int(torch.cuda.get_device_properties(world.device).total_memory) if world.on_gpu else share_of_host()


def share_of_host() -> int:
    """Return the bytes of the host's memory and swap, divided by the number of its ranks."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    meminfo = Path("/proc/meminfo")
    if meminfo.exists() and (swap := re.search(r"SwapTotal:\s*(\d+) kB", meminfo.read_text())):
        total += int(swap[1]) * 1024
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
