"""On a joined host that does not lead, this takes the place of the machine.

It passes its agent's events up and the leader's commands down, and takes the leader's verdict for its own. It decides
only when there is no leader: never reached, or lost.
"""

import re
import signal
from typing import Literal

from muster.coordinator.state.actions import LEADER, Action, Record, Send
from muster.coordinator.state.machine import STOP_MARGIN
from muster.diagnosis import preflight
from muster.diagnosis.first_cause import Evidence
from muster.job.hostfile import MAX_SLOTS
from muster.job.model import Job
from muster.job.plan import Placement
from muster.protocol import codec, commands, events, handshake
from muster.protocol.events import Event
from muster.protocol.verdict import Verdict


def _is_whole(hosts: tuple[events.PlannedHost, ...]) -> bool:
    return bool(hosts) and hosts[0].first_rank == 0 and all(0 < host.ranks <= MAX_SLOTS for host in hosts)


class Follower:
    def __init__(self, job: Job, run: str, now: float) -> None:
        self.phase: Literal["dialling", "following", "stopping", "done"] = "dialling"
        self.deadline: float | None = None
        self._job, self._run, self._began = job, run, now
        self._evidence = Evidence(job.folder, (events.PlannedHost(job.meeting.address or "", 0, 0),))
        self._attempts = 1
        self._ranks = 0
        self._planned = False
        self._agent_lost = False

    def handle(self, host: int | None, message: codec.Message, now: float) -> list[Action]:
        if self.phase == "done":
            return []
        if host == LEADER:
            return self._from_leader(message, now) if self.phase != "stopping" else []
        if not isinstance(message, Event):
            return []
        if isinstance(message, events.Arrived):
            self._ranks = message.ranks
        self._agent_lost |= isinstance(message, events.HostLost)
        if self.phase == "stopping":
            if isinstance(message, events.Interrupted) and message.signal == signal.SIGINT:
                return [Send(0, commands.Stop(signal.SIGKILL, 0))]
            return (
                self._finish(now) if isinstance(message, events.Cleared | events.Unkillable | events.HostLost) else []
            )
        if host is None and isinstance(message, events.Checked):
            self._evidence.refuse(preflight.refusal({finding: [] for finding in message.findings}, []))
            return self._stop(now)
        if self.phase == "dialling" and isinstance(
            message, events.Interrupted if host == 0 else events.Interrupted | events.InternalError
        ):
            if isinstance(message, events.Interrupted):
                self._evidence.interrupt(message, now)
            else:
                self._evidence.add(None, message, now)
            return self._stop(now)
        actions: list[Action] = [] if isinstance(message, events.Notice) else [Send(LEADER, message)]
        if isinstance(message, events.Checked) and self.phase == "dialling":
            certain = [finding.text for finding in message.findings if finding.severity != "warning"]
            actions += [Record(events.Notice(f"the job cannot start: {text}")) for text in certain[:1]]
        return actions

    def tick(self, now: float) -> list[Action]:
        return self._finish(now) if self.deadline is not None and now >= self.deadline else []

    def _from_leader(self, message: codec.Message, now: float) -> list[Action]:
        """Only numbers, addresses, start and stop are taken from the leader: never a program, a file or a variable."""
        match message:
            case handshake.Welcome():
                self.phase = "following"
            case commands.Start(place) if self._planned and self._is_sound(place):
                address = self._job.meeting.address or ""  # the one by which this host really reached the leader
                return [Send(0, commands.Start(place._replace(address=address, addresses=())))]
            case commands.Stop(number, grace) if number in (None, *signal.valid_signals()) and grace >= 0:
                return [Send(0, message)]
            case commands.AskStacks() | commands.HoldShouldStop() | commands.ForwardSignal(signal.SIGUSR1):
                return [Send(0, message)]
            case commands.StopAtCall(call) if 0 <= call < 1 << 62:
                return [Send(0, message)]
            case events.Planned(attempt, hosts) if attempt > 0 and _is_whole(hosts):
                self._attempts, self._planned = attempt, True
                return [Record(message)]
            case _ if isinstance(message, events.Announcement):
                return [Record(message, is_leaders=True)]
            case Verdict() if message.exit_code is not None and 0 <= message.exit_code < 256:
                self.phase = "done"
                return [Record(message._replace(run=self._run), is_leaders=True)]
            case events.HostLost(text):
                self._evidence.add(
                    0, events.HostLost(f"{text}; it coordinated the job, which cannot go on without it"), now
                )
                # If this host has only been cut off, the job may be about to restart without it.
                return self._stop(now, spares_saves=not (message.fell_silent and self._job.takes_late_hosts))
        return []

    def _is_sound(self, place: Placement) -> bool:
        in_range = 0 <= place.first_rank <= place.world_size - self._ranks < 1 << 24 and 0 <= place.port < 1 << 16
        return in_range and place.restarts >= 0 and bool(re.fullmatch(r"[0-9a-fA-F.:]*", place.own_address))

    def _stop(self, now: float, *, spares_saves: bool = False) -> list[Action]:
        if self._agent_lost:
            return self._finish(now)
        grace = self._job.grace(failed=True)
        self.phase, self.deadline = "stopping", now + grace + STOP_MARGIN + self._job.save_grace * spares_saves
        return [Send(0, commands.Stop(signal.SIGTERM, grace, spares_saves))]

    def _finish(self, now: float) -> list[Action]:
        self.phase, self.deadline = "done", None
        return [Record(self._evidence.verdict(self._run, self._attempts, now - self._began))]
