"""Writes the text that Muster prints about a job: its banner, its announcements and its verdict."""

from typing import Any

from muster import formatting
from muster.diagnosis import stragglers
from muster.diagnosis.verdict import stall_cause
from muster.job.model import Job
from muster.job.plan import Plan
from muster.job.ranks import rank_command
from muster.protocol.events import (
    Announcement,
    Notice,
    Planned,
    PlannedHost,
    Retrying,
    RunOpened,
    Stalled,
    StallEnded,
    Started,
)
from muster.protocol.verdict import Cause, FailedAttempt, Verdict

_MOST_EARLIER_ATTEMPTS = 10


class RanksDescription:
    """How the screen presents a job whose processes are ranks. The subclasses are for the other kinds of job."""

    launches_jobs = False  # Its processes launch nested jobs, each of which prints its own start and verdict.
    shows_stalls = True
    names_unused_flags = False

    def __init__(self, job: Job) -> None:
        self._job = job

    def banner(self, opened: RunOpened, planned: Planned) -> str:
        """Return the lines that open the screen."""
        hosts, parent = planned.hosts, self._job.parent
        size = formatting.count(sum(host.ranks for host in hosts), "rank")
        run = "" if parent and parent.is_command else f"run {opened.run}: "  # The command has named the run.
        parts = [f"{host.name}: {_devices(host)}" for host in hosts[:3]]
        if len(hosts) > 3:
            parts.append(f"and {formatting.count(len(hosts) - 3, 'more host')}")
        if planned.spares:
            parts.append(f"standing by: {formatting.listing(planned.spares, 3)}")
        return formatting.printable(f"muster: {run}{opened.program} on {size}\nmuster: {'; '.join(parts)}")

    def plan(self, plan: Plan, planned: Planned) -> str:
        """Return the plan that `muster check` prints."""
        lines = [self._program(), f"directory: {self._job.folder}"]
        for index, host in enumerate(planned.hosts[:20]):
            address = f" ({host.address})" if host.address else ""
            listed = plan.hosts[index].python if index < len(plan.hosts) else None  # Hosts that join are not listed.
            python = f", with {listed}" if listed else ""
            lines.append(f"{host.name}{address}: {self._processes_on(host)}{python}")
        if len(planned.hosts) > 20:
            lines.append(f"and {formatting.count(len(planned.hosts) - 20, 'more host')}")
        if planned.spares:
            lines.append(f"spares: {formatting.listing(planned.spares)}")
        if names := sorted({*self._job.env, *plan.forwarded.values, *plan.forwarded.templates}):
            lines.append(f"environment variables given to the hosts: {', '.join(names)}")
        return "\n".join(lines)

    def _program(self) -> str:
        """Name what runs. The arguments may hold secrets, but the plan goes only to the user who typed them."""
        import shlex

        return f"command: {shlex.join(rank_command(self._job, None))}"

    def _processes_on(self, host: PlannedHost) -> str:
        return _devices(host)


class TaskDescription(RanksDescription):
    """How the screen presents a task file, which runs one shell on each host."""

    launches_jobs = True
    shows_stalls = False  # The launch that has stalled says so itself.

    def banner(self, opened: RunOpened, planned: Planned) -> str:
        """Return the lines that open the task's `setup` or `run`."""
        hosts = formatting.listing([host.name for host in planned.hosts])
        stage = "run" if planned.attempt else "setup"
        heading = f"muster: run {opened.run}: `{stage}` of {opened.program} on {hosts}"
        note = "muster: in it, torchrun and deepspeed are Muster's; `command torchrun` gets the original"
        return f"{heading}\n{note}" if stage == "run" else heading

    def _program(self) -> str:
        return f"task: {self._job.program.target}"

    def _processes_on(self, host: PlannedHost) -> str:
        return "one shell"


class CommandDescription(RanksDescription):
    """How the screen presents a command of `muster exec`."""

    launches_jobs = True
    names_unused_flags = True

    def banner(self, opened: RunOpened, planned: Planned) -> str:
        """Return one line, without the command's arguments, which may hold secrets. Each launch adds its own."""
        return formatting.printable(f"muster: run {opened.run}: {opened.program}")


def description_of(job: Job) -> RanksDescription:
    """Choose how the screen presents a job."""
    if job.script:
        return TaskDescription(job)
    return CommandDescription(job) if job.supervision.defers_to_launches else RanksDescription(job)


def _devices(host: PlannedHost) -> str:
    ranks = list(range(host.first_rank, host.first_rank + host.ranks))
    devices = host.devices[: host.ranks]
    if not devices:
        return f"{formatting.ranks(ranks)} on CPU"
    if len(devices) > 2 and devices == tuple(map(str, range(len(devices)))):
        parts = [f"{formatting.ranks(ranks[: len(devices)])} on GPUs 0-{len(devices) - 1}"]
    else:
        parts = [f"rank {rank} on GPU {formatting.shorten(gpu, 19)}" for rank, gpu in zip(ranks, devices, strict=False)]
    if rest := ranks[len(devices) :]:
        parts.append(f"{formatting.ranks(rest)} on no GPU")
    return ", ".join(parts)


