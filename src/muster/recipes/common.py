"""What every recipe has in common: some flags, and how they lead to checkpoints, speed-ups and the export."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch

from muster.errors import UsageError
from muster.recipes.flags import NON_NEGATIVE_INT, POSITIVE_INT, Flags
from muster.training import export, parallel, precision
from muster.training.backend import Backend
from muster.training.config import CheckpointConfig
from muster.training.distributed import World
from muster.training.pretrained import Pretrained


def add_flags(flags: Flags, *, pretraining: bool = False) -> None:
    """Add the flags that every recipe has. Those of `pretrain` are spelled with hyphens, as Megatron's are."""

    def name(spelling: str) -> str:
        return spelling.replace("_", "-") if pretraining else spelling

    flag, switch = flags.flag, flags.switch
    flag(
        name("--save_interval"),
        type=POSITIVE_INT,
        default=1000 if pretraining else 500,
        help="steps between checkpoints",
    )
    flag(name("--keep_checkpoints"), type=POSITIVE_INT, default=2, help="how many checkpoints to keep")
    flag(
        name("--snapshot_interval"),
        type=NON_NEGATIVE_INT,
        help="steps between snapshots in memory; 0 takes none (default: as often as costs under 2%% of the time)",
    )
    flag(
        name("--export_dtype"),
        choices=(*precision.TYPES, *([] if pretraining else ["source"])),
        default="fp32",
        help="the type of the exported weights" + ("" if pretraining else "; source is that of the original files"),
    )
    flag(name("--report_to"), type=_tracker, metavar="{wandb,none}", help="also send metrics to Weights & Biases")
    switch("--compile", help="apply torch.compile to each transformer block")
    switch("--tf32", help="let a GPU multiply fp32 matrices in TF32")


def _tracker(name: str) -> str:
    if name not in ("wandb", "none"):
        raise argparse.ArgumentTypeError(f"expected wandb or none, not {name!r}; TensorBoard has flags of its own")
    if name == "wandb" and not importlib.util.find_spec("wandb"):
        raise UsageError("--report_to wandb needs wandb, which is not installed", hint="pip install wandb")
    return name


def speed_up(args: argparse.Namespace, model: Any, world: World) -> None:
    """Apply `--compile` and `--tf32`."""
    if args.compile:
        parallel.compile_blocks(model)
    if args.tf32:
        precision.allow_tf32(world)


def checkpointing(
    args: argparse.Namespace, output: Path | None, model: dict[str, Any], dataset: Any, **more: Any
) -> CheckpointConfig:
    """Return where checkpoints and metrics go. `model` and `dataset` describe what must not change on resuming."""
    return CheckpointConfig(
        output,
        {"model": model, "data set": dataset},
        args.save_interval,
        args.keep_checkpoints,
        snapshot_interval=args.snapshot_interval,
        settings=args.settings,
        wandb=args.report_to == "wandb",
        **more,
    )


def save_result(
    args: argparse.Namespace,
    source: Pretrained,
    model: Any,
    backend: Backend,
    tokenizer: Any,
    output: Path | None,
    world: World,
) -> None:
    """Export a fine-tuned model and its tokenizer, if there is a directory for them."""
    if output is None:
        world.notice("nothing was saved, since there is no --output_dir")
        return
    dtype: torch.dtype = source.dtype if args.export_dtype == "source" else precision.TYPES[args.export_dtype]
    export.save(model, backend, source, dtype, output, world, tokenizer.save_pretrained)
    world.say(f"saved the model to {output}")
