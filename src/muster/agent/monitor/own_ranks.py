"""Watches own ranks: processes that a script, srun or mpirun started, from the moment they join a process group.

The agent did not start them, may not be their ancestor, and cannot separate their output. Each tells the agent its
rank through `rank/takeover/own_ranks.py`, and is from then on sampled and asked for stacks as any other rank is.
"""

import contextlib
import re
import signal
import socket
from typing import Any

from muster.agent.connection import Uplink
from muster.agent.host_setup import Assignment
from muster.agent.monitor.heartbeats import Watcher
from muster.agent.monitor.hook_server import Hooks, Link
from muster.agent.monitor.inbox import Inbox
from muster.agent.monitor.oom import MemoryWatch
from muster.agent.monitor.progress_page import Board
from muster.agent.rank_process import Progress, Rank
from muster.job import plan
from muster.job.model import STDERR
from muster.protocol import commands, events
from muster.protocol.stacks import Stack
from muster.system.event_loop import Loop
from muster.system.exit_status import ExitWatch
from muster.system.unix_sockets import accept_own

_MOST_RANKS = 1 << 20
_CRASHES = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


class _Member:
    """One own rank, while its process is in the group."""

    def __init__(self, number: int, pid: int) -> None:
        self.number = number
        self.pid: int | None = pid
        self.has_started = True
        self.board = Board()
        self.exit_watch: ExitWatch | None = None
        self.reported_code: int | None = None
        self.is_exiting = False

    @property
    def progress(self) -> Progress:
        return Progress.of(self.board)

    def review_inner(self) -> None:
        """Do nothing: an own rank's launches are reported through the command."""


class _Group:
    def __init__(self, number: int, size: int, meeting: str, hooks: Hooks, watcher: Watcher) -> None:
        self.number, self.size, self.meeting, self.hooks, self.watcher = number, size, meeting, hooks, watcher
        self.members: dict[int, _Member] = {}
        self.joined: set[int] = set()  # with those that have left since


