"""How a job ended, and why."""

from typing import Literal, NamedTuple

from muster.protocol.message import message

Kind = Literal[
    "exception", "exit", "signal", "out-of-memory", "early-exit", "hang", "mismatch", "host-lost", "check", "setup",
    "interrupted", "preempted", "hardware", "not-finite", "unknown",
]  # fmt: skip


class Cause(NamedTuple):
    """Why an attempt or a job did not succeed."""

    kind: Kind
    headline: str  # The first line on the screen.
    summary: str  # The one line that `--json` and `muster ps` give.
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    where: str | None = None
    hint: str | None = None
    evidence: tuple[str, ...] = ()  # The lines below the headline.
    aftermath: str | None = None  # What then happened to the other ranks.
    logs: str | None = None  # The command that shows the culprit's log.
    saved: bool = False  # Every rank stopped through `should_stop()`.
    # Restarts and requeueing depend on these fields, and never on the wording above.
    source: Literal["job", "host", "muster", "scheduler", "request"] = "job"
    transient: bool | None = None  # Whether a restart may cure it. None if nothing shows that.
    host_fault: bool = False  # The host is at fault, so a restart should avoid it.
    # Trainer or Lightning wrote a checkpoint when asked to stop. The script may not resume from it by itself.
    trainer_saved: bool = False


@message
class FailedAttempt(NamedTuple):
    """An attempt that was followed by a restart.

    It is also recorded as an event, at once and again when its cost is known, in case the coordinator dies before it
    gives a verdict.
    """

    attempt: int
    cause: Cause
    seconds: float
    step: int | None = None
    cost: float = 0.0  # The seconds from its last progress until the job was back at the same step.


@message
class Verdict(NamedTuple):
    """How a job ended or, with the status "running", how it stands."""

    run: str
    status: Literal["running", "succeeded", "failed", "stopped"]
    exit_code: int | None
    attempts: int  # 0 for `muster check`.
    seconds: float
    cause: Cause | None = None
    earlier: tuple[FailedAttempt, ...] = ()
    no_retry: str | None = None  # Why the job was not restarted, although restarts were allowed.
    requeued: bool = False  # The scheduler will start it again, as the same run.
    waiting: str | None = None  # Why a job that has not ended is not running.
    warnings: tuple[str, ...] = ()  # What the user must know besides the cause, or despite a success.
