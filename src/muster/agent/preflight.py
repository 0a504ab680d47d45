"""The checks of the host itself. Those of the user's code run under the ranks' Python: see `rank/analysis/scan.py`."""

import os
from collections.abc import Iterator

from muster import words
from muster.agent import codec, network, processes
from muster.agent.assignment import Assignment
from muster.agent.events import Checked, Finding
from muster.errors import MusterError, UsageError
from muster.job import devices

_LITTLE_SHARED_MEMORY = 256 << 20
_LITTLE_DISK = 1 << 30
_BUSY_SHARE = 0.1  # the driver's own reserve, and a desktop, stay below this


def refusal(error: MusterError) -> Checked:
    finding = Finding("fatal", error.message, error.hint, error.evidence)
    return Checked((finding._replace(severity="wrong") if isinstance(error, UsageError) else finding,))


def complete(assignment: Assignment, scanned: Checked | None) -> Checked:
    """`scanned` is None for a program that could not be read as Python, such as a wrapper script."""
    if scanned is None:
        scanned = Checked(tuple(_late_flags(assignment)))
    findings = [*_devices(assignment), *scanned.findings]
    if assignment.job.check != "never":
        findings += [*_busy_gpus(assignment), *_space(), *_interfaces(assignment)]
    facts = {"GPUs": "present" if assignment.gpus() else "none", **scanned.facts}
    return Checked(tuple(findings), facts if assignment.job.check != "never" else {})


def _devices(assignment: Assignment) -> Iterator[Finding]:
    mask, gpus = assignment.share.mask, assignment.hardware.gpus
    script = assignment.job.script
    if script and assignment.job.check == "never":
        return
    ranks = (script.gpus or 0) if script else assignment.share.ranks
    visible = devices.visible(mask, gpus)
    under = f" under {devices.MASK}={mask}" if mask is not None else ""
    if script and ranks > len(assignment.gpus()):
        text = f"the task asks for {words.count(ranks, 'GPU')} on each host, and {len(assignment.gpus())} are visible"
        yield Finding("warning", text + under)
    elif visible and ranks > len(visible):
        text = f"{ranks} ranks, but only {words.count(len(visible), 'visible GPU')}{under}"
        hint = "a rank that takes the GPU of its LOCAL_RANK will fail: start fewer ranks"
        yield Finding("warning", text, hint, foretells="invalid device ordinal")
    elif gpus() and mask and not visible and mask != "-1":
        text = f"{devices.MASK}={mask} names none of this host's {words.count(len(gpus()), 'GPU')}"
        yield Finding("warning", text, "they are numbered from 0", foretells="no cuda gpus")


def _busy_gpus(assignment: Assignment) -> Iterator[Finding]:
    for gpu in assignment.gpus()[: None if assignment.job.script else assignment.share.ranks]:
        used, total = assignment.hardware.used.get(devices.physical(gpu, assignment.hardware.gpus), (0, 0))
        if used > total * _BUSY_SHARE:
            text = f"GPU {gpu} is already busy: {words.size(used)} of {words.size(total)} are in use"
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
            yield Finding("warning", f"{folder} has only {words.size(free)} free", hint, foretells=foretells)


def _interfaces(assignment: Assignment) -> Iterator[Finding]:
    in_use = network.NCCL if assignment.gpus() else network.GLOO
    pushed = assignment.expected.host_count > 1 and not assignment.job.join and not assignment.job.script
    for variable, foretells in ((network.GLOO, "unable to find address"), (network.NCCL, "no socket interface")):
        if setting := assignment.inherited.get(variable):
            names = list(dict.fromkeys(network.interfaces().values()))
            if not any(network.selects(variable, setting, name) for name in names):
                yield Finding(
                    "fatal" if pushed and variable == in_use else "warning",
                    f"{variable}={setting} matches no interface with an address; there are {words.listing(names)}",
                    f"unset {variable}, and Muster chooses on each host",
                    foretells=foretells,
                )


def _late_flags(assignment: Assignment) -> Iterator[Finding]:
    job = assignment.job
    if not job.late_flags:
        return
    from muster.rank.analysis.scan import late_flag_finding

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
