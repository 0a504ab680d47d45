"""Choose the floating-point type to compute in, and scale the loss for fp16. Trained weights stay in fp32."""

import contextlib
from typing import Any

import torch

from muster.errors import MusterError
from muster.training.distributed import World

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose(asked: str, world: World, *, overflows_in_fp16: bool = False) -> str:
    """Return the type to compute in, given one of `TYPES` or "auto".

    Print a notice if that is not the one asked for.
    """
    # torch calls bf16 supported on a T4 too, where it is only emulated.
    has_bf16 = not world.on_gpu or bool(torch.version.hip) or torch.cuda.get_device_capability()[0] >= 8
    has_bf16 = all(world.gather(has_bf16))
    chosen = ("bf16" if world.on_gpu else "fp32") if asked == "auto" else asked
    if chosen == "bf16" and not has_bf16:
        chosen = "fp16"
    if chosen == "fp16" and overflows_in_fp16:
        chosen = "fp32"
    if asked not in ("auto", chosen):
        why = "this model overflows in fp16" if asked == "fp16" else "this GPU does not support bf16"
        world.notice(f"computing in {chosen}, since {why}")
    return chosen


def autocast(precision: str, world: World) -> contextlib.AbstractContextManager[Any]:
    """Return the context for a forward pass that computes in one of `TYPES`."""
    return contextlib.nullcontext() if precision == "fp32" else torch.autocast(world.device.type, TYPES[precision])


def allow_tf32(world: World) -> None:
    """Let a GPU multiply fp32 matrices on its tensor cores, which round the inputs to 10 bits."""
    if world.on_gpu:
        torch.set_float32_matmul_precision("high")
    else:
        world.notice("--tf32 has no effect without a GPU")


class LossScale:
    """Dynamic loss scaling, which keeps small fp16 gradients from underflowing."""

    def __init__(self, *, enabled: bool, initial: float = 2.0**16, window: int = 1000) -> None:
        self.enabled, self._window = enabled, window
        self.value = initial if enabled else 1.0
        self._good_steps = 0

    def update(self, step: int, *, overflowed: bool) -> None:
        """Halve the scale after an overflow, and double it after `window` good steps.

        Raise an error for an overflow that a lower scale cannot fix.
        """
        if overflowed and (not self.enabled or self.value <= 1):
            hint = "lower the learning rate, or look at that step's data; the last checkpoint is from before it"
            raise MusterError(f"the gradients are not finite at step {step}", hint=hint)
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if self.enabled and overflowed:
            self.value /= 2
        elif self.enabled and self._good_steps % self._window == 0:
            self.value *= 2

    def state(self) -> list[Any]:
        """Return the state to store in a checkpoint."""
        return [self.enabled, self.value, self._good_steps]

    def restore(self, state: list[Any]) -> None:
        """Restore a saved state, unless it was saved with loss scaling switched the other way."""
        enabled, value, good_steps = state
        if enabled == self.enabled:
            self.value, self._good_steps = value, good_steps
