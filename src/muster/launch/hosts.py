"""Where a job runs, and what travels there with it."""

import os
import pwd
import socket

from muster.errors import UsageError
from muster.job import environment, host_filters, hostfile
from muster.job.devices import MASK
from muster.job.model import Host, Job
from muster.launch.options import Notify, Options
from muster.system import network, processes


def listed_hosts(options: Options, hosts: tuple[Host, ...]) -> tuple[Host, ...]:
    """`hosts` are for a job that lists none."""
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile cannot be used together", hint="keep one of them")
    if options.hosts is not None:
        hosts = hostfile.parse_host_list(options.hosts)
    elif options.hostfile is not None:
        hosts = hostfile.read_hostfile(options.hostfile)
    pythons = dict(setting.split("=", 1) for setting in options.python if is_per_host(setting))
    names = [host.name.rpartition("@")[2] for host in hosts]
    if unknown := sorted(pythons.keys() - {*names, *(host.name for host in hosts)}):
        raise UsageError(f"--python names the unknown host {unknown[0]!r}", hint="spell it as in the list of hosts")
    hosts = tuple(
        host._replace(python=pythons.get(host.name) or pythons.get(name))
        for host, name in zip(hosts, names, strict=True)
    )
    return host_filters.select_hosts(hosts, options.include, options.exclude, _own_names())


def is_per_host(python_setting: str) -> bool:
    host, equals, _ = python_setting.partition("=")
    return bool(equals) and "/" not in host


def first_hosts(job: Job, least: int, most: int, flag: str) -> Job:
    active, spares = job.hosts[: len(job.hosts) - job.spares], job.hosts[len(job.hosts) - job.spares :]
    if least > len(active):
        source = job.hosts[0].source
        given = f"{source} gives {len(active)}{' besides the spares' * bool(spares)}" if source else "none are named"
        hint = "name that many with --hosts or --hostfile"
        if job.allocation and source in ("", f"Slurm job {job.allocation.id}"):
            given = f"Slurm job {job.allocation.id} gives {len(active)}"
            hint = f"ask for them with `#SBATCH --nodes={least + len(spares)}`"
        raise UsageError(f"{flag} asks for {least} hosts, and {given}", hint=hint)
    return job._replace(hosts=active[:most] + spares)


def locate(job: Job, notify: Notify) -> Job:
    """Settle which hosts are this machine, and pack for the others."""
    if job.join:
        return job
    alone = len(job.hosts) == 1
    hosts = (host._replace(local=not job.uses_srun and _is_here(host, notify, alone=alone)) for host in job.hosts)
    job = job._replace(hosts=tuple(hosts))
    if all(host.local for host in job.hosts) and alone:
        return job
    if not job.script:
        name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
        for folder in (os.path.expanduser("~"), job.folder):
            job = job._replace(templates=job.templates | environment.read_deepspeed_env(os.path.join(folder, name)))
    if all(host.local for host in job.hosts) or job.uses_srun:  # srun carries every variable
        return job
    if not processes.which("ssh", os.environ):
        raise UsageError("other hosts are reached with ssh, which is not on PATH", hint="install an OpenSSH client")
    if MASK in os.environ and MASK not in job.env:
        notify(f"{MASK}={os.environ[MASK]} applies to this machine only; `--env {MASK}` applies it on every host")
    carried = environment.carried(os.environ)
    return job._replace(carried=carried, left_behind=tuple(name for name in os.environ if name not in carried))


def _own_names() -> set[str]:
    name = socket.gethostname().lower()
    return {"localhost", "127.0.0.1", name, name.partition(".")[0]}


def _is_here(host: Host, notify: Notify, *, alone: bool) -> bool:
    user, _, name = host.name.rpartition("@")
    # Among many hosts, no name is looked up: that could be slow, and ssh reaches this machine as well as any.
    literal = ":" in name or name.replace(".", "").isdecimal()
    if name.lower() not in _own_names() and not ((alone or literal) and network.is_own_address(name)):
        return False
    if not user or user in (entry.pw_name for entry in _own_account()):
        return True
    if alone:
        notify(f"{name} is this machine, so the job runs as you and not as {user}")
    return alone


def _own_account() -> list[pwd.struct_passwd]:
    try:
        return [pwd.getpwuid(os.geteuid())]
    except KeyError:  # a container may run under an id with no name
        return []
