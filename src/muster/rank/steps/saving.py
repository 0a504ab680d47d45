"""Tell Trainer and Lightning when to write a checkpoint, at the same step on every rank.

This works like `should_stop`, which `hook/progress_page.py` explains, with two differences. SIGUSR1 only asks for a
checkpoint, since the job may yet finish in time. And each rank says whether it can save on request: if any cannot, or
if the script deals with a stop itself, the coordinator asks none.
"""

from __future__ import annotations

import os
import sys
import threading

from ..hook import progress_page as layout
from ..hook.progress_page import ProgressPage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GO_ON, SAVE, SAVE_AND_STOP = range(3)

_signal = sys.modules["_signal"]
EXIT_CODE = 128 + _signal.SIGTERM  # not 0, so that a shell script does not go on as if training had finished


class _State:
    """The trainer's own SIGTERM handler, while Muster's stands in for it."""

    replaced_handler: Any = None


def note_trainer(page: ProgressPage) -> None:
    """Record that the script has a trainer. `hook/loader_workers.py` acts on that."""
    page.slots[layout.TRAINER_SEEN] = 1


def runs_on_every_rank(world_size: int) -> bool:
    """Return whether a trainer of this size takes in the whole job.

    The steps of a smaller one must not be counted, or the ranks would later save at different steps, and hang.
    """
    return world_size >= int(os.environ.get("WORLD_SIZE") or 1)


def after_step(page: ProgressPage, *, can_save: bool, trainers_handler: Any = None) -> int:
    """Count this step, and return what the trainer is to do now.

    `trainers_handler` is a SIGTERM handler that the trainer has installed unasked, and that saves nothing.
    """
    slots = page.slots
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not can_save or not is_main_thread or _script_handles_stops(page, trainers_handler):
        _restore_signal_handlers(page)
        slots[layout.TRAINER_STATE] = layout.WILL_NOT_SAVE
        return GO_ON
    # SIGTERM to a child is how a sweep or `timeout` ends one trial, and that must not stop the job.
    if page.relays_signals and slots[layout.RANK_PID] == os.getpid():
        _relay_signals(page)
    slots[layout.TRAINER_STATE] = layout.WILL_SAVE
    calls = slots[layout.TRAINER_CALLS] = slots[layout.TRAINER_CALLS] + 1
    page.wait_while_held()
    if 0 < slots[layout.TRAINER_STOP_AT] <= calls:
        slots[layout.TRAINER_STATE] = layout.IS_STOPPING
        return SAVE_AND_STOP
    page.end_if_agent_is_dead()
    return SAVE if calls in (slots[layout.TRAINER_SAVE_AT], slots[layout.TRAINER_EARLIER_SAVE_AT]) else GO_ON


def is_stopping(page: ProgressPage) -> bool:
    """Return whether `after_step` has told the trainer to save and stop."""
    return bool(page.slots[layout.TRAINER_STATE] == layout.IS_STOPPING)


def after_training(page: ProgressPage) -> None:
    """Let a signal end the script at once again, since no step is left at which to save."""
    if not is_stopping(page):
        page.slots[layout.TRAINER_STATE] = 0
        _restore_signal_handlers(page)


def _script_handles_stops(page: ProgressPage, trainers_handler: Any) -> bool:
    """Return whether the script calls `should_stop`, or has its own handler for SIGTERM or SIGUSR1."""
    not_the_scripts = [_signal.SIG_DFL, page.relay]
    if trainers_handler:
        not_the_scripts.append(trainers_handler)
    handlers = _signal.getsignal(_signal.SIGTERM), _signal.getsignal(_signal.SIGUSR1)
    return page.script_calls_should_stop or any(handler not in not_the_scripts for handler in handlers)


def _relay_signals(page: ProgressPage) -> None:
    """Make SIGTERM and SIGUSR1 requests to the agent, until `_restore_signal_handlers` is called."""
    if _signal.getsignal(_signal.SIGTERM) is not page.relay:
        _State.replaced_handler = _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
        page.install_signal_handlers()
    page.slots[layout.TRAINER_RELAYING_PID] = os.getpid()


def _restore_signal_handlers(page: ProgressPage) -> None:
    if page.slots[layout.TRAINER_RELAYING_PID] != os.getpid() or page.script_calls_should_stop:
        return
    page.slots[layout.TRAINER_RELAYING_PID] = 0
    if _signal.getsignal(_signal.SIGTERM) is page.relay:
        _signal.signal(_signal.SIGTERM, _State.replaced_handler)
    page.remove_signal_handlers()