class OwnRanks:
    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        assignment: Assignment,
        starter: Rank,
        memory: MemoryWatch,
        attempt: int,
    ) -> None:
        """`starter` is the process that the agent did start: the command, or the only rank of `muster run`."""
        self._loop, self._uplink, self._assignment = loop, uplink, assignment
        self._starter, self._memory, self._attempt = starter, memory, attempt
        self._groups: dict[int, _Group] = {}  # those that have a member
        self._formed = 0
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{starter.own_ranks_address}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        loop.on_readable(self._listener.fileno(), self._accept)

    @property
    def boards(self) -> list[Board]:
        return [member.board for group in self._groups.values() for member in group.members.values()]

    @property
    def links(self) -> list[Link]:
        return [link for group in self._groups.values() for rank in group.members for link in group.hooks.links(rank)]

    @property
    def any_live(self) -> bool:
        return bool(self._groups)

    def look(self, ask: commands.AskStacks) -> None:
        if group := self._groups.get(ask.group):
            group.watcher.look(ask)

    def on_exit(self, pid: int, status: int) -> None:
        """Take the status of a child of the agent. Ranks that ended before it are reported first."""
        for group in list(self._groups.values()):
            group.hooks.drain()
            for member in sorted(group.members.values(), key=lambda member: member.pid == pid):
                if member.pid == pid:
                    self._on_ended(group, member, status)
                elif member.exit_watch:
                    member.exit_watch.check()

    def close(self) -> None:
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for group in list(self._groups.values()):
            for member in list(group.members.values()):
                self._leave(group, member, events.Exited(member.number, 0, signalled=True))

    def _accept(self) -> None:
        while accepted := accept_own(self._listener):
            self._serve(*accepted)

    def _serve(self, connection: socket.socket, pid: int) -> None:
        def on_packet(packet: Any) -> None:
            match packet:
                case (int(rank), int(size), str(meeting)) if 0 <= rank < size <= _MOST_RANKS and pid:
                    with contextlib.suppress(OSError):  # it has gone already, or no descriptor is left
                        connection.send(self._join(pid, rank, size, meeting).encode())
            inbox.close()

        inbox = Inbox(self._loop, connection, on_packet)

    def _join(self, pid: int, rank: int, size: int, meeting: str) -> str:
        """Add a process to its group, and return the settings for its hook."""
        self.on_exit(0, 0)  # the ranks of an earlier group at the same place may have ended just now
        fitting = (
            each
            for each in self._groups.values()
            if (each.size, each.meeting) == (size, meeting) and rank not in each.joined
        )
        member = _Member(rank, pid)
        group = next(fitting, None) or self._form(size, meeting)
        group.members[rank] = member
        group.joined.add(rank)
        group.watcher.add(rank, member)
        member.exit_watch = ExitWatch(self._loop, pid, lambda status: self._on_ended(group, member, status))
        self._uplink.send(events.GroupJoined(group.number, rank, size, is_certain=bool(meeting)))
        grace = self._assignment.job.grace(failed=True)
        return f"{group.hooks.address}:{rank}:{grace}:{self._attempt}:{member.board.path}"

    def _form(self, size: int, meeting: str) -> _Group:
        self._formed += 1
        number = self._formed

        def send(event: events.Heartbeat | Stack) -> None:
            if isinstance(event, Stack):
                self._uplink.send(events.NestedStack(event, number))
            else:
                self._note_progress(group)
                self._uplink.send(events.GroupHeartbeat(number, event))

        hooks = Hooks(self._loop, lambda rank, link, report: self._on_report(group, rank, link, report))
        period = plan.pulse_period(self._assignment.job, size)
        watcher = Watcher(
            self._loop, self._uplink, self._assignment, [], hooks, self._memory, period, lambda: None, send
        )
        group = self._groups[number] = _Group(number, size, meeting, hooks, watcher)
        return group

    def _note_progress(self, group: _Group) -> None:
        if group.members:
            self._starter.own_progress = group.members[min(group.members)].progress

    def _on_report(self, group: _Group, rank: int, link: Link, report: tuple[Any, ...]) -> None:
        if not (member := group.members.get(rank)):
            return
        match report:
            case _ if link.is_worker:
                group.watcher.on_report(rank, link, report)
            case ("raised", *_):
                raised = group.watcher.read_raised(rank, report)._replace(signalled=self._starter.signalled)
                self._uplink.send(events.GroupRaised(group.number, raised))
            case ("ending", code):
                member.reported_code = code
            case ("left",):
                self._leave(group, member, events.Exited(rank, 0, signalled=True))
            case _:
                member.is_exiting |= report[0] == "exiting"
                group.watcher.on_report(rank, link, report)

    def _on_ended(self, group: _Group, member: _Member, status: int | None) -> None:
        if member.pid:
            group.hooks.drain()
        if not member.pid:
            return
        self._starter.drain()
        crash, crash_signal = _last_crash(self._starter.sinks[STDERR].tail)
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
            step=member.board.step,
        )
        self._leave(group, member, exited)

    def _leave(self, group: _Group, member: _Member, exited: events.Exited) -> None:
        self._note_progress(group)
        del group.members[member.number]
        group.watcher.remove(member.number)
        member.pid = None
        member.board.close()
        if member.exit_watch:
            member.exit_watch.close()
        self._uplink.send(events.GroupLeft(group.number, exited))
        if not group.members:
            del self._groups[group.number]
            group.watcher.close()
            group.hooks.close()


def _last_crash(tail: str) -> tuple[str, int]:
    """Return faulthandler's last dump with the lines before it, and its signal. All ranks share this stderr."""
    before, mark, dump = tail.rpartition("Fatal Python error: ")
    number = next((number for words, number in _CRASHES.items() if mark and dump.startswith(words)), 0)
    if not number:
        return "", 0
    return before[-2000:] + mark + re.split(r"Extension modules:|Traceback \(most", dump)[0], number
