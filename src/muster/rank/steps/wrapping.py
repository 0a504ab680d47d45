"""Run Muster's code after a library's function, without changing what the function does."""

from __future__ import annotations

import functools
import sys
import threading

from ..hook import progress_page
from . import WithoutHook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def compile_check() -> Callable[[], bool]:
    """Return a function that says whether `torch.compile` is tracing its caller.

    Muster's code does nothing then, since it would break the graph. Before torch 2.3 this raises, and so no library is
    watched.
    """
    is_compiling: Callable[[], bool] = sys.modules["torch"].compiler.is_dynamo_compiling
    return is_compiling


def current_page() -> progress_page.ProgressPage | None:
    """Return this rank's progress page. A command's process that trains alone becomes a rank at the first call."""
    if not progress_page.current and WithoutHook.register and threading.current_thread() is threading.main_thread():
        register, WithoutHook.register = WithoutHook.register, None
        try:
            register()
        except Exception:  # the process has outlived the command, or is on another host
            pass
    return progress_page.current


def call_after(owner: Any, name: str, observe: Callable[..., object]) -> None:
    """Call `observe(page, result, *args, **options)` after each call of a function of a class or a module."""
    original, is_compiling = vars(owner)[name], compile_check()

    @functools.wraps(original)
    def wrapper(*args: Any, **options: Any) -> Any:
        result = original(*args, **options)
        if not is_compiling() and (page := current_page()):
            try:
                observe(page, result, *args, **options)
            except CheckpointFailed as failure:
                raise failure.error from None
            except Exception:  # a subclass may lack anything that is read here, and training must go on
                pass
        return result

    setattr(owner, name, wrapper)


class CheckpointFailed(Exception):
    """Carries an error from the trainer's own save to the script, past the handler that ignores Muster's errors."""

    def __init__(self, error: Exception) -> None:
        self.error = error
