"""Choosing a job's hosts from --hosts, --hostfile, the filters and --nnodes."""

import socket
from typing import NamedTuple

from muster.errors import UsageError
from muster.job import host_filters, hostfile
from muster.job.model import MAX_NODES
from muster.job.options import Options
from muster.job.plan import Host, Master, Rendezvous
from muster.schedulers.base import Allocation


class HostChoice(NamedTuple):
    """The hosts that were asked for, before any of them is contacted. `Plan` describes the fields."""

    hosts: tuple[Host, ...] = (Host(),)
    spares: int = 0
    min_hosts: int | None = None
    master: Master = Master()
    rendezvous: Rendezvous | None = None
    source: str = ""  # Where the hosts were listed. It is empty if the job is on this machine by default.

    @property
    def active(self) -> tuple[Host, ...]:
        """The hosts that are not spares."""
        return self.hosts[: len(self.hosts) - self.spares]

    def first(self, fewest: int, most: int, flag: str, allocation: Allocation) -> "HostChoice":
        """Keep up to `most` of the hosts, and the spares. Raise if there are not `fewest`, as `flag` demands."""
        active = self.active
        if fewest <= len(active):
            return self._replace(hosts=active[:most] + self.hosts[len(active) :])
        hint = "name that many with --hosts or --hostfile"
        if allocation.name and self.source in ("", allocation.name):
            given = f"{allocation.name} gives {len(active)}"
            hint = allocation.more_hosts_hint.format(count=fewest + self.spares)
        elif self.source:
            given = f"{self.source} gives {len(active)}{' besides the spares' if self.spares else ''}"
        else:
            given = "none are named"
        raise UsageError(f"{flag} asks for {fewest} hosts, and {given}", hint=hint)


def choose_hosts(options: Options, allocation: Allocation, run_id: str) -> HostChoice:
    """Return the hosts that the options list, or else those of the allocation, or else this machine."""
    hosts = _placeholders(options) if options.on else _listed(options, allocation.hosts or (Host(),))
    if options.devices_on_each_host:
        hosts = tuple(host._replace(include=options.devices_on_each_host) for host in hosts)
    if options.spares >= len(hosts):
        raise UsageError(
            f"--spares {options.spares} leaves no host to run on",
            hint="list the spares last in --hosts or --hostfile; hosts that join by themselves take --nnodes MIN:MAX",
        )
    master = allocation.master or Master(run_id=run_id)
    return HostChoice(hosts, options.spares, master=master, rendezvous=allocation.rendezvous, source=hosts[0].source)


def is_per_host(python_setting: str) -> bool:
    """Return whether a value of --python has the form HOST=PATH."""
    host, equals, _ = python_setting.partition("=")
    return bool(equals) and "/" not in host


def own_names() -> set[str]:
    """Return the names of this machine that need no lookup."""
    name = socket.gethostname().lower()
    return {"localhost", "127.0.0.1", name, name.partition(".")[0]}


def _listed(options: Options, default: tuple[Host, ...]) -> tuple[Host, ...]:
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile cannot be used together", hint="keep one of them")
    hosts = default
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
    return host_filters.select_hosts(hosts, options.include, options.exclude, own_names())


def _placeholders(options: Options) -> tuple[Host, ...]:
    """Stand in for the hosts of a job that is to be submitted, of which only the number is known."""
    if options.hosts is not None or options.hostfile is not None:
        raise UsageError(f"--on {options.on} chooses the hosts", hint="leave out --hosts and --hostfile; give --nnodes")
    _, most = options.nnodes or (1, 1)
    if (count := most + options.spares) > MAX_NODES:
        raise UsageError(f"{count} hosts are more than the limit of {MAX_NODES:,}")
    return (Host(source=f"--on {options.on}"),) * count
