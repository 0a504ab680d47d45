"""Read the step, the loss and the learning rate of DeepSpeed's engines, which have no callbacks."""

from __future__ import annotations

from ..hook.progress_page import FROM_DEEPSPEED, SOURCE, ProgressPage
from .wrapping import call_after

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch(deepspeed: Any) -> None:
    """Watch the ordinary engine, and the one for pipeline parallelism."""
    call_after(deepspeed.DeepSpeedEngine, "backward", _after_backward)
    call_after(deepspeed.DeepSpeedEngine, "step", _after_step)
    call_after(deepspeed.PipelineEngine, "train_batch", _after_train_batch)


def _after_backward(page: ProgressPage, _result: Any, engine: Any, loss: Any, *_args: Any, **_: Any) -> None:
    if _leads(page):
        page.add_raw_loss(loss, engine.global_steps + 1, scale=1)
    else:
        page.add_raw_loss(loss, scale=None)


def _after_train_batch(page: ProgressPage, loss: Any, engine: Any, *_args: Any, **_: Any) -> None:
    page.add_raw_loss(loss, engine.global_steps, scale=1 if _leads(page) else None)
    _after_step(page, None, engine)


def _after_step(page: ProgressPage, _result: None, engine: Any, *_args: Any, **_: Any) -> None:
    if _leads(page):
        total = (engine.scheduler_params() or {}).get("total_num_steps")
        page.set_step(FROM_DEEPSPEED, engine.global_steps, total if isinstance(total, int) else 0)
        page.add_metrics({"lr": engine.get_lr()[0]})


def _leads(page: ProgressPage) -> bool:
    """Return whether the engine's step is the one to show, because neither a trainer nor the script reports one."""
    return bool(page.slots[SOURCE] <= FROM_DEEPSPEED)
