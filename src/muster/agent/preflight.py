"""Preflight's checks of the host: GPUs, free space and network interfaces.

The checks of the user's code run under the ranks' Python, and are in `rank/analysis/findings.py`.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from muster import formatting
from muster.agent.connection import PacketReader
from muster.agent.host_setup import HostSetup
from muster.agent.warm_start.warm_parent import asks_for_help, start_helper, why_hook_cannot_load
from muster.errors import MusterError, UsageError
from muster.job import devices
from muster.job.ranks import rank_variables
from muster.protocol import codec
from muster.protocol.events import ENV_VAR_FACT, Checked, Finding
from muster.rank import ipc
from muster.rank.ipc import with_hook
from muster.system import network, processes
from muster.system.event_loop import Loop

_LOW_SHM_BYTES = 256 << 20
_LOW_DISK_BYTES = 1 << 30
_BUSY_MEMORY_FRACTION = 0.1  # the driver's own reserve and a desktop session stay below this


def refusal(error: MusterError) -> Checked:
    """Return the preflight result that refuses the job because of `error`."""
    finding = Finding("fatal", error.message, error.hint, error.evidence)
    return Checked((finding._replace(severity="wrong") if isinstance(error, UsageError) else finding,))


def check(loop: Loop, setup: HostSetup, env: dict[str, str], on_checked: Callable[[Checked], object]) -> None:
    """Check the user's code in a process under the ranks' Python, and then this host."""
    job = setup.job
    if why_hook_cannot_load(setup):
        loop.after(0, lambda: on_checked(_with_host_checks(setup, None)))
        return
    with open(os.devnull, "r+b") as null:
        streams = dict.fromkeys((0, 1, 2), null.fileno())
        _, connection = start_helper([job.program.python, "-c", ""], with_hook(env, "parent"), streams)

    def on_answer(answer: Any) -> None:
        reader.close()
        scanned = answer and codec.build(Checked, answer)
        if scanned and job.check != "never":
            scanned = _with_env_var_checks(scanned, setup, env, answer["variables"])
        on_checked(_with_host_checks(setup, scanned))

    reader = PacketReader(loop, connection, on_answer)
    has_peers = setup.expected.host_count > 1
    request = {
        "kind": job.program.kind,
        "target": job.program.target,
        "outline": job.program.outline,
        "check": job.check != "never" and not asks_for_help(job.program.args),
        "compare": has_peers,
        "thorough": has_peers or job.check == "only" or bool(job.late_flags) or not setup.assignment.host.local,
        "late_flags": job.late_flags,
    }
    with contextlib.suppress(OSError):  # the reader then reports that the socket has closed
        connection.sendall(ipc.pack({"scan": request}))


def _with_env_var_checks(scanned: Checked, setup: HostSetup, env: dict[str, str], names: list[str]) -> Checked:
    """Add a hash of each environment variable that the code reads, for hosts to compare, or warn that it is missing."""
    if setup.assignment.host.local and setup.expected.host_count == 1:
        return scanned
    import hashlib

    findings, facts = list(scanned.findings), dict(scanned.facts)
    for name in names:
        if name in setup.assignment.forwarded.left_behind and name not in env:
            text = f"the script reads {name}, which is set in the launching shell but not on this host"
            findings.append(Finding("warning", text, f"`--env {name}` gives every rank your shell's value"))
        else:
            facts[ENV_VAR_FACT + name] = hashlib.sha256(os.fsencode(env[name])).hexdigest() if name in env else ""
    return Checked(tuple(findings), facts)


def _with_host_checks(setup: HostSetup, scanned: Checked | None) -> Checked:
    """Add this host's findings to those of the code. `scanned` is None for a program that is not Python."""
    if scanned is None:
        scanned = Checked(tuple(_late_flag_findings(setup)))
    findings = [
        *_gpu_count_findings(setup),
        *_missing_gpu_findings(setup),
        *_overridden_env_findings(setup),
        *scanned.findings,
    ]
    if setup.job.check != "never":
        findings += [*_busy_gpu_findings(setup), *_free_space_findings(), *_interface_findings(setup)]
        findings += _allocation_findings(setup)
    facts = {"the number of GPUs": str(len(setup.hardware.gpus())), **scanned.facts}
    return Checked(tuple(findings), facts if setup.job.check != "never" else {})


