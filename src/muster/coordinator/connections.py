"""The coordinator's streams to all hosts: started through the job's engine, or met in a join, and hung up on."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from muster import formatting
from muster.coordinator.host_connection import HostStream
from muster.coordinator.state.actions import LEADER
from muster.engines import local, wait_notices
from muster.job import plan
from muster.job.model import Host, Job, Join
from muster.protocol import codec, commands, events, handshake
from muster.protocol.channel import Channel
from muster.system import network, open_files, processes
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.coordinator.tenancy import Tenancy


class Fleet:
    def __init__(
        self, loop: Loop, on_message: Callable[[int, codec.Message], object], is_congested: Callable[[], bool]
    ) -> None:
        self.streams: dict[int, HostStream] = {}
        self.followers: list[HostStream] = []
        self._loop, self._on_message, self._is_congested = loop, on_message, is_congested
        self._on_gone: Callable[[], object] | None = None
        self._present = 0  # hosts that are not yet gone
        self._cancels: list[Callable[[], object]] = []

    def start_agents(
        self,
        job: Job,
        terminal: commands.Terminal,
        tenancy: "Tenancy | None",
        announce: Callable[[events.Event], object],
    ) -> None:
        """A later stage gets new agents, which leave alone what a setup left running. Enclosed ones have to stay."""
        remote = []
        for index, (host, seat) in enumerate(zip(job.hosts, plan.seats(job), strict=True)):
            assign = commands.Assign(job._replace(hosts=(host,), notify=None), seat, terminal)
            if earlier := self.streams.get(index):
                if job.is_enclosed:
                    earlier.send(assign)
                    continue
                earlier.hang_up()
            stream = self._add(index, None if host.local else job.host_timeout)
            stream.send(assign)
            if host.local:
                local.start(self._loop, stream, assign)
            else:
                remote.append((host, stream))
        open_files.raise_limit()  # only now, since --keep-warm compares the user's limit with that of the last launch
        if remote:
            engine = self._engine(job, tenancy)
            for host, stream in remote:
                engine(host, stream)
            wait_notices.remind(self._loop, lambda waited: _say_who_is_awaited(job, remote, waited, announce))

    def meet(
        self,
        job: Job,
        join: Join,
        run: str,
        admits: Callable[[], bool],
        on_joined: Callable[[int, events.Joined], object],
        announce: Callable[[events.Event], object],
    ) -> bool:
        """Returns whether this host leads."""
        from muster.engines.rendezvous import Dialer, Lobby, claim_lead

        def on_member(index: int, channel: Channel, joined: events.Joined) -> None:
            if not admits():
                channel.close()
                return
            self.followers.append(stream := self._add(index, job.host_timeout))
            stream.adopt(channel)
            on_joined(index, joined)

        def on_welcome(channel: Channel) -> None:
            self.streams[LEADER].adopt(channel)
            self._on_message(LEADER, handshake.Welcome(""))

        if not (listener := claim_lead(job, join)):
            self._add(LEADER, job.host_timeout)
            self._cancels.append(Dialer(self._loop, job, join, run, on_welcome, announce).cancel)
            return False
        lobby = Lobby(self._loop, listener, job, join, on_member, announce)
        if join.node_rank is not None and not network.is_own_address(job.meeting.address or ""):
            # That may be a forwarded address of ours, or another host that also takes itself for node 0.
            lobby.on_gathered = Dialer(self._loop, job, join, run, Channel.close, announce, lobby.instance).cancel
        return True

    def hang_up(self, grace: float, on_gone: Callable[[], object]) -> None:
        """A host that has not gone once its ranks have had the grace is abandoned."""
        for cancel in self._cancels:
            cancel()
        for stream in self.streams.values():
            stream.hang_up()
        self._loop.after(grace + processes.KILL_WAIT + 1, self._abandon)
        self._on_gone = on_gone
        self._tell_if_gone()

    def _engine(self, job: Job, tenancy: "Tenancy | None") -> Callable[[Host, HostStream], object]:
        if tenancy and job.uses_srun:
            from muster.engines.slurm import Srun

            srun = Srun(self._loop, job)
            tenancy.steps = srun.carriers
            return srun.start
        from muster.engines.ssh import Ssh

        ssh = Ssh(self._loop, job)
        self._cancels.append(ssh.cancel)
        return ssh.start

    def _add(self, index: int, limit: float | None) -> HostStream:
        self.streams[index] = HostStream(
            self._loop, limit, lambda message: self._on_message(index, message), self._go, self._is_congested
        )
        self._present += 1
        return self.streams[index]

    def _go(self) -> None:
        self._present -= 1
        self._tell_if_gone()

    def _abandon(self) -> None:
        for stream in self.streams.values():
            stream.abandon()
        self._present = 0
        self._tell_if_gone()

    def _tell_if_gone(self) -> None:
        if self._present <= 0 and self._on_gone:
            on_gone, self._on_gone = self._on_gone, None
            on_gone()


def _say_who_is_awaited(
    job: Job, remote: list[tuple[Host, HostStream]], waited: str, announce: Callable[[events.Event], object]
) -> bool:
    """Return whether any host is."""
    awaited = [(host.name, stream) for host, stream in remote if stream.is_awaited]
    if names := [name for name, stream in awaited if stream.is_connected]:
        announce(events.Notice(f"still shipping files to {formatting.listing(names)}, after {waited}"))
    if unreached := [(name, stream) for name, stream in awaited if not stream.is_connected]:
        what = "srun has not started its step there" if job.uses_srun else "the ssh login has not finished"
        said = next((stream.last_words for _, stream in unreached if stream.last_words), "")
        text = f"still waiting for {formatting.listing([name for name, _ in unreached])}, after {waited}: {what}"
        announce(events.Notice(text + f"; it last said: {said}" * bool(said)))
    return bool(awaited)
