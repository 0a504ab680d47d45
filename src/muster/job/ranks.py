"""Each rank's command line, environment variables and log files."""

import os
from typing import NamedTuple

from muster import formatting
from muster.job.devices import Share
from muster.job.model import AGENT_STORE, STDOUT, Job
from muster.job.plan import Placement

# These differ between ranks or between attempts, so they are not known while libraries are preloaded.
LATE_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "ROLE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_RESTART_COUNT",
)


class Route(NamedTuple):
    """Where a rank's stdout or stderr goes, besides the run's log."""

    shown: bool
    prefix: str = ""
    file: str | None = None
    filtered_file: str | None = None
    filters: tuple[str, ...] = ()


def heartbeat_period(job: Job, world_size: int) -> float:
    """Return the seconds between an agent's reports: short enough for the timeouts, and long enough for a large job."""
    quarters = [limit / 4 for limit in (job.hang_warn, job.hang_timeout) if limit]
    return max(min([1.0, *quarters]), 0.25, world_size / 1000)


def script_arguments(job: Job, local_rank: int) -> list[str]:
    """Return the arguments that one rank's script gets."""
    args = list(job.program.args)
    macro = job.conventions.local_rank_macro
    if macro == "template" and any("$" in arg for arg in args):
        import string

        args = [string.Template(arg).safe_substitute(local_rank=local_rank) for arg in args]
    elif macro == "plain":
        args = [arg.replace("${local_rank}", str(local_rank)) for arg in args]
    if job.local_rank_flag:
        args.insert(0, f"{job.local_rank_flag}={local_rank}")
    return args


def rank_command(job: Job, local_rank: int | None) -> list[str]:
    """Return one rank's command line or, for None, the command line that all ranks have in common."""
    program = job.program
    args = list(program.args) if local_rank is None else script_arguments(job, local_rank)
    if program.kind == "executable":
        return [program.target, *args]
    if program.kind == "module":
        return [program.python, "-u", "-m", program.target, *args]
    return [program.python, "-u", program.target, *args]


def late_variables(job: Job, share: Share) -> tuple[str, ...]:
    """Return the names of the environment variables that a rank gets only when it starts."""
    return (*LATE_VARIABLES, *job.rank_aliases, *([share.variable] if job.virtual_local_rank else []))


def host_environment(
    job: Job, run_id: str, share: Share, place: Placement, inherited: dict[str, str]
) -> dict[str, str]:
    """Return the environment variables that are the same for every rank on a host."""
    env = {name: value for name, value in inherited.items() if name not in LATE_VARIABLES}
    env["WORLD_SIZE"] = str(place.world_size)
    if share.visible_devices is not None:
        env[share.variable] = share.visible_devices
    if job.conventions.deepspeed_variables:
        env |= {"LOCAL_SIZE": str(share.ranks), "CROSS_RANK": str(place.host_index)}
        env["CROSS_SIZE"] = str(place.host_count)
        env.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if not job.conventions.torchrun_variables:
        # An inherited True would leave every rank waiting for a TCPStore that no process serves.
        env.pop(AGENT_STORE, None)
        return env
    env |= {
        "LOCAL_WORLD_SIZE": str(share.ranks),
        "GROUP_RANK": str(place.host_index),
        "GROUP_WORLD_SIZE": str(place.host_count),
        "ROLE_NAME": job.role,
        "ROLE_WORLD_SIZE": str(place.world_size),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
        AGENT_STORE: job.env.get(AGENT_STORE, "True"),
    }
    env.setdefault("TORCHELASTIC_SIGNALS_TO_HANDLE", ",".join(map(formatting.signal_name, job.stop_signals)))
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if share.ranks > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    return env


def rank_variables(job: Job, share: Share, place: Placement, local_rank: int, folder: str | None) -> dict[str, str]:
    """Return one rank's values of `LATE_VARIABLES`. `folder` is the attempt's log directory in torchrun's layout."""
    rank = str(place.first_rank + local_rank)
    env = {"RANK": rank, "LOCAL_RANK": str(local_rank), "MASTER_ADDR": place.address, "MASTER_PORT": str(place.port)}
    env |= {alias: env[name] for alias, name in job.rank_aliases.items()}
    if job.conventions.torchrun_variables:
        env["ROLE_RANK"] = rank
        env["TORCHELASTIC_RESTART_COUNT"] = str(place.restarts)
        env["TORCHELASTIC_ERROR_FILE"] = os.path.join(folder, str(local_rank), "error.json") if folder else ""
    if job.virtual_local_rank:
        devices = (
            share.visible_devices.split(",")
            if share.visible_devices is not None
            else [str(slot) for slot in range(share.ranks)]
        )
        env |= {"LOCAL_RANK": "0", share.variable: devices[local_rank].strip()}
    return env


def output_route(
    job: Job, rank: int, local_rank: int, stream: int, folder: str | None = None, stamp: str = "", host: str = ""
) -> Route:
    """Return where one of a rank's streams goes under the logging flags of torchrun and deepspeed."""
    logs = job.logs
    if logs.each_rank_folder:
        return Route(shown=False, file=os.path.join(logs.each_rank_folder, f"{stamp}_rank{rank}.log"))
    shown = not logs.shown_ranks or local_rank in logs.shown_ranks
    name = "stdout.log" if stream == STDOUT else "stderr.log"
    file = os.path.join(folder, str(local_rank), name) if folder else None
    if not logs.tee.has(local_rank, stream):
        return Route(shown=False, file=file) if logs.redirects.has(local_rank, stream) else Route(shown)
    import string

    prefix = string.Template(logs.prefix).safe_substitute(
        role_name=job.role, rank=rank, local_rank=local_rank, hostname=host
    )
    filters = logs.stdout_filters if stream == STDOUT else logs.stderr_filters
    filtered_file = os.path.join(folder, f"filtered_{name}") if folder and filters and shown else None
    return Route(shown, prefix, file, filtered_file, filters)
