"""Follow transformers' `Trainer`, and so TRL's trainers, through the events that its callbacks get."""

from __future__ import annotations

import sys

from ..hook.progress_page import FROM_TRAINER, ProgressPage
from . import saving
from .wrapping import call_after

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch(callback_module: Any) -> None:
    """Act on each event after all callbacks have had it."""
    call_after(callback_module.CallbackHandler, "call_event", _after_event)


def _after_event(
    page: ProgressPage, control: Any, _handler: Any, event: str, args: Any, state: Any, _control: Any, **values: Any
) -> None:
    if event == "on_train_begin":
        saving.note_trainer(page)
        page.set_step(FROM_TRAINER, state.global_step, state.max_steps)
    elif event == "on_step_end":
        page.set_step(FROM_TRAINER, state.global_step, state.max_steps)
        _save_if_asked(page, args, control)
    elif event == "on_log":
        page.add_metrics(values["logs"])
    elif event == "on_save" and saving.is_stopping(page):
        _exit()
    elif event == "on_train_end":
        saving.after_training(page)


def _save_if_asked(page: ProgressPage, args: Any, control: Any) -> None:
    can_save = args.save_strategy != "no" and saving.runs_on_every_rank(args.world_size)
    answer = saving.after_step(page, can_save=can_save)
    if answer != saving.GO_ON:
        control.should_save = True
    if answer == saving.SAVE_AND_STOP:
        control.should_evaluate = False  # it would come before the save, and might outlast the scheduler's patience


def _exit() -> None:
    """End the script. With `control.should_training_stop`, `train()` would return as if training had finished."""
    distributed = sys.modules["torch"].distributed
    try:
        # Rank 0 writes most of the files, and mpirun or mp.spawn would kill it once another rank had exited.
        if distributed.is_available() and distributed.is_initialized():
            distributed.barrier()
    finally:
        raise SystemExit(saving.EXIT_CODE)
