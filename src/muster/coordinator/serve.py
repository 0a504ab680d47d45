"""The loop around the state machine: it carries events in, and actions out to agents, the run and the screen."""

import os
import resource
import signal
import time

from muster.agent import events, processes, wire
from muster.agent.loop import Loop, Timer
from muster.coordinator.backlog import Backlog
from muster.coordinator.hosts import HostStream
from muster.coordinator.machine import Action, Machine, Send
from muster.engines import Link, local
from muster.job.model import Job
from muster.runs import endpoint, layout
from muster.runs.writer import RunWriter


def coordinate(job: Job, terminal: events.Terminal, screen: int) -> None:
    """Run the job to its end. `screen` is a socket to whoever started us; the job stops if that closes."""
    links = [local.start()]
    # Raised only now, since ranks on this machine are to inherit the user's limit.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    Coordinator(job, terminal, screen, links).run()


class Coordinator:
    def __init__(self, job: Job, terminal: events.Terminal, screen: int, links: list[Link]) -> None:
        self._job = job
        self._loop = loop = Loop()
        self._hosts = [self._connect(index, link) for index, link in enumerate(links)]
        for index, host in enumerate(self._hosts):
            host.send(events.Assign(job, index, terminal))
        self._run = RunWriter.create(job.name or layout.default_name(job.program), self._warn)
        self._screen = wire.Channel(loop, screen, screen, self._on_request, self._on_screen_lost)
        self._screen.on_drained = self._on_screen_drained
        self._backlog = Backlog(self._screen, self._run)
        self._machine = Machine(job, self._run.name, time.monotonic(), self._run.attempts)
        self._timer: tuple[float, Timer] | None = None
        self._hosts_overdue = False

    def run(self) -> None:
        loop, job = self._loop, self._job
        stops = {*job.stop_signals, *processes.STOP_SIGNALS}
        stops -= {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        loop.on_signals(stops, lambda number: self._on_event(None, events.Interrupted(number)))
        loop.every(layout.HEARTBEAT, self._run.beat)
        address = endpoint.serve(loop, self._on_request)
        program = job.program.target
        machine = endpoint.machine()
        self._record(
            None, events.Opened(layout.FORMAT, self._run.name, program, job.folder, machine, os.getpid(), address)
        )
        loop.run()

    def _connect(self, index: int, link: Link) -> HostStream:
        return HostStream(self._loop, link, lambda message: self._on_message(index, message), self._end_if_done)

    def _on_message(self, host: int, message: events.Message) -> None:
        if isinstance(message, events.Output):
            self._run.write_output(message)
            self._backlog.push(message)
        elif isinstance(message, events.AgentEvent | events.Lost):
            self._on_event(host, message)

    def _on_request(self, request: events.Message) -> None:
        if isinstance(request, events.Interrupted):
            self._on_event(None, request)
        elif isinstance(request, events.Resize):
            for host in self._hosts:
                host.send(request)

    def _on_screen_lost(self) -> None:
        self._on_event(None, events.Interrupted(signal.SIGKILL, "screen-lost"))
        self._end_if_done()

    def _on_screen_drained(self) -> None:
        self._backlog.pump()
        self._end_if_done()

    def _on_event(self, host: int | None, event: events.Event) -> None:
        if self._machine.phase == "done":
            return
        if not isinstance(event, events.Stack):  # asked for every second, for as long as one rank outlives another
            self._record(host, event)
        self._act(self._machine.handle(host, event, time.monotonic()))

    def _act(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                self._hosts[action.host].send(action.command)
            else:
                self._record(None, action.event)
                if isinstance(action.event, events.Verdict):
                    self._wind_up()
        deadline = self._machine.deadline
        if self._timer and self._timer[0] != deadline:
            self._timer[1].cancel()
            self._timer = None
        if deadline is not None and not self._timer:
            self._timer = deadline, self._loop.after(deadline - time.monotonic(), self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._act(self._machine.tick(time.monotonic()))

    def _record(self, host: int | None, event: events.Event) -> None:
        entry = events.Entry(time.time(), host, event)
        self._run.write(entry)
        self._backlog.push(entry)

    def _warn(self, text: str) -> None:
        self._loop.after(0, lambda: self._on_event(None, events.Notice(text)))

    def _wind_up(self) -> None:
        for host in self._hosts:
            host.hang_up()
        self._loop.after(self._job.grace(failed=True) + processes.KILL_WAIT + 1, self._give_up_on_hosts)
        self._end_if_done()

    def _give_up_on_hosts(self) -> None:
        self._hosts_overdue = True
        self._end_if_done()

    def _end_if_done(self) -> None:
        """The screen exits when we do, so by then every host is to be clean."""
        if self._machine.phase == "done" and self._backlog.empty:  # noqa: SIM102
            if self._hosts_overdue or all(host.gone for host in self._hosts):
                self._loop.stop()
