"""The supervisor on each host. It carries out the coordinator's commands and reports; it decides nothing, except to
end its ranks when it is left alone."""

import contextlib
import os
import signal
import socket
from collections.abc import Sequence

from muster.agent import events, memory, processes
from muster.agent.assignment import Assignment
from muster.agent.attempt import Attempt
from muster.agent.events import Finding
from muster.agent.files import remove_tree
from muster.agent.loop import Loop
from muster.agent.store import Store
from muster.agent.uplink import Uplink
from muster.agent.warm import WarmParent
from muster.errors import MusterError, UsageError
from muster.job.plan import Placement


class Agent:
    def __init__(self, reading: int, writing: int, keeper: int, scratch: str) -> None:
        self._keeper, self._scratch = keeper, scratch
        self._loop = Loop()
        self._uplink = Uplink(self._loop, reading, writing, self._on_command, self._leave)
        self._memory = memory.MemoryWatch()
        self._assignment: Assignment | None = None
        self._parent: WarmParent | None = None
        self._store: Store | None = None
        self._attempt: Attempt | None = None
        self._leaving = False

    def run(self) -> None:
        processes.become_subreaper()
        # An ignored SIGHUP stays ignored, for the ranks to inherit: that is how nohup works.
        stops = [n for n in processes.STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        self._loop.on_signals([signal.SIGCHLD, *stops], self._on_signal)
        self._loop.on_readable(self._keeper, self._on_keeper_lost)
        self._loop.every(memory.SAMPLE_INTERVAL, self._memory.sample)
        self._loop.run()
        if self._store:
            self._store.close()
        processes.send(processes.descendants(), signal.SIGKILL)  # only our own helpers are left
        remove_tree(self._scratch)

    def _on_command(self, command: events.Message) -> None:
        attempt = self._attempt if self._attempt and not self._attempt.cleared else None
        match command:
            case events.Assign():
                self._assign(command)
            case events.OpenStore() if self._assignment:
                if self._store:
                    self._store.close()
                self._store = Store(self._loop, self._uplink, self._assignment)
                self._uplink.send(events.StoreOpened(self._store.address, self._store.port))
            case events.Start(place) if self._assignment and not attempt:
                self._start(self._assignment, place)
            case events.Stop(number, grace) if attempt:
                self._stop(attempt, number, grace)
            case events.Stop():
                self._uplink.queue(events.Cleared())
            case events.AskStacks() if attempt:
                attempt.ask_for_stacks()
            case events.Resize(terminal) if self._assignment:
                self._assignment.terminal = terminal
                if attempt:
                    attempt.resize(terminal)

    def _assign(self, assign: events.Assign) -> None:
        with contextlib.suppress(OSError):
            os.write(self._keeper, str(assign.job.grace(failed=True)).encode())
        try:
            assignment = self._assignment = Assignment(assign, self._scratch, self._uplink.notify)
        except MusterError as error:
            wrong = isinstance(error, UsageError)
            finding = Finding("wrong" if wrong else "fatal", error.message, error.hint, error.evidence)
            self._uplink.send(events.Checked((finding,)))
            return

        def on_findings(findings: Sequence[Finding] | None) -> None:
            found = assignment.unparsed_findings() if findings is None else findings
            self._uplink.send(events.Checked((*assignment.findings(), *found)))

        env = assignment.environment(assignment.expected)
        self._parent = WarmParent(self._loop, self._uplink, assignment, env, on_findings)
        # Asking the GPU driver can be slow, so it comes after the preload is under way.
        self._uplink.send(events.Arrived(socket.gethostname(), assignment.share.ranks, assignment.gpus()))
        if env.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1" and assignment.job.serves_store:
            from muster.agent.timers import serve_file_timers

            serve_file_timers(self._loop, env["TORCHELASTIC_TIMER_FILE"], self._uplink.notify)

    def _start(self, assignment: Assignment, place: Placement) -> None:
        env = assignment.environment(place)
        try:
            attempt = Attempt(self._loop, self._uplink, assignment, place, self._memory, self._helpers, self._cleared)
        except OSError as error:
            text = f"cannot open pipes for {assignment.share.ranks} ranks: {error.strerror}"
            self._uplink.send(events.Broke(text, "start fewer ranks, or raise `ulimit -n`"))
            return
        self._attempt = attempt

        def start_from(parent: WarmParent) -> None:
            if attempt.stopping:
                return
            if parent.usable and not parent.suits(env):
                parent.kill()
                use(WarmParent(self._loop, self._uplink, assignment, env, lambda _: None))
            else:
                attempt.start(env, parent, self._store, last=place.restarts >= assignment.job.max_restarts)

        def use(parent: WarmParent) -> None:
            self._parent = parent
            attempt.adopt_output(parent)
            parent.when_settled(lambda: start_from(parent))

        assert self._parent
        use(self._parent)

    def _stop(self, attempt: Attempt, number: int | None, grace: float) -> None:
        if self._parent and self._parent.taps:  # no rank has started, and its output now belongs to this attempt
            self._parent.kill()
        attempt.stop(number, grace)

    def _helpers(self) -> list[int]:
        return [helper.pid for helper in (self._parent, self._store) if helper and helper.pid]

    def _on_signal(self, number: int) -> None:
        if number != signal.SIGCHLD:
            self._uplink.send(events.Interrupted(number))
            return
        if self._parent:
            self._parent.drain()  # it names the ranks that it forked before it lets any of them run
        for pid, status, peak in processes.reap():
            if self._store and pid == self._store.pid:
                self._store.on_exit(status)
            elif self._attempt:
                self._attempt.on_exit(pid, status, peak)
        if self._attempt:
            self._attempt.review()

    def _on_keeper_lost(self) -> None:
        self._loop.on_readable(self._keeper, None)
        self._uplink.send(events.Broke("Muster's keeper process was killed"))

    def _leave(self) -> None:
        """The coordinator has hung up, because the job is over or because it has died."""
        self._leaving = True
        if self._assignment and self._attempt and not self._attempt.cleared:
            if not self._attempt.stopping:
                self._stop(self._attempt, signal.SIGTERM, self._assignment.job.grace(failed=True))
        else:
            self._loop.stop()

    def _cleared(self) -> None:
        if self._leaving:
            self._loop.stop()