def _overridden_env_findings(setup: HostSetup) -> Iterator[Finding]:
    """Warn of each `--env` that Muster's own environment variables override."""
    job, place = setup.job, setup.expected
    env = setup.environment(place)
    per_rank = {} if job.script else rank_variables(job, setup.share, place, 0, None)
    for name, value in job.env.items():
        # A job's GPUs are chosen from CUDA_VISIBLE_DEVICES, which is then narrowed to those GPUs.
        if name in per_rank or (env.get(name) != value and name != setup.share.variable):
            yield Finding(
                "warning", f"--env {name} has no effect on ranks: Muster sets that environment variable itself"
            )


def _gpu_count_findings(setup: HostSetup) -> Iterator[Finding]:
    """Warn if fewer GPUs are visible than the job needs."""
    mask, gpus = setup.share.visible_devices, setup.hardware.gpus
    script = setup.job.script
    if script and setup.job.check == "never":
        return
    ranks = (script.gpus or 0) if script else setup.share.ranks
    visible = devices.visible(mask, gpus)
    under = f" under {setup.share.variable}={mask}" if mask is not None else ""
    if script and ranks > len(setup.gpus()):
        text = f"the task asks for {formatting.count(ranks, 'GPU')} on each host, and {len(setup.gpus())} are visible"
        yield Finding("warning", text + under)
    elif visible and ranks > len(visible):
        text = f"{ranks} ranks, but only {formatting.count(len(visible), 'visible GPU')}{under}"
        hint = "a rank that takes the GPU of its LOCAL_RANK will fail: start fewer ranks"
        yield Finding("warning", text, hint, foretells="invalid device ordinal")
    elif gpus() and mask and not visible and mask != "-1":
        text = f"{setup.share.variable}={mask} names none of this host's {formatting.count(len(gpus()), 'GPU')}"
        yield Finding("warning", text, "GPUs are numbered from 0", foretells="no cuda gpus")


def _missing_gpu_findings(setup: HostSetup) -> Iterator[Finding]:
    """Warn where a host gets fewer ranks by default than its user may expect."""
    hardware, variable = setup.hardware, setup.share.variable
    mask = setup.inherited.get(variable)
    if mask is None and len(hardware.mig_devices) > 1:
        text = f"MIG is on, and CUDA shows a process only the first of the {len(hardware.mig_devices)} instances"
        hint = f"to use several, list their UUIDs in {variable}, and run `muster torchrun --virtual-local-rank`"
        yield Finding("warning", text, hint)
    listed = [entry.strip() for entry in mask.split(",") if entry.strip()] if mask else []
    found = devices.visible(mask, hardware.gpus)
    if found and len(found) < len(listed) and not listed[len(found)].startswith("-"):
        text = f"{variable} lists GPU {listed[len(found)]}, which this host does not have, so CUDA shows {len(found)}"
        yield Finding("warning", text, "compare it with `nvidia-smi -L`; a GPU that has failed may be missing there")


