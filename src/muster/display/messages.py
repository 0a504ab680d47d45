"""Events as the words that Muster prints."""

from typing import Any

from muster import formatting
from muster.diagnosis.verdict import stall_cause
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

_MOST_SETBACKS = 10


def banner(opened: RunOpened, planned: Planned, *, in_command: bool = False) -> str:
    hosts = planned.hosts
    size = formatting.count(sum(host.ranks for host in hosts), "rank")
    run = "" if in_command else f"run {opened.run}: "
    heading = f"muster: {run}{opened.program} on {size}"
    places = [f"{host.name}: {_devices(host)}" for host in hosts[:3]]
    more = f"; and {formatting.count(len(hosts) - 3, 'more host')}" if len(hosts) > 3 else ""
    more += f"; standing by: {formatting.listing(planned.spares, 3)}" * bool(planned.spares)
    return formatting.printable(f"{heading}\nmuster: {'; '.join(places)}{more}")


def command_banner(opened: RunOpened) -> str:
    """The command's arguments may hold secrets, and are left out. Each launch adds its own lines below this one."""
    return formatting.printable(f"muster: run {opened.run}: {opened.program}")


def task_banner(opened: RunOpened, planned: Planned, stage: str) -> str:
    hosts = formatting.listing([host.name for host in planned.hosts])
    heading = f"muster: run {opened.run}: `{stage}` of {opened.program} on {hosts}"
    note = "muster: in it, torchrun and deepspeed are Muster's; `command torchrun` gets the original"
    return f"{heading}\n{note}" if stage == "run" else heading


def plan(plan: Plan, planned: Planned) -> str:
    """For `muster check`. The script's arguments are the user's own words, on their own screen."""
    import shlex

    job = plan.job
    what = f"task: {job.program.target}" if job.script else f"command: {shlex.join(rank_command(job, None))}"
    lines = [what, f"folder: {job.folder}"]
    for index, host in enumerate(planned.hosts[:20]):
        address = f" ({host.address})" if host.address else ""
        listed = plan.hosts[index].python if index < len(plan.hosts) else None  # those that join are not listed
        python = f", with {listed}" if listed else ""
        lines.append(f"{host.name}{address}: {'one shell' if job.script else _devices(host)}{python}")
    if len(planned.hosts) > 20:
        lines.append(f"and {formatting.count(len(planned.hosts) - 20, 'more host')}")
    if planned.spares:
        lines.append(f"spares: {formatting.listing(planned.spares)}")
    if names := sorted({*job.env, *plan.forwarded.values, *plan.forwarded.templates}):
        lines.append(f"variables given to the hosts: {', '.join(names)}")
    return "\n".join(lines)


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
    if not started.preloaded:
        return f"muster: cold start: {started.reason}" if started.reason else "muster: warm start: nothing to preload"
    libraries = formatting.listing(started.preloaded, 8)
    text = f"muster: warm start: imported {libraries} once, in {formatting.duration(started.seconds)}"
    if not started.seconds:
        text = f"muster: warm start: {libraries} had been imported already"
    return f"{text}; {started.reason}" if started.reason else text


def news(event: Announcement, attempt: int) -> str:
    """What is said of a job while it runs."""
    if isinstance(event, Notice):
        return formatting.printable(f"muster: {event.text}")
    if isinstance(event, Retrying):
        left = formatting.count(event.restarts_left, "restart")
        text = f"attempt {attempt} failed: {_in_a_line(event.cause)}; starting again, with {left} left"
        return formatting.printable(f"muster: {text}")
    if isinstance(event, StallEnded):
        return f"muster: the job is moving again, after {formatting.duration(event.seconds)}"
    if isinstance(event, Stalled):
        return formatting.printable("muster: " + "\n  ".join(stall_cause(event).evidence))
    verb, them = ("is", "it") if len(event.ranks) == 1 else ("are", "them")
    return formatting.printable(
        f"muster: {formatting.ranks(event.ranks)} on {formatting.listing(event.hosts, 3)} {verb} "
        "steadily the last to arrive at "
        f"collectives: the others spend about {round(event.cost * 20) * 5}% of their time waiting for {them}"
    )


def _in_a_line(cause: Cause) -> str:
    return cause.headline + (f" at {cause.where}" if cause.where and cause.where not in cause.headline else "")


def _history(earlier: tuple[FailedAttempt, ...]) -> list[str]:
    lines = [
        f"attempt {each.attempt} ended after {formatting.duration(each.seconds)}"
        + (f", at step {each.step}" if each.step is not None else "")
        + f", and cost {formatting.duration(each.cost)}: {formatting.shorten(_in_a_line(each.cause), 200)}"
        for each in earlier
    ]
    if len(lines) > _MOST_SETBACKS:
        lines[1 : -_MOST_SETBACKS + 2] = [f"{len(lines) - _MOST_SETBACKS + 1} more, which `muster why --json` lists"]
    total = [f"restarts cost {formatting.duration(sum(each.cost for each in earlier))} in all"]
    return lines + total * (len(earlier) > 1)


def verdict(verdict: Verdict) -> str:
    took = formatting.duration(verdict.seconds)
    took += f" and {verdict.attempts} attempts" if verdict.attempts > 1 else ""
    cause = verdict.cause
    if verdict.waiting:
        return formatting.printable(f"muster: run {verdict.run} has not ended: {verdict.waiting}")
    if verdict.status == "running":
        head = f"muster: run {verdict.run} is {'stalled' if cause else 'still running'}, after {took}"
        return formatting.printable("\n  ".join([head, *(cause.evidence if cause else ()), *_history(verdict.earlier)]))
    if not verdict.attempts and cause is None:
        return "muster: nothing stands in the job's way"
    warnings = [f"warning: {text}" for text in verdict.warnings]
    if cause is None:
        lines = [f"muster: job succeeded after {took}", *_history(verdict.earlier), *warnings]
        return formatting.printable("\n  ".join(lines))
    notes = [cause.aftermath, *warnings] if cause.aftermath else warnings
    if verdict.requeued:
        notes.append("It is back in Slurm's queue, and will go on as the same run.")
    if verdict.no_retry:
        notes.append(f"Not restarted: {verdict.no_retry}.")
    if cause.hint and cause.kind != "check":  # each finding comes with its own
        notes.append(f"hint: {cause.hint}")
    if cause.logs:
        notes.append(f"{'Full traceback and logs' if cause.kind == 'exception' else 'Logs'}: {cause.logs}")
    ending = "how the job ended is unknown" if verdict.exit_code is None else f"job {verdict.status} after {took}"
    blocks = [f"muster: {ending}: {cause.headline}"]
    blocks += [
        "\n".join(f"  {line}" for line in lines)
        for lines in (cause.evidence, _history(verdict.earlier), notes)
        if lines
    ]
    return formatting.printable("\n\n".join(blocks))


def verdict_json(verdict: Verdict) -> dict[str, Any]:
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
