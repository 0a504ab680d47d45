"""A plan places a job on real hosts, and an assignment is one host's part of the plan.

`launch/plan.py` is the one place that builds a plan, and `Plan.assignments` the one place that builds assignments.
"""

from typing import NamedTuple

from muster.job.model import Invocation, Job
from muster.job.options import Function


class Host(NamedTuple):
    """A machine that is to run ranks."""

    name: str = "localhost"
    slots: int | None = None  # The number of ranks, from a hostfile. It does not say which devices they use.
    include: tuple[str, ...] = ()  # Physical device ids, as are those of `exclude`.
    exclude: tuple[str, ...] = ()
    source: str = ""  # Where the host was listed, for messages.
    local: bool = True  # An engine such as ssh has to reach a host that is not local.
    python: str | None = None  # The ranks' interpreter on this host, if it is not the job's.
    env: dict[str, str] = {}  # noqa: RUF012  (a scheduler's environment variables for this host)


class Master(NamedTuple):
    """The ranks' MASTER_ADDR and MASTER_PORT. Muster chooses whichever of them is left open."""

    address: str | None = None
    port: int = 0
    run_id: str = "none"


class Rendezvous(NamedTuple):
    """How hosts find each other when something else, such as srun or Kubernetes, starts the command on each of them.

    The hosts connect to `Master.address` on `port`. The host that listens there leads, and the others follow it.
    """

    min_hosts: int
    max_hosts: int
    port: int
    node_rank: int | None  # With None, as under c10d, hosts are numbered in the order of their names.
    timeout: float = 600.0
    last_call: float = 30.0  # The seconds to wait for more hosts, once there are enough.
    is_host: bool | None = None  # Whether this host listens, if the user said so in --rdzv-conf.
    gathers_output: bool = False  # The leader's run and screen get the output of all hosts.
    is_restarted: bool = False  # If a host is lost, the scheduler replaces it, and the job starts again.
    has_token: bool = False  # MUSTER_TOKEN is set here, so every host that is admitted has proved that it has it too.


class ShippedFile(NamedTuple):
    """One file or symbolic link of a shipment."""

    path: str  # Relative to the shipment's root, and empty if the root is itself the file.
    digest: str  # A link has its target here.
    size: int = 0
    mode: int | None = None  # A link has no permissions.


class Shipment(NamedTuple):
    """A file or directory on the launching machine that is copied to each host."""

    source: str
    target: str
    identity: str  # A host that computes the same identity at `target` shares the source's disk.
    files: tuple[ShippedFile, ...] | None  # None once an earlier stage has shipped the files.


class ForwardedEnvironment(NamedTuple):
    """The launching shell's environment variables, for hosts that do not inherit them."""

    values: dict[str, str] = {}  # noqa: RUF012
    left_behind: tuple[str, ...] = ()  # The names of the variables that are not forwarded.
    templates: dict[str, str] = {}  # noqa: RUF012  (from .deepspeed_env: $NAME is the host's value, and $$ a dollar sign)


class Placement(NamedTuple):
    """One host's position in one attempt."""

    attempt: int  # Attempts count from 1. A task's setup is attempt 0.
    host_index: int
    host_count: int
    first_rank: int
    world_size: int
    address: str = ""  # MASTER_ADDR
    port: int = 0  # MASTER_PORT
    restarts: int = 0  # Only this coordinator's restarts count. A requeued run has had attempts before.
    own_address: str = ""  # The address at which the other hosts were seen to reach this one.
    addresses: tuple[str, ...] = ()  # Every host's address, if `Supervision.needs_all_addresses`.


class ExpectedPlacement(NamedTuple):
    """What is known of a host's placement before any host has reported, so that libraries can preload meanwhile."""

    host_index: int = 0
    host_count: int = 1
    counted_ranks: int = 0  # The ranks of the other hosts whose slots are given.
    alike_hosts: int = 0  # The remaining hosts, which are assumed to run as many ranks as this one.

    def guess(self, ranks: int) -> Placement:
        """Return the likely placement in the first attempt, given the number of ranks on this host."""
        world_size = self.counted_ranks + ranks * (1 + self.alike_hosts)
        return Placement(1, self.host_index, self.host_count, first_rank=0, world_size=world_size)


