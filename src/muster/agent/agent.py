"""The agent: the supervisor on each host.

It carries out the coordinator's commands and reports events. The only decision that it makes by itself is to stop its
ranks when it loses the coordinator.
"""

import errno
import signal
import socket
import time
from typing import TYPE_CHECKING

from muster import formatting
from muster.agent import preflight
from muster.agent.attempt import Attempt
from muster.agent.connection import Uplink
from muster.agent.host_setup import HostSetup
from muster.agent.keeper_link import KeeperLink
from muster.agent.monitor import oom
from muster.agent.output.secrets import Secrets
from muster.agent.reachability import AddressProber
from muster.agent.snapshots import SnapshotMemory
from muster.agent.tcp_store import TCPStoreServer
from muster.agent.warm_start.warm_parent import WarmParent
from muster.errors import MusterError
from muster.job.model import FAILURE_GRACE, Job
from muster.job.plan import Placement
from muster.paths import remove_tree
from muster.protocol import codec, commands, events
from muster.protocol.debugger import DebuggerInput
from muster.protocol.profiles import AskProfile
from muster.protocol.snapshots import WriteSnapshot
from muster.system import network, processes
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.agent.function import CallReceiver
    from muster.agent.health.checks import HealthChecks
    from muster.sync.receiver import SyncReceiver

_MAX_PAUSE_SECONDS = 8.0


