"""What a run of training says as it goes: on the screen, in `metrics.jsonl` and `eval.jsonl`, and to TensorBoard."""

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

_EVERY = 5.0  # seconds between lines, unless an interval in steps is asked for


class Reporter:
    """Only the first rank's does anything."""

    def __init__(self, world: World, folder: Path | None, tensorboard: Path | None, interval: int | None) -> None:
        self._world, self._interval = world, interval
        self._folder, self._tensorboard = (folder, tensorboard) if world.rank == 0 else (None, None)
        self._board: Any = None
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=50)  # seconds, and tokens
        self._said_at: float | None = None

    def begin(self, step: int) -> bool:
        """Forgets the steps after this one, which are about to be made again. Says whether it has been evaluated."""
        if self._tensorboard:
            try:
                writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
                self._board = writer(str(self._tensorboard), purge_step=step + 1)
            except ImportError:
                raise UsageError("TensorBoard is not installed", hint=formatting.install("train")) from None
            except OSError as error:
                raise UsageError(f"cannot write to {self._tensorboard}: {error.strerror}") from None
        if not self._folder:
            return False
        _forget_after(self._folder / "metrics.jsonl", step)
        return _forget_after(self._folder / "eval.jsonl", step)

    def step(self, step: int, total: int, seconds: float, tokens: int, **metrics: Any) -> None:
        self._recent.append((seconds, tokens))
        self._write("metrics", step, metrics | {"tokens": tokens, "seconds": round(seconds, 4)})
        now = time.monotonic()
        timely = step % self._interval == 0 if self._interval else now - (self._said_at or 0) >= _EVERY
        if timely or self._said_at is None or step == total:
            self._said_at = now
            spent, seen = map(sum, zip(*self._recent, strict=True))
            left = formatting.duration(spent / len(self._recent) * (total - step))
            skipped = "  skipped: the gradients overflowed" * bool(metrics.get("skipped"))
            self._world.say(
                f"step {step}/{total}  loss {metrics['loss']:.4f}  lr {metrics['lr']:.2e}  "
                f"{seen / spent:,.0f} tokens/s  {left} left{skipped}"
            )

    def evaluation(self, step: int, split: str, **metrics: float) -> None:
        self._write("eval", step, {"split": split, **metrics})
        self._world.say(
            f"{split} at step {step}: {'  '.join(f'{name} {value:.4f}' for name, value in metrics.items())}"
        )

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _write(self, kind: str, step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items() if self._board else ():
            if isinstance(value, int | float):
                self._board.add_scalar(f"{metrics.get('split', 'train')}/{name}", value, step)
        if self._folder:
            try:
                with (self._folder / f"{kind}.jsonl").open("a") as file:
                    file.write(json.dumps({"step": step, **metrics}) + "\n")
            except OSError as error:
                self._world.notice(f"warning: no more metrics go to {self._folder}: {error.strerror}")
                self._folder = None


def peak_memory(world: World) -> str:
    if not world.on_gpu:
        resident = max(world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
        return f"peak memory of a rank: {formatting.size(resident)} resident"
    allocated, reserved = max(world.gather((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())))
    return (
        f"peak memory of a rank: {formatting.size(allocated)} allocated and {formatting.size(reserved)} "
        "reserved on its GPU"
    )


def _forget_after(path: Path, step: int) -> bool:
    """In place, since the disk may have no room for a copy. Says whether a line is of that very step."""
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
    """A line that a kill cut short is of no step."""
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else float("inf")
    except (ValueError, KeyError, TypeError):
        return float("inf")
