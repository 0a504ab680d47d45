"""Muster launches PyTorch training fast, ends it cleanly, and says why it failed.

The public surface is the `muster` command, the names below, `muster.checkpoint` and `muster.data`. Other modules are
private and may move. `progress`, `should_stop` and `attempt` are safe to call under any other launcher, or under none.
"""

import os
import sys

# Every rank imports this file, under any Python from 3.8 on, so it imports nothing that is not loaded already.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any, TypeVar

    Result = TypeVar("Result")

__version__ = "0.1.0"
__all__ = ["JobFailed", "attempt", "progress", "run", "should_stop"]

# Muster's hook loads this module into every rank. Without it, the script was not started by Muster.
_PROGRESS_PAGE = "_muster_rank.hook.progress_page"


class JobFailed(RuntimeError):
    """The job of `muster.run` failed, or was stopped.

    The message is what `muster why` prints. If a rank's exception ended the job, that exception is the `__cause__`.
    One that cannot be pickled or unpickled is replaced by a `RuntimeError` with its type and message.

    Attributes:
        verdict: What `muster why --json` prints, as a dict.

    Example:
        ```python
        try:
            muster.run(train, n=2)
        except muster.JobFailed as failure:
            print(failure.verdict["cause"]["ranks"], repr(failure.__cause__))
        ```
    """

    def __init__(self, message: str, verdict: "dict[str, Any] | None" = None) -> None:
        super().__init__(message)
        self.verdict = verdict or {}


def run(
    function: "Callable[..., Result]",
    /,
    args: "Sequence[object]" = (),
    kwargs: "Mapping[str, object] | None" = None,
    **options: object,
) -> "list[Result]":
    """Call a function on every rank of a new job, and return what each rank returned.

    The job is the same as that of `muster run`, so the function finds `RANK`, `WORLD_SIZE` and the rest in its
    environment, and calls `init_process_group` itself. The ranks are new processes, and their output goes to
    `sys.stdout` and `sys.stderr`. `KeyboardInterrupt` stops them before it is raised.

    Args:
        function: Any callable that cloudpickle can pickle, such as a function of a script, a notebook or a test.
        args: Its positional arguments. With the function, they may take 2 GiB when pickled.
        kwargs: Its keyword arguments.
        **options: The flags of `muster run`, with underscores: `n=2`, `hosts=["a", "b"]`, `max_restarts=3`,
            `env={"KEY": "VALUE"}`, `sync=True`. The flags that submit or detach a job cannot be used.

    Returns:
        Each rank's return value, in rank order. Each may take 2 GiB when pickled. Tensors arrive on the CPU.

    Raises:
        JobFailed: The job failed, or was stopped.
        TypeError: An option does not exist. Nothing was started.
        ValueError: An option's value is wrong, or the option cannot be used with a function. Nothing was started.
        pickle.PickleError: The call cannot be sent, or the job succeeded and a result cannot be brought back.

    Example:
        ```python
        def train(lr):
            torch.distributed.init_process_group()
            return train_and_evaluate(lr)


        losses = muster.run(train, args=(3e-4,), n=2)
        ```
    """
    import importlib

    # It is imported by name because every part of Muster imports this file, and none of them depends on `api/`.
    results: list[Result] = importlib.import_module("muster.api.caller").run(function, args, kwargs or {}, options)
    return results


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
