"""Muster launches PyTorch training fast, ends it cleanly, and says why it failed.

The public surface is the `muster` command, the three functions below, `muster.checkpoint` and `muster.data`. Other
modules are private and may move. The functions are safe to call under any other launcher, or under none.
"""

import os
import sys

__version__ = "0.1.0"
__all__ = ["attempt", "progress", "should_stop"]

# Muster's hook loads this module into every rank. Without it, the script was not started by Muster.
_PROGRESS_PAGE = "_muster_rank.hook.progress_page"


def progress(step: int, **metrics: object) -> None:
    """Report that this rank has reached a training step.

    Muster shows the step and the metrics in `muster top` and in the report, and counts the call as a sign that the
    rank is not hung. The call only writes to shared memory, so it is cheap enough for every step. Outside Muster it
    does nothing. The step replaces the one that Muster reads from an optimizer or a trainer.

    Args:
        step: The number of the step that has just finished.
        **metrics: Values to record, such as `loss=loss`. Each is a number or a tensor with one element; anything else
            is ignored. A CUDA tensor is copied in the background, so its value shows from a later call on. A `loss`
            that is NaN or infinite gets a notice.

    Example:
        ```python
        for step, batch in enumerate(loader, 1):
            loss = train_one_step(batch)
            muster.progress(step, loss=loss, lr=scheduler.get_last_lr()[0])
        ```
    """
    if page := getattr(sys.modules.get(_PROGRESS_PAGE), "current", None):
        page.report(step, metrics)


def should_stop() -> bool:
    """Return whether the script should save a checkpoint and exit now.

    Call this once per step on every rank. When the job is asked to stop, by `muster stop`, SIGTERM or SIGUSR1, Muster
    picks a call that no rank has made yet. Every rank gets True from that call on, so all ranks save the same step. No
    collective is involved.

    Returns:
        True once it is time to stop. Outside Muster, always False.

    Example:
        ```python
        for step in range(first_step, steps):
            train_one_step()
            if muster.should_stop():
                save_checkpoint(step + 1)
                break
        ```
    """
    page = getattr(sys.modules.get(_PROGRESS_PAGE), "current", None)
    return bool(page and page.should_stop())


def attempt() -> int:
    """Return the number of the current attempt, which rises each time that the job is restarted.

    Returns:
        1 for the first start, 2 after the first restart, and so on. Under torchrun, this is
        `TORCHELASTIC_RESTART_COUNT` plus one. With no launcher, it is 1.

    Example:
        ```python
        if muster.attempt() > 1:
            print("restarted after a failure; loading the latest checkpoint")
        ```
    """
    if page := getattr(sys.modules.get(_PROGRESS_PAGE), "current", None):
        return int(page.attempt)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(restarts) + 1 if restarts.isdecimal() else 1
