"""The one place that builds a `Plan`: which hosts are this machine, and what is sent to the others."""

import os
import pwd
import socket

from muster.errors import UsageError
from muster.job import environment
from muster.job.devices import VISIBLE_DEVICES
from muster.job.model import Job
from muster.job.options import Notices
from muster.job.plan import ForwardedEnvironment, Host, Plan, Shipment
from muster.launch.hosts import own_names
from muster.launch.request import Request
from muster.system import network, processes


def make_plan(request: Request) -> Plan:
    """Place the requested job on its hosts."""
    job, choice, allocation = request.job, request.hosts, request.allocation
    hosts = tuple(map(_with_own_name, choice.hosts)) if choice.rendezvous else _locate(request)
    shipments = _file_mounts(request)
    if choice.rendezvous and not request.task:
        request.notices.unused("sync", "each host of a rendezvous runs its own files")
    elif _ships_folder(request) and not all(host.local for host in hosts):
        from muster.sync.listing import list_shipment

        # The working directory goes first, because other targets may lie within it.
        shipments.insert(0, list_shipment(job.folder, job.folder, filtered=True))
        job = _with_relative_script(job)
    in_task = job.parent is not None and not job.parent.is_command
    return Plan(
        job,
        hosts,
        spares=choice.spares,
        min_hosts=choice.min_hosts,
        master=choice.master,
        rendezvous=choice.rendezvous and choice.rendezvous._replace(has_token=bool(os.environ.get(environment.TOKEN))),
        forwarded=_forwarded(request, hosts),
        shipments=tuple(shipments),
        ssh_port=request.options.ssh_port,
        is_allocated=allocation.hooks is not None,
        reuses_agents=job.container is not None or bool(allocation.hosts),
        shares_screen=allocation.shares_screen or in_task,
        invocation=request.options.invocation(os.getcwd()),
        function=request.options.function,
    )


def _with_own_name(host: Host) -> Host:
    """In a rendezvous, the other hosts show this name too."""
    return host._replace(name=socket.gethostname()) if host.name == "localhost" else host


def _locate(request: Request) -> tuple[Host, ...]:
    """Mark the hosts that are this machine. An allocation's engine reaches all of its hosts in the same way."""
    hosts, allocation = request.hosts.hosts, request.allocation
    if not allocation.hosts:
        alone = len(hosts) == 1
        return tuple(host._replace(local=_is_here(host, request.notices, alone=alone)) for host in hosts)
    located = []
    for index, host in enumerate(hosts):
        env = {name: text.format(index=index, count=len(hosts)) for name, text in allocation.host_variables.items()}
        located.append(host._replace(local=False, env=env))
    return tuple(located)


def _is_here(host: Host, notices: Notices, *, alone: bool) -> bool:
    user, _, name = host.name.rpartition("@")
    # Among many hosts no name is looked up. That could be slow, and ssh reaches this machine as well as any other.
    is_address = ":" in name or name.replace(".", "").isdecimal()
    if name.lower() not in own_names() and not ((alone or is_address) and network.is_own_address(name)):
        return False
    if not user or user == _own_user():
        return True
    if alone:
        notices.say(f"{name} is this machine, so the job runs as you and not as {user}")
    return alone


def _own_user() -> str | None:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # A container may run under a user id that has no name.
        return None


def _forwarded(request: Request, hosts: tuple[Host, ...]) -> ForwardedEnvironment:
    """Return the environment variables that the other hosts get from this one."""
    job, all_local = request.job, all(host.local for host in hosts)
    if all_local and len(hosts) == 1:
        return ForwardedEnvironment()
    templates: dict[str, str] = {}
    if not request.task:
        name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
        for folder in (os.path.expanduser("~"), job.folder):
            templates |= environment.read_deepspeed_env(os.path.join(folder, name))
    if all_local or request.allocation.hosts:  # An allocation's engine passes on the whole environment.
        return ForwardedEnvironment(templates=templates)
    if not processes.which("ssh", os.environ):
        raise UsageError("other hosts are reached with ssh, which is not on PATH", hint="install an OpenSSH client")
    if VISIBLE_DEVICES in os.environ and VISIBLE_DEVICES not in job.env:
        request.notices.say(
            f"{VISIBLE_DEVICES}={os.environ[VISIBLE_DEVICES]} applies to this machine only; "
            f"`--env {VISIBLE_DEVICES}` applies it on every host"
        )
    values = environment.carried(os.environ)
    return ForwardedEnvironment(values, tuple(name for name in os.environ if name not in values), templates)


def _ships_folder(request: Request) -> bool:
    return request.options.sync or bool(request.task and request.task.workdir)


def _file_mounts(request: Request) -> list[Shipment]:
    if not request.task:
        return []
    from muster.sync.listing import list_shipment
    from muster.tasks.resolve import file_mounts

    return [list_shipment(source, target, filtered=False) for source, target in file_mounts(request.task, request.job)]


def _with_relative_script(job: Job) -> Job:
    """Make the script's path relative, because a host may keep the shipped directory at another path."""
    program = job.program
    if program.kind == "module" or not program.target.startswith(job.folder + os.sep):
        return job
    return job._replace(program=program._replace(target=os.path.join(".", os.path.relpath(program.target, job.folder))))
