"""torchrun's rules for MASTER_ADDR, MASTER_PORT and the rendezvous."""

import re
from typing import NamedTuple

from muster.errors import UsageError
from muster.job.conventions import TORCHRUN
from muster.job.options import Notices, Options, parse_seconds
from muster.job.plan import Master, Rendezvous
from muster.launch.hosts import HostChoice
from muster.launch.launchers import OriginalLauncher, new_run_id
from muster.schedulers.base import Allocation

DEFAULT_MASTER_ADDR = "127.0.0.1"
_STATIC_PORT, _C10D_PORT = 29500, 29400


class TorchrunOptions(NamedTuple):
    """The values of torchrun's flags of the same names."""

    nnodes: tuple[int, int]
    standalone: bool
    rdzv_backend: str
    rdzv_endpoint: str
    rdzv_id: str
    rdzv_conf: str
    node_rank: int
    master_addr: str | None
    master_port: int | None
    local_addr: str | None
    signals_to_handle: str


class Torchrun(OriginalLauncher):
    """The rules of `muster torchrun`."""

    conventions = TORCHRUN
    range_implies_restarts = False

    def __init__(self, flags: TorchrunOptions) -> None:
        self._flags = flags
        names_its_port = flags.rdzv_endpoint or flags.master_port is not None or flags.nnodes != (1, 1)
        # With the static backend and a given port, torchrun ignores the variable too.
        self.heeds_store_opt_out = flags.standalone or flags.rdzv_backend != "static" or not names_its_port

    def nnodes_picks_hosts(self, choice: HostChoice) -> bool:
        # Without a list of hosts, --nnodes says how many hosts will join the rendezvous.
        return choice.rendezvous is None and bool(choice.source)

    def arrange(self, choice: HostChoice, allocation: Allocation, notices: Notices) -> HostChoice:
        flags = self._flags
        if choice.rendezvous:  # The scheduler has started this command on each host.
            return choice
        if len(choice.hosts) > 1:
            unused = "rdzv_backend rdzv_endpoint rdzv_conf standalone node_rank local_addr"
            notices.unused(unused, "Muster starts these hosts itself")
            address = None if flags.master_addr is None else flags.master_addr.strip("[]")
            return choice._replace(master=Master(address, flags.master_port or 0, flags.rdzv_id))
        if choice.source or flags.nnodes == (1, 1) or (flags.standalone and flags.nnodes[0] == 1):
            return choice._replace(master=self._master_of_one_host(notices))
        master, rendezvous = self._rendezvous(notices)
        return choice._replace(master=master, rendezvous=rendezvous)

    def ranks_per_host(self, options: Options, choice: HostChoice, allocation: Allocation) -> int | str | None:
        has_slots = any(host.slots or host.include or host.exclude for host in choice.hosts)
        return options.ranks or options.launcher_ranks or (None if has_slots else 1)

    def environment(self) -> dict[str, str]:
        return {"TORCHELASTIC_SIGNALS_TO_HANDLE": self._flags.signals_to_handle}

    def _master_of_one_host(self, notices: Notices) -> Master:
        flags = self._flags
        is_static = flags.rdzv_backend == "static"
        notices.unused("rdzv_conf", "a job on one host needs no rendezvous")
        if flags.standalone or (is_static and not flags.rdzv_endpoint and flags.master_port is None):
            why = "as under torchrun, a standalone job chooses its own address, port and id"
            notices.unused("rdzv_endpoint rdzv_id master_addr master_port", why)
            if not is_static:
                notices.unused("rdzv_backend", why)
            if flags.node_rank:
                notices.unused("node_rank", why)
            return Master(flags.local_addr, 0, new_run_id())
        if not is_static:
            why = "a job on one host needs no rendezvous, and its TCPStore takes a free port"
            notices.unused("rdzv_endpoint master_addr master_port", why)
            if flags.node_rank:
                notices.unused("node_rank", why)
            return Master(flags.local_addr, 0, flags.rdzv_id or new_run_id())
        if flags.node_rank:
            raise UsageError(f"--node-rank {flags.node_rank} is outside a job of one host", hint="raise --nnodes")
        notices.unused("local_addr", "with the static backend the address is --master-addr")
        if flags.rdzv_endpoint:
            notices.unused("master_addr master_port", "--rdzv-endpoint is given")
        address, port = self._static_address()
        return Master(address, port, flags.rdzv_id or new_run_id())

    def _rendezvous(self, notices: Notices) -> tuple[Master, Rendezvous]:
        """Apply the flags of a command that is started on each of several hosts."""
        flags = self._flags
        fewest, most = flags.nnodes
        if flags.standalone:
            raise UsageError(f"--standalone is for one host, and --nnodes asks for {fewest}", hint="drop one of them")
        if flags.rdzv_backend not in ("static", "c10d"):
            text = f"Muster does not support the {flags.rdzv_backend} rendezvous backend"
            raise UsageError(text, hint="use --rdzv-backend c10d")
        is_static = flags.rdzv_backend == "static"
        timeout, last_call, is_host = _read_rdzv_conf(flags.rdzv_conf, notices, is_static=is_static)
        notices.unused("local_addr", "each host is known by the address that it connects from")
        if flags.rdzv_endpoint or not is_static:
            notices.unused("master_addr master_port", "the rendezvous is at --rdzv-endpoint")
        address, port = self._static_address() if is_static else _endpoint(flags.rdzv_endpoint, _C10D_PORT)
        if not port:
            raise UsageError("the rendezvous cannot use port 0", hint="give every host the same port")
        if not is_static:
            notices.unused("node_rank", "as under torchrun, the c10d backend numbers hosts by their names")
            return Master(address, 0, flags.rdzv_id), Rendezvous(fewest, most, port, None, timeout, last_call, is_host)
        if flags.node_rank >= most:
            text = f"--node-rank {flags.node_rank} is outside a job of {most} hosts"
            raise UsageError(text, hint="node ranks count from 0")
        return Master(address, port, flags.rdzv_id), Rendezvous(most, most, port, flags.node_rank, timeout)

    def _static_address(self) -> tuple[str, int]:
        flags = self._flags
        if flags.rdzv_endpoint:
            return _endpoint(flags.rdzv_endpoint, _STATIC_PORT)
        address = DEFAULT_MASTER_ADDR if flags.master_addr is None else flags.master_addr.strip("[]")
        return address, _STATIC_PORT if flags.master_port is None else flags.master_port


