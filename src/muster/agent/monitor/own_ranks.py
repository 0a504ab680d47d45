"""Monitor own ranks: processes that a script, srun or mpirun started, from the moment they join a process group.

The agent did not start these processes, may not be their ancestor, and cannot separate their output. Each one registers
through `rank/takeover/own_ranks.py`, and from then on is sampled and asked for stacks like any other rank.
"""

import contextlib
import re
import signal
import socket
from typing import Any

from muster.agent.breakpoints import Breakpoints
from muster.agent.connection import PacketReader, Uplink
from muster.agent.host_setup import HostSetup
from muster.agent.monitor.heartbeats import RankMonitor
from muster.agent.monitor.hook_server import HookConnection, HookServer
from muster.agent.monitor.oom import MemoryMonitor
from muster.agent.monitor.progress_page import ProgressPage
from muster.agent.rank_process import Progress, Rank
from muster.job.model import STDERR
from muster.job.ranks import heartbeat_period
from muster.protocol import commands, events
from muster.protocol.metrics import merge
from muster.protocol.profiles import AskProfile
from muster.protocol.stacks import Stack
from muster.system.event_loop import Loop
from muster.system.exit_status import ExitWatch
from muster.system.sockets import accept_same_user, listen_unix

_MAX_RANKS = 1 << 20
_CRASHES = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


class _Member:
    """One own rank, while its process is in the group."""

    def __init__(self, number: int, pid: int, snapshots_key: int) -> None:
        self.number = number
        self.pid: int | None = pid
        self.has_started = True
        self.page = ProgressPage(snapshots_key)
        self.exit_watch: ExitWatch | None = None
        self.reported_code: int | None = None
        self.is_exiting = False

    @property
    def progress(self) -> Progress:
        return Progress.of(self.page)

    def refresh_nested_job(self) -> None:
        """Do nothing: an own rank's launches are reported through the command."""


class _Group:
    """The own ranks on this host of one process group. `key` is the port or file of its rendezvous, if known."""

    def __init__(self, number: int, size: int, key: str, hooks: HookServer, monitor: RankMonitor) -> None:
        self.number, self.size, self.key, self.hooks, self.monitor = number, size, key, hooks, monitor
        self.members: dict[int, _Member] = {}
        self.joined: set[int] = set()  # includes the ranks that have left since
        self.progress: dict[int, Progress] = {}  # the latest of each of those


