"""The loop around the state machine. It carries events in, and actions out to the agents, the run and the screen."""

import functools
import os
import signal
import time
from typing import TYPE_CHECKING

from muster.coordinator.connections import Connections
from muster.coordinator.debugger import DebuggerRelay
from muster.coordinator.metrics import MetricsRecorder
from muster.coordinator.provenance_process import ProvenanceProcess
from muster.coordinator.recorder import Recorder
from muster.coordinator.scheduler_hooks import Reopened, SchedulerHooks
from muster.coordinator.screen_queue import ScreenQueue
from muster.coordinator.state.actions import LEADER, Action, Send
from muster.coordinator.state.follower import Follower
from muster.coordinator.state.machine import StateMachine
from muster.coordinator.state.pauses import CoordinatorPauses
from muster.coordinator.state.restarts import NO_HISTORY
from muster.diagnosis.verdict import Outcome, revised, stall_cause, still_running
from muster.job.environment import TASK_RUN
from muster.job.model import OUTCOME, Job
from muster.job.plan import Plan
from muster.protocol import codec, commands, control_socket, events
from muster.protocol.channel import Channel, frame
from muster.protocol.debugger import DebuggerInput
from muster.protocol.profiles import AskProfile, ProfileAnswer
from muster.protocol.stacks import Stack
from muster.protocol.verdict import Cause, FailedAttempt, Verdict
from muster.runs import layout
from muster.system import network, processes
from muster.system.event_loop import Loop, Timer

if TYPE_CHECKING:
    from muster.takeover.nested_report import NestedJobReporter

# The leader of a rendezvous passes these on to its followers, for their own screens and runs.
_SHARED = events.Planned | events.Announcement | FailedAttempt | Verdict


