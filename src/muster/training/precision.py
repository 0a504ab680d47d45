"""Which floating-point type to compute in. Weights and the optimizer's state are always kept in fp32."""

from typing import Any

import torch

from muster.errors import MusterError
from muster.training.distributed import World

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose(asked: str, world: World, *, overflows_in_fp16: bool = False) -> str:
    """`asked` is one of `TYPES`, or auto."""
    # torch calls bf16 supported on a T4 too, where it is only emulated.
    has_bf16 = not world.on_gpu or bool(torch.version.hip) or torch.cuda.get_device_capability()[0] >= 8
    has_bf16 = all(world.gather(has_bf16))
    chosen = ("bf16" if world.on_gpu else "fp32") if asked == "auto" else asked
    if chosen == "bf16" and not has_bf16:
        chosen = "fp16"
    if chosen == "fp16" and overflows_in_fp16:
        chosen = "fp32"
    if asked not in ("auto", chosen):
        why = "this model overflows in fp16" if asked == "fp16" else "this GPU has no bf16"
        world.notice(f"computing in {chosen}, since {why}")
    return chosen


class LossScale:
    """Keeps fp16's small gradients from vanishing. A step whose gradients overflow is skipped, and the scale halved."""

    def __init__(self, *, enabled: bool, initial: float = 2.0**16, window: int = 1000) -> None:
        self.enabled, self._window = enabled, window
        self.value = initial if enabled else 1.0
        self._good_steps = 0

    def update(self, step: int, *, overflowed: bool) -> None:
        if overflowed and (not self.enabled or self.value <= 1):
            hint = "lower the learning rate, or look at that step's data; the last checkpoint is from before it"
            raise MusterError(f"the gradients are not finite at step {step}", hint=hint)
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if self.enabled and overflowed:
            self.value /= 2
        elif self.enabled and self._good_steps % self._window == 0:
            self.value *= 2

    def state(self) -> list[Any]:
        return [self.enabled, self.value, self._good_steps]

    def restore(self, state: list[Any]) -> None:
        if state[0] == self.enabled:
            _, self.value, self._good_steps = state
