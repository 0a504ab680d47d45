"""The coordinator's connections to all hosts, whether an engine started their agents or they joined a rendezvous."""

from collections.abc import Callable

from muster import formatting
from muster.coordinator.host_connection import HostConnection
from muster.coordinator.scheduler_hooks import SchedulerHooks
from muster.coordinator.state.actions import LEADER
from muster.engines import Engine, local, wait_notices
from muster.job.plan import Host, Plan, Rendezvous
from muster.protocol import codec, commands, events, handshake
from muster.protocol.channel import Channel, file_chunks
from muster.system import network, open_files, processes
from muster.system.event_loop import Loop

Announce = Callable[[events.Event], object]


class Connections:
    """Opens and closes the connections. `on_message` gets each message with the number of its connection."""

    def __init__(
        self, loop: Loop, on_message: Callable[[int, codec.Message], object], is_congested: Callable[[], bool]
    ) -> None:
        self.hosts: dict[int, HostConnection] = {}
        self.followers: list[HostConnection] = []
        self._loop, self._on_message, self._is_congested = loop, on_message, is_congested
        self._on_all_gone: Callable[[], object] | None = None
        self._not_gone = 0
        self._cancels: list[Callable[[], object]] = []

    def start_agents(self, plan: Plan, terminal: commands.Terminal, hooks: SchedulerHooks, announce: Announce) -> None:
        """Give each host its assignment. A later stage gets new agents, which leave alone what `setup` left running."""
        remote = []
        for index, assignment in enumerate(plan.assignments()):
            assign = commands.Assign(assignment, terminal)
            if earlier := self.hosts.get(index):
                if plan.reuses_agents:
                    earlier.send(assign)
                    continue
                earlier.hang_up()
            connection = self._add(index, None if assignment.host.local else plan.job.host_timeout)
            connection.send(assign)
            if plan.function:
                connection.send_chunks(file_chunks(plan.function.call))
            if assignment.host.local:
                local.start(self._loop, connection, assign)
            else:
                remote.append((assignment.host, connection))
        open_files.raise_limit()  # This comes last, because --keep-warm compares the user's limit between launches.
        if remote:
            engine = hooks.engine(self._loop, plan) or self._ssh(plan)
            self._cancels.append(engine.cancel)
            for host, connection in remote:
                engine.start(host, connection)
            wait_notices.remind(self._loop, lambda waited: _say_who_is_awaited(engine, remote, waited, announce))

    def join_rendezvous(
        self,
        plan: Plan,
        rendezvous: Rendezvous,
        run: str,
        admits: Callable[[], bool],
        on_joined: Callable[[int, events.Joined], object],
        announce: Announce,
        on_leading_after_all: Callable[[], object],
    ) -> bool:
        """Serve the rendezvous or connect to it, and return whether this host leads.

        A host that follows may yet lead, if the leader's name gets its address late and turns out to be this host's.
        """
        from muster.engines.rendezvous import RendezvousClient, RendezvousServer, listen_if_leader

        if rendezvous.gathers_output:  # The leader then has no need to refer the user to this host's run.
            run = ""

        def on_member(index: int, channel: Channel, joined: events.Joined) -> None:
            if not admits():
                channel.close()
                return
            self.followers.append(connection := self._add(index, plan.job.host_timeout))
            connection.adopt(channel)
            on_joined(index, joined)

        def on_welcome(channel: Channel) -> None:
            self.hosts[LEADER].adopt(channel)
            self._on_message(LEADER, handshake.Welcome(""))

        def on_name_found() -> None:
            if rendezvous.node_rank is None and (listener := listen_if_leader(plan, rendezvous)):
                client.cancel()
                self.hosts.pop(LEADER).hang_up()
                RendezvousServer(self._loop, listener, plan, rendezvous, on_member, announce)
                on_leading_after_all()

        if not (listener := listen_if_leader(plan, rendezvous)):
            self._add(LEADER, plan.job.host_timeout)
            client = RendezvousClient(self._loop, plan, rendezvous, run, on_welcome, announce, None, on_name_found)
            self._cancels.append(client.cancel)
            return False
        server = RendezvousServer(self._loop, listener, plan, rendezvous, on_member, announce)
        if rendezvous.node_rank is not None and not network.is_own_address(plan.master.address or ""):
            # That address may be forwarded to this host, or belong to another host that also takes itself for node 0.
            client = RendezvousClient(self._loop, plan, rendezvous, run, Channel.close, announce, server.instance)
            server.on_complete = client.cancel
        return True

    def pass_to_leader(self, output: events.Output) -> None:
        """Send a rank's output on, if this host follows a leader."""
        if leader := self.hosts.get(LEADER):
            leader.send_output(output)

    @property
    def is_leader_behind(self) -> bool:
        """Whether this host's output should wait until the leader has taken what it was sent."""
        return LEADER in self.hosts and self.hosts[LEADER].is_window_full

    def hang_up(self, grace: float, on_all_gone: Callable[[], object]) -> None:
        """Close every connection. A host that has not gone once its ranks have had the grace is abandoned."""
        for cancel in self._cancels:
            cancel()
        for connection in self.hosts.values():
            connection.hang_up()
        self._loop.after(grace + processes.KILL_WAIT + 1, self._abandon)
        self._on_all_gone = on_all_gone
        self._tell_if_all_gone()

    def _ssh(self, plan: Plan) -> Engine:
        from muster.engines.ssh import Ssh

        return Ssh(self._loop, plan.job, plan.ssh_port)

    def _add(self, index: int, timeout: float | None) -> HostConnection:
        self.hosts[index] = HostConnection(
            self._loop, timeout, lambda message: self._on_message(index, message), self._on_gone, self._is_congested
        )
        self._not_gone += 1
        return self.hosts[index]

    def _on_gone(self) -> None:
        self._not_gone -= 1
        self._tell_if_all_gone()

    def _abandon(self) -> None:
        for connection in self.hosts.values():
            connection.abandon()
        self._not_gone = 0
        self._tell_if_all_gone()

    def _tell_if_all_gone(self) -> None:
        if self._not_gone <= 0 and self._on_all_gone:
            on_all_gone, self._on_all_gone = self._on_all_gone, None
            on_all_gone()


def _say_who_is_awaited(
    engine: Engine, remote: list[tuple[Host, HostConnection]], waited: str, announce: Announce
) -> bool:
    """Name the hosts that are not yet connected or are still receiving files, and return whether there are any."""
    awaited = [(host.name, connection) for host, connection in remote if connection.is_awaited]
    if names := [name for name, connection in awaited if connection.is_connected]:
        announce(events.Notice(f"still shipping files to {formatting.listing(names)}, after {waited}"))
    if unreached := {name: connection for name, connection in awaited if not connection.is_connected}:
        text = f"still waiting for {formatting.listing(list(unreached))}, after {waited}: {engine.waiting_for}"
        said = next(filter(None, (connection.stderr_tail for connection in unreached.values())), "")
        announce(events.Notice(f"{text}; it last said: {said}" if said else text))
    return bool(awaited)