class Coordinator:
    """The coordinator's process. The job stops if `screen`, the socket to the process that started it, closes."""

    def __init__(
        self, plan: Plan, hooks: SchedulerHooks, reopened: Reopened | None, terminal: commands.Terminal, screen: int
    ) -> None:
        self._hooks, self._terminal, self._began = hooks, terminal, time.monotonic()
        self._loop = loop = Loop()
        self._hosts_are_gone = False
        self._warnings: list[str] = []
        self._history = reopened.history if reopened else NO_HISTORY
        self._attempt, self._world_size = self._history.attempts + 1, 0
        name = reopened.run if reopened else plan.job.name or layout.default_name(plan.job.program)
        self._run = Recorder(loop, name, self._history.attempts if reopened else None, self._warn, self._end_if_done)
        job = self._fitted_to_run(plan.job, reopened)
        self._plan, *self._later_stages = plan.with_job(job).stages()
        self._screen = Channel(loop, screen, screen, self._on_request, self._on_screen_lost)
        self._screen.on_drained = self._on_screen_drained
        self._screen_queue = ScreenQueue(loop, self._screen, self._run.folder, self._on_screen_drained)
        self._machine: StateMachine | Follower = self._new_machine()
        self._connections = Connections(loop, self._on_message, self._is_congested)
        self._pauses = CoordinatorPauses(job, self._history, self._began)
        self._metrics = MetricsRecorder(self._run, self._warn)
        self._provenance = ProvenanceProcess(loop, self._end_if_done)
        self._is_reopened = reopened is not None
        self._reporter: NestedJobReporter | None = None
        self._stack_readers: list[Channel] = []  # These are connections from `muster stacks`.
        self._profile_readers: dict[int, Channel] = {}  # Those from `muster profile`, by the request's number.
        self._debugger = DebuggerRelay(
            loop,
            self._plan,
            self._run.name,
            lambda host, line: self._connections.hosts[host].send(line),
            self._announce,
        )
        self._notify_commands_running = 0
        self._timer: tuple[float, Timer] | None = None
        self._interruption: events.Interrupted | None = None

    def run(self) -> None:
        """Run the job. Return when it has ended, every host is clean, and the screen has been told everything."""
        loop, plan, job = self._loop, self._plan, self._plan.job
        stops = processes.signals_to_handle([*job.stop_signals, *processes.STOP_SIGNALS])
        loop.on_signals([*stops, signal.SIGCHLD], self._on_signal)
        if submitted := self._hooks.submission(plan):
            self._run.note_submitted(submitted)
        self._connections.start_agents(plan, self._terminal, self._hooks, self._announce)
        opened = events.RunOpened(
            layout.FORMAT,
            self._run.name,
            job.program.target,
            job.folder,
            machine=network.machine_id(),
            pid=os.getpid(),
            endpoint=control_socket.serve(loop, self._on_control_request),
            node=self._hooks.host_name(),
            task=job.parent.run if job.parent else "",
            is_command=job.supervision.defers_to_launches,
        )
        self._record(None, opened)
        self._hooks.on_run_opened(self._run.folder)
        leads = plan.rendezvous is None or self._connections.join_rendezvous(
            plan,
            plan.rendezvous,
            self._run.name,
            lambda: self._machine.admits_hosts,
            self._on_event,
            self._announce,
            self._lead_after_all,
        )
        if leads:
            self._lead()
        else:
            self._machine = Follower(plan, self._run.name, self._began, self._history)
        # A task hears from the leader of a rendezvous. A command runs on one host, and has only this coordinator.
        if job.parent and (job.parent.is_command or leads) and job.check != "only":
            from muster.takeover import nested_report

            self._reporter = nested_report.NestedJobReporter(job.parent.folder, opened)
        loop.run()

    def _lead(self) -> None:
        plan = self._plan
        self._hooks.lead(self._loop, plan, self._announce)
        if plan.invocation and self._run.answered_at_first and not self._history.attempts:
            self._provenance.start(self._run.folder, plan.invocation, plan.job, was_submitted=self._is_reopened)

    def _lead_after_all(self) -> None:
        assert isinstance(self._machine, Follower)
        earlier, self._machine = self._machine.agents_events, self._new_machine()
        self._lead()
        for event in earlier:
            self._act(self._machine.handle(0, event, time.monotonic()))

    def _fitted_to_run(self, job: Job, reopened: Reopened | None) -> Job:
        if reopened:
            job = job._replace(max_restarts=reopened.restarts_left)
        if not self._run.answered_at_first:  # A warm start keeps its records on the same disk, which is stalled.
            job = job._replace(warm=False)
        if job.supervision.takes_over_launches:
            job = job._replace(env=job.env | {TASK_RUN: self._run.name})
        return job

    def _new_machine(self) -> StateMachine:
        return StateMachine(self._plan, self._run.name, self._began, self._history)

    def _is_congested(self) -> bool:
        return self._run.is_catching_up or self._screen_queue.is_catching_up or self._connections.is_leader_behind

    # Events come in

    def _on_message(self, host: int, message: codec.Message) -> None:
        connection = self._connections.hosts[host]
        is_own_agent = 0 <= host < len(self._plan.hosts)  # Any other connection was accepted from the network.
        if isinstance(message, events.HostLost) and connection.own_pause:
            self._pauses.on_host_left(connection.own_pause)
        gathers_output = self._plan.rendezvous is not None and self._plan.rendezvous.gathers_output
        if host == LEADER:
            self._act(self._machine.handle(host, message, time.monotonic()))
        elif isinstance(message, events.Output) and message.stream == OUTCOME:
            if is_own_agent and self._plan.function:  # It is a pickle, which goes to the caller and nowhere else.
                with open(self._plan.function.outcomes, "ab", closefd=False) as outcomes:
                    outcomes.write(frame(message))
        elif isinstance(message, events.Output) and (
            is_own_agent or (gathers_output and message.rank < self._world_size)
        ):
            self._run.write_output(message)
            self._screen_queue.push(message)
            if gathers_output:
                self._connections.pass_to_leader(message)
        elif isinstance(message, events.FilesWanted) and is_own_agent:
            connection.ship(self._plan.shipments, message.files)
        elif not is_own_agent and not _is_possible(message):
            connection.hang_up()
            self._on_event(host, events.HostLost(f"it sent an impossible {type(message).__name__} event"))
        elif isinstance(message, events.AgentEvent | events.HostLost):
            self._on_event(host, message)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._loop.reap()
        else:
            self._on_event(None, events.Interrupted(number))

    def _on_control_request(self, request: codec.Message, channel: Channel) -> None:
        if isinstance(request, commands.AskStacks):
            self._stack_readers.append(channel)
            self._ask_hosts(request._replace(stalled=False))
        elif isinstance(request, DebuggerInput):
            self._debugger.on_request(request, channel)
        elif isinstance(request, AskProfile):
            self._profile_readers = {key: each for key, each in self._profile_readers.items() if not each.closed}
            self._profile_readers[request.number] = channel
            self._ask_hosts(request)
        else:
            self._on_request(request)

    def _ask_hosts(self, request: commands.Command) -> None:
        for index, connection in self._connections.hosts.items():
            if index != LEADER and connection.is_connected:
                connection.send(request)

    def _on_request(self, request: codec.Message) -> None:
        if isinstance(request, events.Interrupted):
            self._on_event(None, request)
        elif isinstance(request, commands.Resize):
            for index in range(len(self._plan.hosts)):
                self._connections.hosts[index].send(request)

    def _on_screen_lost(self) -> None:
        self._on_event(None, events.Interrupted(signal.SIGKILL, "screen-lost"))
        self._end_if_done()

    def _on_screen_drained(self) -> None:
        self._screen_queue.pump()
        self._end_if_done()

    def _announce(self, event: events.Event) -> None:
        """Take in an event from an engine, the rendezvous or the scheduler."""
        if not isinstance(event, events.Notice):
            self._on_event(None, event)
        elif not self._machine.is_done:
            self._share(event)

    def _on_event(self, host: int | None, event: events.Event) -> None:
        if isinstance(event, events.Interrupted):
            self._interruption = event
        if self._machine.is_done or (isinstance(event, events.Imported) and not self._plan.invocation):
            return
        if isinstance(event, Stack | events.NestedStack):
            self._stack_readers = [channel for channel in self._stack_readers if not channel.closed]
            for channel in self._stack_readers:
                channel.send(event)
        if isinstance(event, ProfileAnswer) and event.number in self._profile_readers:
            self._profile_readers[event.number].send(event)
            return
        if isinstance(event, events.Heartbeat):
            self._hooks.on_heartbeat(event)
        if isinstance(event, events.UnrecordedEvent):
            self._observe(host, event)
        else:
            self._record(host, event)
        self._act(self._machine.handle(host, event, time.monotonic()))

    def _tick(self) -> None:
        self._timer = None
        self._act(self._machine.tick(time.monotonic()))

    # Actions go out

    def _act(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                self._send(action)
            elif not isinstance(action.event, Verdict):
                self._share(action.event, is_leaders=action.is_leaders)
            elif self._later_stages and not action.event.cause:
                self._plan = self._later_stages.pop(0)
                self._start_with_new_machine()
            else:
                self._conclude(action.event, is_leaders=action.is_leaders)
        deadline = self._machine.deadline
        if self._timer and self._timer[0] != deadline:
            self._timer[1].cancel()
            self._timer = None
        if deadline is not None and not self._timer:
            self._timer = deadline, self._loop.after(deadline - time.monotonic(), self._tick)

    def _send(self, action: Send) -> None:
        connection = self._connections.hosts[action.host]
        connection.send(action.message)
        if isinstance(action.message, commands.Stop) and not connection.is_connected:  # It has nothing to stop.
            self._loop.after(0, functools.partial(self._on_event, action.host, events.Cleared()))
        elif isinstance(action.message, Verdict):  # The job goes on without this host.
            connection.hang_up()

    def _share(self, event: events.Event, *, is_leaders: bool = False) -> None:
        """Record an event of the whole job, and pass it on to any followers."""
        self._record(None, event, is_leaders=is_leaders)
        if isinstance(event, events.Planned):
            event = event._replace(leader=self._run.name)
        if isinstance(event, _SHARED):
            for follower in self._connections.followers:
                follower.send(event)

    def _observe(self, host: int | None, event: events.Event) -> None:
        self._metrics.add(host, event)
        self._debugger.add(host, event)
        self._pauses.add(event, time.monotonic())
        if self._reporter:
            self._reporter.add(event, self._metrics.latest)

    def _record(self, host: int | None, event: events.Event, *, is_leaders: bool = False) -> None:
        if isinstance(event, events.Checked):  # A short secret could be recovered from its digest.
            facts = {name: value for name, value in event.facts.items() if not name.startswith(events.ENV_VAR_FACT)}
            event = event._replace(facts=facts)
        if isinstance(event, events.Planned):
            self._attempt = max(self._attempt, event.attempt)
            self._world_size = sum(each.ranks for each in event.hosts)
            if self._plan.function:  # Only the last attempt's outcomes count.
                os.ftruncate(self._plan.function.outcomes, 0)
        entry = events.Entry(time.time(), host, event, self._attempt)
        self._observe(host, event)
        self._run.write(entry)
        if isinstance(event, Verdict) and event.cause and not self._run.is_readable:
            entry = entry._replace(event=event._replace(cause=event.cause._replace(logs=None)))
        if not (is_leaders and self._plan.shares_screen):
            self._screen_queue.push(entry)
        elif isinstance(event, Verdict):  # Without its entry, a verdict sets the exit code and is not shown.
            self._screen_queue.push(event)
        if self._plan.job.notify and not is_leaders and isinstance(event, events.Stalled | Verdict):
            self._notify(self._plan.job.notify, event)

    def _notify(self, command: str, event: events.Stalled | Verdict) -> None:
        from muster.coordinator.notify import notify_in_background

        if isinstance(event, events.Stalled):
            seconds = time.monotonic() - self._began + self._history.seconds
            event = still_running(self._run.name, self._run.attempts, seconds, stall=stall_cause(event))

        def on_done(failure: str) -> None:
            if failure:
                self._screen_queue.push(events.Entry(time.time(), None, events.Notice(failure)))
            self._notify_commands_running -= 1
            self._end_if_done()

        self._notify_commands_running += 1
        notify_in_background(self._loop, command, event, on_done, ignore_sigterm=self._hooks.signals_every_process)

    def _warn(self, text: str) -> None:
        """Record a notice on the loop's next turn, because the caller may be in the middle of recording an event."""
        self._warnings.append(text)
        self._loop.after(0, self._say_warning)

    def _say_warning(self) -> None:
        self._record(None, events.Notice(self._warnings.pop(0)))
        self._end_if_done()

    # The end of a stage, and of the job

    def _start_with_new_machine(self) -> None:
        self._machine = self._new_machine()
        self._connections.start_agents(self._plan, self._terminal, self._hooks, self._announce)
        if self._interruption:  # It came too late for the previous machine.
            self._act(self._machine.handle(None, self._interruption, time.monotonic()))

    def _conclude(self, verdict: Verdict, *, is_leaders: bool) -> None:
        job = self._plan.job
        if not is_leaders and (cause := self._pauses.true_cause(verdict, job.host_timeout)):
            can_start_hosts = self._plan.rendezvous is None
            if can_start_hosts and not self._interruption and self._retry_after_pause(cause, verdict.seconds):
                return
            refusal = "no restart was left" if can_start_hosts else "Muster cannot start the hosts of a rendezvous"
            wants_restarts = bool(job.max_restarts or self._history.attempts) and not self._interruption
            verdict = revised(verdict, Outcome(cause, verdict.exit_code))
            verdict = verdict._replace(no_retry=refusal if wants_restarts else None)
        self._share(self._hooks.conclude(verdict), is_leaders=is_leaders)
        self._connections.hang_up(job.grace(failed=True), self._on_hosts_gone)

    def _retry_after_pause(self, cause: Cause, seconds: float) -> bool:
        """Start again with new agents if a restart is left, since the hosts are healthy and only their agents left."""
        now, job = time.monotonic(), self._plan.job
        if not (retry := self._pauses.retry(cause, seconds, now)):
            return False
        left, self._history = retry
        self._plan, self._began = self._plan.with_job(job._replace(max_restarts=left)), now
        self._share(events.Retrying(cause, left))
        self._share(self._history.failed_attempts[-1])

        def start() -> None:
            self._connections = Connections(self._loop, self._on_message, self._is_congested)
            self._start_with_new_machine()

        self._connections.hang_up(job.grace(failed=True), lambda: self._loop.after(0, start))
        return True

    def _on_hosts_gone(self) -> None:
        self._hosts_are_gone = True
        self._run.close()
        self._provenance.finish()
        self._end_if_done()

    def _end_if_done(self) -> None:
        if not self._hosts_are_gone or not self._run.is_closed or self._notify_commands_running or self._warnings:
            return
        if not self._provenance.is_running and self._screen_queue.empty and self._screen_queue.close():
            self._loop.stop()


def _is_possible(message: codec.Message) -> bool:
    """Check the numbers from another host that become signals or the job's exit code, where 256 would mean success."""
    match message:
        case events.Exited():
            return -signal.NSIG < message.status < 256 and message.inner is None
        case events.Interrupted():
            return 0 < message.signal < signal.NSIG
        case events.InternalError():
            return 0 < message.status < 256
        case events.ShouldStopHeld():
            return 0 <= message.calls < 1 << 61 and 0 <= message.trainer_calls < 1 << 61
    return True
