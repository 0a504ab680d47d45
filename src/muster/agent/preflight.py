"""Preflight's checks of the host: GPUs, free space and network interfaces.

The checks of the user's code run under the ranks' Python, and are in `rank/analysis/findings.py`.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from muster import formatting
from muster.agent.host_setup import Assignment
from muster.agent.monitor.inbox import Inbox
from muster.agent.warm_start.warm_parent import asks_for_help, start_helper, why_not_python
from muster.errors import MusterError, UsageError
from muster.job import devices, plan
from muster.protocol import codec
from muster.protocol.events import VARIABLE_FACT, Checked, Finding
from muster.rank import ipc
from muster.rank.ipc import with_hook
from muster.system import network, processes
from muster.system.event_loop import Loop

_LITTLE_SHARED_MEMORY = 256 << 20
_LITTLE_DISK = 1 << 30
_BUSY_SHARE = 0.1  # the driver's own reserve, and a desktop, stay below this


def refusal(error: MusterError) -> Checked:
    finding = Finding("fatal", error.message, error.hint, error.evidence)
    return Checked((finding._replace(severity="wrong") if isinstance(error, UsageError) else finding,))


def check(loop: Loop, assignment: Assignment, env: dict[str, str], on_checked: Callable[[Checked], object]) -> None:
    """Check the user's code in a process under the ranks' Python, and then this host."""
    job = assignment.job
    if why_not_python(assignment):
        loop.after(0, lambda: on_checked(_complete(assignment, None)))
        return
    with open(os.devnull, "r+b") as null:
        streams = dict.fromkeys((0, 1, 2), null.fileno())
        _, connection = start_helper([job.program.python, "-c", ""], with_hook(env, "parent"), streams)

    def on_answer(answer: Any) -> None:
        inbox.close()
        scanned = answer and codec.build(Checked, answer)
        if scanned and job.check != "never":
            scanned = _with_variables(scanned, assignment, env, answer["variables"])
        on_checked(_complete(assignment, scanned))

    inbox = Inbox(loop, connection, on_answer)
    has_peers = assignment.expected.host_count > 1
    order = {
        "kind": job.program.kind,
        "target": job.program.target,
        "check": job.check != "never" and not asks_for_help(job.program.args),
        "compare": has_peers,
        "thorough": has_peers or job.check == "only" or bool(job.late_flags) or not job.hosts[0].local,
        "late_flags": job.late_flags,
    }
    with contextlib.suppress(OSError):  # the inbox then reports the loss
        connection.sendall(ipc.pack({"scan": order}))


def _with_variables(scanned: Checked, assignment: Assignment, env: dict[str, str], names: list[str]) -> Checked:
    """Add what hosts need in order to compare the environment variables that the code reads."""
    job = assignment.job
    if job.hosts[0].local and assignment.expected.host_count == 1:
        return scanned
    import hashlib

    findings, facts = list(scanned.findings), dict(scanned.facts)
    for name in names:
        if name in job.left_behind and name not in env:
            text = f"the script reads {name}, which is set in the launching shell but not on this host"
            findings.append(Finding("warning", text, f"`--env {name}` gives every rank your shell's value"))
        else:
            facts[VARIABLE_FACT + name] = hashlib.sha256(os.fsencode(env[name])).hexdigest() if name in env else ""
    return Checked(tuple(findings), facts)


def _complete(assignment: Assignment, scanned: Checked | None) -> Checked:
    """`scanned` is None for a program that could not be read as Python, such as a wrapper script."""
    if scanned is None:
        scanned = Checked(tuple(_late_flags(assignment)))
    findings = [*_devices(assignment), *_overridden_variables(assignment), *scanned.findings]
    if assignment.job.check != "never":
        findings += [*_busy_gpus(assignment), *_space(), *_interfaces(assignment)]
    facts = {"GPUs": "present" if assignment.gpus() else "none", **scanned.facts}
    return Checked(tuple(findings), facts if assignment.job.check != "never" else {})


def _overridden_variables(assignment: Assignment) -> Iterator[Finding]:
    job, place = assignment.job, assignment.expected
    env = assignment.environment(place)
    per_rank = {} if job.script else plan.rank_variables(job, assignment.share, place, 0, None)
    for name, value in job.env.items():
        # The devices that a job takes are chosen from the mask, which is then narrowed to them.
        if name in per_rank or (env.get(name) != value and name != devices.MASK):
            yield Finding("warning", f"--env {name} has no effect on ranks: Muster sets it to fit the job")


def _devices(assignment: Assignment) -> Iterator[Finding]:
    mask, gpus = assignment.share.mask, assignment.hardware.gpus
    script = assignment.job.script
    if script and assignment.job.check == "never":
        return
    ranks = (script.gpus or 0) if script else assignment.share.ranks
    visible = devices.visible(mask, gpus)
    under = f" under {devices.MASK}={mask}" if mask is not None else ""
    if script and ranks > len(assignment.gpus()):
        text = (
            f"the task asks for {formatting.count(ranks, 'GPU')} on each host, and {len(assignment.gpus())} are visible"
        )
        yield Finding("warning", text + under)
    elif visible and ranks > len(visible):
        text = f"{ranks} ranks, but only {formatting.count(len(visible), 'visible GPU')}{under}"
        hint = "a rank that takes the GPU of its LOCAL_RANK will fail: start fewer ranks"
        yield Finding("warning", text, hint, foretells="invalid device ordinal")
    elif gpus() and mask and not visible and mask != "-1":
        text = f"{devices.MASK}={mask} names none of this host's {formatting.count(len(gpus()), 'GPU')}"
        yield Finding("warning", text, "they are numbered from 0", foretells="no cuda gpus")


def _busy_gpus(assignment: Assignment) -> Iterator[Finding]:
    for gpu in assignment.gpus()[: None if assignment.job.script else assignment.share.ranks]:
        used, total = assignment.hardware.used.get(devices.physical(gpu, assignment.hardware.gpus), (0, 0))
        if used > total * _BUSY_SHARE:
            text = f"GPU {gpu} is already busy: {formatting.size(used)} of {formatting.size(total)} are in use"
            yield Finding("warning", text, "see what holds it with nvidia-smi", foretells="cuda out of memory")


def _space() -> Iterator[Finding]:
    for folder, little, hint, foretells in (
        (
            "/dev/shm",
            _LITTLE_SHARED_MEMORY,
            "DataLoader workers and NCCL need more (docker run --shm-size)",
            "shared m",
        ),
        (os.getcwd(), _LITTLE_DISK, "checkpoints and logs may not fit", "no space left"),
    ):
        try:
            disk = os.statvfs(folder)
        except OSError:
            continue
        free = disk.f_bavail * disk.f_frsize
        if disk.f_blocks and free < little:
            yield Finding("warning", f"{folder} has only {formatting.size(free)} free", hint, foretells=foretells)


def _interfaces(assignment: Assignment) -> Iterator[Finding]:
    in_use = network.NCCL if assignment.gpus() else network.GLOO
    pushed = assignment.expected.host_count > 1 and not assignment.job.join and not assignment.job.script
    for variable, foretells in ((network.GLOO, "unable to find address"), (network.NCCL, "no socket interface")):
        if setting := assignment.inherited.get(variable):
            names = list(dict.fromkeys(network.interfaces().values()))
            if not any(network.selects(variable, setting, name) for name in names):
                yield Finding(
                    "fatal" if pushed and variable == in_use else "warning",
                    f"{variable}={setting} matches no interface with an address; there are {formatting.listing(names)}",
                    f"unset {variable}, and Muster chooses on each host",
                    foretells=foretells,
                )


def _late_flags(assignment: Assignment) -> Iterator[Finding]:
    job = assignment.job
    if not job.late_flags:
        return
    from muster.rank.analysis.findings import late_flag_finding

    try:
        with open(processes.which(job.program.target, assignment.inherited) or "", errors="replace") as file:
            text = file.read(1 << 20)
    except OSError:
        return
    # A binary, or a wrapper that passes its arguments on, may well know the flag.
    if "\0" not in text and "$@" not in text:
        for flag in job.late_flags:
            if flag not in text:
                yield codec.build(Finding, late_flag_finding(flag, job.program.target))
