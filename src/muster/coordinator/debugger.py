"""The coordinator's part in `muster debug`: it says how to reach a paused rank, and connects the command to it."""

from collections.abc import Callable

from muster import formatting
from muster.job.environment import TOKEN
from muster.job.plan import Plan
from muster.protocol import events
from muster.protocol.channel import Channel
from muster.protocol.debugger import DebuggerInput, DebuggerOutput, Paused, Resumed, describe_pauses
from muster.system.event_loop import Loop

_NOTICE_WAIT = 0.2  # Ranks that reach one breakpoint together get one notice.


class DebuggerRelay:
    """Carries text between the clients on the control endpoint and the agents.

    `send` sends a command to one host, and `announce` shows a notice. A line for pdb is code, so it goes to a host that
    joined a rendezvous only if MUSTER_TOKEN has proved who that host and this one are.
    """

    def __init__(
        self,
        loop: Loop,
        plan: Plan,
        run: str,
        send: Callable[[int, DebuggerInput], object],
        announce: Callable[[events.Notice], object],
    ) -> None:
        self._loop, self._plan, self._send, self._say = loop, plan, send, announce
        self._run = plan.job.parent.run if plan.job.parent else run
        self._names: dict[int, str] = {}
        self._announces = True
        self._joined_runs: dict[int, str] = {}
        self._paused: dict[int, tuple[int, Paused]] = {}  # By rank, with the number of its host.
        self._unannounced: set[int] = set()
        self._clients: dict[int, Channel] = {}  # By rank.

    def add(self, host: int | None, event: events.Event) -> None:
        """Take in one of the job's events."""
        match event:
            case events.Planned(_, hosts, _, leader):
                # A follower has only its own agent, and leaves the notices to the leader.
                self._names = {0: "this host"} if leader else {each.stream or 0: each.name for each in hosts}
                self._announces = not leader
                self._paused.clear()
            case events.Joined() if host is not None:
                self._joined_runs[host] = event.run
            case Paused(rank) if host in self._names and host is not None:
                self._paused[rank] = host, event
                if self._announces and event.is_served and rank not in self._clients:
                    self._unannounced.add(rank)
                    self._loop.after(_NOTICE_WAIT, self._announce)
            case Resumed(rank):
                self._paused.pop(rank, None)
            case DebuggerOutput(rank) if host is not None and self._is_trusted(host) and rank in self._clients:
                self._clients[rank].send(event)

    def on_request(self, request: DebuggerInput, channel: Channel) -> None:
        """Pass on what a client sends. The newest client of a rank replaces the last, whose link may have died."""
        rank = request.rank
        if request.kind == "attach":
            if not request.inner and rank in self._paused and not self._is_trusted(self._paused[rank][0]):
                channel.send(DebuggerOutput(rank, "closed", self._describe([rank])))
                return
            if (earlier := self._clients.get(rank)) and earlier is not channel:
                earlier.send(DebuggerOutput(rank, "closed", f"another `muster debug` has taken over rank {rank}"))
            self._clients[rank] = channel
            channel.on_close = lambda: self._on_client_gone(channel, request.inner)
        elif self._clients.get(rank) is not channel:
            return
        elif request.kind == "detach":
            del self._clients[rank]
        # Any host may have the nested job. For the job's own ranks, only a paused one has a prompt to send this to.
        hosts = list(self._names) if request.inner else [self._paused[rank][0]] if rank in self._paused else []
        for host in filter(self._is_trusted, hosts):
            self._send(host, request)

    def _on_client_gone(self, channel: Channel, inner: str) -> None:
        for rank in [rank for rank, client in self._clients.items() if client is channel]:
            self.on_request(DebuggerInput(rank, "detach", inner=inner), channel)

    def _is_trusted(self, host: int) -> bool:
        rendezvous = self._plan.rendezvous
        return 0 <= host < len(self._plan.hosts) or (rendezvous is not None and rendezvous.has_token)

    def _announce(self) -> None:
        ranks, self._unannounced = sorted(self._unannounced & self._paused.keys()), set()
        reachable = [rank for rank in ranks if self._is_trusted(self._paused[rank][0])]
        for group in (reachable, sorted(set(ranks) - set(reachable))):
            if group:
                self._say(events.Notice(formatting.printable(self._describe(group))))

    def _describe(self, ranks: list[int]) -> str:
        """Say where these ranks are paused, and give the command for the prompt of the first."""
        host, _ = self._paused[ranks[0]]
        names = formatting.listing(list(dict.fromkeys(self._names[self._paused[rank][0]] for rank in ranks)), 3)
        paused = describe_pauses([self._paused[rank][1] for rank in ranks], on=names)
        prompt = "its prompt" if len(ranks) == 1 else "a prompt"
        if not self._is_trusted(host):
            command = " ".join(filter(None, ["muster debug", self._joined_runs.get(host), f"--rank {ranks[0]}"]))
            return f"{paused}; without {TOKEN}, only `{command}` on {self._names[host]} gives {prompt}"
        rendezvous = self._plan.rendezvous
        is_one_of_several = rendezvous is not None and not rendezvous.gathers_output and not self._plan.job.parent
        where = f" on {self._names[0]}" if is_one_of_several and 0 in self._names else ""
        return f"{paused}; `muster debug {self._run} --rank {ranks[0]}`{where} gives {prompt}"
