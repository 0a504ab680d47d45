"""Report training metrics on stdout, in `metrics.jsonl` and `eval.jsonl`, and to TensorBoard and W&B."""

import collections
import contextlib
import importlib
import json
import os
import resource
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from muster import formatting
from muster.errors import UsageError
from muster.training.config import CheckpointConfig
from muster.training.distributed import World

_PRINT_INTERVAL = 5.0  # seconds between lines, unless an interval in steps is asked for


class Reporter:
    """Writes the metrics of steps and evaluations. It does nothing on ranks other than 0."""

    def __init__(self, world: World, config: CheckpointConfig) -> None:
        self._world, self._interval, self._settings = world, config.log_interval, config.settings
        self._directory, self._tensorboard = (config.directory, config.tensorboard) if world.rank == 0 else (None, None)
        self._wants_wandb = config.wandb and world.rank == 0
        self._writer: Any = None
        self._wandb: Any = None
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=50)  # seconds, and tokens
        self._printed_at: float | None = None

    def begin(self, step: int) -> bool:
        """Start reporting at `step`, and return whether that step has already been evaluated.

        Records of later steps are deleted, since those steps are about to be repeated.
        """
        if self._tensorboard:
            try:
                writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
                self._writer = writer(str(self._tensorboard), purge_step=step + 1)
            except ImportError:
                raise UsageError("TensorBoard is not installed", hint=formatting.install("train")) from None
            except OSError as error:
                raise UsageError(f"cannot write to {self._tensorboard}: {error.strerror}") from None
        if self._wants_wandb:
            self._wandb = _start_wandb(self._directory, self._settings, is_resumed=step > 0)
        if not self._directory:
            return False
        _truncate_after(self._directory / "metrics.jsonl", step)
        return _truncate_after(self._directory / "eval.jsonl", step)

    def step(self, step: int, total: int, seconds: float, tokens: int, peak_rate: float | None, **metrics: Any) -> None:
        """Record a step's metrics, and print a progress line if one is due.

        `peak_rate` is the tokens per second at which the GPUs would be fully used, if that is known.
        """
        self._recent.append((seconds, tokens))
        metrics |= {"tokens": tokens, "seconds": round(seconds, 4), "tokens_per_second": round(tokens / seconds, 1)}
        if peak_rate:
            metrics["mfu"] = round(tokens / seconds / peak_rate, 4)
        self._write("metrics", step, metrics)
        now = time.monotonic()
        due = step % self._interval == 0 if self._interval else now - (self._printed_at or 0) >= _PRINT_INTERVAL
        if due or self._printed_at is None or step == total:
            self._printed_at = now
            spent, seen = map(sum, zip(*self._recent, strict=True))
            left = formatting.duration(spent / len(self._recent) * (total - step))
            skipped = "  skipped: the gradients overflowed" if metrics.get("skipped") else ""
            mfu = f"MFU {seen / spent / peak_rate:.0%}  " if peak_rate else ""
            self._world.say(
                f"step {step}/{total}  loss {metrics['loss']:.4f}  lr {metrics['lr']:.2e}  "
                f"{seen / spent:,.0f} tokens/s  {mfu}{left} left{skipped}"
            )

    def evaluation(self, step: int, split: str, **metrics: float) -> None:
        """Record and print the results of an evaluation."""
        self._write("eval", step, {"split": split, **metrics})
        self._world.say(
            f"{split} at step {step}: {'  '.join(f'{name} {value:.4f}' for name, value in metrics.items())}"
        )

    def close(self) -> None:
        """Flush TensorBoard's files, and finish the W&B run."""
        if self._writer:
            self._writer.close()
        if self._wandb:
            self._wandb.finish()

    def _write(self, kind: str, step: int, metrics: dict[str, Any]) -> None:
        split = metrics.get("split", "train")
        scalars = {f"{split}/{name}": value for name, value in metrics.items() if isinstance(value, int | float)}
        for name, value in scalars.items() if self._writer else ():
            self._writer.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log({"step": step, **scalars})
        if self._directory:
            try:
                with (self._directory / f"{kind}.jsonl").open("a") as file:
                    file.write(json.dumps({"step": step, **metrics}) + "\n")
            except OSError as error:
                self._world.notice(f"warning: no more metrics will be written to {self._directory}: {error.strerror}")
                self._directory = None


def _start_wandb(directory: Path | None, settings: Mapping[str, Any], *, is_resumed: bool) -> Any:
    """Start a W&B run, or continue the one whose id is kept in `directory`. W&B's own variables say where it goes."""
    wandb = importlib.import_module("wandb")
    id_file, options = directory and directory / "wandb-id", {}
    if is_resumed and id_file and id_file.exists() and "WANDB_RUN_ID" not in os.environ:
        options = {"id": id_file.read_text().strip(), "resume": "allow"}
    try:
        run = wandb.init(dir=os.environ.get("WANDB_DIR") or directory, **options)
    except wandb.Error as error:
        hint = "run `wandb login` or set WANDB_API_KEY; or set WANDB_MODE=offline"
        raise UsageError("cannot start a W&B run", evidence=str(error)[:300], hint=hint) from None
    run.config.update({name.lstrip("-"): value for name, value in settings.items()}, allow_val_change=True)
    # W&B drops what is logged for an earlier step of its own, and the steps after a checkpoint are repeated.
    run.define_metric("*", step_metric="step")
    if id_file:
        with contextlib.suppress(OSError):  # a resumed run would then be a new one in W&B
            id_file.write_text(f"{run.id}\n")
    return run


def peak_memory(world: World) -> str:
    """Describe the highest memory use of any rank. Every rank must call this."""
    if not world.on_gpu:
        resident = max(world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
        return f"peak memory of a rank: {formatting.size(resident)} resident"
    allocated, reserved = max(world.gather((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())))
    return (
        f"peak memory of a rank: {formatting.size(allocated)} allocated and {formatting.size(reserved)} "
        "reserved on its GPU"
    )


def _truncate_after(path: Path, step: int) -> bool:
    """Remove the lines after `step` from a file, and return whether it has a line for `step` itself.

    The file is truncated in place, since the disk may have no room for a copy.
    """
    if not path.exists():
        return False
    size, found = 0, False
    with path.open("r+b") as lines:
        for line in lines:
            if not step or (own := _step_of(line)) > step:
                break
            size, found = size + len(line), found or own == step
        lines.truncate(size)
    return found


def _step_of(line: bytes) -> float:
    """Return a line's step, or infinity for a line that a crash left incomplete."""
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else float("inf")
    except (ValueError, KeyError, TypeError):
        return float("inf")
