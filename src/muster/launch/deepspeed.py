"""The deepspeed launcher's rules for --num_nodes, MASTER_ADDR and --no_ssh."""

from typing import NamedTuple

from muster.errors import UsageError
from muster.job.conventions import DEEPSPEED
from muster.job.options import Notices, Options
from muster.job.plan import Master, Rendezvous
from muster.launch.hosts import HostChoice
from muster.launch.launchers import OriginalLauncher
from muster.schedulers.base import Allocation

_RENDEZVOUS_PORT = 29500
# Inside an allocation, these values of --launcher all start their ranks through Slurm, and need no ssh.
_SLURM_LAUNCHERS = ("slurm", "openmpi", "mpich", "impi", "mvapich")


class DeepspeedOptions(NamedTuple):
    """The values of deepspeed's flags of the same names."""

    num_nodes: int
    master_addr: str
    master_port: int
    no_ssh: bool
    node_rank: int
    launcher: str | None


class Deepspeed(OriginalLauncher):
    """The rules of `muster deepspeed`."""

    conventions = DEEPSPEED
    heeds_store_opt_out = False  # Rank 0 serves the TCPStore in any case.

    def __init__(self, flags: DeepspeedOptions) -> None:
        self._flags = flags
        self.lists_allocated_hosts = (flags.launcher or "").lower() in _SLURM_LAUNCHERS and not flags.no_ssh

    def wants_allocated_hosts(self, options: Options, *, is_submitted: bool) -> bool:
        return is_submitted or self.lists_allocated_hosts

    def arrange(self, choice: HostChoice, allocation: Allocation, notices: Notices) -> HostChoice:
        flags, is_listed = self._flags, bool(choice.source)
        if flags.num_nodes > 0:
            choice = choice.first(1 if is_listed else flags.num_nodes, flags.num_nodes, "--num_nodes", allocation)
        if not choice.rendezvous:  # There is one already if the scheduler has started this command on each host.
            address = flags.master_addr if is_listed and flags.master_addr else None
            choice = choice._replace(master=Master(address, flags.master_port))
        if flags.no_ssh and len(choice.hosts) > 1:
            choice = self._with_rendezvous(choice)
        else:
            notices.unused("no_ssh node_rank", "it is for a command that is started on each of several hosts")
        if not (self.lists_allocated_hosts and allocation.name):
            notices.unused("launcher", "outside a Slurm allocation, Muster reaches other hosts with ssh itself")
        if not is_listed or choice.rendezvous or allocation.hosts:
            notices.unused("ssh_port", "no host is reached with ssh")
        if not is_listed and flags.master_addr != "127.0.0.1":
            notices.unused("master_addr", "as under deepspeed, without a hostfile it is 127.0.0.1")
        return choice

    def ranks_per_host(self, options: Options, choice: HostChoice, allocation: Allocation) -> int | str | None:
        return options.launcher_ranks or options.ranks

    def _with_rendezvous(self, choice: HostChoice) -> HostChoice:
        """Apply --no_ssh, with which the user starts this command on each host of the hostfile."""
        count, node_rank = len(choice.hosts), self._flags.node_rank
        if not 0 <= node_rank < count:
            raise UsageError(f"--no_ssh needs a --node_rank from 0 to {count - 1}", hint="give each host its own")
        address = choice.master.address or choice.hosts[0].name.rpartition("@")[2]
        port = choice.master.port or _RENDEZVOUS_PORT
        return choice._replace(
            hosts=(choice.hosts[node_rank],),
            master=Master(address, port),
            rendezvous=Rendezvous(count, count, port, node_rank),
        )
