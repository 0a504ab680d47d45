"""Count the steps of a plain training loop, through torch's hook for all optimizers."""

from __future__ import annotations

import sys

from ..hook import progress_page
from .wrapping import compile_check, current_page

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch(_torch: Any) -> None:
    """Count the calls of `step` on every optimizer."""
    is_compiling = compile_check()
    stepped: set[int] = set()  # the optimizers that have taken part in the current step

    def count_step(optimizer: Any, *_: object) -> None:
        if is_compiling():
            return
        page = current_page()
        if not page or not (slots := page.slots) or slots[progress_page.SOURCE] > progress_page.FROM_OPTIMIZER:
            return
        # A loop may have several optimizers, as a GAN does. The next step begins when one of them steps again.
        if not stepped or id(optimizer) in stepped:
            stepped.clear()
            page.set_step(progress_page.FROM_OPTIMIZER, slots[progress_page.STEP] + 1)
        stepped.add(id(optimizer))

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count_step)
