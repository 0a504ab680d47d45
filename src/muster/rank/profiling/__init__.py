"""The rank's side of `muster profile`. The hook loads it at the first request, so other jobs never import it."""

from __future__ import annotations

from . import sampling, torch_trace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def answer(request: tuple[Any, ...], main_thread: int, send: Callable[[Any], None], *, has_own_group: bool) -> None:
    """Carry out one request of `agent/monitor/profiler.py`, in the hook's thread."""
    if request[0] == "sample":
        send(("profile-sample", request[1], *sampling.sample(main_thread, has_own_group=has_own_group)))
    elif request[0] == "end":
        sampling.end()
    elif request[0] == "trace":
        _, number, steps, seconds = request
        torch_trace.begin(steps, seconds, lambda data, problem: send(("profile-trace", number, data, problem)))
