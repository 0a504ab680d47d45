"""How a job ended, and why."""

from typing import Literal, NamedTuple

from muster.protocol.message import message

Kind = Literal[
    "exception", "exit", "signal", "out-of-memory", "early-exit", "hang", "mismatch", "host-lost", "check", "setup",
    "interrupted", "preempted", "unknown",
]  # fmt: skip


class Cause(NamedTuple):
    kind: Kind
    headline: str
    summary: str
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    where: str | None = None
    hint: str | None = None
    evidence: tuple[str, ...] = ()
    aftermath: str | None = None
    logs: str | None = None  # the command that shows more
    saved: bool = False  # every rank stopped through should_stop
    # Policy reads these, and never the words above.
    source: Literal["job", "host", "muster", "scheduler", "request"] = "job"
    transient: bool | None = None  # whether it may pass by itself; None if nothing shows that
    host_fault: bool = False


@message
class FailedAttempt(NamedTuple):
    """An attempt that was followed by another. It is also recorded on its own, at once and again when its cost is
    known, for a run whose coordinator does not live to give a verdict."""

    attempt: int
    cause: Cause
    seconds: float
    step: int | None = None
    cost: float = 0.0  # from its last work until the job was as far again


@message
class Verdict(NamedTuple):
    run: str
    status: Literal["running", "succeeded", "failed", "stopped"]
    exit_code: int | None
    attempts: int  # none for `muster check`
    seconds: float
    cause: Cause | None = None
    earlier: tuple[FailedAttempt, ...] = ()
    no_retry: str | None = None  # why restarts that were allowed did not save it
    requeued: bool = False  # Slurm is to start it again, as the same run
    waiting: str | None = None  # why a job that has not ended is not running
    warnings: tuple[str, ...] = ()  # what the user must know beside the cause, or in spite of a success