def _allocation_findings(setup: HostSetup) -> Iterator[Finding]:
    """Warn if the ranks leave GPUs idle that a scheduler has allocated, or have less than one CPU each."""
    job, ranks = setup.job, setup.share.ranks
    if not setup.assignment.is_allocated or job.script or job.supervision.defers_to_launches:
        return
    mask = setup.inherited.get(setup.share.variable)
    gpus = len(devices.visible(mask, setup.hardware.gpus))
    if gpus and not setup.hardware.gpus() and not setup.hardware.has_other_accelerators:
        text = f"the job was given GPUs ({setup.share.variable}={mask}), but no driver shows any"
        hint = "a script may then train on the CPU; see what nvidia-smi says on this host"
        yield Finding("warning", text, hint, foretells="no cuda gpus")
    if ranks < gpus:
        text = f"the job has {gpus} GPUs on this host, and starts only {formatting.count(ranks, 'rank')} there"
        yield Finding("warning", text, "unless a rank uses several GPUs, start more ranks or ask for fewer GPUs")
    if ranks > (cpus := len(os.sched_getaffinity(0))):
        hint = "ask the scheduler for more; under Slurm, give --cpus-per-task to sbatch and to srun"
        yield Finding("warning", f"{ranks} ranks share {formatting.count(cpus, 'CPU')}", hint)


def _busy_gpu_findings(setup: HostSetup) -> Iterator[Finding]:
    """Warn of each of the job's GPUs whose memory another process is using."""
    for gpu in setup.gpus()[: None if setup.job.script else setup.share.ranks]:
        index = setup.hardware.index_of(gpu)
        if index is None or setup.hardware.mig_devices:  # The other instances of a MIG GPU are other users' to fill.
            continue
        used, total = setup.hardware.listing.gpus[index].memory_used, setup.hardware.listing.gpus[index].memory_total
        if used > total * _BUSY_MEMORY_FRACTION:
            text = f"GPU {gpu} is already busy: {formatting.size(used)} of {formatting.size(total)} are in use"
            yield Finding(
                "warning", text, "run nvidia-smi to see which process is using it", foretells="cuda out of memory"
            )


def _free_space_findings() -> Iterator[Finding]:
    """Warn if /dev/shm or the working directory is nearly full."""
    for folder, threshold, hint, foretells in (
        (
            "/dev/shm",
            _LOW_SHM_BYTES,
            "DataLoader workers and NCCL need more: raise Docker's --shm-size, or the sizeLimit of a pod's emptyDir",
            "shared m",
        ),
        (os.getcwd(), _LOW_DISK_BYTES, "checkpoints and logs may not fit", "no space left"),
    ):
        try:
            disk = os.statvfs(folder)
        except OSError:
            continue
        free = disk.f_bavail * disk.f_frsize
        if disk.f_blocks and free < threshold:
            yield Finding("warning", f"{folder} has only {formatting.size(free)} free", hint, foretells=foretells)


def _interface_findings(setup: HostSetup) -> Iterator[Finding]:
    """Report a GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME that matches no network interface."""
    in_use = network.NCCL if setup.gpus() else network.GLOO
    is_started_by_muster = setup.assignment.sets_up_network and setup.job.supervision.needs_network
    for variable, foretells in ((network.GLOO, "unable to find address"), (network.NCCL, "no socket interface")):
        if setting := setup.inherited.get(variable):
            names = list(dict.fromkeys(network.interfaces().values()))
            if not any(network.selects(variable, setting, name) for name in names):
                yield Finding(
                    "fatal" if is_started_by_muster and variable == in_use else "warning",
                    f"{variable}={setting} matches no interface with an address; there are {formatting.listing(names)}",
                    f"unset {variable}, and Muster chooses an interface on each host",
                    foretells=foretells,
                )


def _late_flag_findings(setup: HostSetup) -> Iterator[Finding]:
    """Warn of launcher flags that follow a shell script which does not mention them."""
    job = setup.job
    if not job.late_flags:
        return
    from muster.rank.analysis.findings import late_flag_finding

    try:
        with open(processes.which(job.program.target, setup.inherited) or "", errors="replace") as file:
            text = file.read(1 << 20)
    except OSError:
        return
    # A binary, or a wrapper that passes its arguments on, may well know the flag.
    if "\0" not in text and "$@" not in text:
        for flag in job.late_flags:
            if flag not in text:
                yield codec.build(Finding, late_flag_finding(flag, job.program.target))
