"""The first step of every launch: checking the options, and working out the job and the hosts that they ask for.

This step contacts no host and writes nothing, so a caller can still hand the launch to the original launcher after it.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from muster.errors import UsageError
from muster.job.model import Job, Script, Takeover
from muster.job.options import Notices, Options
from muster.launch import build
from muster.launch.hosts import HostChoice, choose_hosts
from muster.launch.launchers import Exec, Launcher, new_run_id
from muster.schedulers import SCHEDULERS
from muster.schedulers.base import RUN, SUBMITTED, WORKDIR, Allocation, Detection

if TYPE_CHECKING:
    from muster.tasks.parse import Task


class Request(NamedTuple):
    """A job with the hosts that were asked for. `plan.make_plan` or `submit.submit` takes it from here."""

    job: Job
    hosts: HostChoice
    allocation: Allocation
    options: Options
    notices: Notices
    task: "Task | None" = None


def resolve(options: Options, launcher: Launcher, say: Callable[[str], None]) -> Request:
    """Work out what the options ask for, under the launcher's rules. `say` gets each notice for the user."""
    notices = Notices(say, options)
    _check_flags(options, notices)
    allocation = _detect_allocation(options, launcher, notices)
    hosts = choose_hosts(options, allocation, new_run_id())
    if options.nnodes and launcher.nnodes_picks_hosts(hosts):
        fewest, most = options.nnodes
        hosts = hosts.first(fewest, most, "--nnodes", allocation)._replace(min_hosts=fewest)
    max_restarts = _max_restarts(options, launcher, hosts)
    hosts = launcher.arrange(hosts, allocation, notices)
    ranks_per_host = launcher.ranks_per_host(options, hosts, allocation)
    job = build.build_job(options, launcher, hosts, ranks_per_host=ranks_per_host, max_restarts=max_restarts)
    job = job._replace(rank_aliases=dict(allocation.rank_aliases))
    request = Request(job, hosts, allocation, options, notices)
    if launcher.runs_task_files and job.program.kind == "script" and options.script.lower().endswith((".yaml", ".yml")):
        return _with_task(request)
    notices.unused("no_setup", "only a task file has a setup")
    return request


def resolve_command(options: Options, flags_for_launches: tuple[str, ...], say: Callable[[str], None]) -> Request:
    """Work out what `muster exec` asks for: its command on this host, and flags for the launches that it makes."""
    # Resolving the job that a launch would be finds a wrong flag now, and not after the command's first hour.
    launch = resolve(options, Exec(), say)
    if options.on:
        return launch
    allocation = launch.allocation
    spreads = bool(allocation.hosts or allocation.rendezvous)
    job = build.as_command(launch.job, Takeover(flags_for_launches, allocation.scheduler if spreads else ""))
    only_here = Allocation(allocation.scheduler, hooks=allocation.hooks)
    return Request(job, HostChoice(), only_here, options._replace(sync=False), launch.notices)


def resolve_placed_stage(file_name: str, script: Script, say: Callable[[str], None]) -> Request:
    """Return the request for one stage of a task that a scheduler has already started on this host."""
    options = Options(file_name, python=["python3"], no_check=True, quiet=True)
    job = build.build_job(options, Exec(), HostChoice(), ranks_per_host=1, max_restarts=0)
    return Request(build.as_script(job, script), HostChoice(), Allocation(), options, Notices(say, options))


def _check_flags(options: Options, notices: Notices) -> None:
    spellings = options.typed.spellings
    if options.image is None:
        notices.unused("mount container_runtime", "it needs --image")
    allowed = {"dry_run": list(SCHEDULERS), "gpus": list(SCHEDULERS)}
    for name, scheduler in SCHEDULERS.items():
        for flag in scheduler.flags:
            if flag.needs_on:
                allowed.setdefault(flag.option, []).append(name)
    for option in allowed.keys() & spellings.keys():
        if options.on not in allowed[option]:
            needed = " or ".join(sorted(allowed[option], reverse=True))
            raise UsageError(f"{spellings[option]} needs --on {needed}", hint="add that, or drop the flag")


def _detect_allocation(options: Options, launcher: Launcher, notices: Notices) -> Allocation:
    # The marks are removed, so that a job which this one launches does not take them for its own.
    submitted_to, run = os.environ.pop(SUBMITTED, ""), os.environ.pop(RUN, None)
    if options.outer and options.outer.scheduler:
        submitted_to = options.outer.scheduler
    if options.on:
        return Allocation()
    uses_ssh = (options.hosts is not None or options.hostfile is not None) and not launcher.lists_allocated_hosts
    wants_hosts = not uses_ssh and launcher.wants_allocated_hosts(options, is_submitted=bool(submitted_to))
    detection = Detection(options, notices, submitted_to, run, wants_hosts, launcher.joins_copies)
    return next(filter(None, (scheduler.detect(detection) for scheduler in SCHEDULERS.values())), Allocation())


def _max_restarts(options: Options, launcher: Launcher, hosts: HostChoice) -> int:
    if options.max_restarts is not None:
        return options.max_restarts
    # Asking for spares or for a range of hosts is asking for the restarts that use them.
    can_lose = len(hosts.active) - hosts.min_hosts if hosts.min_hosts and launcher.range_implies_restarts else 0
    return hosts.spares + can_lose


def _with_task(request: Request) -> Request:
    from muster.tasks.parse import read_task
    from muster.tasks.resolve import resolve_task

    job, options, hosts = request.job, request.options, request.hosts
    if options.args:
        raise UsageError(f"a task file takes no arguments, and {options.args[0]} follows it", hint="put flags first")
    is_read_whole = options.on is not None and SCHEDULERS[options.on].reads_task_files
    task = read_task(options.script, for_skypilot=is_read_whole)
    for text in task.notices if is_read_whole else task.notices + task.cloud_only_notices:
        request.notices.say(text)
    # In a submitted job, --nnodes has already replaced the file's num_nodes.
    if task.num_nodes and not options.on and not (request.allocation.name and options.nnodes):
        hosts = hosts.first(task.num_nodes, task.num_nodes, f"num_nodes in {options.script}", request.allocation)
    workdir = os.environ.pop(WORKDIR, task.workdir)
    resolved = resolve_task(
        task, job, gpus=options.ranks or task.gpus, workdir=workdir, with_setup=not options.no_setup
    )
    return request._replace(job=build.as_task(job, resolved), hosts=hosts, task=task)
