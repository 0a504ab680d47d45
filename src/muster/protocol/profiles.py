"""What `muster profile` asks of a job's ranks, and their answers. A run records none of this."""

from typing import Literal, NamedTuple

from muster.protocol.message import message
from muster.protocol.stacks import Frame

# What a rank is doing when it is sampled. `rank/hook/activity.py` decides that.
Activity = Literal["data", "collectives", "device", "saving", "evaluating", "compiling", "other"]

MAX_SECONDS = 600
MAX_STEPS = 100
EXPORT_WAIT = 60.0  # After a trace's steps, the rank has this long to write and compress it.
ANSWER_WAIT = 10.0


@message
class AskProfile(NamedTuple):
    """Sample every rank for `seconds`, and send a `RankProfile` for each. Or, with `steps`, send one rank's trace."""

    number: int  # The answers carry it, since several people may be profiling one job.
    seconds: float  # For a trace, how long its steps may take.
    steps: int = 0
    rank: int = 0  # The rank to trace.
    inner: str = ""  # This and `group` choose the ranks, as in `AskStacks`.
    group: int = 0

    @property
    def longest_wait(self) -> float:
        """The seconds within which every answer is due."""
        return self.seconds + (EXPORT_WAIT if self.steps else 0) + ANSWER_WAIT

    @property
    def is_within_limits(self) -> bool:
        return 0 < self.seconds <= MAX_SECONDS and 0 <= self.steps <= MAX_STEPS


class SampledStack(NamedTuple):
    """The time that a rank spent in one stack."""

    activity: Activity
    seconds: float
    frames: tuple[int, ...]  # Indices into the profile's frames. The outermost comes first.


@message
class RankProfile(NamedTuple):
    """Where one rank spent its time. It has no stacks if it never answered."""

    number: int
    rank: int
    samples: int = 0
    frames: tuple[Frame, ...] = ()
    stacks: tuple[SampledStack, ...] = ()


@message
class TracePiece(NamedTuple):
    """The next part of a gzipped trace of `torch.profiler`, in base64. An empty part ends the trace."""

    number: int
    data: str = ""
    problem: str = ""  # Why there is no trace.


ProfileAnswer = RankProfile | TracePiece
