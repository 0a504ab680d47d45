"""Each rank's command, variables and log files, from the job and a few numbers."""

import os
from typing import NamedTuple

from muster import formatting
from muster.job.devices import MASK, Share
from muster.job.model import AGENT_STORE, STDOUT, Job

# Not known while libraries are preloaded, because they differ between ranks or between attempts.
LATE_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "ROLE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_RESTART_COUNT",
)


class Placement(NamedTuple):
    """Where one host stands in one attempt."""

    attempt: int  # from 1
    host_index: int
    host_count: int
    first_rank: int
    world_size: int
    address: str = ""
    port: int = 0
    restarts: int = 0  # by this coordinator; a run that was reopened has had attempts before
    own_address: str = ""  # the one at which the other hosts were seen to reach this one
    addresses: tuple[str, ...] = ()  # every host's, for a task


class Route(NamedTuple):
    """Where one of a rank's streams goes, besides the run's log."""

    shown: bool
    prefix: str = ""
    file: str | None = None
    filtered_file: str | None = None
    filters: tuple[str, ...] = ()


class Seat(NamedTuple):
    """What is known of a host's placement before any host has reported, so that it can preload while it waits."""

    host_index: int = 0
    host_count: int = 1
    counted_ranks: int = 0  # on the other hosts whose slots are given
    alike_hosts: int = 0  # the other hosts, which are taken to run as many ranks as this one

    def guess(self, ranks: int) -> Placement:
        return Placement(1, self.host_index, self.host_count, 0, self.counted_ranks + ranks * (1 + self.alike_hosts))


def stages(job: Job) -> list[Job]:
    """A task's `setup` is a job of its own, on the spares too. Only if it succeeds does the next begin."""
    if job.setup is None:
        return [job]
    setup = job._replace(script=job.setup, setup=None)
    if job.check == "only":
        return [setup]
    # Shipping again would undo what `setup` did to the files. The bare folder still says where each host keeps it.
    folder = tuple(each._replace(files=None) for each in job.shipments if each.target == job.folder)
    return [
        setup._replace(max_restarts=0, spares=0, least_hosts=None, hang_timeout=None),
        job._replace(setup=None, shipments=folder, check="never"),
    ]


def seats(job: Job) -> list[Seat]:
    if job.join:
        return [Seat(job.join.node_rank or 0, job.join.most, 0, job.join.most - 1)]
    sizes = [0 if job.ranks_per_host else len(host.include) or host.slots or 0 for host in job.hosts]
    active = sizes[: job.host_range[1]]
    counted, alike = sum(active), active.count(0)
    own = active + active[-1:] * job.spares  # a spare expects to take the last host's place
    return [Seat(index, len(sizes), counted - size, alike - (not size)) for index, size in enumerate(own)]


def pulse_period(job: Job, world_size: int) -> float:
    """How often agents report on their ranks: often enough for the limits, and not too often for one coordinator."""
    limits = [limit / 4 for limit in (job.hang_warn, job.hang_timeout) if limit]
    return max(min([1.0, *limits]), 0.25, world_size / 1000)


def command(job: Job, local_rank: int | None) -> list[str]:
    """A rank's command line; without a rank, the part that all ranks share."""
    program = job.program
    args = list(program.args)
    if local_rank is not None and job.dialect == "torchrun" and any("$" in arg for arg in args):
        import string

        args = [string.Template(arg).safe_substitute(local_rank=local_rank) for arg in args]
    elif local_rank is not None and job.dialect == "run":
        args = [arg.replace("${local_rank}", str(local_rank)) for arg in args]
    if local_rank is not None and job.local_rank_argument:
        # Only torch.distributed.launch adds it in torchrun's dialect, and spells it with a hyphen.
        flag = "--local-rank" if job.dialect == "torchrun" else "--local_rank"
        args.insert(0, f"{flag}={local_rank}")
    if program.kind == "executable":
        return [program.target, *args]
    return [program.python, "-u", *(["-m"] if program.kind == "module" else []), program.target, *args]


def late_variables(job: Job) -> tuple[str, ...]:
    return (*LATE_VARIABLES, MASK) if job.virtual_local_rank else LATE_VARIABLES


def host_environment(job: Job, share: Share, place: Placement, inherited: dict[str, str]) -> dict[str, str]:
    """The variables that are the same for every rank on a host."""
    env = {name: value for name, value in inherited.items() if name not in LATE_VARIABLES}
    env["WORLD_SIZE"] = str(place.world_size)
    if share.mask is not None:
        env[MASK] = share.mask
    if job.dialect != "torchrun":
        env |= {"LOCAL_SIZE": str(share.ranks), "CROSS_RANK": str(place.host_index)}
        env["CROSS_SIZE"] = str(place.host_count)
        env.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if job.dialect == "deepspeed":
        # An inherited True would leave every rank waiting for a store that nobody serves.
        env.pop(AGENT_STORE, None)
        return env
    env |= {
        "LOCAL_WORLD_SIZE": str(share.ranks),
        "GROUP_RANK": str(place.host_index),
        "GROUP_WORLD_SIZE": str(place.host_count),
        "ROLE_NAME": job.role,
        "ROLE_WORLD_SIZE": str(place.world_size),
        "TORCHELASTIC_RUN_ID": job.meeting.run_id,
        "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
        AGENT_STORE: job.env.get(AGENT_STORE, "True"),
    }
    env.setdefault("TORCHELASTIC_SIGNALS_TO_HANDLE", ",".join(map(formatting.signal_name, job.stop_signals)))
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if share.ranks > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    return env


def rank_variables(job: Job, share: Share, place: Placement, local_rank: int, folder: str | None) -> dict[str, str]:
    """The late variables of one rank. `folder` is the attempt's, in torchrun's layout."""
    rank = str(place.first_rank + local_rank)
    env = {"RANK": rank, "LOCAL_RANK": str(local_rank), "MASTER_ADDR": place.address, "MASTER_PORT": str(place.port)}
    if job.dialect != "deepspeed":
        env["ROLE_RANK"] = rank
        env["TORCHELASTIC_RESTART_COUNT"] = str(place.restarts)
        env["TORCHELASTIC_ERROR_FILE"] = os.path.join(folder, str(local_rank), "error.json") if folder else ""
    if job.virtual_local_rank:
        slots = share.mask.split(",") if share.mask is not None else [str(slot) for slot in range(share.ranks)]
        env |= {"LOCAL_RANK": "0", MASK: slots[local_rank].strip()}
    return env


def route(
    job: Job, rank: int, local_rank: int, stream: int, folder: str | None = None, stamp: str = "", host: str = ""
) -> Route:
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
