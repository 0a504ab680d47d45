"""Follow Lightning's `Trainer` through the events that its callbacks get, under either name of the package."""

from __future__ import annotations

import math
import os
import sys

from ..hook.progress_page import FROM_TRAINER, ProgressPage
from . import saving
from .wrapping import CheckpointFailed, call_after

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_signal = sys.modules["_signal"]
_AFTER_LAST_METRICS = ("on_validation_end", "on_test_end", "on_train_end", "on_exception")


def watch(package: Any) -> None:
    """Act on each event after all callbacks have had it, and at the end of each batch."""
    call_after(package.trainer.call, "_call_callback_hooks", _after_event)
    # This is where Lightning itself acts on SIGTERM. In a callback, the batch would not yet count as done.
    call_after(package.loops._TrainingEpochLoop, "on_advance_end", _after_batch)


def _after_event(page: ProgressPage, _result: None, trainer: Any, event: str, *args: Any, **_: Any) -> None:
    if event == "on_train_batch_end":
        _report_loss(page, trainer, outputs=args[0])
        page.set_step(FROM_TRAINER, trainer.global_step)
    elif event in ("on_train_start", "on_train_epoch_start"):
        page.set_step(FROM_TRAINER, trainer.global_step, _total_steps(trainer))
    elif event == "on_fit_start":
        saving.note_trainer(page)
    elif event in _AFTER_LAST_METRICS:
        if event in ("on_train_end", "on_exception"):
            saving.after_training(page)
        if not trainer.sanity_checking:
            page.add_metrics(_logged_metrics(trainer), are_last=True)


def _logged_metrics(trainer: Any) -> dict[str, Any]:
    """Return what Lightning has computed so far. `trainer.callback_metrics` would compute more, with collectives."""
    metrics: dict[str, Any] = trainer._logger_connector._callback_metrics
    return metrics


def _report_loss(page: ProgressPage, trainer: Any, outputs: Any) -> None:
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
    if loss is None:
        return
    # Lightning has divided the loss by the number of batches in a step.
    is_logged = "loss" in trainer._logger_connector._callback_metrics
    page.add_raw_loss(loss, scale=None if is_logged else trainer.accumulate_grad_batches)


def _total_steps(trainer: Any) -> int:
    """Return the step at which training will end, or 0. `estimated_stepping_batches` might load data to find out."""
    limits = [trainer.max_steps]
    if trainer.lightning_module.automatic_optimization and trainer.num_training_batches != math.inf:
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits.append(steps_per_epoch * (trainer.max_epochs or 0))
    return int(min((limit for limit in limits if limit > 0), default=0))


def _after_batch(page: ProgressPage, _result: None, loop: Any, *_args: Any, **_: Any) -> None:
    trainer = loop.trainer
    # Under manual optimization, `training_step` often logs its losses and returns none.
    page.add_metrics(_logged_metrics(trainer), checks_loss=True)
    if loop._should_accumulate():  # a checkpoint would lose the gradients so far
        return
    package = sys.modules[type(loop).__module__.partition(".loops.")[0]]
    callback = _checkpoint_callback(package, trainer)
    can_save = callback is not None and saving.runs_on_every_rank(trainer.world_size)
    answer = saving.after_step(page, can_save=can_save, trainers_handler=_default_sigterm_handler(trainer))
    if answer != saving.GO_ON:
        try:
            _save(trainer, callback)
        except Exception as error:
            raise CheckpointFailed(error) from None
    if answer == saving.SAVE_AND_STOP:
        trainer.strategy.barrier()  # rank 0 may still be writing, and Lightning kills it once another rank has exited
        raise package.utilities.exceptions.SIGTERMException(saving.EXIT_CODE)


def _checkpoint_callback(package: Any, trainer: Any) -> Any:
    """Return the `ModelCheckpoint` that is to save, or None if the job never saves or saves on SIGTERM by itself."""
    found = []
    for callback in trainer.callbacks:
        if isinstance(callback, package.callbacks.OnExceptionCheckpoint):
            return None
        if isinstance(callback, package.callbacks.ModelCheckpoint):
            if getattr(callback, "save_on_exception", False):
                return None
            if callback.save_top_k != 0 or callback.save_last:
                found.append(callback)
    # Training can resume only from a checkpoint that has more than the weights.
    return min(found, key=lambda each: (each.save_weights_only, each.monitor is not None), default=None)


def _default_sigterm_handler(trainer: Any) -> Any:
    """Return the SIGTERM handler if it is Lightning's, and calls nothing of the script's."""
    handler = _signal.getsignal(_signal.SIGTERM)
    is_default = getattr(handler, "signal_handlers", None) == [trainer._signal_connector._sigterm_notifier_fn]
    return handler if is_default else None


def _save(trainer: Any, callback: Any) -> None:
    """Save as the callback regularly does. One that keeps the best checkpoints writes `last.ckpt` instead."""
    metrics = callback._monitor_candidates(trainer)
    if callback.monitor is None and callback.save_top_k != 0:
        callback._save_topk_checkpoint(trainer, metrics)
        callback._save_last_checkpoint(trainer, metrics)
        return
    if trainer.is_global_zero and os.path.islink(callback.last_model_path):  # it leads to one of the best checkpoints
        os.unlink(callback.last_model_path)
    # The callback saves only once in a step, and must still be able to keep this one as the best.
    setting, last_saved = callback.save_last, callback._last_global_step_saved
    callback.save_last = True
    try:
        callback._save_last_checkpoint(trainer, metrics)
    finally:
        callback.save_last, callback._last_global_step_saved = setting, last_saved
