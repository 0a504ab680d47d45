"""Working out a job's hosts from Slurm's environment variables.

Under sbatch or salloc the command runs once, and reaches the allocation's nodes with srun. Under srun it runs once for
each task: the first task of each node joins a rendezvous and runs that node's ranks, and the other tasks only wait.
"""

import os
import socket

from muster import formatting
from muster.errors import LaunchedElsewhere, UsageError
from muster.job.options import Options
from muster.job.plan import Host
from muster.schedulers.base import Allocation, Detection
from muster.schedulers.slurm import parse, sibling_tasks
from muster.schedulers.slurm.allocation import SlurmHooks
from muster.schedulers.slurm.requeue import REQUEUE, SlurmJob
from muster.system import processes

_FIRST_SPECIAL_STEP = 0xFFFFFF00  # Steps such as salloc's own shell have ids from here on.
# Each node has a step of its own, in which Slurm would call it node 0 of 1.
_NODE_VARIABLES = {"SLURM_NODEID": "{index}", "SLURM_NNODES": "{count}"}


def detect(detection: Detection) -> Allocation | None:
    """Return the allocation of the Slurm job around this command."""
    outer = detection.options.outer
    # The task or command around a launch deals with Slurm itself, unless the launch needs Slurm's other nodes.
    if outer and (not outer.parent.is_command or (outer.launcher and not outer.scheduler)):
        return None
    job = _slurm_job(detection)
    tasks = _tasks_in_this_step()
    allocation = Allocation(
        "slurm", f"Slurm job {job.id}", "ask for them with `#SBATCH --nodes={count}`", shares_screen=tasks > 1
    )
    if detection.wants_hosts and tasks > 1 and detection.joins_copies:
        return _among_tasks(allocation, job, tasks, detection.options)
    hosts = _nodes(allocation.name, detection) if detection.wants_hosts and not tasks else ()
    return allocation._replace(
        hosts=hosts, host_variables=_NODE_VARIABLES if hosts else {}, hooks=SlurmHooks(job, uses_srun=bool(hosts))
    )


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _slurm_job(detection: Detection) -> SlurmJob:
    flags = detection.options.scheduler_flags
    requeue_option = os.environ.pop(REQUEUE, "")  # A job that this one launches must not take it for its own.
    array_ids = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    job = SlurmJob(
        id=os.environ["SLURM_JOB_ID"],
        array_task="_".join(array_ids) if all(array_ids) else "",
        run=detection.run,
        requeues=_number("SLURM_RESTART_COUNT"),
        may_start_over=requeue_option == "--requeue",
    )
    if detection.options.outer:  # Only the outermost command requeues the job, or asks for a checkpoint.
        return job._replace(save_ahead=0)
    return job._replace(
        submitted=detection.submitted_to == "slurm",
        max_requeues=0 if requeue_option == "--no-requeue" else flags["max_requeues"],
        save_ahead=flags["save_ahead"],
    )


def _tasks_in_this_step() -> int:
    """Return how many copies of this command srun has started, or 0 if srun did not start it."""
    # The shell of `srun --pty` is there to type in, and its other tasks run nothing.
    is_step = _number("SLURM_STEP_ID") < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ
    return _number("SLURM_STEP_NUM_TASKS") if is_step else 0


def _nodes(job_name: str, detection: Detection) -> tuple[Host, ...]:
    """Return the nodes to reach with srun, or none if the job is to run on this host alone."""
    names = parse.expand(os.environ.get("SLURM_JOB_NODELIST", ""))
    if _number("SLURM_HET_SIZE") > 1:
        detection.notices.say(f"{job_name} is heterogeneous, and only the nodes of its first component are used")
    here = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    if names in ([], [here]):
        return ()
    if not processes.which("srun", os.environ):
        detection.notices.say(f"srun is not on PATH, so the job runs on this host alone, and not on all of {job_name}")
        return ()
    return tuple(Host(name, source=job_name) for name in names)


def _among_tasks(allocation: Allocation, job: SlurmJob, tasks: int, options: Options) -> Allocation:
    """Join the copies of this command that srun has started into one job."""
    nodes = parse.expand(os.environ.get("SLURM_STEP_NODELIST", ""))
    node_rank = _number("SLURM_NODEID")
    tasks_per_node = parse.counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")) or [1] * len(nodes)
    most_tasks = max(tasks_per_node, default=1)
    if problem := _contradiction(options, len(nodes), most_tasks):
        # Only the first task reports the problem. If another failed too, srun could kill the first before it has.
        if _number("SLURM_PROCID"):
            raise LaunchedElsewhere(wait=lambda: None)
        raise UsageError(
            f"srun started {formatting.count(tasks, 'task')} on {formatting.count(len(nodes), 'node')}, and {problem}",
            evidence=_lines_to_write(options, len(nodes), most_tasks),
            hint="write those lines, and leave out `srun`",
        )
    key = f"{job.id}.{_number('SLURM_STEP_ID')}.{job.requeues}"
    has_siblings = most_tasks > 1
    if has_siblings and _number("SLURM_LOCALID"):
        raise LaunchedElsewhere(wait=lambda: sibling_tasks.wait_for_first_task(key))
    allocation = allocation._replace(
        ranks_per_host=tasks_per_node[node_rank] if has_siblings else None,
        hooks=SlurmHooks(job, uses_srun=False, siblings_key=key if has_siblings else None),
    )
    return allocation.with_rendezvous(nodes[0], key, len(nodes), node_rank) if len(nodes) > 1 else allocation


def _contradiction(options: Options, nodes: int, most_tasks: int) -> str | None:
    """Say why srun's tasks cannot form the job that the flags ask for, if they cannot."""
    if options.nnodes and not options.nnodes[0] <= nodes <= options.nnodes[1]:
        return f"--nnodes asks for {options.nnodes[0]}"
    if options.script.lower().endswith((".yaml", ".yml")):
        return "each would run the whole task file"
    if most_tasks > 1 and options.ranks:
        return f"each would start -n {options.ranks} ranks of its own"
    if most_tasks > 1 and any(os.environ.get(name) for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND")):
        return "hid each task's GPUs from the others"
    return None


def _lines_to_write(options: Options, nodes: int, most_tasks: int) -> str:
    directives = [f"--nodes={options.nnodes[0] if options.nnodes else nodes}", "--ntasks-per-node=1"]
    if "SLURM_GPUS_ON_NODE" in os.environ:
        directives.append(f"--gpus-per-node={options.ranks or most_tasks}")
    return "\n".join(["Muster starts each node's ranks itself:", *(f"  #SBATCH {each}" for each in directives)])
