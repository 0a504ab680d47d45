"""One attempt on one host: its ranks, from their start until no process of theirs is left."""

import errno
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from muster import formatting
from muster.agent.breakpoints import Breakpoints
from muster.agent.connection import Uplink
from muster.agent.host_setup import HostSetup
from muster.agent.keeper_link import KeeperLink
from muster.agent.monitor.heartbeats import RankMonitor
from muster.agent.monitor.hook_server import HookConnection, HookServer
from muster.agent.monitor.oom import MemoryMonitor
from muster.agent.monitor.usage import UsageSampler
from muster.agent.output.capture import ReadThrottle
from muster.agent.rank_process import Rank
from muster.agent.shutdown import LEFTOVER_GRACE, Shutdown
from muster.agent.snapshots import SnapshotMemory
from muster.agent.tcp_store import TCPStoreServer
from muster.agent.warm_start.warm_parent import WarmParent
from muster.job.model import STDERR
from muster.job.plan import Placement
from muster.job.ranks import heartbeat_period
from muster.protocol import commands, events
from muster.protocol.commands import Terminal
from muster.protocol.debugger import DebuggerInput
from muster.protocol.events import Cleared, Exited, InternalError, Started, Unkillable
from muster.protocol.metrics import NOT_FINITE
from muster.protocol.profiles import AskProfile
from muster.protocol.snapshots import SnapshotsHeld
from muster.rank import ipc
from muster.rank.hook.hint_settings import settings_in_effect
from muster.system import processes, procfs
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.agent.function import FunctionServer
    from muster.agent.monitor.own_ranks import OwnRanks
    from muster.takeover.background import BackgroundWait


