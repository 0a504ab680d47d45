"""Muster launches PyTorch training fast, ends it cleanly, and says why it failed.

The public surface is the `muster` command, these three functions and `muster.data`. Other modules are private and may
move. The functions are safe to call under any other launcher, or none.
"""

import os
import sys

__version__ = "0.1.0"
__all__ = ["attempt", "progress", "should_stop"]


def progress(step: int, **metrics: object) -> None:
    """Say that this rank has reached `step`. Metrics are numbers, or tensors of one element."""
    if board := getattr(sys.modules.get("_muster_rank.hook.progress_page"), "own", None):
        board.report(step, metrics)


def should_stop() -> bool:
    """Whether to save and exit. Call it once a step on every rank: it turns true at the same call on all of them."""
    board = getattr(sys.modules.get("_muster_rank.hook.progress_page"), "own", None)
    return bool(board and board.should_stop())


def attempt() -> int:
    """Which start of the job this is, counted from 1."""
    if board := getattr(sys.modules.get("_muster_rank.hook.progress_page"), "own", None):
        return int(board.attempt)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(restarts) + 1 if restarts.isdecimal() else 1
