"""The loop around the state machine: it carries events in, and actions out to agents, the run and the screen."""

import functools
import os
import signal
import socket
import time
from typing import TYPE_CHECKING, NamedTuple

from muster.coordinator.connections import Fleet
from muster.coordinator.metrics import Logbook
from muster.coordinator.recorder import Recorder
from muster.coordinator.screen_queue import Backlog
from muster.coordinator.state.actions import LEADER, Action, Send
from muster.coordinator.state.follower import Follower
from muster.coordinator.state.machine import Machine
from muster.coordinator.state.pauses import Pauses
from muster.coordinator.state.restarts import NO_PAST, Past
from muster.display import messages
from muster.job import plan
from muster.job.environment import TASK_RUN
from muster.job.model import Job, Join
from muster.protocol import codec, commands, control_socket, events
from muster.protocol.channel import Channel
from muster.protocol.stacks import Stack
from muster.protocol.verdict import Cause, Verdict
from muster.runs import layout
from muster.system import network, processes
from muster.system.event_loop import Loop, Timer

if TYPE_CHECKING:
    from muster.coordinator.tenancy import Tenancy
    from muster.takeover.nested_report import Herald

# What the leader of a joined job tells its followers, for their own screens and runs.
_SHARED = events.Planned | events.Announcement | Verdict


class Reopened(NamedTuple):
    run: str
    past: Past


def _is_possible(message: codec.Message) -> bool:
    """These numbers become signals and the job's exit code, where 256 would read as success."""
    match message:
        case events.Exited():
            return -signal.NSIG < message.status < 256 and message.inner is None
        case events.Interrupted():
            return 0 < message.signal < signal.NSIG
        case events.InternalError():
            return 0 < message.status < 256
        case events.ShouldStopHeld():
            return 0 <= message.calls < 1 << 61
    return True