def start(started: Started) -> str:
    """Say whether the ranks had a warm start, and what was preloaded."""
    if not started.preloaded:
        return f"muster: cold start: {started.reason}" if started.reason else "muster: warm start: nothing to preload"
    libraries = formatting.listing(started.preloaded, 8)
    text = f"muster: warm start: imported {libraries} once, in {formatting.duration(started.seconds)}"
    if not started.seconds:
        text = f"muster: warm start: {libraries} had been imported already"
    return f"{text}; {started.reason}" if started.reason else text


def announcement(event: Announcement, attempt: int) -> str:
    """Return the text of something that happened while the job ran."""
    if isinstance(event, Notice):
        return formatting.printable(f"muster: {event.text}")
    if isinstance(event, Retrying):
        left = formatting.count(event.restarts_left, "restart")
        text = f"attempt {attempt} failed: {_one_line(event.cause)}; starting again, with {left} left"
        return formatting.printable(f"muster: {text}")
    if isinstance(event, StallEnded):
        return f"muster: the job is moving again, after {formatting.duration(event.seconds)}"
    if isinstance(event, Stalled):
        return formatting.printable("muster: " + "\n  ".join(stall_cause(event).evidence))
    return formatting.printable(f"muster: {stragglers.describe(event)}")


def _one_line(cause: Cause) -> str:
    return cause.headline + (f" at {cause.where}" if cause.where and cause.where not in cause.headline else "")


def _history(earlier: tuple[FailedAttempt, ...]) -> list[str]:
    """Return a line for each attempt that was followed by a restart."""
    lines = [
        f"attempt {each.attempt} ended after {formatting.duration(each.seconds)}"
        + (f", at step {each.step}" if each.step is not None else "")
        + f", and cost {formatting.duration(each.cost)}: {formatting.shorten(_one_line(each.cause), 200)}"
        for each in earlier
    ]
    if len(lines) > _MOST_EARLIER_ATTEMPTS:
        lines[1 : -_MOST_EARLIER_ATTEMPTS + 2] = [
            f"{len(lines) - _MOST_EARLIER_ATTEMPTS + 1} more, which `muster why --json` lists"
        ]
    if len(earlier) > 1:
        lines.append(f"restarts cost {formatting.duration(sum(each.cost for each in earlier))} in all")
    return lines


def verdict(verdict: Verdict) -> str:
    """Return the text that ends a job's screen, which `muster why` also prints."""
    took = formatting.duration(verdict.seconds)
    took += f" and {verdict.attempts} attempts" if verdict.attempts > 1 else ""
    cause, history = verdict.cause, _history(verdict.earlier)
    if verdict.waiting:
        return formatting.printable(f"muster: run {verdict.run} has not ended: {verdict.waiting}")
    if verdict.status == "running":
        head = f"muster: run {verdict.run} is {'stalled' if cause else 'still running'}, after {took}"
        details = [*(cause.evidence if cause else ()), *history, *_warnings(verdict)]
        return formatting.printable("\n  ".join([head, *details]))
    if not verdict.attempts and cause is None:
        return "muster: nothing stands in the job's way"
    if cause is None:
        return formatting.printable("\n  ".join([f"muster: job succeeded after {took}", *history, *_warnings(verdict)]))
    ending = "how the job ended is unknown" if verdict.exit_code is None else f"job {verdict.status} after {took}"
    blocks = [f"muster: {ending}: {cause.headline}"]
    for lines in (cause.evidence, history, _notes(verdict, cause)):
        if lines:
            blocks.append("\n".join(f"  {line}" for line in lines))
    return formatting.printable("\n\n".join(blocks))


def _warnings(verdict: Verdict) -> list[str]:
    return [f"warning: {text}" for text in verdict.warnings]


def _notes(verdict: Verdict, cause: Cause) -> list[str]:
    """Return the last block of a verdict: what happened after the cause, and what to do next."""
    notes = [cause.aftermath] if cause.aftermath else []
    notes += _warnings(verdict)
    if verdict.requeued:
        notes.append("It will go on as the same run, once the scheduler has hosts for it.")
    if verdict.no_retry:
        notes.append(f"Not restarted: {verdict.no_retry}.")
    if cause.hint and cause.kind != "check":  # Each finding of preflight is shown with its own hint.
        notes.append(f"hint: {cause.hint}")
    if cause.logs:
        notes.append(f"{'Full traceback and logs' if cause.kind == 'exception' else 'Logs'}: {cause.logs}")
    return notes


def verdict_json(verdict: Verdict) -> dict[str, Any]:
    """Return the verdict as `muster why --json` prints it."""

    def cause_json(cause: Cause) -> dict[str, Any]:
        return {key: getattr(cause, key) for key in ("kind", "ranks", "hosts", "summary", "where", "hint")}

    return {
        "run": verdict.run,
        "status": verdict.status,
        "exit_code": verdict.exit_code,
        "attempts": verdict.attempts,
        "seconds": round(verdict.seconds, 3),
        "cause": verdict.cause and cause_json(verdict.cause),
        "not_restarted": verdict.no_retry,
        "waiting": verdict.waiting,
        "requeued": verdict.requeued,
        "warnings": verdict.warnings,
        "earlier_attempts": [
            {
                "attempt": each.attempt,
                "cause": cause_json(each.cause),
                "seconds": round(each.seconds, 3),
                "step": each.step,
                "cost_seconds": round(each.cost, 3),
            }
            for each in verdict.earlier
        ],
    }
