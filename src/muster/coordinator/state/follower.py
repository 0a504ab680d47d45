"""The state machine of a host that has joined a rendezvous and does not lead it.

It passes its agent's events up and the leader's commands down, and takes the leader's verdict for its own. It decides
only when there is no leader, because the leader was never reached or has been lost.
"""

import re
import signal

from muster.coordinator.state.actions import LEADER, Action, Record, Send
from muster.coordinator.state.machine import STOP_MARGIN
from muster.coordinator.state.restarts import NO_HISTORY, RunHistory
from muster.coordinator.state.transitions import FOLLOWER_PHASES, FollowerPhase, State, Trigger
from muster.diagnosis import preflight
from muster.diagnosis.first_cause import Evidence
from muster.job.hostfile import MAX_SLOTS
from muster.job.plan import Placement, Plan
from muster.protocol import codec, commands, events, handshake
from muster.protocol.debugger import DebuggerInput, DebuggerOutput
from muster.protocol.events import Event
from muster.protocol.profiles import AskProfile
from muster.protocol.snapshots import WriteSnapshot
from muster.protocol.verdict import FailedAttempt, Verdict

_AGENT = 0  # The number of the connection to this host's own agent.
_ADDRESS = r"[0-9a-fA-F.:]*"


class Follower:
    """It has the same methods as `StateMachine`, and the loop drives either."""

    admits_hosts = False

    def __init__(self, plan: Plan, run: str, now: float, history: RunHistory = NO_HISTORY) -> None:
        self.deadline: float | None = None
        self.agents_events: list[Event] = []  # So far, in case this host finds that it is the leader after all.
        self._phase = State(FOLLOWER_PHASES)
        self._plan, self._job, self._run, self._began = plan, plan.job, run, now - history.seconds
        self._earlier = {each.attempt: each for each in history.failed_attempts}
        self._evidence = Evidence(plan.job.folder, (events.PlannedHost(plan.master.address or "", 0, 0),))
        self._attempt = history.attempts
        self._may_start = False  # The leader has sent the plan of an attempt that this host has not started yet.
        self._ranks = 0
        self._agent_lost = False
        self._leader_is_first = True
        self._is_restarted = plan.rendezvous is not None and plan.rendezvous.is_restarted
        self._has_token = plan.rendezvous is not None and plan.rendezvous.has_token

    @property
    def phase(self) -> FollowerPhase:
        return self._phase.value

    @property
    def is_done(self) -> bool:
        return self.phase is FollowerPhase.DONE

    def handle(self, host: int | None, message: codec.Message, now: float) -> list[Action]:
        """Take in a message from the leader, from this host's agent, or with None from this process itself."""
        if self.is_done:
            return []
        if host == LEADER:
            return [] if self.phase is FollowerPhase.STOPPING else self._from_leader(message, now)
        if not isinstance(message, Event) or (isinstance(message, DebuggerOutput) and not self._has_token):
            return []
        if isinstance(message, events.Arrived):
            self._ranks = message.ranks
        self._agent_lost |= isinstance(message, events.HostLost)
        if self.phase is FollowerPhase.STOPPING:
            return self._while_stopping(message, now)
        if self._cannot_join(host, message, now):
            return self._stop(now)
        if self.phase is FollowerPhase.CONNECTING and host == _AGENT:
            self.agents_events.append(message)
        actions: list[Action] = [] if isinstance(message, events.Notice) else [Send(LEADER, message)]
        if isinstance(message, events.Checked) and self.phase is FollowerPhase.CONNECTING:
            certain = [finding.text for finding in message.findings if finding.severity != "warning"]
            actions += [Record(events.Notice(f"the job cannot start: {text}")) for text in certain[:1]]
        return actions

    def tick(self, now: float) -> list[Action]:
        """Stop waiting for the agent if the deadline has passed."""
        return self._finish(now) if self.deadline is not None and now >= self.deadline else []

    def _cannot_join(self, host: int | None, event: Event, now: float) -> bool:
        """Return whether the event ends this host's part before it has a leader, and keep it as the cause if so."""
        is_connecting = self.phase is FollowerPhase.CONNECTING
        if host is None and isinstance(event, events.Checked):  # The leader has turned this host away.
            self._evidence.set_cause(preflight.refusal({finding: [] for finding in event.findings}, []))
        elif is_connecting and isinstance(event, events.Interrupted):
            self._evidence.interrupt(event, now)
        elif is_connecting and host != _AGENT and isinstance(event, events.InternalError):
            self._evidence.add(None, event, now)
        else:
            return False
        return True

    def _while_stopping(self, event: Event, now: float) -> list[Action]:
        if isinstance(event, events.Interrupted) and event.signal == signal.SIGINT:
            return [Send(_AGENT, commands.Stop(signal.SIGKILL, 0))]
        return self._finish(now) if isinstance(event, events.Cleared | events.Unkillable | events.HostLost) else []

    def _from_leader(self, message: codec.Message, now: float) -> list[Action]:
        if isinstance(message, commands.Command):
            command = self._checked_command(message)
            return [] if command is None else [Send(_AGENT, command)]
        match message:
            case handshake.Welcome() if self.phase is FollowerPhase.CONNECTING:
                self._phase.fire(Trigger.WELCOMED)
            case events.Planned(attempt, hosts) if attempt > self._attempt and _is_whole(hosts):
                self._attempt, self._may_start, self._leader_is_first = attempt, True, not hosts[0].stream
                if self._is_restarted:  # The leader is then known by its address, and the user needs its name.
                    self._evidence = Evidence(self._job.folder, (events.PlannedHost(hosts[0].name, 0, 0),))
                return [Record(message)]
            case FailedAttempt(attempt):
                self._earlier[attempt] = message
                return [Record(message, is_leaders=True)]
            case _ if isinstance(message, events.Announcement):
                return [Record(message, is_leaders=True)]
            case Verdict() if message.exit_code is not None and 0 <= message.exit_code < 256:
                self._phase.fire(Trigger.FINISH)
                return [Record(message._replace(run=self._run), is_leaders=True)]
            case events.HostLost(text):
                role = "it coordinated the job" + ("" if self._is_restarted else ", which cannot go on without it")
                self._evidence.add(0, events.HostLost(f"{text}; {role}"), now)
                # If this host has only been cut off, the job may be about to restart without it.
                may_restart = self._plan.takes_late_hosts or (self._is_restarted and self._job.max_restarts > 0)
                return self._stop(now, spares_saves=not (message.fell_silent and may_restart))
        return []

    def _checked_command(self, command: commands.Command) -> commands.Command | None:
        """Accept only numbers, addresses, start and stop from the leader: never a program, a file or a variable.

        The exception is a line for a paused rank's debugger, from a leader that has proved that it has MUSTER_TOKEN.
        """
        match command:
            case commands.Start(place) if self._may_start and place.attempt == self._attempt and self._is_sound(place):
                self._may_start = False
                return commands.Start(place._replace(address=self._master_address(place), addresses=()))
            case commands.Stop(number, grace) if number in (None, *signal.valid_signals()) and grace >= 0:
                return command
            case commands.OpenStore() | commands.AskStacks() | commands.HoldShouldStop() | commands.CheckHealth():
                return command
            case commands.ForwardSignal(signal.SIGUSR1) | WriteSnapshot() | AskProfile():
                return command
            case DebuggerInput() if self._has_token:
                return command
            case commands.StopAtCall(call, trainer_call) if 0 <= call < 1 << 62 and 0 <= trainer_call < 1 << 62:
                return command
        return None

    def _master_address(self, place: Placement) -> str:
        """Return the address of the first host. If that is on the leader's machine, this host knows one that works."""
        is_elsewhere = not self._leader_is_first and re.fullmatch(_ADDRESS, place.address)
        is_loopback = place.address.startswith("127.") or place.address == "::1"
        return place.address if is_elsewhere and not is_loopback else self._plan.master.address or ""

    def _is_sound(self, place: Placement) -> bool:
        in_range = 0 <= place.first_rank <= place.world_size - self._ranks < 1 << 24 and 0 <= place.port < 1 << 16
        return in_range and place.restarts >= 0 and bool(re.fullmatch(_ADDRESS, place.own_address))

    def _stop(self, now: float, *, spares_saves: bool = False) -> list[Action]:
        if self._agent_lost:
            return self._finish(now)
        self._phase.fire(Trigger.STOP_RANKS)
        grace = self._job.grace(failed=True)
        self.deadline = now + grace + STOP_MARGIN + (self._job.save_grace if spares_saves else 0)
        return [Send(_AGENT, commands.Stop(signal.SIGTERM, grace, spares_saves))]

    def _finish(self, now: float) -> list[Action]:
        self._phase.fire(Trigger.FINISH)
        self.deadline = None
        verdict = self._evidence.verdict(self._run, max(self._attempt, 1), now - self._began)
        return [Record(verdict._replace(earlier=tuple(self._earlier.values())))]


def _is_whole(hosts: tuple[events.PlannedHost, ...]) -> bool:
    return bool(hosts) and hosts[0].first_rank == 0 and all(0 < host.ranks <= MAX_SLOTS for host in hosts)