def _read_rdzv_conf(text: str, notices: Notices, *, is_static: bool) -> tuple[float, float, bool | None]:
    """Return the rendezvous timeout, the last call's timeout, and whether this host serves the rendezvous."""
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise UsageError(f"cannot read --rdzv-conf {text!r}", hint="write it as KEY=VALUE,KEY=VALUE")
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    try:
        timeout = parse_seconds(settings.pop("timeout", "900") if is_static else settings.pop("join_timeout", "600"))
        last_call = parse_seconds(settings.pop("last_call_timeout", "30"))
    except ValueError as error:
        raise UsageError(f"--rdzv-conf: {error}") from None
    is_host = settings.pop("is_host", None)
    if settings:
        notices.say(
            f"--rdzv-conf {', '.join(settings)} has no effect; --host-timeout says how long a host may be silent"
        )
    return timeout, last_call, None if is_host is None else is_host.lower() in ("1", "true", "t", "yes", "y")


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    found = re.fullmatch(r"(\[[^\]]+\]|[\w.-]+)(?::(\d{1,5}))?", (text or "localhost").strip())
    if not found or int(found[2] or 0) > 65535:
        raise UsageError(f"--rdzv-endpoint {text!r} is not an address", hint="write it as HOST:PORT")
    return found[1].strip("[]"), int(found[2]) if found[2] else default_port