class OwnRanks:
    """Accepts own ranks as they register, sorts them into process groups, and reports how each one ends.

    `starter` is the process that the agent did start: the command, or the only rank of `muster run`.
    """

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        setup: HostSetup,
        starter: Rank,
        memory: MemoryMonitor,
        breakpoints: Breakpoints,
        attempt: int,
    ) -> None:
        self._loop, self._uplink, self._setup = loop, uplink, setup
        self._starter, self._memory, self._attempt = starter, memory, attempt
        self._groups: dict[int, _Group] = {}  # the groups that still have a member, by number
        self._group_count = 0
        self._breakpoints = breakpoints
        self._listener = listen_unix(starter.own_ranks_address)
        loop.on_readable(self._listener.fileno(), self._accept)

    @property
    def pages(self) -> list[ProgressPage]:
        return [member.page for group in self._groups.values() for member in group.members.values()]

    @property
    def links(self) -> list[HookConnection]:
        return [link for group in self._groups.values() for rank in group.members for link in group.hooks.links(rank)]

    @property
    def any_live(self) -> bool:
        return bool(self._groups)

    def request_stacks(self, ask: commands.AskStacks) -> None:
        """Collect the stacks of the process group that `ask` names."""
        if group := self._groups.get(ask.group):
            group.monitor.request_stacks(ask)

    def profile(self, ask: AskProfile) -> None:
        """Profile the process group that `ask` names."""
        if group := self._groups.get(ask.group):
            group.monitor.profiler.begin(ask)

    def on_exit(self, pid: int, status: int) -> None:
        """Handle the exit of a child of the agent. Own ranks that exited before it are reported first."""
        for group in list(self._groups.values()):
            group.hooks.drain()
            for member in sorted(group.members.values(), key=lambda member: member.pid == pid):
                if member.pid == pid:
                    self._on_ended(group, member, status)
                elif member.exit_watch:
                    member.exit_watch.check()

    def close(self) -> None:
        """Stop accepting ranks, and report the remaining ones as stopped."""
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for group in list(self._groups.values()):
            for member in list(group.members.values()):
                self._leave(group, member, events.Exited(member.number, 0, signalled=True))

    def _accept(self) -> None:
        while accepted := accept_same_user(self._listener):
            self._serve(*accepted)

    def _serve(self, connection: socket.socket, pid: int) -> None:
        def on_packet(packet: Any) -> None:
            match packet:
                case (int(rank), int(size), str(key)) if 0 <= rank < size <= _MAX_RANKS and pid:
                    with contextlib.suppress(OSError):  # the process has already exited, or no file descriptor is left
                        connection.send(self._join(pid, rank, size, key).encode())
            reader.close()

        reader = PacketReader(self._loop, connection, on_packet)

    def _join(self, pid: int, rank: int, size: int, key: str) -> str:
        """Add a process to its group, and return the settings for its hook."""
        self.on_exit(0, 0)  # the ranks of an earlier group on the same port may have only just exited
        matching = (
            each for each in self._groups.values() if (each.size, each.key) == (size, key) and rank not in each.joined
        )
        member = _Member(rank, pid, self._setup.snapshots_key)
        group = next(matching, None) or self._create_group(size, key)
        group.members[rank] = member
        group.joined.add(rank)
        group.monitor.add(rank, member)
        member.exit_watch = ExitWatch(self._loop, pid, lambda status: self._on_ended(group, member, status))
        self._uplink.send(events.GroupJoined(group.number, rank, size, is_certain=bool(key)))
        grace = self._setup.job.grace(failed=True)
        return f"{group.hooks.address}:{rank}:{grace}:{self._attempt}:{member.page.path}"

    def _create_group(self, size: int, key: str) -> _Group:
        self._group_count += 1
        number = self._group_count

        def send(event: events.Heartbeat | Stack) -> None:
            if isinstance(event, Stack):
                self._uplink.send(events.NestedStack(event, number))
            else:
                self._copy_progress(group)
                self._uplink.send(events.GroupHeartbeat(number, event))

        hooks = HookServer(
            self._loop, lambda rank, link, report: self._on_report(group, rank, link, report), self._breakpoints.add
        )
        period = heartbeat_period(self._setup.job, size)
        monitor = RankMonitor(
            self._loop, self._uplink, self._setup, [], hooks, self._memory, period, lambda: None, send
        )
        group = self._groups[number] = _Group(number, size, key, hooks, monitor)
        return group

    def _copy_progress(self, group: _Group) -> None:
        """Show the progress of the group's lowest rank, and all ranks' metrics, as those of their starter."""
        group.progress |= {rank: member.progress for rank, member in group.members.items()}
        if by_rank := [progress for _, progress in sorted(group.progress.items())]:
            self._starter.own_progress = by_rank[0]._replace(metrics=merge(each.metrics for each in by_rank))

    def _on_report(self, group: _Group, rank: int, link: HookConnection, report: tuple[Any, ...]) -> None:
        if not (member := group.members.get(rank)):
            return
        match report:
            case _ if link.is_worker:
                group.monitor.on_report(rank, link, report)
            case ("raised", *_):
                raised = group.monitor.read_raised(rank, report)._replace(signalled=self._starter.signalled)
                self._uplink.send(events.GroupRaised(group.number, raised))
            case ("ending", code):
                member.reported_code = code
            case ("left",):
                self._leave(group, member, events.Exited(rank, 0, signalled=True))
            case _:
                member.is_exiting |= report[0] == "exiting"
                group.monitor.on_report(rank, link, report)

    def _on_ended(self, group: _Group, member: _Member, status: int | None) -> None:
        """Report an own rank's exit. If the kernel no longer has its status, use the hook's report or a crash dump."""
        if member.pid:
            group.hooks.drain()
        if not member.pid:
            return
        self._starter.drain()
        crash, crash_signal = _last_crash(self._starter.forwarders[STDERR].tail)
        if status is None:
            status = member.reported_code
        if status is None and crash_signal and not member.is_exiting:
            status = -crash_signal
        exited = events.Exited(
            member.number,
            status or 0,
            signalled=status is None or self._starter.signalled,
            tail=crash if status == -crash_signal else "",
            memory=self._memory.recent_kill() if status else None,
            step=member.page.step,
            metrics=self._uplink.secrets.hide(member.page.metrics),
            is_counted=member.page.is_counted,
        )
        self._leave(group, member, exited)

    def _leave(self, group: _Group, member: _Member, exited: events.Exited) -> None:
        self._copy_progress(group)
        group.monitor.report_losses()
        del group.members[member.number]
        group.monitor.remove(member.number)
        member.pid = None
        member.page.close()
        if member.exit_watch:
            member.exit_watch.close()
        self._uplink.send(events.GroupLeft(group.number, exited))
        if not group.members:
            del self._groups[group.number]
            group.monitor.close()
            group.hooks.close()


def _last_crash(tail: str) -> tuple[str, int]:
    """Return faulthandler's last dump with the lines before it, and its signal. All ranks share this stderr."""
    before, mark, dump = tail.rpartition("Fatal Python error: ")
    number = next((number for words, number in _CRASHES.items() if mark and dump.startswith(words)), 0)
    if not number:
        return "", 0
    return before[-2000:] + mark + re.split(r"Extension modules:|Traceback \(most", dump)[0], number
