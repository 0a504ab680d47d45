"""The supervisor on each host. It carries out the coordinator's commands and reports; it decides nothing, except to
end its ranks when it is left alone."""

import errno
import signal
import socket
import time
from typing import TYPE_CHECKING

from muster import formatting
from muster.agent import preflight
from muster.agent.attempt import Attempt
from muster.agent.connection import Uplink
from muster.agent.host_setup import Assignment
from muster.agent.keeper_link import KeeperLink
from muster.agent.monitor import oom
from muster.agent.output.secrets import Secrets
from muster.agent.reachability import Prober
from muster.agent.tcp_store import Store
from muster.agent.warm_start.warm_parent import WarmParent
from muster.errors import MusterError
from muster.job.model import FAILURE_GRACE, Job
from muster.job.plan import Placement
from muster.paths import remove_tree
from muster.protocol import codec, commands, events
from muster.system import network, processes
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.agent.sync_receiver import Receiver

_LONGEST_PAUSE = 8.0


class Agent:
    def __init__(
        self,
        reading: int,
        writing: int,
        keeper: int,
        scratch: str,
        *,
        may_stay: bool = False,
        kept: tuple[Loop, WarmParent] | None = None,
    ) -> None:
        """With `may_stay`, the warm parent outlives `run`. `kept` has one that outlived an earlier job."""
        self._keeper, self._scratch, self._may_stay = KeeperLink(keeper), scratch, may_stay
        self._loop = kept[0] if kept else Loop()
        self.parent = kept[1] if kept else WarmParent(self._loop)
        self._uplink = Uplink(self._loop, reading, writing, self._on_command, self._leave)
        self._keeper.watch_stream(reading)
        self._memory = oom.MemoryWatch()
        self._assignment: Assignment | None = None
        self._store: Store | None = None
        self._attempt: Attempt | None = None
        self._receiver: Receiver | None = None
        self._prober: Prober | None = None
        self._leaving = self._has_forked = False
        self._wakings = [time.monotonic()] * 2  # the last two, since a timer may run before SIGCONT is read
        self._kept: list[int] = []  # what a task's setup left running

    @property
    def job(self) -> Job | None:
        return self._assignment.job if self._assignment else None

    def run(self) -> None:
        processes.become_subreaper()
        stops = processes.heeded(processes.STOP_SIGNALS)
        self._loop.on_signals([signal.SIGCHLD, signal.SIGCONT, *stops], self._on_signal)
        self._loop.on_readable(self._keeper.fd, self._on_keeper_lost)
        self._loop.every(oom.SAMPLE_INTERVAL, self._sample)
        self._loop.run()
        self.parent.cancel()
        self.parent.keep_profile()
        if self._store:
            self._store.close()
        if self._attempt and self._attempt.left_running:
            self._keeper.leave_running()
        else:  # only our own helpers are left
            spared = [self.parent.pid] if self._may_stay and self.parent.pid else []
            processes.send(processes.descendants(spared), signal.SIGKILL)
        for folder in [self._scratch, *(() if self._may_stay else self.parent.temporary_folders)]:
            remove_tree(folder)

    def _on_command(self, command: codec.Message) -> None:
        attempt = self._attempt if self._attempt and not self._attempt.cleared else None
        match command:
            case commands.Assign():
                self._assign(command)
            case commands.FileChunk(data) if self._receiver:
                self._receiver.take(data)
            case commands.Probe(targets) if self._prober:
                self._prober.probe(targets, self._uplink.send)
            case commands.OpenStore() if self._assignment:
                if self._store:
                    self._store.close()
                self._store = Store(self._loop, self._uplink, self._assignment)
                self._uplink.send(events.StoreOpened(self._store.address, self._store.port))
            case commands.Start(place) if self._assignment and not attempt:
                self._start(self._assignment, place)
            case commands.Stop(spares_saves=True) if attempt:
                self._stop_alone(attempt, spares_saves=True)
            case commands.Stop(number, grace) if attempt:
                self._stop(attempt, number, grace)
            case commands.Stop():
                self._uplink.queue(events.Cleared())
            case (
                commands.AskStacks() | commands.HoldShouldStop() | commands.StopAtCall() | commands.ForwardSignal()
            ) if attempt:
                attempt.obey(command)
            case commands.Resize(terminal) if self._assignment:
                self._assignment.terminal = terminal
                if attempt:
                    attempt.resize(terminal)

    def _assign(self, assign: commands.Assign) -> None:
        job = assign.job
        self._keeper.set_limits(job.grace(failed=True), min(job.host_timeout / 2, _LONGEST_PAUSE))
        if self._assignment:  # the next stage of a task
            self._kept, self._attempt = processes.descendants(), None
        elif not job.hosts[0].local:
            self._uplink.hold_lease(job.host_timeout)
        if job.shipments:
            from muster.agent.sync_receiver import Receiver

            def settle_in(folder: str) -> None:
                self._settle_in(assign._replace(job=job._replace(folder=folder)))

            self._step("receiving the shipped files")
            self._receiver = Receiver(job, self._uplink.send, settle_in, self._refuse)
        else:
            self._settle_in(assign)

    def _refuse(self, error: MusterError) -> None:
        self._uplink.send(preflight.refusal(error))

    def _settle_in(self, assign: commands.Assign) -> None:
        try:
            assignment = self._assignment = Assignment(assign, self._scratch, self._uplink.notify, self._step)
        except MusterError as error:
            self._refuse(error)
            return
        self._uplink.secrets = Secrets([assignment.inherited.get(name, "") for name in assign.job.secrets])

        env = assignment.environment(assignment.expected)
        self._step("starting the ranks' Python")
        self.parent.prepare(self._uplink, assignment, env)
        preflight.check(self._loop, assignment, env, self._uplink.send)
        # Asking the GPU driver can be slow, so it comes after the preload is under way.
        self._step("asking the driver which devices there are")
        arrived = events.Arrived(socket.gethostname(), assignment.share.ranks, assignment.gpus(), network.machine())
        if assign.seat.host_count > 1 and not assign.job.join:
            pinned, addresses = network.usable_addresses(env, prefer_nccl=bool(arrived.devices))
            self._prober = Prober(self._loop, assign.seat.host_index, addresses)
            arrived = arrived._replace(target=self._prober.target, pinned=pinned)
        self._uplink.send(arrived)
        self._step("running preflight's checks")
        if env.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1" and assignment.job.has_torchrun_variables:
            from muster.agent.file_timer import serve_file_timers

            serve_file_timers(self._loop, env["TORCHELASTIC_TIMER_FILE"], self._uplink.notify)

    def _start(self, assignment: Assignment, place: Placement) -> None:
        self._keeper.watch_stream(None)
        if self._prober:
            self._prober.close()
            self._prober = None
        env = assignment.environment(place)
        try:
            attempt = Attempt(
                self._loop, self._uplink, self._keeper, assignment, place, self._memory, self._helpers, self._cleared
            )
        except OSError as error:
            hint = "start fewer ranks, or raise `ulimit -n`" if error.errno == errno.EMFILE else ""
            self._uplink.send(events.InternalError(f"cannot prepare {assignment.share.ranks} ranks: {error}", hint))
            return
        self._attempt = attempt

        job = assignment.job
        is_last = place.restarts >= job.max_restarts and not job.takes_late_hosts and not self._may_stay
        parent = self.parent

        def prepare() -> None:
            # After an attempt, there is more to import: what its ranks turned out to need.
            if self._has_forked or not parent.is_prepared_for(env):
                parent.prepare(self._uplink, assignment, env)
                attempt.adopt_output(parent)
            parent.when_settled(start)

        def start() -> None:
            if not attempt.stopping:
                self._has_forked = True
                attempt.start(env, parent, self._store, last=is_last)

        attempt.adopt_output(parent)
        parent.when_settled(prepare)

    def _stop(self, attempt: Attempt, number: int | None, grace: float) -> None:
        self.parent.cancel()
        self.parent.close_taps()  # if no rank has started, what it printed now belongs to this attempt
        attempt.stop(number, grace)

    def _step(self, step: str) -> None:
        self._uplink.send(events.Preparing(step))

    def _helpers(self) -> list[int]:
        return [*self.parent.helpers, *([self._store.pid] if self._store and self._store.pid else []), *self._kept]

    def _sample(self) -> None:
        self._memory.sample()
        self._wakings = [self._wakings[-1], time.monotonic()]

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCONT:
            seconds = max(time.monotonic() - self._wakings[1], self._wakings[1] - self._wakings[0])
            if seconds > 2 * oom.SAMPLE_INTERVAL:
                self._uplink.notify(f"Muster's agent was paused for about {formatting.duration(round(seconds - 1))}")
            return
        if number != signal.SIGCHLD:
            self._uplink.send(events.Interrupted(number))
            return
        self.parent.drain()  # it names the ranks that it forked before it lets any of them run
        for pid, status, peak in processes.reap():
            if self._store and pid == self._store.pid:
                self._store.on_exit(status)
            elif self._attempt:
                self._attempt.on_exit(pid, status, peak)
        if self._attempt:
            self._attempt.review()

    def _on_keeper_lost(self) -> None:
        self._loop.on_readable(self._keeper.fd, None)
        self._uplink.send(events.InternalError("Muster's keeper process was killed"))

    def _leave(self) -> None:
        """The coordinator has hung up, because the job is over or because it has died."""
        self._leaving = True
        self._keeper.watch_stream(None)
        attempt = self._attempt
        if not (self._assignment and attempt and not attempt.cleared) or attempt.is_unkillable:
            self._loop.stop()
        elif self._assignment.job.container and self._assignment.job.allocation:
            # Slurm's SIGKILL does not reach into a container, and it gives the devices to the next job.
            grace = min(self._assignment.job.grace(failed=True), FAILURE_GRACE)
            self._stop(attempt, *((signal.SIGKILL, 0) if attempt.stopping else (signal.SIGTERM, grace)))
        else:
            # If this host has only been cut off, the job may be about to restart without it.
            self._stop_alone(attempt, spares_saves=not (self._uplink.fell_silent and attempt.may_be_replaced))

    def _stop_alone(self, attempt: Attempt, *, spares_saves: bool) -> None:
        """An attempt that is being stopped already keeps the grace that it was given."""
        assert self._assignment
        grace = self._assignment.job.grace(failed=True)
        if attempt.cleared:
            return
        if not spares_saves or not (attempt.stopping or attempt.is_saving):
            self._stop(attempt, signal.SIGTERM, grace)
        elif not attempt.stopping:
            self._loop.after(0.05, lambda: self._stop_alone(attempt, spares_saves=True))

    def _cleared(self) -> None:
        if self._leaving:
            self._loop.stop()
