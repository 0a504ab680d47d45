"""Each engine starts an agent somewhere, and hands back its stream."""

from typing import NamedTuple


class Link(NamedTuple):
    reading: int
    writing: int
    errors: int  # the standard error of the engine and the agent; it ends when nothing of the job is left there
    pid: int