class Assignment(NamedTuple):
    """Everything that one host's agent needs to know before the first attempt."""

    job: Job
    host: Host = Host()
    expected: ExpectedPlacement = ExpectedPlacement()
    master: Master = Master()
    forwarded: ForwardedEnvironment = ForwardedEnvironment()
    shipments: tuple[Shipment, ...] = ()
    # Muster started other hosts for this job, so it tests their addresses and chooses the network interface.
    sets_up_network: bool = False
    # Another host may join later, so the warm parent is needed even when no restart is left.
    expects_late_hosts: bool = False
    # A scheduler gives this host's devices to the next job as soon as this job ends.
    is_allocated: bool = False

    @property
    def python(self) -> str:
        """The ranks' interpreter on this host, as the user named it."""
        return self.host.python or self.job.program.python

    def in_folder(self, folder: str) -> "Assignment":
        """Return the assignment for a host that keeps the shipped working directory at this path."""
        return self._replace(job=self.job._replace(folder=folder))


class Plan(NamedTuple):
    """A job on its hosts."""

    job: Job
    hosts: tuple[Host, ...] = (Host(),)  # With a rendezvous, this is only the host on which the command runs.
    spares: int = 0  # This many of the last hosts wait to replace others.
    min_hosts: int | None = None  # The job may go on with this many hosts. With None, it needs all but the spares.
    master: Master = Master()
    rendezvous: Rendezvous | None = None
    forwarded: ForwardedEnvironment = ForwardedEnvironment()
    shipments: tuple[Shipment, ...] = ()
    ssh_port: int | None = None
    is_allocated: bool = False
    # What an agent leaves running ends with it, as in a container, so a task's `run` needs the agents of its `setup`.
    reuses_agents: bool = False
    # All hosts of the rendezvous write to one screen, so only the leader's messages are shown.
    shares_screen: bool = False
    invocation: Invocation | None = None  # With None, the run records neither the command nor the packages.
    function: Function | None = None

    @property
    def host_range(self) -> tuple[int, int]:
        """The fewest and the most hosts that an attempt may have."""
        if self.rendezvous:
            return self.rendezvous.min_hosts, self.rendezvous.max_hosts
        most = len(self.hosts) - self.spares
        return self.min_hosts or most, most

    @property
    def takes_late_hosts(self) -> bool:
        """Whether a host may join after the start. With static node ranks, the TCPStore takes the rendezvous port."""
        rendezvous = self.rendezvous
        if rendezvous is None or rendezvous.node_rank is not None:
            return False
        return rendezvous.min_hosts < rendezvous.max_hosts or self.job.max_restarts > 0

    def with_job(self, job: Job) -> "Plan":
        """Return the same placement for a changed job."""
        return self._replace(job=job)

    def stages(self) -> "list[Plan]":
        """Return the plans to run in turn. A task's `setup` runs first, on the spares too, and is never restarted."""
        job = self.job
        if job.setup is None:
            return [self]
        setup = job._replace(script=job.setup, setup=None)
        if job.check == "only":
            return [self.with_job(setup)]
        # Shipping again would undo what `setup` did to the files. The empty shipment still tells each host where it
        # keeps the working directory.
        shipped = tuple(each._replace(files=None) for each in self.shipments if each.target == job.folder)
        return [
            self._replace(job=setup._replace(max_restarts=0, hang_timeout=None), spares=0, min_hosts=None),
            self._replace(job=job._replace(setup=None, check="never"), shipments=shipped),
        ]

    def assignments(self) -> list[Assignment]:
        """Return the assignment of each host, in the order of `hosts`."""
        job = self.job._replace(notify=None)  # The command may hold a token, and only the coordinator runs it.
        return [
            Assignment(
                job,
                host,
                expected,
                self.master,
                self.forwarded,
                self.shipments,
                sets_up_network=len(self.hosts) > 1 and self.rendezvous is None,
                expects_late_hosts=self.takes_late_hosts,
                is_allocated=self.is_allocated,
            )
            for host, expected in zip(self.hosts, self._expected_placements(), strict=True)
        ]

    def _expected_placements(self) -> list[ExpectedPlacement]:
        if self.rendezvous:
            count = self.rendezvous.max_hosts
            return [ExpectedPlacement(self.rendezvous.node_rank or 0, count, alike_hosts=count - 1)]
        # A size of 0 means that the host's number of ranks is not known yet.
        sizes = [0 if self.job.ranks_per_host else len(host.include) or host.slots or 0 for host in self.hosts]
        active = sizes[: len(sizes) - self.spares]
        known_ranks, unknown_hosts = sum(active), active.count(0)
        placements = []
        for index in range(len(sizes)):
            own = active[min(index, len(active) - 1)]  # A spare expects to replace the last host.
            alike_hosts = unknown_hosts if own else unknown_hosts - 1
            placements.append(ExpectedPlacement(index, len(sizes), known_ranks - own, alike_hosts))
        return placements
