"""Slurm's commands: an agent on a node through srun, and what scontrol and sacct know of a job."""

import contextlib
import os
import subprocess
from collections.abc import Sequence

from muster.engines import Carrier, Client, spawn_carrier
from muster.engines.bootstrap import SHELL_SCRIPT, Bootstrap
from muster.errors import MusterError
from muster.job import slurm
from muster.job.model import Host, Job
from muster.system.event_loop import Loop

_PATIENCE = 15.0

# srun reads these as options. They describe the user's own tasks, or would garble the stream.
_NOT_FOR_OUR_STEPS = (
    "SLURM_CPU_BIND", "SLURM_CPUS_PER_", "SLURM_DISTRIBUTION", "SLURM_GPU_BIND", "SLURM_GPUS", "SLURM_LABELIO",
    "SLURM_MEM_BIND", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STDERRMODE", "SLURM_STDINMODE", "SLURM_STDOUTMODE",
    "SLURM_TRES_", "SLURM_WAIT", "SRUN_",
)  # fmt: skip


class Unanswered(MusterError):
    """Slurm could not be asked, which says nothing about the job."""


def call(*argv: str, input: str = "", env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv, input=input, env=env, capture_output=True, text=True, errors="surrogateescape", timeout=_PATIENCE
        )
    except FileNotFoundError:
        raise Unanswered(f"{argv[0]} is not on PATH", hint="run this on one of the cluster's login nodes") from None
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{argv[0]} gave no answer in {_PATIENCE:.0f}s", hint="see what `sinfo` says") from None


def permit_requeue(job: str) -> list[str]:
    return ["scontrol", "update", f"JobId={job}", "Requeue=1"]


def show(job: str, array_task: str = "") -> slurm.Record | None:
    """None once the controller has forgotten the job, which is a few minutes after its end."""
    result = call("scontrol", "--details", "show", "job", array_task or job)
    if result.returncode and "invalid job id" not in result.stderr.lower():
        raise Unanswered("Slurm does not answer", evidence=result.stderr.strip()[-300:])
    return slurm.find_record(result.stdout, job)


def account(job: str) -> slurm.Record | None:
    """From the accounting database or the completion log, where the cluster keeps one."""
    with contextlib.suppress(Unanswered):
        for source in ("--allocations", "--completion"):
            result = call("sacct", source, "-nP", "-j", job, "-S", "now-52weeks", "-o", "jobidraw,state,exitcode")
            rows = [row for line in result.stdout.splitlines() if len(row := line.split("|")) == 3 and row[0] == job]
            if rows and (record := slurm.Record(rows[-1][1].partition(" ")[0], exit_code=rows[-1][2])).is_over:
                return record
    return None


def end_of_log(path: str, start: int = 0) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as log:
        log.seek(max(os.fstat(log.fileno()).st_size - (16 << 10), start))
        return log.read(16 << 10).decode(errors="replace")
    return ""


def step(job: str, node: str, options: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command and variables for one task on that node, beside whatever else runs there."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_FOR_OUR_STEPS)}
    place = [f"--jobid={job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--overlap"]
    return ["srun", *place, "--job-name=muster", "--export=ALL", "--mpi=none", *options], env


class Srun:
    """A step for each node. One for all would copy its input to every task, and mix their output."""

    def __init__(self, loop: Loop, job: Job) -> None:
        assert job.allocation
        self.carriers: list[Carrier] = []
        self._loop, self._job, self._id = loop, job, job.allocation.id
        self._gpus: dict[str, int] = {}
        # A step inherits the job's --gpus, the count for all nodes, and is refused; or one task's --gpus-per-task.
        self._option = "--gres=gpu:" if "SLURM_GPUS_PER_TASK" in os.environ else "--gpus="
        if os.environ.keys() & {"SLURM_GPUS", "SLURM_GPUS_PER_TASK"}:
            with contextlib.suppress(Unanswered):
                self._gpus = (show(self._id, job.allocation.array_task) or slurm.Record("")).gpus

    def start(self, host: Host, client: Client) -> None:
        gpus = [f"{self._option}{self._gpus[host.name]}"] if self._gpus.get(host.name) else []
        argv, env = step(self._id, host.name, ["--whole", "--unbuffered", "--quiet", "--chdir=/", *gpus])
        carrier, reading, writing = spawn_carrier(self._loop, [*argv, "sh", "-c", SHELL_SCRIPT], env, client.ended)
        self.carriers.append(carrier)
        client.carried_by(carrier)
        Bootstrap.of_shell(self._loop, reading, writing, self._job, host, client.connected)