class Attempt:
    """Starts this host's ranks, reports their exceptions and exits, and shuts them down.

    `spared` returns the agent's helper processes, which outlive the attempt. `on_cleared` is called when every other
    process has gone, or has proved impossible to kill.
    """

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        keeper: KeeperLink,
        setup: HostSetup,
        place: Placement,
        memory: MemoryMonitor,
        snapshots: SnapshotMemory,
        spared: Callable[[], list[int]],
        on_cleared: Callable[[], object],
    ) -> None:
        self._loop, self._uplink, self._setup, self._memory = loop, uplink, setup, memory
        self._keeper, self._snapshots, self._on_cleared = keeper, snapshots, on_cleared
        shares_stdin = setup.assignment.host.local and place.host_count == 1
        self._breakpoints = breakpoints = Breakpoints(loop, uplink, shares_stdin=shares_stdin)
        self._hooks = HookServer(
            loop, self._on_report, lambda local_rank, *pause: breakpoints.add(place.first_rank + local_rank, *pause)
        )
        folder = setup.folders.make(place.restarts, setup.share.ranks)
        # A user may be typing into a single rank, as in a debugger, and each key must be echoed at once.
        throttle = None if place.world_size == 1 and setup.terminal.streams else ReadThrottle(loop)
        self._ranks = [
            Rank(loop, uplink, setup, place, local_rank, folder, self._hooks.address, throttle)
            for local_rank in range(setup.share.ranks)
        ]
        self._function: FunctionServer | None = None
        if setup.call_path:
            from muster.agent import function

            self._function = function.FunctionServer(loop, uplink, setup.call_path)
            for rank in self._ranks:
                rank.add_arguments(self._function.address, str(rank.number))
        self._parent: WarmParent | None = None
        period = heartbeat_period(setup.job, place.world_size)
        self._monitor = RankMonitor(
            loop, uplink, setup, self._ranks, self._hooks, memory, period, self._warm_parent_pid
        )
        self._usage = UsageSampler(loop, uplink, setup, self._ranks, memory, place.world_size)
        self._spared = spared
        self._background: BackgroundWait | None = None
        self._own_ranks: OwnRanks | None = None
        if self._ranks[0].own_ranks_address:
            from muster.agent.monitor import own_ranks

            self._own_ranks = own_ranks.OwnRanks(
                loop, uplink, setup, self._ranks[0], memory, breakpoints, place.attempt
            )
        self._forking = False
        self._deferred_stops: list[tuple[int | None, float]] = []
        self._shutdown = Shutdown(
            loop, self._ranks, self._monitor, spared, uplink.notify, self._finish, self._on_unkillable
        )
        self._asked_to_save_at: float | None = None
        self._settings: tuple[str, ...] = ()
        job = setup.job
        may_restart = place.restarts < job.max_restarts or setup.assignment.expects_late_hosts
        self.may_be_replaced = place.host_count > 1 and may_restart
        self.stopping = self.cleared = self.is_unkillable = False
        self.left_running = False  # the processes that a task's setup started are left running for the user

    @property
    def is_saving(self) -> bool:
        """Whether a rank that was asked to save through `should_stop` still has time to do so."""
        if self._asked_to_save_at is None:
            return False
        job, waited = self._setup.job, time.monotonic() - self._asked_to_save_at
        progress = [rank.progress for rank in self._ranks if rank.pid and not rank.dying]
        # A nested job does not report when should_stop has returned True in its ranks.
        if any(each.told for each in progress) or self._nested_job_calls_should_stop:
            return waited < job.save_grace
        return any(each.listens or each.trainer_saves for each in progress) and waited < job.grace(failed=False)

    @property
    def _nested_job_calls_should_stop(self) -> bool:
        jobs = (rank.nested_job for rank in self._ranks)
        return any(job and job.live and (job.listens or job.trainer_saves) for job in jobs)

    def adopt_output(self, parent: WarmParent) -> None:
        """Show what libraries print while they are preloaded once, as the output of this host's first rank."""
        self._parent = parent
        for stream, pipe in parent.pipes.items():
            pipe.forward_to(self._ranks[0].forwarders[stream])

    def _warm_parent_pid(self) -> int | None:
        return self._parent.pid if self._parent else None

    def start(self, env: dict[str, str], parent: WarmParent, store: TCPStoreServer | None, *, last: bool) -> None:
        """Fork the ranks from the warm parent, or start them cold.

        `last` means that no later attempt needs the parent.
        """
        parent.close_pipes()
        self._monitor.store = store
        self._keeper.share_output(
            [pipe.reading for rank in self._ranks for pipe in rank.pipes.values() if pipe.reading]
        )
        job = self._setup.job
        flags = {"--cold": not parent.usable, "--no_local_rank": not job.local_rank_flag}
        self._settings = (*settings_in_effect(env), *(flag for flag, is_set in flags.items() if is_set))
        if not parent.usable:
            self._spawn(env, parent.reason)
            return
        store_spec = store.fork_spec() if store and parent.has_torch else None
        forked_store = store if store_spec else None
        specs = [rank.fork_spec(parent.changes(env)) for rank in self._ranks]
        self._forking = True
        parent.fork(
            [store_spec, *specs] if store_spec else specs,
            lambda pids: self._on_forked(pids, env, parent, forked_store, last=last),
        )

    def _on_forked(
        self,
        pids: list[int] | None,
        env: dict[str, str],
        parent: WarmParent,
        store: TCPStoreServer | None,
        *,
        last: bool,
    ) -> None:
        """Record the forked processes, of which `store` is the first. If the fork failed, start the ranks cold."""
        self._forking = False
        if store:
            store.forked(pids.pop(0) if pids else None)
        if pids is None:
            self._spawn(env, parent.reason)
        else:
            for rank, pid in zip(self._ranks, pids, strict=True):
                rank.started(pid)
            self._uplink.send(Started(tuple(pids), parent.libraries, parent.seconds, parent.reason, self._settings))
        if last:
            parent.release()
        for number, grace in self._deferred_stops:
            self.stop(number, grace)

    def _spawn(self, env: dict[str, str], reason: str | None) -> None:
        """Start the ranks cold, as new processes. `reason` says why the warm start was not used."""
        if self.stopping:
            return
        try:
            for rank in self._ranks:
                rank.spawn(env)
        except OSError as error:
            hint = (
                "a script needs a first line such as #!/bin/bash"
                if error.errno in (errno.ENOENT, errno.ENOEXEC)
                else ""
            )
            if hint and self._setup.job.script:
                hint = "a task file needs bash, on each host or in the image"
            self._uplink.send(InternalError(f"cannot start {error.filename}: {error.strerror}", hint))
        else:
            pids = tuple(rank.pid or 0 for rank in self._ranks)
            self._uplink.send(Started(pids, reason=reason, settings=self._settings))

    def resize(self, terminal: Terminal) -> None:
        """Pass a new terminal size on to the ranks."""
        for rank in self._ranks:
            for pipe in rank.pipes.values():
                pipe.resize(terminal)

    def handle_command(
        self, command: commands.AskStacks | commands.HoldShouldStop | commands.StopAtCall | commands.ForwardSignal
    ) -> None:
        """Carry out a command that concerns the running ranks."""
        pages = [rank.page for rank in self._ranks]
        pages += self._own_ranks.pages if self._own_ranks else []
        match command:
            case commands.AskStacks() if command.group:
                if self._own_ranks:
                    self._own_ranks.request_stacks(command)
            case commands.AskStacks() if command.inner:
                if launched := self._ranks[0].launched:
                    launched.ask(command)
            case commands.AskStacks():
                self._monitor.request_stacks(command)
            case commands.HoldShouldStop():
                for page in pages:
                    page.hold()
                time.sleep(0.001)  # a rank's latest count may not yet be visible to this core
                held = events.ShouldStopHeld(
                    calls=max(page.calls for page in pages),
                    trainer_calls=max(page.trainer_calls for page in pages),
                    has_other_trainer=any(page.has_other_trainer for page in pages),
                )
                self._uplink.send(held)
            case commands.StopAtCall(call, trainer_call, trainer_stops):
                for page in pages:
                    if trainer_call:
                        page.save_trainer_at(trainer_call, stops=trainer_stops)
                    page.stop_at(call)
                is_heard = self._nested_job_calls_should_stop or any(page.calls for page in pages)
                if trainer_stops or (call and is_heard):
                    self._asked_to_save_at = time.monotonic()
                    self._spare_until(self._asked_to_save_at + self._setup.job.save_grace)
            case commands.ForwardSignal(number):
                self._forward_signal(number)

    def profile(self, ask: AskProfile) -> None:
        """Profile the ranks that `ask` names: the script's own, a nested job's, or this attempt's."""
        if ask.group and self._own_ranks:
            self._own_ranks.profile(ask)
        elif ask.inner and (launched := self._ranks[0].launched):
            launched.ask(ask)
        elif not ask.group and not ask.inner:
            self._monitor.profiler.begin(ask)

    def debug(self, command: DebuggerInput) -> None:
        """Pass what `muster debug` has sent to a paused rank, which may be a nested job's."""
        if not command.inner:
            self._breakpoints.send(command)
        elif launched := self._ranks[0].launched:
            launched.debug(command)

    def _spare_until(self, deadline: float) -> None:
        """Tell the keeper and the hooks, which end the ranks if the agent dies, to wait until `deadline`."""
        links = [link for local_rank in range(len(self._ranks)) for link in self._hooks.links(local_rank)]
        links = [link for link in links + (self._own_ranks.links if self._own_ranks else []) if not link.is_worker]
        # A wrapper or a command may die of the signal at once, and leave behind the processes that are saving.
        nested_jobs = [rank.nested_job.pid for rank in self._ranks if rank.nested_job and rank.nested_job.live]
        pids = {*(rank.pid for rank in self._ranks if rank.pid), *(link.pid for link in links), *nested_jobs}
        self._keeper.spare(list(pids), deadline)
        for link in links:
            link.send(ipc.DEADLINE + ipc.pack(deadline))

    def _forward_signal(self, number: int) -> None:
        """Send a signal to the ranks that have a handler for it. It would kill the others."""
        table, caught = procfs.ProcessTable(), []
        for local_rank, rank in enumerate(self._ranks):
            if rank.pid:
                link = self._hooks.link(local_rank)
                # A program without the hook has no main process that is known, so consider its whole process group.
                group = [pid for pid in table.below(rank.pid) if table.statuses[pid].group == rank.pid]
                pids = [link.pid] if link else [rank.pid, *group]
                if catchers := [pid for pid in pids if procfs.catches(pid, number)]:
                    processes.send(catchers, number)
                    caught.append(rank.number)
        self._uplink.send(events.SignalForwarded(tuple(caught)))
        name = formatting.signal_name(number)
        self._uplink.notify(
            f"passed {name} on to {formatting.ranks(caught)}"
            if caught
            else f"no rank on this host has a handler for {name}, so it was not passed on"
        )

    def _on_report(self, local_rank: int, link: HookConnection, report: tuple[Any, ...]) -> None:
        """Forward a rank's own exception to the coordinator. Every other report from a hook goes to the monitor."""
        rank = self._ranks[local_rank]
        if not link.is_worker:
            rank.went_on = report[0] == "hello" or (rank.went_on and report[0] != "raised")
        if report[0] != "raised" or link.is_worker:
            self._monitor.on_report(local_rank, link, report)
            if report[0] == "exiting" and link.pid == rank.pid:
                self._shutdown.on_exit_handlers_done(local_rank)
            return
        raised = self._monitor.read_raised(local_rank, report)
        final = link.pid == rank.pid and raised.final
        rank.dying |= final
        self._uplink.send(raised._replace(final=final, signalled=rank.signalled))
        rank.drain()
        rank.forwarders[STDERR].release(fatal=True)

    def on_exit(self, pid: int, status: int, peak: int) -> None:
        """Handle the exit of a child of the agent, which may be a rank. `peak` is its peak resident bytes."""
        if self._own_ranks:
            self._own_ranks.on_exit(pid, status)
        rank = next((rank for rank in self._ranks if rank.pid == pid), None)
        if rank is None:
            return
        self._hooks.drain()
        rank.pid = None
        if (
            self._setup.job.supervision.waits_for_background
            and status == 0
            and not self.stopping
            and self._leftover_processes()
        ):
            self._await_background(rank, peak)
        else:
            self._report_exit(rank, status, peak)

    def _leftover_processes(self) -> list[int]:
        return processes.descendants(self._spared())

    def _await_background(self, command: Rank, peak: int) -> None:
        """Delay the report of a command's exit while it has processes in the background, as after `torchrun ... &`."""
        from muster.takeover.background import BackgroundWait

        def has_own_ranks() -> bool:
            command.refresh_nested_job()  # heartbeats would do this, but they have ended with the command
            return self._own_ranks is not None and self._own_ranks.any_live

        def on_done() -> None:
            self._background = None
            command.signalled = self.stopping
            self._report_exit(command, 0, peak)

        timeout = self._setup.job.grace(failed=False)
        notify = self._uplink.notify
        self._background = BackgroundWait(self._loop, self._leftover_processes, has_own_ranks, timeout, notify, on_done)

    def _report_exit(self, rank: Rank, status: int, peak: int) -> None:
        """Send the coordinator a rank's exit status, with the evidence that may explain it."""
        rank.drain()
        rank.refresh_nested_job()
        if rank.signalled:  # the rank may have printed a traceback, and been stopped before its hook reported it
            rank.forwarders[STDERR].release(fatal=True)
        command, inner = (rank.task.failed_line(status), rank.task.failed_launch()) if rank.task else (None, None)
        if inner and not rank.signalled:
            status = status or inner.exit_code or 1
        own_failure = status != 0 and not (rank.signalled and status < 0)
        activity = self._monitor.activities[self._ranks.index(rank)]
        workers = activity.workers.dead(None) if own_failure else ()
        is_explained = rank.dying and status == 1 and not workers  # a worker's crash dump appears only on stderr
        tail = rank.forwarders[STDERR].tail if own_failure and not is_explained else ""
        memory = self._memory.recent_kill() if status else None
        self._monitor.report_losses()
        progress = rank.progress
        exited = Exited(
            rank=rank.number,
            status=status,
            signalled=rank.signalled,
            tail=tail,
            peak=peak,
            memory=memory,
            command=command,
            inner=inner,
            went_on=rank.went_on,
            old_tail=rank.tail_is_old,
            step=progress.step,
            told=progress.told,
            footprint=self._usage.footprint(rank.number),
            out_of_grace=rank.out_of_grace,
            workers=workers,
            trained_alone=activity.trains_alone,
            metrics=self._uplink.secrets.hide(progress.metrics),
            total=progress.total,
            is_counted=progress.is_counted,
            told_trainer=progress.told_trainer,
        )
        self._uplink.send(exited)

    def stop(self, number: int | None, grace: float) -> None:
        """Shut down with the signal `number`, and kill whatever is left after `grace` seconds.

        Without a signal, the ranks have finished, and the processes that they left may use that time to finish too.
        """
        self.stopping = True
        script = self._setup.job.script
        if self._background:
            self._background.end()
        # The command's background processes have already been waited for.
        if number is None and self._setup.job.supervision.waits_for_background:
            number, grace = signal.SIGTERM, LEFTOVER_GRACE
        if self._forking:  # the ranks are about to exist, and must get the signal too
            self._deferred_stops.append((number, grace))
        elif number is None and script and script.stage == "setup":
            self.left_running = True
            for rank in self._ranks:
                for pipe in rank.pipes.values():
                    pipe.abandon()
            self._finish()
        elif not self.cleared:
            self._hooks.drain()  # so that an exception from before the signal is not blamed on the signal
            self._shutdown.request(number, grace)
            if number:
                self._breakpoints.end_on(number)
            if number and not self.cleared:
                self._spare_until(self._shutdown.deadline)

    def check_shutdown(self) -> None:
        """Advance the shutdown, if one is in progress. Call this after reaping children."""
        if self.stopping and not self._forking and not self.cleared:
            self._shutdown.check()

    def _on_unkillable(self, text: str) -> None:
        self.is_unkillable = True
        for rank in self._ranks:
            rank.drain()
        self._uplink.queue(Unkillable(text))
        self._on_cleared()

    def _finish(self) -> None:
        """Release everything, and tell the coordinator that no process of this attempt is left."""
        self.cleared = True
        self._keeper.share_output([])
        if self._snapshots.is_in_use:
            loss_was_finite = all(rank.progress.metrics.get("loss") not in NOT_FINITE for rank in self._ranks)
            self._uplink.send(SnapshotsHeld(self._snapshots.held(), loss_was_finite))
        self._monitor.close()
        if self._own_ranks:
            self._own_ranks.close()
        self._usage.close()
        self._hooks.close()
        self._breakpoints.close()
        if self._function:
            self._function.close()
        for rank in self._ranks:
            rank.close()
        self._uplink.queue(Cleared())
        self._on_cleared()