class Agent:
    """Serves one job on one host, over the stream `reading` and `writing`.

    `keeper` is a socket to the keeper process, and `scratch` a private folder that is removed at the end. With
    `may_stay`, the warm parent outlives `run`. `kept` holds the loop and warm parent that outlived an earlier job.
    """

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
        self._keeper, self._scratch, self._may_stay = KeeperLink(keeper), scratch, may_stay
        self._loop = kept[0] if kept else Loop()
        self.parent = kept[1] if kept else WarmParent(self._loop)
        self._uplink = Uplink(self._loop, reading, writing, self._on_command, self._on_disconnect)
        self._keeper.watch_stream(reading)
        self._memory = oom.MemoryMonitor()
        self._snapshots = SnapshotMemory(self._loop, self._memory)
        self._setup: HostSetup | None = None
        self._health: HealthChecks | None = None
        self._store: TCPStoreServer | None = None
        self._attempt: Attempt | None = None
        self._receiver: CallReceiver | SyncReceiver | None = None
        self._call_path = ""  # of the pickled call of `muster.run`
        self._prober: AddressProber | None = None
        self._is_disconnected = self._has_forked = False
        self._wake_times = [time.monotonic()] * 2  # the last two, because a timer may run before SIGCONT is handled
        self._setup_processes: list[int] = []  # the processes that a task's setup left running

    @property
    def job(self) -> Job | None:
        return self._setup.job if self._setup else None

    def run(self) -> None:
        """Serve the job until the coordinator disconnects, and then kill whatever is left."""
        processes.become_subreaper()
        stops = processes.signals_to_handle(processes.STOP_SIGNALS)
        self._loop.on_signals([signal.SIGCHLD, signal.SIGCONT, *stops], self._on_signal)
        self._loop.on_readable(self._keeper.fd, self._on_keeper_lost)
        self._loop.every(oom.SAMPLE_INTERVAL, self._sample)
        self._loop.run()
        self.parent.cancel()
        self.parent.keep_profile()
        self._snapshots.close()
        if self._store:
            self._store.close()
        if self._attempt and self._attempt.left_running:
            self._keeper.leave_running()
        else:  # only Muster's own helper processes are left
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
                self._receiver.add_chunk(data)
            case commands.Probe(targets) if self._prober:
                self._prober.probe(targets, self._uplink.send)
            case commands.OpenStore() if self._setup:
                if self._store:
                    self._store.close()
                self._store = TCPStoreServer(self._loop, self._uplink, self._setup)
                self._uplink.send(events.StoreOpened(self._store.address, self._store.port))
            case commands.Start(place) if self._setup and not attempt:
                self._start(self._setup, place)
            case commands.Stop(spares_saves=True) if attempt:
                self._stop_unsupervised(attempt, spares_saves=True)
            case commands.Stop(number, grace) if attempt:
                self._stop(attempt, number, grace)
            case commands.Stop():
                self._uplink.queue(events.Cleared())
            case (
                commands.AskStacks() | commands.HoldShouldStop() | commands.StopAtCall() | commands.ForwardSignal()
            ) if attempt:
                attempt.handle_command(command)
            case AskProfile() if attempt and command.is_within_limits:
                attempt.profile(command)
            case DebuggerInput() if attempt:
                attempt.debug(command)
            case commands.CheckHealth(ranks_have_ended) if self._health:
                self._health.answer(ranks_have_ended=ranks_have_ended)
            case WriteSnapshot() if self._setup and not attempt:
                self._snapshots.write(command, self._setup.inherited, self._uplink.send)
            case commands.Resize(terminal) if self._setup:
                self._setup.terminal = terminal
                if attempt:
                    attempt.resize(terminal)

    def _assign(self, assign: commands.Assign) -> None:
        """Accept the job, and first receive its function and its files, if it has any."""
        assignment, job = assign.assignment, assign.assignment.job
        self._keeper.set_limits(job.grace(failed=True), min(job.host_timeout / 2, _MAX_PAUSE_SECONDS))
        if self._setup:  # the next stage of a task
            if self._setup.monitor:
                self._setup.monitor.close()
            self._setup_processes, self._attempt = processes.descendants(), None
        elif not assignment.host.local:
            self._uplink.require_heartbeats(job.host_timeout)
        if job.program.kind == "function":
            from muster.agent.function import CallReceiver

            self._report_step("receiving the function and its arguments")
            self._receiver = CallReceiver(lambda: self._receive_files(assign))
            self._call_path = self._receiver.path
        else:
            self._receive_files(assign)

    def _receive_files(self, assign: commands.Assign) -> None:
        assignment = assign.assignment
        if assignment.shipments:
            from muster.sync.receiver import SyncReceiver

            def on_received(folder: str) -> None:
                self._prepare_host(assign._replace(assignment=assignment.in_folder(folder)))

            self._report_step("receiving the files of --sync")
            self._receiver = SyncReceiver(assignment, self._uplink.send, on_received, self._refuse)
        else:
            self._prepare_host(assign)

    def _refuse(self, error: MusterError) -> None:
        self._uplink.send(preflight.refusal(error))

    def _prepare_host(self, assign: commands.Assign) -> None:
        """Find the job's Python and GPUs, start preloading and preflight, and report what this host has."""
        try:
            setup = self._setup = HostSetup(
                assign, self._scratch, self._snapshots.key, self._uplink.notify, self._report_step
            )
        except MusterError as error:
            self._refuse(error)
            return
        setup.call_path = self._call_path
        self._uplink.secrets = Secrets([setup.inherited.get(name, "") for name in setup.job.secrets])

        env = setup.environment(setup.expected)
        self._report_step("starting the ranks' Python")
        self.parent.prepare(self._uplink, setup, env)
        preflight.check(self._loop, setup, env, self._send_preflight)
        # Querying the GPU driver can be slow, so it is done after preloading has started.
        self._report_step("asking the GPU driver for its devices")
        arrived = events.Arrived(socket.gethostname(), setup.share.ranks, setup.gpus(), network.machine_id())
        self._start_health_checks(setup)
        arrived = arrived._replace(checks_health=self._health is not None)
        if arrived.devices:
            listing, indexes = setup.hardware.listing, map(setup.hardware.index_of, arrived.devices)
            models = tuple("" if index is None else listing.gpus[index].name for index in indexes)
            arrived = arrived._replace(gpu_models=models, driver=listing.driver_version)
        if setup.assignment.sets_up_network:
            pinned, addresses = network.usable_addresses(env, prefer_nccl=bool(arrived.devices))
            self._prober = AddressProber(self._loop, setup.expected.host_index, addresses)
            arrived = arrived._replace(target=self._prober.target, pinned=pinned)
        self._uplink.send(arrived)
        self._report_step("running preflight's checks")
        if env.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1" and setup.job.conventions.torchrun_variables:
            from muster.agent.file_timer import FileTimerServer

            FileTimerServer(self._loop, self._uplink.notify).listen(env["TORCHELASTIC_TIMER_FILE"])

    def _start_health_checks(self, setup: HostSetup) -> None:
        # The jobs that a task or a command launches check the hardware themselves, and can replace a host.
        is_checked = not setup.job.supervision.takes_over_launches
        monitor = setup.watch_hardware(self._loop, self._uplink.send if is_checked else lambda _: None)
        if monitor and is_checked:
            from muster.agent.health.checks import HealthChecks

            self._health = HealthChecks(monitor, self._uplink, is_lenient=setup.job.check == "never")
        elif monitor:
            from muster.agent.health.checks import warn_of_fatal_faults

            # This also starts its samples of the GPUs' load.
            monitor.check(lambda: warn_of_fatal_faults(monitor, self._uplink))

    def _send_preflight(self, checked: events.Checked) -> None:
        if self._health and self._setup:
            waits = self._setup.job.check == "only"  # `muster check` is there to show what the check finds.
            self._health.send_with_preflight(checked, (lambda _: None) if waits else self.parent.when_ready)
        else:
            self._uplink.send(checked)

    def _start(self, setup: HostSetup, place: Placement) -> None:
        """Create the next attempt. Its ranks start once the warm parent is ready."""
        self._uplink.send(events.AttemptBegun(place.attempt))
        self._keeper.watch_stream(None)
        if self._prober:
            self._prober.close()
            self._prober = None
        if setup.monitor:
            setup.monitor.begin_attempt()
        env = setup.environment(place)
        try:
            attempt = Attempt(
                self._loop,
                self._uplink,
                self._keeper,
                setup,
                place,
                self._memory,
                self._snapshots,
                self._helpers,
                self._on_attempt_cleared,
            )
        except OSError as error:
            hint = "start fewer ranks, or raise `ulimit -n`" if error.errno == errno.EMFILE else ""
            self._uplink.send(events.InternalError(f"cannot prepare {setup.share.ranks} ranks: {error}", hint))
            return
        self._attempt = attempt

        job = setup.job
        is_last = place.restarts >= job.max_restarts and not setup.assignment.expects_late_hosts and not self._may_stay
        attempt.adopt_output(self.parent)
        self.parent.when_ready(lambda: self._finish_preloading(setup, attempt, env, is_last=is_last))

    def _finish_preloading(self, setup: HostSetup, attempt: Attempt, env: dict[str, str], *, is_last: bool) -> None:
        """Preload again if the environment has changed, or if an earlier attempt showed what its ranks import."""
        if self._has_forked or not self.parent.is_prepared_for(env):
            self.parent.prepare(self._uplink, setup, env)
            attempt.adopt_output(self.parent)
        self.parent.when_ready(lambda: self._start_ranks(attempt, env, is_last=is_last))

    def _start_ranks(self, attempt: Attempt, env: dict[str, str], *, is_last: bool) -> None:
        if not attempt.stopping:
            self._has_forked = True
            attempt.start(env, self.parent, self._store, last=is_last)

    def _stop(self, attempt: Attempt, number: int | None, grace: float) -> None:
        self.parent.cancel()
        self.parent.close_pipes()  # if no rank has started, the warm parent's output belongs to this attempt
        attempt.stop(number, grace)

    def _report_step(self, step: str) -> None:
        """Tell the coordinator what this host is doing, so that it can name the step if startup hangs."""
        self._uplink.send(events.Preparing(step))

    def _helpers(self) -> list[int]:
        """Return the processes that outlive an attempt, and that its shutdown must spare."""
        return [
            *self.parent.helpers,
            *([self._store.pid] if self._store and self._store.pid else []),
            *([probe.pid] if self._setup and (probe := self._setup.hardware.probe) else []),
            *self._setup_processes,
        ]

    def _sample(self) -> None:
        self._memory.sample()
        self._wake_times = [self._wake_times[-1], time.monotonic()]

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCONT:
            seconds = max(time.monotonic() - self._wake_times[1], self._wake_times[1] - self._wake_times[0])
            if seconds > 2 * oom.SAMPLE_INTERVAL:
                self._uplink.notify(f"Muster's agent was paused for about {formatting.duration(round(seconds - 1))}")
            return
        if number != signal.SIGCHLD:
            self._uplink.send(events.Interrupted(number))
            return
        self.parent.drain()  # the warm parent sends the ranks' pids before it lets any of them run
        for pid, status, peak in processes.reap():
            if self._store and pid == self._store.pid:
                self._store.on_exit(status)
            elif self._attempt:
                self._attempt.on_exit(pid, status, peak)
        if self._attempt:
            self._attempt.check_shutdown()

    def _on_keeper_lost(self) -> None:
        self._loop.on_readable(self._keeper.fd, None)
        text = "Muster's keeper process (muster-keeper), which cleans up after the job, was killed"
        self._uplink.send(events.InternalError(text, is_host_fault=True))

    def _on_disconnect(self) -> None:
        """Stop the ranks and exit, because the coordinator has closed the stream: the job is over, or it has died."""
        self._is_disconnected = True
        self._keeper.watch_stream(None)
        attempt = self._attempt
        if not (self._setup and attempt and not attempt.cleared) or attempt.is_unkillable:
            self._loop.stop()
        elif self._setup.job.container and self._setup.assignment.is_allocated:
            # Slurm's SIGKILL does not reach into a container, and Slurm is about to give the GPUs to the next job.
            grace = min(self._setup.job.grace(failed=True), FAILURE_GRACE)
            if attempt.stopping:
                self._stop(attempt, signal.SIGKILL, 0)
            else:
                self._stop(attempt, signal.SIGTERM, grace)
        else:
            # If this host has only lost its connection, the job may be about to restart without it. Its ranks must then
            # not go on writing a checkpoint.
            self._stop_unsupervised(attempt, spares_saves=not (self._uplink.fell_silent and attempt.may_be_replaced))

    def _stop_unsupervised(self, attempt: Attempt, *, spares_saves: bool) -> None:
        """Stop the attempt without a coordinator.

        With `spares_saves`, wait for a checkpoint that was requested, and let a shutdown that has begun keep its
        timeout.
        """
        assert self._setup
        grace = self._setup.job.grace(failed=True)
        if attempt.cleared:
            return
        if not spares_saves or not (attempt.stopping or attempt.is_saving):
            self._stop(attempt, signal.SIGTERM, grace)
        elif not attempt.stopping:
            self._loop.after(0.05, lambda: self._stop_unsupervised(attempt, spares_saves=True))

    def _on_attempt_cleared(self) -> None:
        if self._is_disconnected:
            self._loop.stop()
