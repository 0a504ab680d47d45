"""Read the raw loss of Trainer, and of any other script that calls `Accelerator.backward`."""

from __future__ import annotations

from ..hook.progress_page import FROM_TRAINER, SOURCE, ProgressPage
from .wrapping import call_after

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch(accelerate: Any) -> None:
    """Watch `Accelerator.backward`. Its argument has not yet been scaled for fp16, so it is finite in a healthy job."""
    call_after(accelerate.Accelerator, "backward", _after_backward)


def _after_backward(page: ProgressPage, _result: None, _accelerator: Any, loss: Any, **_: Any) -> None:
    # Trainer passes one micro-batch's share of the loss, so the loss that it logs is the one to show.
    page.add_raw_loss(loss, scale=1 if page.slots[SOURCE] < FROM_TRAINER else None)
