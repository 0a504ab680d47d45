"""One start of this host's ranks."""

import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from muster import formatting
from muster.agent.connection import Uplink
from muster.agent.host_setup import Assignment
from muster.agent.keeper_link import KeeperLink
from muster.agent.monitor.heartbeats import Watcher
from muster.agent.monitor.hook_server import Hooks, Link
from muster.agent.monitor.oom import MemoryWatch
from muster.agent.monitor.usage import Gauges
from muster.agent.output.capture import Pace
from muster.agent.rank_process import Rank
from muster.agent.shutdown import LEFTOVER_GRACE, Shutdown
from muster.agent.tcp_store import Store
from muster.agent.warm_start.warm_parent import WarmParent
from muster.job import plan
from muster.job.model import STDERR
from muster.job.plan import Placement
from muster.protocol import commands, events
from muster.protocol.commands import Terminal
from muster.protocol.events import Cleared, Exited, InternalError, Started, Unkillable
from muster.rank import ipc
from muster.rank.hook.hint_settings import settings_in_effect
from muster.system import processes, procfs
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.agent.monitor.own_ranks import OwnRanks
    from muster.takeover.background import BackgroundWait


class Attempt:
    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        keeper: KeeperLink,
        assignment: Assignment,
        place: Placement,
        memory: MemoryWatch,
        spared: Callable[[], list[int]],
        on_cleared: Callable[[], object],
    ) -> None:
        self._loop, self._uplink, self._assignment, self._memory = loop, uplink, assignment, memory
        self._keeper, self._on_cleared = keeper, on_cleared
        self._hooks = Hooks(loop, self._on_report)
        folder = assignment.folders.make(place.restarts, assignment.share.ranks)
        # Someone may be typing at a lone rank, and wants each key echoed.
        pace = None if place.world_size == 1 and assignment.terminal.streams else Pace(loop)
        self._ranks = [
            Rank(loop, uplink, assignment, place, local_rank, folder, self._hooks.address, pace)
            for local_rank in range(assignment.share.ranks)
        ]
        self._parent: WarmParent | None = None
        period = plan.pulse_period(assignment.job, place.world_size)
        self._watcher = Watcher(loop, uplink, assignment, self._ranks, self._hooks, memory, period, self._preloader)
        self._gauges = Gauges(loop, uplink, assignment, self._ranks, memory, place.world_size)
        self._spared = spared
        self._background: BackgroundWait | None = None
        self._own_ranks: OwnRanks | None = None
        if self._ranks[0].own_ranks_address:
            from muster.agent.monitor import own_ranks

            self._own_ranks = own_ranks.OwnRanks(loop, uplink, assignment, self._ranks[0], memory, place.attempt)
        self._forking = False
        self._deferred: list[tuple[int | None, float]] = []
        self._shutdown = Shutdown(
            loop, self._ranks, self._watcher, spared, uplink.notify, self._finish, self._on_unkillable
        )
        self._asked_to_save_at: float | None = None
        self._settings: tuple[str, ...] = ()
        job = assignment.job
        self.may_be_replaced = place.host_count > 1 and (place.restarts < job.max_restarts or job.takes_late_hosts)
        self.stopping = self.cleared = self.is_unkillable = False
        self.left_running = False  # what a task's setup started is the user's to keep

    @property
    def is_saving(self) -> bool:
        """Whether a rank that was asked to save through `should_stop` still has time to do so."""
        if self._asked_to_save_at is None:
            return False
        job, waited = self._assignment.job, time.monotonic() - self._asked_to_save_at
        progress = [rank.progress for rank in self._ranks if rank.pid and not rank.dying]
        # A job that a command launched does not say when its ranks were told.
        if any(each.told for each in progress) or self._launch_listens:
            return waited < job.save_grace
        return any(each.listens for each in progress) and waited < job.grace(failed=False)

    @property
    def _launch_listens(self) -> bool:
        return any(rank.inner and rank.inner.live and rank.inner.listens for rank in self._ranks)

    def adopt_output(self, parent: WarmParent) -> None:
        """What libraries print as they are preloaded is shown once, as the first rank's."""
        self._parent = parent
        for stream, tap in parent.taps.items():
            tap.pour_into(self._ranks[0].sinks[stream])

    def _preloader(self) -> int | None:
        return self._parent.pid if self._parent else None

    def start(self, env: dict[str, str], parent: WarmParent, store: Store | None, *, last: bool) -> None:
        """`last` says that no later attempt will need the warm parent."""
        parent.close_taps()
        self._watcher.store = store
        self._keeper.share_output([tap.reading for rank in self._ranks for tap in rank.taps.values() if tap.reading])
        job = self._assignment.job
        flags = {"--cold": not parent.usable, "--no_local_rank": not job.local_rank_argument}
        self._settings = (*settings_in_effect(env), *(flag for flag, is_set in flags.items() if is_set))
        if not parent.usable:
            self._spawn(env, parent.reason)
            return
        store_spec = store.fork_spec() if store and parent.has_torch else None

        def on_forked(pids: list[int] | None) -> None:
            self._forking = False
            if store and store_spec:
                store.forked(pids.pop(0) if pids else None)
            if pids is None:
                self._spawn(env, parent.reason)
            else:
                for rank, pid in zip(self._ranks, pids, strict=True):
                    rank.started(pid)
                self._uplink.send(Started(tuple(pids), parent.libraries, parent.seconds, parent.reason, self._settings))
            if last:
                parent.release()
            for stop in self._deferred:
                self.stop(*stop)

        self._forking = True
        specs = [rank.fork_spec(parent.changes(env)) for rank in self._ranks]
        parent.fork([store_spec, *specs] if store_spec else specs, on_forked)

    def _spawn(self, env: dict[str, str], reason: str | None) -> None:
        if self.stopping:
            return
        try:
            for rank in self._ranks:
                rank.spawn(env)
        except OSError as error:
            hint = "a script needs a first line such as #!/bin/bash" if error.errno in (2, 8) else ""
            if hint and self._assignment.job.script:
                hint = "a task file needs bash, on each host or in the image"
            self._uplink.send(InternalError(f"cannot start {error.filename}: {error.strerror}", hint))
        else:
            pids = tuple(rank.pid or 0 for rank in self._ranks)
            self._uplink.send(Started(pids, reason=reason, settings=self._settings))

    def resize(self, terminal: Terminal) -> None:
        for rank in self._ranks:
            for tap in rank.taps.values():
                tap.resize(terminal)

    def obey(
        self, command: commands.AskStacks | commands.HoldShouldStop | commands.StopAtCall | commands.ForwardSignal
    ) -> None:
        boards = [rank.board for rank in self._ranks]
        boards += self._own_ranks.boards if self._own_ranks else []
        match command:
            case commands.AskStacks() if command.group:
                if self._own_ranks:
                    self._own_ranks.look(command)
            case commands.AskStacks() if command.inner:
                if launched := self._ranks[0].launched:
                    launched.ask(command)
            case commands.AskStacks():
                self._watcher.look(command)
            case commands.HoldShouldStop():
                for board in boards:
                    board.hold()
                time.sleep(0.001)  # a rank's count may still be on its way from its core to memory
                self._uplink.send(events.ShouldStopHeld(max(board.calls for board in boards)))
            case commands.StopAtCall(call):
                for board in boards:
                    board.stop_at(call)
                if call and (self._launch_listens or any(board.calls for board in boards)):
                    self._asked_to_save_at = time.monotonic()
                    self._spare_until(self._asked_to_save_at + self._assignment.job.save_grace)
            case commands.ForwardSignal(number):
                self._warn(number)

    def _spare_until(self, deadline: float) -> None:
        """Tell those who would end the ranks if this process were killed."""
        links = [link for local_rank in range(len(self._ranks)) for link in self._hooks.links(local_rank)]
        links = [link for link in links + (self._own_ranks.links if self._own_ranks else []) if not link.is_worker]
        # A wrapper or a command may die of the signal at once, and leave the processes that save behind.
        launches = [rank.inner.pid for rank in self._ranks if rank.inner and rank.inner.live]
        pids = {*(rank.pid for rank in self._ranks if rank.pid), *(link.pid for link in links), *launches}
        self._keeper.spare(list(pids), deadline)
        for link in links:
            link.tell(ipc.DEADLINE + ipc.pack(deadline))

    def _warn(self, number: int) -> None:
        table, caught = procfs.Table(), []
        for local_rank, rank in enumerate(self._ranks):
            if rank.pid:
                link = self._hooks.link(local_rank)
                # Of another kind of program, any process that a signal to its group would have reached.
                group = [pid for pid in table.below(rank.pid) if table.statuses[pid].group == rank.pid]
                pids = [link.pid] if link else [rank.pid, *group]
                if catchers := [pid for pid in pids if procfs.catches(pid, number)]:
                    processes.send(catchers, number)
                    caught.append(rank.number)
        self._uplink.send(events.SignalForwarded(tuple(caught)))
        name = formatting.signal_name(number)
        self._uplink.notify(
            f"passed {name} on to {formatting.ranks(caught)}" if caught else f"no rank here catches {name}"
        )

    def _on_report(self, local_rank: int, link: Link, report: tuple[Any, ...]) -> None:
        rank = self._ranks[local_rank]
        if not link.is_worker:
            rank.went_on = report[0] == "hello" or (rank.went_on and report[0] != "raised")
        if report[0] != "raised" or link.is_worker:
            self._watcher.on_report(local_rank, link, report)
            return
        raised = self._watcher.read_raised(local_rank, report)
        final = link.pid == rank.pid and raised.final
        rank.dying |= final
        self._uplink.send(raised._replace(final=final, signalled=rank.signalled))
        rank.drain()
        rank.sinks[STDERR].release(fatal=True)

    def on_exit(self, pid: int, status: int, peak: int) -> None:
        if self._own_ranks:
            self._own_ranks.on_exit(pid, status)
        rank = next((rank for rank in self._ranks if rank.pid == pid), None)
        if rank is None:
            return
        self._hooks.drain()
        rank.pid = None
        if self._assignment.job.is_command and status == 0 and not self.stopping and self._left_running():
            self._await_background(rank, peak)
        else:
            self._report_exit(rank, status, peak)

    def _left_running(self) -> list[int]:
        return processes.descendants(self._spared())

    def _await_background(self, command: Rank, peak: int) -> None:
        from muster.takeover.background import BackgroundWait

        def has_own_ranks() -> bool:
            command.review_inner()  # the command has no pulse any more, which would do this
            return self._own_ranks is not None and self._own_ranks.any_live

        def on_done() -> None:
            self._background = None
            command.signalled = self.stopping
            self._report_exit(command, 0, peak)

        patience = self._assignment.job.grace(failed=False)
        notify = self._uplink.notify
        self._background = BackgroundWait(self._loop, self._left_running, has_own_ranks, patience, notify, on_done)

    def _report_exit(self, rank: Rank, status: int, peak: int) -> None:
        rank.drain()
        rank.review_inner()
        if rank.signalled:  # it may have printed an exception, and been stopped before it could report that
            rank.sinks[STDERR].release(fatal=True)
        command, inner = (rank.task.failed_line(status), rank.task.failed_launch()) if rank.task else (None, None)
        if inner and not rank.signalled:
            status = status or inner.exit_code or 1
        own_failure = status != 0 and not (rank.signalled and status < 0)
        track = self._watcher.tracks[self._ranks.index(rank)]
        workers = track.workers.dead(None) if own_failure else ()
        is_explained = rank.dying and status == 1 and not workers  # a worker's crash dump is only on standard error
        tail = rank.sinks[STDERR].tail if own_failure and not is_explained else ""
        memory = self._memory.recent_kill() if status else None
        exited = Exited(rank.number, status, rank.signalled, tail, peak, memory, command, inner)
        exited = exited._replace(went_on=rank.went_on, old_tail=rank.tail_is_old, told=rank.progress.told)
        exited = exited._replace(out_of_grace=rank.out_of_grace, workers=workers, trained_alone=track.trains_alone)
        step, footprint = rank.progress.step, self._gauges.footprint(rank.number)
        self._uplink.send(exited._replace(step=step, footprint=footprint))

    def stop(self, number: int | None, grace: float) -> None:
        self.stopping = True
        script = self._assignment.job.script
        if self._background:
            self._background.end()
        if number is None and self._assignment.job.is_command:  # what it left running has had its time already
            number, grace = signal.SIGTERM, LEFTOVER_GRACE
        if self._forking:  # the ranks are about to exist, and must get the signal too
            self._deferred.append((number, grace))
        elif number is None and script and script.stage == "setup":
            self.left_running = True
            for rank in self._ranks:
                for tap in rank.taps.values():
                    tap.abandon()
            self._finish()
        elif not self.cleared:
            self._hooks.drain()  # what a rank has already reported came before the signal
            self._shutdown.ask(number, grace)
            if number and not self.cleared:
                self._spare_until(self._shutdown.deadline)

    def review(self) -> None:
        if self.stopping and not self._forking and not self.cleared:
            self._shutdown.review()

    def _on_unkillable(self, text: str) -> None:
        self.is_unkillable = True
        for rank in self._ranks:
            rank.drain()
        self._uplink.queue(Unkillable(text))
        self._on_cleared()

    def _finish(self) -> None:
        self.cleared = True
        self._keeper.share_output([])
        self._watcher.close()
        if self._own_ranks:
            self._own_ranks.close()
        self._gauges.close()
        self._hooks.close()
        for rank in self._ranks:
            rank.close()
        self._uplink.queue(Cleared())
        self._on_cleared()
