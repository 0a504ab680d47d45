"""Report training metrics on stdout, in `metrics.jsonl` and `eval.jsonl`, and to TensorBoard."""

import collections
import importlib
import json
import resource
import time
from pathlib import Path
from typing import Any

import torch

from muster import formatting
from muster.errors import UsageError
from muster.training.distributed import World

_PRINT_INTERVAL = 5.0  # seconds between lines, unless an interval in steps is asked for


class Reporter:
    """Writes the metrics of steps and evaluations. It does nothing on ranks other than 0."""

    def __init__(self, world: World, directory: Path | None, tensorboard: Path | None, interval: int | None) -> None:
        self._world, self._interval = world, interval
        self._directory, self._tensorboard = (directory, tensorboard) if world.rank == 0 else (None, None)
        self._writer: Any = None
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
        if not self._directory:
            return False
        _truncate_after(self._directory / "metrics.jsonl", step)
        return _truncate_after(self._directory / "eval.jsonl", step)

    def step(self, step: int, total: int, seconds: float, tokens: int, **metrics: Any) -> None:
        """Record a step's metrics, and print a progress line if one is due."""
        self._recent.append((seconds, tokens))
        self._write("metrics", step, metrics | {"tokens": tokens, "seconds": round(seconds, 4)})
        now = time.monotonic()
        due = step % self._interval == 0 if self._interval else now - (self._printed_at or 0) >= _PRINT_INTERVAL
        if due or self._printed_at is None or step == total:
            self._printed_at = now
            spent, seen = map(sum, zip(*self._recent, strict=True))
            left = formatting.duration(spent / len(self._recent) * (total - step))
            skipped = "  skipped: the gradients overflowed" if metrics.get("skipped") else ""
            self._world.say(
                f"step {step}/{total}  loss {metrics['loss']:.4f}  lr {metrics['lr']:.2e}  "
                f"{seen / spent:,.0f} tokens/s  {left} left{skipped}"
            )

    def evaluation(self, step: int, split: str, **metrics: float) -> None:
        """Record and print the results of an evaluation."""
        self._write("eval", step, {"split": split, **metrics})
        self._world.say(
            f"{split} at step {step}: {'  '.join(f'{name} {value:.4f}' for name, value in metrics.items())}"
        )

    def close(self) -> None:
        """Flush TensorBoard's files."""
        if self._writer:
            self._writer.close()

    def _write(self, kind: str, step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items() if self._writer else ():
            if isinstance(value, int | float):
                self._writer.add_scalar(f"{metrics.get('split', 'train')}/{name}", value, step)
        if self._directory:
            try:
                with (self._directory / f"{kind}.jsonl").open("a") as file:
                    file.write(json.dumps({"step": step, **metrics}) + "\n")
            except OSError as error:
                self._world.notice(f"warning: no more metrics will be written to {self._directory}: {error.strerror}")
                self._directory = None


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
