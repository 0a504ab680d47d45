"""What started this command, where that decides the job's hosts: a Slurm allocation, srun, or SkyPilot."""

import argparse
import os
import socket
import zlib

from muster import formatting
from muster.cli.nested import Nested
from muster.cli.parser import notice
from muster.errors import UsageError
from muster.job.model import Allocation, Dialect, Host, Job, Join, Meeting
from muster.system import processes

# Set by the scripts that Muster generates: the engine, and the run that is waiting for the job.
SUBMITTED, RUN = "MUSTER_SUBMITTED", "MUSTER_RUN"
REQUEUE = "MUSTER_REQUEUE"  # the user's own `--requeue` or `--no-requeue`
WORKDIR = "MUSTER_WORKDIR"  # the copy that `--sync` made of a task's

_FIRST_SPECIAL_STEP = 0xFFFFFF00  # such as salloc's own shell
_PORTS = range(20000, 29000)  # below the kernel's passing ports, and torchrun's


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


class Surroundings:
    def __init__(self, dialect: Dialect, options: argparse.Namespace, outer: Nested | None) -> None:
        self._options, self._outer = options, outer
        self._in_task = bool(outer and not outer.parent.is_command)
        # Taken out, so that a job which this one launches does not take them for its own.
        self._engine, self._run = os.environ.pop(SUBMITTED, ""), os.environ.pop(RUN, None)
        self._requeue = os.environ.pop(REQUEUE, "")
        if outer and outer.scheduler:
            self._engine = outer.scheduler
        # The task or command around a launch deals with Slurm itself, unless the launch needs Slurm's other nodes.
        left_to_outer = self._in_task or bool(outer and outer.launcher and not outer.scheduler)
        in_slurm = not options.on and self._engine != "sky" and not left_to_outer
        self._id = os.environ.get("SLURM_JOB_ID", "") if in_slurm else ""
        # torchrun's and deepspeed's flags say where to run, and keep their meaning.
        self._is_open = options.hosts is None and options.hostfile is None and (dialect == "run" or bool(self._engine))
        # The shell of `srun --pty` is there to type in, and its other tasks run nothing.
        is_step = _number("SLURM_STEP_ID") < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ
        self._tasks = _number("SLURM_STEP_NUM_TASKS") if self._id and is_step else 0
        if dialect == "command":  # each task of srun runs it; its launches get the allocation's nodes only if asked
            asked = bool(self._engine) or (options.nnodes is not None and options.hosts is options.hostfile is None)
            self._is_open = asked and not self._tasks
        self.hosts = self._nodes() if self._id and self._is_open and not self._tasks else (Host(),)

    def place(self, job: Job) -> Job:
        job = job._replace(shares_screen=self._tasks > 1 or self._engine == "sky" or self._in_task)
        if self._engine == "sky" and (count := _number("SKYPILOT_NUM_NODES")) > 1:
            first, key = os.environ["SKYPILOT_NODE_IPS"].split()[0], os.environ.get("SKYPILOT_TASK_ID", "sky")
            return _joined(job, first, key, count, _number("SKYPILOT_NODE_RANK"))
        if not self._id:
            return job
        options = self._options
        steps = bool(self.hosts[0].source)
        most = 0 if self._requeue == "--no-requeue" else options.max_requeues
        limits = _number("SLURM_RESTART_COUNT"), most, options.save_ahead, self._requeue == "--requeue"
        allocation = Allocation(self._id, steps, self._engine == "slurm", self._run, *limits)
        if all(parts := [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]):
            allocation = allocation._replace(array_task="_".join(parts))
        if self._outer:
            allocation = allocation._replace(submitted=False, max_requeues=0, save_ahead=0)
        job = job._replace(allocation=allocation)
        return self._among_tasks(job) if self._is_open and self._tasks > 1 else job

    def _nodes(self) -> tuple[Host, ...]:
        from muster.job import slurm

        names = slurm.expand(os.environ.get("SLURM_JOB_NODELIST", ""))
        if _number("SLURM_HET_SIZE") > 1:
            notice(f"Slurm job {self._id} is heterogeneous, and only the nodes of its first component are used")
        here = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
        if names in ([], [here]):
            return (Host(),)
        if not processes.which("srun", os.environ):
            notice(f"srun is not on PATH, so the job runs on this host alone, and not on all of Slurm job {self._id}")
            return (Host(),)
        return tuple(Host(name, source=f"Slurm job {self._id}") for name in names)

    def _among_tasks(self, job: Job) -> Job:
        from muster.job import slurm

        nodes = slurm.expand(os.environ.get("SLURM_STEP_NODELIST", ""))
        node = _number("SLURM_NODEID")
        per_node = slurm.counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")) or [1] * len(nodes)
        if problem := self._contradiction(job, len(nodes), max(per_node, default=1)):
            # The first task says it, and gives srun its code. Another's failure could get that one killed too soon.
            if _number("SLURM_PROCID"):
                raise SystemExit(0)
            gpus = self._options.ranks if os.environ.get("SLURM_GPUS_ON_NODE") else None
            lines = [f"--nodes={(self._options.nnodes or [len(nodes)])[0]}", "--ntasks-per-node=1"]
            lines += [f"--gpus-per-node={gpus or max(per_node)}"] * ("SLURM_GPUS_ON_NODE" in os.environ)
            raise UsageError(
                problem,
                evidence="\n".join(["Muster starts each node's ranks itself:", *(f"  #SBATCH {n}" for n in lines)]),
                hint="write those lines, and leave out `srun`",
            )
        key = f"{self._id}.{_number('SLURM_STEP_ID')}.{_number('SLURM_RESTART_COUNT')}"
        if max(per_node, default=1) > 1:
            from muster.cli import siblings

            if _number("SLURM_LOCALID"):
                siblings.await_first(key)
                raise SystemExit(0)
            siblings.stand_in(key)
            job = job._replace(ranks_per_host=per_node[node])
        return _joined(job, nodes[0], key, len(nodes), node) if len(nodes) > 1 else job

    def _contradiction(self, job: Job, nodes: int, most: int) -> str | None:
        options = self._options
        started = f"srun started {formatting.count(self._tasks, 'task')} on {formatting.count(nodes, 'node')}"
        if options.nnodes and not options.nnodes[0] <= nodes <= options.nnodes[1]:
            return f"{started}, and --nnodes asks for {options.nnodes[0]}"
        if job.program.target.lower().endswith((".yaml", ".yml")):
            return f"{started}, and each would run the whole task file"
        if most > 1 and options.ranks:
            return f"{started}, and each would start -n {options.ranks} ranks of its own"
        if most > 1 and any(os.environ.get(name) for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND")):
            return f"{started}, and hid each task's GPUs from the others"
        return None


def _joined(job: Job, first: str, key: str, count: int, node: int) -> Job:
    port = _PORTS[zlib.crc32(key.encode()) % len(_PORTS)]
    return job._replace(meeting=Meeting(first, port, key), join=Join(count, count, port, node))
