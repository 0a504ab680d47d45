"""Calling Slurm's commands, each with a timeout."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence

from muster.errors import MusterError
from muster.schedulers.slurm.parse import Record, find_record

_TIMEOUT = 15.0
_LOG_TAIL = 16 << 10

# srun reads these environment variables as options. They describe the user's own tasks, or would garble the stream.
_NOT_FOR_OUR_STEPS = (
    "SLURM_CPU_BIND", "SLURM_CPUS_PER_", "SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_GPU_BIND",
    "SLURM_GPUS", "SLURM_GRES", "SLURM_HINT", "SLURM_LABELIO", "SLURM_MEM_BIND", "SLURM_NTASKS", "SLURM_NPROCS",
    "SLURM_STDERRMODE", "SLURM_STDINMODE", "SLURM_STDOUTMODE", "SLURM_THREADS_PER_CORE", "SLURM_TRES_", "SLURM_WAIT",
    "SLURM_PTY_", "SRUN_",
)  # fmt: skip


class Unanswered(MusterError):
    """Slurm could not be asked, which says nothing about the job."""


def environment(cluster: str = "") -> dict[str, str]:
    """Return the environment for a command about a job on `cluster`, or else on this cluster."""
    env = dict(os.environ)
    if cluster:
        env["SLURM_CLUSTERS"] = cluster
    elif "SLURM_JOB_ID" in env:  # A job inherits the list of clusters from which sbatch was to choose.
        env.pop("SLURM_CLUSTERS", None)
    return env


def call(*argv: str, cluster: str = "") -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, and raise `Unanswered` if it is missing or does not return."""
    # Slurm sends SIGTERM to every process of a job that it ends or requeues. The command inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if "SLURM_JOB_ID" in os.environ else [])
    try:
        return run(argv, environment(cluster), timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{argv[0]} gave no answer in {_TIMEOUT:.0f}s", hint="see what `sinfo` says") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run(
    argv: Sequence[str], env: Mapping[str, str], *, input: str = "", timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, and raise `Unanswered` if it is missing."""
    try:
        return subprocess.run(
            argv, input=input, env=env, capture_output=True, text=True, errors="surrogateescape", timeout=timeout
        )
    except FileNotFoundError:
        raise Unanswered(f"{argv[0]} is not on PATH", hint="run this on one of the cluster's login nodes") from None


def permit_requeue_command(job: str) -> list[str]:
    """Return the command that allows Slurm to requeue the job."""
    return ["scontrol", "update", f"JobId={job}", "Requeue=1"]


def show_job(job: str, array_task: str = "", cluster: str = "") -> Record | None:
    """Return the job's record, or None once slurmctld has forgotten the job, a few minutes after its end."""
    result = call("scontrol", "--details", "show", "job", array_task or job, cluster=cluster)
    if result.returncode and not re.search(r"(?i)invalid job id|job \S+ not found", result.stderr + result.stdout):
        raise Unanswered("Slurm does not answer", evidence=result.stderr.strip()[-300:])
    return find_record(result.stdout, job)


def accounted_job(job: str, cluster: str = "") -> Record | None:
    """Return an ended job's record from the accounting database or the completion log, if the cluster keeps one."""
    options = ["-nP", "-j", job, "-S", "now-52weeks", "-o", f"{'jobid' if '_' in job else 'jobidraw'},state,exitcode"]
    if cluster:
        options.append(f"--clusters={cluster}")
    with contextlib.suppress(Unanswered):
        for source in ("--allocations", "--completion"):
            result = call("sacct", source, *options)
            rows = [row for line in result.stdout.splitlines() if len(row := line.split("|")) == 3 and row[0] == job]
            if rows:
                _, state, exit_code = rows[-1]
                if (record := Record(state.partition(" ")[0], exit_code=exit_code)).is_over:
                    return record
    return None


def node_address(node: str) -> str | None:
    """Return the address at which Slurm reaches a node, whose name need not be a host's name."""
    with contextlib.suppress(Unanswered):
        if found := re.search(r"\bNodeAddr=(\S+)", call("scontrol", "show", "node", node).stdout):
            return found[1]
    return None


def is_down(node: str) -> bool:
    """Return whether Slurm has marked a node as down, or has no answer from it."""
    with contextlib.suppress(Unanswered):
        return bool(re.search(r"\bState=\S*(DOWN|NOT_RESPONDING)", call("scontrol", "show", "node", node).stdout))
    return False


def end_of_log(path: str, start: int = 0) -> str:
    """Return the last part of a job's log, leaving out what comes before the offset `start`."""
    with contextlib.suppress(OSError), open(path, "rb") as log:
        log.seek(max(os.fstat(log.fileno()).st_size - _LOG_TAIL, start))
        return log.read(_LOG_TAIL).decode(errors="replace")
    return ""


def step_command(
    job: str, nodes: Sequence[str], options: Sequence[str], cluster: str = ""
) -> tuple[list[str], dict[str, str]]:
    """Return the srun command and environment for one task on each of the nodes, beside whatever else runs there."""
    env = {name: value for name, value in environment(cluster).items() if not name.startswith(_NOT_FOR_OUR_STEPS)}
    place = [f"--jobid={job}", f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    fixed = ["--ntasks-per-node=1", "--overlap", "--job-name=muster", "--export=ALL", "--mpi=none"]
    return ["srun", *place, *fixed, *options], env
