"""Calling Slurm's commands, each with a timeout."""

import contextlib
import os
import subprocess
from collections.abc import Sequence

from muster.errors import MusterError
from muster.schedulers.slurm.parse import Record, find_record

_TIMEOUT = 15.0
_LOG_TAIL = 16 << 10

# srun reads these environment variables as options. They describe the user's own tasks, or would garble the stream.
_NOT_FOR_OUR_STEPS = (
    "SLURM_CPU_BIND", "SLURM_CPUS_PER_", "SLURM_DISTRIBUTION", "SLURM_GPU_BIND", "SLURM_GPUS", "SLURM_LABELIO",
    "SLURM_MEM_BIND", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STDERRMODE", "SLURM_STDINMODE", "SLURM_STDOUTMODE",
    "SLURM_TRES_", "SLURM_WAIT", "SRUN_",
)  # fmt: skip


class Unanswered(MusterError):
    """Slurm could not be asked, which says nothing about the job."""


def call(*argv: str, input: str = "", env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, and raise `Unanswered` if it is missing or does not return."""
    try:
        return subprocess.run(
            argv, input=input, env=env, capture_output=True, text=True, errors="surrogateescape", timeout=_TIMEOUT
        )
    except FileNotFoundError:
        raise Unanswered(f"{argv[0]} is not on PATH", hint="run this on one of the cluster's login nodes") from None
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{argv[0]} gave no answer in {_TIMEOUT:.0f}s", hint="see what `sinfo` says") from None


def permit_requeue_command(job: str) -> list[str]:
    """Return the command that allows Slurm to requeue the job."""
    return ["scontrol", "update", f"JobId={job}", "Requeue=1"]


def show_job(job: str, array_task: str = "") -> Record | None:
    """Return the job's record, or None once slurmctld has forgotten the job, a few minutes after its end."""
    result = call("scontrol", "--details", "show", "job", array_task or job)
    if result.returncode and "invalid job id" not in result.stderr.lower():
        raise Unanswered("Slurm does not answer", evidence=result.stderr.strip()[-300:])
    return find_record(result.stdout, job)


def accounted_job(job: str) -> Record | None:
    """Return an ended job's record from the accounting database or the completion log, if the cluster keeps one."""
    with contextlib.suppress(Unanswered):
        for source in ("--allocations", "--completion"):
            result = call("sacct", source, "-nP", "-j", job, "-S", "now-52weeks", "-o", "jobidraw,state,exitcode")
            rows = [row for line in result.stdout.splitlines() if len(row := line.split("|")) == 3 and row[0] == job]
            if rows:
                _, state, exit_code = rows[-1]
                if (record := Record(state.partition(" ")[0], exit_code=exit_code)).is_over:
                    return record
    return None


def end_of_log(path: str, start: int = 0) -> str:
    """Return the last part of a job's log, leaving out what comes before the offset `start`."""
    with contextlib.suppress(OSError), open(path, "rb") as log:
        log.seek(max(os.fstat(log.fileno()).st_size - _LOG_TAIL, start))
        return log.read(_LOG_TAIL).decode(errors="replace")
    return ""


def step_command(job: str, node: str, options: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the srun command and environment for one task on the node, beside whatever else runs there."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_OUR_STEPS)}
    place = [f"--jobid={job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--overlap"]
    return ["srun", *place, "--job-name=muster", "--export=ALL", "--mpi=none", *options], env