class Coordinator:
    def __init__(self, job: Job, terminal: commands.Terminal, screen: int, reopened: Reopened | None) -> None:
        """`screen` is a socket to whoever started us. The job stops if that closes."""
        self._terminal, self._began = terminal, time.monotonic()
        self._loop = loop = Loop()
        self._is_clean = False
        self._warnings: list[str] = []
        name, self._past = reopened or (job.name or layout.default_name(job.program), NO_PAST)
        self._run = Recorder(loop, name, self._past.attempts if reopened else None, self._warn, self._end_if_done)
        if not self._run.answered_at_first:  # a warm start keeps its records on the same disk
            job = job._replace(warm=False)
        if job.takes_over:
            job = job._replace(env=job.env | {TASK_RUN: self._run.name})
        self._job, *self._later_stages = plan.stages(job)
        self._screen = Channel(loop, screen, screen, self._on_request, self._on_screen_lost)
        self._screen.on_drained = self._on_screen_drained
        self._backlog = Backlog(loop, self._screen, self._run.folder, self._on_screen_drained)
        self._machine: Machine | Follower = self._new_machine()
        self._fleet = Fleet(loop, self._on_message, self._is_congested)
        self._pauses = Pauses(job, self._past, self._began)
        self._askers: list[Channel] = []  # of `muster stacks`
        self._notifying = 0
        self._timer: tuple[float, Timer] | None = None
        self._interruption: events.Interrupted | None = None
        self._tenancy: Tenancy | None = None
        self._logbook = Logbook(self._run, self._warn)
        self._herald: Herald | None = None

    def run(self) -> None:
        """Returns when the job has ended, every host is clean, and the screen has been told all."""
        loop, job = self._loop, self._job
        stops = processes.signals_to_handle([*job.stop_signals, *processes.STOP_SIGNALS])
        loop.on_signals([*stops, signal.SIGCHLD], self._on_signal)
        if job.allocation:
            from muster.coordinator import tenancy

            self._tenancy = tenancy.Tenancy(loop, job, job.allocation, self._past.attempts, self._announce)
            if not job.allocation.run:
                self._run.note_queued(events.Submitted("slurm", job.allocation.id, job.program.target))
        self._fleet.start_agents(self._job, self._terminal, self._tenancy, self._announce)
        name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        where = network.machine_id(), os.getpid(), control_socket.serve(loop, self._on_visitor), name
        opened = events.RunOpened(layout.FORMAT, self._run.name, job.program.target, job.folder, *where)
        self._record(None, opened._replace(task=job.parent.run if job.parent else "", is_command=job.is_command))
        if job.join:
            self._meet(job.join)
        # A task hears from the leader of a joined job. A command runs on one host, and has only this coordinator.
        if job.parent and (job.parent.is_command or isinstance(self._machine, Machine)) and job.check != "only":
            from muster.takeover import nested_report

            self._herald = nested_report.Herald(job.parent.folder, opened)
        loop.run()

    def _new_machine(self) -> Machine:
        return Machine(self._job, self._run.name, self._began, self._past)

    def _is_congested(self) -> bool:
        return self._run.is_catching_up or self._backlog.is_catching_up

    def _begin_next_stage(self) -> None:
        self._job = self._later_stages.pop(0)
        self._begin_again()

    def _begin_again(self) -> None:
        self._machine = self._new_machine()
        self._fleet.start_agents(self._job, self._terminal, self._tenancy, self._announce)
        if self._interruption:  # it came too late for the machine before
            self._act(self._machine.handle(None, self._interruption, time.monotonic()))

    def _conclude(self, verdict: Verdict, *, is_leaders: bool) -> None:
        if not is_leaders and (cause := self._pauses.cause(verdict, self._job.host_timeout)):
            if self._retry_after_pause(cause, verdict.seconds):
                return
            refusal = "Muster cannot start a joined job's hosts" if self._job.join else "no restart was left"
            is_asked = bool(self._job.max_restarts or self._past.attempts) and not self._interruption
            verdict = verdict._replace(cause=cause, no_retry=refusal if is_asked else None)
        self._share(self._tenancy.conclude(verdict) if self._tenancy else verdict, is_leaders)
        self._fleet.hang_up(self._job.grace(failed=True), self._on_hosts_gone)

    def _retry_after_pause(self, cause: Cause, seconds: float) -> bool:
        """The hosts are healthy and their agents have left, so the next attempt begins with new agents."""
        now = time.monotonic()
        if self._job.join or self._interruption or not (retry := self._pauses.retry(cause, seconds, now)):
            return False
        left, self._past = retry
        self._job, self._began = self._job._replace(max_restarts=left), now
        self._share(events.Retrying(cause, left))
        self._share(self._past.setbacks[-1])

        def begin() -> None:
            self._fleet = Fleet(self._loop, self._on_message, self._is_congested)
            self._begin_again()

        self._fleet.hang_up(self._job.grace(failed=True), lambda: self._loop.after(0, begin))
        return True

    def _meet(self, join: Join) -> None:
        def admits() -> bool:
            return self._machine.phase == "gathering" or (self._machine.phase != "done" and self._job.takes_late_hosts)

        if not self._fleet.meet(self._job, join, self._run.name, admits, self._on_event, self._announce):
            self._machine = Follower(self._job, self._run.name, time.monotonic())
            if self._tenancy:
                self._tenancy.leads = False

    def _on_message(self, host: int, message: codec.Message) -> None:
        trusted = host == 0 or not self._job.join
        if isinstance(message, events.HostLost) and (seconds := self._fleet.streams[host].own_pause):
            self._pauses.on_host_left(seconds)
        if host == LEADER:
            self._act(self._machine.handle(host, message, time.monotonic()))
        elif isinstance(message, events.Output) and trusted:
            self._run.write_output(message)
            self._backlog.push(message)
        elif isinstance(message, events.FilesWanted) and trusted:
            self._fleet.streams[host].ship(self._job.shipments, message.files)
        elif not trusted and not _is_possible(message):
            self._fleet.streams[host].hang_up()
            self._on_event(host, events.HostLost(f"it sent an impossible {type(message).__name__} event"))
        elif isinstance(message, events.AgentEvent | events.HostLost):
            self._on_event(host, message)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._loop.reap()
        else:
            self._on_event(None, events.Interrupted(number))

    def _on_visitor(self, request: codec.Message, channel: Channel) -> None:
        if isinstance(request, commands.AskStacks):
            self._askers.append(channel)
            for index, host in self._fleet.streams.items():
                if index != LEADER and host.is_connected:
                    host.send(request._replace(stalled=False))
        else:
            self._on_request(request)

    def _on_request(self, request: codec.Message) -> None:
        if isinstance(request, events.Interrupted):
            self._on_event(None, request)
        elif isinstance(request, commands.Resize):
            for index in range(len(self._job.hosts)):
                self._fleet.streams[index].send(request)

    def _on_screen_lost(self) -> None:
        self._on_event(None, events.Interrupted(signal.SIGKILL, "screen-lost"))
        self._end_if_done()

    def _on_screen_drained(self) -> None:
        self._backlog.pump()
        self._end_if_done()

    def _announce(self, event: events.Event) -> None:
        if not isinstance(event, events.Notice):
            self._on_event(None, event)
        elif self._machine.phase != "done":
            self._share(event)

    def _on_event(self, host: int | None, event: events.Event) -> None:
        if isinstance(event, events.Interrupted):
            self._interruption = event
        if self._machine.phase == "done":
            return
        if isinstance(event, Stack | events.NestedStack):
            self._askers = [channel for channel in self._askers if not channel.closed]
            for channel in self._askers:
                channel.send(event)
        if isinstance(event, events.Heartbeat) and self._tenancy:
            self._tenancy.on_pulse(event)
        if isinstance(event, events.UnrecordedEvent):
            self._observe(host, event)
        else:
            self._record(host, event)
        self._act(self._machine.handle(host, event, time.monotonic()))

    def _act(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                stream = self._fleet.streams[action.host]
                stream.send(action.message)
                if isinstance(action.message, commands.Stop) and not stream.is_connected:  # it has nothing to stop
                    self._loop.after(0, functools.partial(self._on_event, action.host, events.Cleared()))
                elif isinstance(action.message, Verdict):  # the job goes on without this host
                    stream.hang_up()
            elif not isinstance(action.event, Verdict):
                self._share(*action)
            elif self._later_stages and not action.event.cause:
                self._begin_next_stage()
            else:
                self._conclude(action.event, is_leaders=action.is_leaders)
        deadline = self._machine.deadline
        if self._timer and self._timer[0] != deadline:
            self._timer[1].cancel()
            self._timer = None
        if deadline is not None and not self._timer:
            self._timer = deadline, self._loop.after(deadline - time.monotonic(), self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._act(self._machine.tick(time.monotonic()))

    def _share(self, event: events.Event, is_leaders: bool = False) -> None:
        self._record(None, event, is_leaders=is_leaders)
        if isinstance(event, events.Planned):
            event = event._replace(leader=self._run.name)
        if isinstance(event, _SHARED):
            for follower in self._fleet.followers:
                follower.send(event)

    def _observe(self, host: int | None, event: events.Event) -> None:
        self._logbook.add(host, event)
        self._pauses.add(event, time.monotonic())
        if self._herald:
            self._herald.add(event)

    def _record(self, host: int | None, event: events.Event, *, is_leaders: bool = False) -> None:
        if isinstance(event, events.Checked):  # a short secret could be found from its digest
            facts = {name: value for name, value in event.facts.items() if not name.startswith(events.VARIABLE_FACT)}
            event = event._replace(facts=facts)
        entry = events.Entry(time.time(), host, event)
        self._observe(host, event)
        self._run.write(entry)
        if isinstance(event, Verdict) and event.cause and not self._run.is_readable:
            entry = entry._replace(event=event._replace(cause=event.cause._replace(logs=None)))
        if not (is_leaders and self._job.shares_screen):
            self._backlog.push(entry)
        elif isinstance(event, Verdict):  # bare, for the exit code alone
            self._backlog.push(event)
        if self._job.notify and not is_leaders and isinstance(event, events.Stalled | Verdict):
            self._notify(self._job.notify, event)

    def _notify(self, command: str, event: events.Stalled | Verdict) -> None:
        from muster.coordinator import notifier

        if isinstance(event, events.Stalled):
            seconds = time.monotonic() - self._began + self._past.seconds
            event = Verdict(self._run.name, "running", None, self._run.attempts, seconds, messages.stall(event))

        def on_done(failure: str) -> None:
            if failure:
                self._backlog.push(events.Entry(time.time(), None, events.Notice(failure)))
            self._notifying -= 1
            self._end_if_done()

        self._notifying += 1
        notifier.send(self._loop, command, event, on_done, in_slurm=self._tenancy is not None)

    def _warn(self, text: str) -> None:
        """It is said from the loop, since the caller may be in the middle of recording something else."""
        self._warnings.append(text)
        self._loop.after(0, self._say_warning)

    def _say_warning(self) -> None:
        self._record(None, events.Notice(self._warnings.pop(0)))
        self._end_if_done()

    def _on_hosts_gone(self) -> None:
        self._is_clean = True
        self._run.close()
        self._end_if_done()

    def _end_if_done(self) -> None:
        if not self._is_clean or not self._run.is_closed or self._notifying or self._warnings:
            return
        if self._backlog.empty and self._backlog.close():
            self._loop.stop()
