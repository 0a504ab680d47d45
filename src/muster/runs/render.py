"""Events as the words that Muster prints."""

import re
from typing import Any

from muster import words
from muster.agent.events import Opened, Planned, PlannedHost, Retrying, Started, Verdict


def banner(opened: Opened, planned: Planned) -> str:
    hosts = planned.hosts
    size = words.count(sum(host.ranks for host in hosts), "rank")
    heading = f"muster: run {opened.run}: {opened.program} on {size}"
    places = [f"{host.name}: {_devices(host)}" for host in hosts[:3]]
    more = f"; and {words.count(len(hosts) - 3, 'more host')}" if len(hosts) > 3 else ""
    return f"{heading}\nmuster: {'; '.join(places)}{more}"


def _devices(host: PlannedHost) -> str:
    ranks = list(range(host.first_rank, host.first_rank + host.ranks))
    devices = host.devices[: host.ranks]
    if not devices:
        return f"{words.ranks(ranks)} on CPU"
    if len(devices) > 2 and devices == tuple(map(str, range(len(devices)))):
        parts = [f"{words.ranks(ranks[: len(devices)])} on GPUs 0-{len(devices) - 1}"]
    else:
        parts = [f"rank {rank} on GPU {words.shorten(gpu, 19)}" for rank, gpu in zip(ranks, devices, strict=False)]
    if rest := ranks[len(devices) :]:
        parts.append(f"{words.ranks(rest)} on no GPU")
    return ", ".join(parts)


def start(started: Started) -> str:
    if not started.preloaded:
        return f"muster: cold start: {started.reason}" if started.reason else "muster: warm start: nothing to preload"
    libraries = words.listing(started.preloaded, 8)
    text = f"muster: warm start: imported {libraries} once, in {words.duration(started.seconds)}"
    return f"{text}; no more, as {started.reason}" if started.reason else text


def retry(retrying: Retrying, attempt: int) -> str:
    cause = retrying.cause
    where = f" at {cause.where}" if cause.where else ""
    left = words.count(retrying.restarts_left, "restart")
    return _printable(f"muster: attempt {attempt} failed: {cause.headline}{where}; starting again, with {left} left")


def verdict(verdict: Verdict) -> str:
    took = words.duration(verdict.seconds)
    took += f" and {verdict.attempts} attempts" if verdict.attempts > 1 else ""
    cause = verdict.cause
    if verdict.status == "running":
        return f"muster: run {verdict.run} is still running, after {took}"
    if cause is None:
        return f"muster: job succeeded after {took}"
    notes = [cause.aftermath] if cause.aftermath else []
    if cause.hint and cause.kind != "check":  # each finding comes with its own
        notes.append(f"hint: {cause.hint}")
    if cause.ranks:
        what = "Full traceback and logs" if cause.where else "Logs"
        notes.append(f"{what}: muster logs {verdict.run} --rank {cause.ranks[0]}")
    blocks = [f"muster: job {verdict.status} after {took}: {cause.headline}"]
    blocks += ["\n".join(f"  {line}" for line in lines) for lines in (cause.evidence, notes) if lines]
    return _printable("\n\n".join(blocks))


def verdict_json(verdict: Verdict) -> dict[str, Any]:
    cause = verdict.cause
    keys = ("kind", "ranks", "hosts", "summary", "where", "hint")
    return {
        "run": verdict.run,
        "status": verdict.status,
        "exit_code": verdict.exit_code,
        "attempts": verdict.attempts,
        "seconds": round(verdict.seconds, 3),
        "cause": cause and {key: getattr(cause, key) for key in keys},
    }


def _printable(text: str) -> str:
    """An exception's message must not be able to move the cursor or clear the verdict."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", re.sub(r"\x1b\[[0-9;]*m", "", text))
