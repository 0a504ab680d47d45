"""Working out a job's hosts from Slurm's environment variables.

Under sbatch or salloc the command runs once, and reaches the allocation's nodes with srun. Under srun it runs once for
each task: the first task of each node joins a rendezvous and runs that node's ranks, and the other tasks only wait.
"""

import contextlib
import os
import re
import socket

from muster import formatting
from muster.errors import LaunchedElsewhere, UsageError
from muster.job.devices import VISIBLE_DEVICES
from muster.job.options import Options
from muster.job.plan import Host
from muster.schedulers.base import Allocation, Detection
from muster.schedulers.slurm import client, parse, pyxis, sibling_tasks
from muster.schedulers.slurm.allocation import SlurmHooks
from muster.schedulers.slurm.requeue import REQUEUE, SlurmJob
from muster.system import network, processes, procfs

_FIRST_SPECIAL_STEP = 0xFFFFFF00  # Steps such as salloc's own shell have ids from here on.
# Ranks see one task on each node, numbered in Muster's order of the nodes, whichever steps the agents run in.
_TASK_VARIABLES = {
    "SLURM_NODEID": "{index}", "SLURM_PROCID": "{index}", "SLURM_GTIDS": "{index}",
    "SLURM_NNODES": "{count}", "SLURM_NTASKS": "{count}", "SLURM_NPROCS": "{count}",
}  # fmt: skip
# These describe the job, and the agents' step would lose or replace them.
_JOB_VARIABLES = (
    "SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU", "SLURM_HINT",
    "SLURM_THREADS_PER_CORE", "SLURM_JOB_NAME", "SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NUM_NODES",
)  # fmt: skip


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
    if tasks:
        return allocation._replace(hooks=SlurmHooks(job))
    hosts, uses_pyxis = _nodes(allocation.name, detection)
    hooks = SlurmHooks(job, uses_srun=bool(hosts), uses_pyxis=uses_pyxis, has_whole_job=not outer)
    return allocation._replace(hosts=hosts, host_variables=_host_variables() if hosts else {}, hooks=hooks)


def _host_variables() -> dict[str, str]:
    kept = {name: os.environ[name] for name in _JOB_VARIABLES if name in os.environ}
    return {name: text.replace("{", "{{").replace("}", "}}") for name, text in kept.items()} | _TASK_VARIABLES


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
        # The submission of an array has made a run for each task.
        run=f"{detection.run}-{array_ids[1]}" if detection.run and all(array_ids) else detection.run,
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
    """Return how many copies of this command srun has started, or 0 if srun did not start it.

    The step's variables cannot tell that alone, because a job or a step inherits those of the step that started it.
    """
    tasks = _number("SLURM_STEP_NUM_TASKS")
    if not tasks or _number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP:
        return 0
    task = _number("SLURM_TASK_PID")
    return 0 if _is_batch_script(task) or _is_typed_in_a_shell(task) else tasks


def _is_batch_script(task: int) -> bool:
    """Return whether the process `task` is a job's batch script, or salloc's shell."""
    status = procfs.status(task)
    with contextlib.suppress(OSError), open(f"/proc/{status.parent if status else 0}/cmdline", "rb") as parent:
        if found := re.match(rb"slurmstepd: \[\d+\.(\w+)", parent.read()):  # It is named after its step.
            return not found[1].isdigit()
    # Slurm's processes are hidden here. In a real step, srun has set the job's variables to the step's own values.
    return _number("SLURM_NNODES") not in (0, _number("SLURM_STEP_NUM_NODES"))


def _is_typed_in_a_shell(task: int) -> bool:
    """Return whether `task` is the shell of `srun --pty`, whose other tasks run nothing."""
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:  # A container has its own process ids.
        return os.isatty(0)


def _nodes(job_name: str, detection: Detection) -> tuple[tuple[Host, ...], bool]:
    """Return the nodes to reach with srun, or none for a job on this host alone, and whether Pyxis runs the image."""
    options = detection.options
    names = parse.expand(os.environ.get("SLURM_JOB_NODELIST", ""))
    is_here = names == [os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]]
    lists_hosts = options.hosts is not None or options.hostfile is not None
    if not names or not (detection.wants_hosts or (is_here and not lists_hosts)):
        return (), False
    if _number("SLURM_HET_SIZE") > 1 and detection.wants_hosts:
        detection.notices.say(f"{job_name} is heterogeneous, and only the nodes of its first component are used")
    uses_pyxis = pyxis.is_chosen(options)
    if is_here and not uses_pyxis:
        return (), False
    if not processes.which("srun", os.environ):
        detection.notices.say(f"srun is not on PATH, so the job runs on this host alone, and not on all of {job_name}")
        return (), False
    _warn_of_narrowed_gpus(detection)
    return tuple(Host(name, source=job_name) for name in names), uses_pyxis


def _warn_of_narrowed_gpus(detection: Detection) -> None:
    """Say so if the batch script has hidden some of its GPUs, since srun sets that variable anew on every node."""
    mask = os.environ.get(VISIBLE_DEVICES)
    is_given = any(setting.partition("=")[0] == VISIBLE_DEVICES for setting in detection.options.env)
    if mask is not None and not is_given and len(re.findall("[^,]+", mask)) < _number("SLURM_GPUS_ON_NODE"):
        detection.notices.say(
            f"warning: Slurm replaces this shell's {VISIBLE_DEVICES}={mask} on each node; "
            f"to keep it, give --env {VISIBLE_DEVICES}"
        )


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
        rank_aliases={"SLURM_PROCID": "RANK", "SLURM_LOCALID": "LOCAL_RANK"} if has_siblings else {},
        hooks=SlurmHooks(job, siblings_key=key if has_siblings else None),
    )
    return allocation.with_rendezvous(_address(nodes[0]), key, len(nodes), node_rank) if len(nodes) > 1 else allocation


def _address(node: str) -> str:
    """Return a name or an address at which the step's first node can be reached."""
    if network.resolve(node):
        return node
    if address := client.node_address(node):
        return address
    # A container has no scontrol. But srun runs on the job's first node if the batch script started it.
    is_first = parse.expand(os.environ.get("SLURM_JOB_NODELIST", ""))[:1] == [node]
    is_batch = os.environ.get("ENVIRONMENT") == "BATCH"
    return os.environ.get("SLURM_LAUNCH_NODE_IPADDR", node) if is_first and is_batch else node


def _contradiction(options: Options, nodes: int, most_tasks: int) -> str | None:
    """Say why srun's tasks cannot form the job that the flags ask for, if they cannot."""
    if options.nnodes and not options.nnodes[0] <= nodes <= options.nnodes[1]:
        return f"--nnodes asks for {options.nnodes[0]}"
    if options.script.lower().endswith((".yaml", ".yml")):
        return "each would run the whole task file"
    if most_tasks > 1 and options.ranks:
        return f"each would start -n {options.ranks} ranks of its own"
    if most_tasks > 1 and _binds_gpus():
        return "hid each task's GPUs from the others"
    return None


def _binds_gpus() -> bool:
    """Return whether each task sees only its own GPUs. Which variable says so depends on the version of Slurm."""
    env = os.environ
    bind = re.search(r"\bgpu:([^+]*)", env.get("SLURMD_TRES_BIND") or env.get("SLURM_TRES_BIND", ""))
    if how := bind[1] if bind else env.get("SLURM_GPU_BIND"):
        return how.removeprefix("verbose,") != "none"
    return bool(env.get("SLURM_GPUS_PER_TASK")) or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def _lines_to_write(options: Options, nodes: int, most_tasks: int) -> str:
    directives = [f"--nodes={options.nnodes[0] if options.nnodes else nodes}", "--ntasks-per-node=1"]
    if "SLURM_GPUS_ON_NODE" in os.environ:
        directives.append(f"--gpus-per-node={options.ranks or most_tasks}")
    return "\n".join(["Muster starts each node's ranks itself:", *(f"  #SBATCH {each}" for each in directives)])
