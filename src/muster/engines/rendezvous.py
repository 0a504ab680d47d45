"""The rendezvous of hosts that something else started, as when each host runs `muster torchrun --nnodes N`.

One host, the leader, listens on the rendezvous port and coordinates the job. The others, its followers, connect to it
and keep retrying until it answers. The rendezvous is complete when the most hosts that --nnodes allows have joined, or
a short wait after the fewest have. This comes before `init_process_group`, which is the ranks' own rendezvous.

The handshake is `Greeting` from the leader, `Hello` from the follower, and then `Welcome` or `Rejected`. The leader
speaks first, so a follower sends nothing to a port that is not Muster's. If MUSTER_TOKEN is set, each side proves that
it has the token with an HMAC over both nonces. Until then, a peer may send only one small frame, within ten seconds.
"""

import hmac
import os
import socket
from collections.abc import Callable

from muster import formatting
from muster.job.environment import TOKEN
from muster.job.plan import Plan, Rendezvous
from muster.protocol import codec, events
from muster.protocol.channel import MAX_FRAME, Channel
from muster.protocol.events import Finding
from muster.protocol.handshake import Greeting, Hello, Rejected, Welcome
from muster.system import network, sockets
from muster.system.event_loop import Loop

PROTOCOL = 6

_HANDSHAKE_FRAME = 2 << 10
_MEMBER_FRAME = 1 << 20
_HANDSHAKE_WAIT = 10.0
_MOST_HANDSHAKES = 1024
_MOST_MEMBERS = 100_000  # The most hosts that may join one job over its whole life.


def token_proof(side: str, leader_nonce: str, follower_nonce: str) -> str:
    """Return the proof that one side of a connection has MUSTER_TOKEN, or "" if that is not set."""
    token = os.environ.get(TOKEN)
    text = f"{side} {leader_nonce} {follower_nonce}".encode(errors="replace")
    return hmac.new(os.fsencode(token), text, "sha256").hexdigest() if token else ""


def _is_valid_proof(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _nnodes(rendezvous: Rendezvous) -> str:
    return (
        str(rendezvous.max_hosts)
        if rendezvous.min_hosts == rendezvous.max_hosts
        else f"{rendezvous.min_hosts}:{rendezvous.max_hosts}"
    )


def _channel(loop: Loop, connection: socket.socket) -> Channel:
    fd = connection.detach()
    channel = Channel(loop, fd, fd, lambda _: None, lambda: None)
    channel.decoder.limit = _HANDSHAKE_FRAME
    return channel


def listen_if_leader(plan: Plan, rendezvous: Rendezvous) -> socket.socket | None:
    """Return a socket that listens on the rendezvous port, or None if this host is to follow."""
    if rendezvous.node_rank is None:
        leads = _names_this_host(plan.master.address or "") if rendezvous.is_host is None else rendezvous.is_host
    else:
        leads = rendezvous.node_rank == 0
    try:
        return sockets.listen_tcp(rendezvous.port) if leads else None
    except OSError:  # A leader on this same machine may have the port.
        return None


def _names_this_host(name: str) -> bool:
    """A pod knows its own name, as in `train-0.train`, some seconds before the cluster's DNS does."""
    if not network.resolve(name):
        return name.lower().partition(".")[0] == socket.gethostname().lower().partition(".")[0]
    return network.is_own_address(name)


class RendezvousServer:
    """The leader's side: it admits hosts, and passes each one's channel to `on_member`."""

    def __init__(
        self,
        loop: Loop,
        listener: socket.socket,
        plan: Plan,
        rendezvous: Rendezvous,
        on_member: Callable[[int, Channel, events.Joined], object],
        on_event: Callable[[events.Event], object],
    ) -> None:
        self.instance = os.urandom(8).hex()
        self.on_complete: Callable[[], object] = lambda: None
        self._loop, self._listener, self._plan, self._rendezvous = loop, listener, plan, rendezvous
        self._on_member, self._on_event = on_member, on_event
        self._members = {0: socket.gethostname()}
        self._handshaking: dict[Channel, None] = {}
        self._rejected: set[str] = set()
        self._is_complete = False
        loop.on_readable(listener.fileno(), self._accept)
        loop.after(rendezvous.timeout, self._give_up)
        self._remind(1.0)
        loop.after(0, self._complete_if_ready)

    def _accept(self) -> None:
        try:
            connection, peer = self._listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ours = sockets.plain_address(connection.getsockname())
        except OSError:
            return
        if len(self._handshaking) >= _MOST_HANDSHAKES:
            self._drop(next(iter(self._handshaking)))
        channel, nonce = _channel(self._loop, connection), os.urandom(16).hex()
        self._handshaking[channel] = None
        channel.on_message = lambda hello: self._on_hello(channel, nonce, hello, sockets.plain_address(peer), ours)
        channel.on_close = lambda: self._drop(channel)
        channel.send(Greeting(PROTOCOL, nonce, self.instance))
        self._loop.after(_HANDSHAKE_WAIT, lambda: self._drop(channel))

    def _drop(self, channel: Channel) -> None:
        if channel in self._handshaking:
            del self._handshaking[channel]
            channel.close()

    def _on_hello(self, channel: Channel, nonce: str, hello: codec.Message, address: str, ours: str) -> None:
        if not isinstance(hello, Hello):
            self._drop(channel)
            return
        name = formatting.printable(hello.name[:255])
        expected = token_proof("follower", nonce, hello.nonce)
        if not _is_valid_proof(hello.proof, expected):
            self._reject(channel, address, f"it has another {TOKEN}, or none", f"set the same {TOKEN} everywhere")
        elif hello.run_id != self._plan.master.run_id:
            self._reject(channel, address, "it belongs to another job", "give one job's hosts the same --rdzv-id")
        elif self._is_complete and not (self._plan.takes_late_hosts and len(self._members) < _MOST_MEMBERS):
            self._reject(channel, address, "the job has already started", "check --nnodes")
        elif conflict := self._conflict(hello, name):
            if self._is_complete:
                self._reject(channel, address, conflict.text, conflict.hint)
                return
            if hello.program != os.path.basename(self._plan.job.program.target)[:255]:
                self._reject(channel, address, f"it runs another program, and {conflict.text}", "use another port")
                return
            channel.send(conflict)
            self._drop(channel)
            self._on_event(events.Checked((Finding("wrong", conflict.text, conflict.hint),)))
        elif self._is_complete and hello.program != os.path.basename(self._plan.job.program.target)[:255]:
            self._reject(channel, address, "it runs another program", "use another port, or another --rdzv-id")
        else:
            del self._handshaking[channel]
            index = len(self._members) if hello.node_rank is None else hello.node_rank
            self._members[index] = name
            channel.decoder.limit = _MEMBER_FRAME
            channel.send(Welcome(token_proof("leader", nonce, hello.nonce)))
            self._on_member(index, channel, events.Joined(name, formatting.printable(hello.run[:255]), address, ours))
            self._complete_if_ready()

    def _conflict(self, hello: Hello, name: str) -> Rejected | None:
        """Return the rejection of a host whose flags contradict the leader's, or those of another host."""
        size, rank, leader = _nnodes(self._rendezvous), hello.node_rank, self._members[0]
        if hello.size != size:
            text = (
                f"{leader} and {name} disagree on the number of hosts: {size} and "
                f"{formatting.printable(hello.size[:20])}"
            )
            return Rejected(text, "give every host the same --nnodes")
        if (rank is None) != (self._rendezvous.node_rank is None):
            return Rejected(
                f"{leader} and {name} use different rendezvous backends", "give every host the same --rdzv-backend"
            )
        if rank in self._members:
            return Rejected(
                f"{self._members[rank]} and {name} both claim node rank {rank}", "give each host its own --node-rank"
            )
        if rank is not None and not 0 <= rank < self._rendezvous.max_hosts:
            return Rejected(f"{name} claims node rank {rank} in a job of {size} hosts", "--node-rank counts from 0")
        return None

    def _reject(self, channel: Channel, address: str, why: str, hint: str) -> None:
        channel.send(Rejected(f"{self._members[0]} turned this host away: {why}", hint))
        self._drop(channel)
        if address not in self._rejected and len(self._rejected) < 20:
            self._rejected.add(address)
            self._on_event(events.Notice(f"turned away a host at {address}: {why}"))

    def _complete_if_ready(self) -> None:
        if len(self._members) == self._rendezvous.max_hosts:
            self._complete()
        elif len(self._members) == self._rendezvous.min_hosts:
            self._loop.after(self._rendezvous.last_call, self._complete)

    def _complete(self) -> None:
        if self._is_complete:
            return
        self._is_complete = True
        self.on_complete()
        if self._rendezvous.node_rank is not None:  # The TCPStore needs this port next.
            self._loop.on_readable(self._listener.fileno(), None)
            self._listener.close()
            for channel in list(self._handshaking):
                self._drop(channel)
        self._on_event(events.RendezvousComplete(len(self._members)))

    def _describe_members(self) -> str:
        if self._rendezvous.node_rank is None:
            here = formatting.listing(list(self._members.values()))
            return f"{len(self._members)} of {_nnodes(self._rendezvous)} hosts have arrived: {here}"
        here = formatting.listing([f"{name} ({rank})" for rank, name in sorted(self._members.items())])
        absent = [rank for rank in range(self._rendezvous.max_hosts) if rank not in self._members]
        return f"node {formatting.ranks(absent)} not yet arrived; here: {here}"

    def _remind(self, wait: float) -> None:
        def remind() -> None:
            if not self._is_complete:
                self._on_event(events.Notice(f"waiting on port {self._rendezvous.port}: {self._describe_members()}"))
                self._remind(min(2 * wait, 5))

        self._loop.after(wait, remind)

    def _give_up(self) -> None:
        if len(self._members) >= self._rendezvous.min_hosts:
            self._complete()
        else:
            text = f"gave up waiting after {formatting.duration(self._rendezvous.timeout)}: {self._describe_members()}"
            self._on_event(
                events.InternalError(
                    text, "check that the command runs on every host, and that each can reach this port"
                )
            )


class RendezvousClient:
    """A follower's side: it connects until the leader answers.

    A leader runs one too, with its `own_instance`, to find out whether another host also takes itself for the leader.
    If the leader's name has no address at first, `on_name_found` is called when it gets one, and may cancel the client.
    """

    def __init__(
        self,
        loop: Loop,
        plan: Plan,
        rendezvous: Rendezvous,
        run: str,
        on_welcome: Callable[[Channel], object],
        on_event: Callable[[events.Event], object],
        own_instance: str | None = None,
        on_name_found: Callable[[], object] = lambda: None,
    ) -> None:
        self._on_name_found, self._has_no_address = on_name_found, False
        self._loop, self._plan, self._rendezvous, self._run = loop, plan, rendezvous, run
        self._on_welcome, self._on_event, self._own_instance = on_welcome, on_event, own_instance
        self._endpoint = f"{plan.master.address}:{rendezvous.port}"
        self._last_error = "no answer"
        self._tries = 0
        self._done = False
        self._connect()
        if own_instance is None:
            loop.after(2, self._remind)
            # Node 0 follows only because its port is taken. Unless a leader has that port, waiting will not help.
            loop.after(
                min(rendezvous.timeout, _HANDSHAKE_WAIT) if rendezvous.node_rank == 0 else rendezvous.timeout,
                self._give_up,
            )

    def cancel(self) -> None:
        """Stop trying to connect."""
        self._done = True

    def _connect(self) -> None:
        addresses = [] if self._done else network.resolve(self._plan.master.address or "")
        if addresses and self._has_no_address:
            self._on_name_found()
        if self._done:
            return
        self._has_no_address = not addresses
        self._tries += 1
        if addresses:
            sockets.connect_tcp(
                self._loop, addresses[self._tries % len(addresses)], self._rendezvous.port, 3, self._on_connected
            )
        else:
            self._retry("that name does not resolve", 1)

    def _retry(self, error: str, wait: float) -> None:
        self._last_error = error
        self._loop.after(wait, self._connect)

    def _on_connected(self, connection: socket.socket | OSError) -> None:
        if isinstance(connection, OSError):
            self._retry(str(connection.strerror).lower(), min(0.02 * self._tries, 0.25))
            return
        channel, nonce = _channel(self._loop, connection), os.urandom(16).hex()
        greeting: Greeting | None = None

        def not_muster() -> None:
            timer.cancel()
            channel.close()
            self._retry("something else listens there, such as a job that has already started", 1)

        def on_message(message: codec.Message) -> None:
            nonlocal greeting
            if (
                isinstance(message, Greeting)
                and message.protocol == PROTOCOL
                and message.instance != self._own_instance
            ):
                greeting = message
                channel.send(self._hello(nonce, token_proof("follower", message.nonce, nonce)))
                return
            timer.cancel()
            self._done = True
            if (
                isinstance(message, Welcome)
                and greeting
                and _is_valid_proof(message.proof, token_proof("leader", greeting.nonce, nonce))
            ):
                channel.decoder.limit = MAX_FRAME
                self._on_welcome(channel)
                return
            channel.close()
            if isinstance(message, Rejected):
                self._refuse(formatting.printable(message.text), formatting.printable(message.hint))
            elif not isinstance(message, Greeting):
                self._refuse(f"the leader at {self._endpoint} has another {TOKEN}", "set the same one on every host")
            elif message.protocol != PROTOCOL:
                self._refuse(f"{self._endpoint} runs another version of Muster", "install the same one everywhere")

        timer = self._loop.after(_HANDSHAKE_WAIT, not_muster)
        self._last_error = "something listens there, but it does not answer as Muster does"
        channel.on_message, channel.on_close = on_message, not_muster

    def _hello(self, nonce: str, proof: str) -> Hello:
        program = os.path.basename(self._plan.job.program.target)[:255]
        rank, size = self._rendezvous.node_rank, _nnodes(self._rendezvous)
        return Hello(self._plan.master.run_id, rank, size, program, socket.gethostname(), self._run, nonce, proof)

    def _refuse(self, text: str, hint: str) -> None:
        self._on_event(events.Checked((Finding("wrong", text, hint),)))

    def _remind(self) -> None:
        if not self._done:
            self._on_event(events.Notice(f"waiting for the first host at {self._endpoint}: {self._last_error}"))
            self._loop.after(5, self._remind)

    def _give_up(self) -> None:
        if not self._done:
            self._done = True
            if self._rendezvous.node_rank == 0:
                self._on_event(
                    events.InternalError(f"port {self._rendezvous.port} is in use", "give every host another port")
                )
            else:
                text = f"never reached the first host at {self._endpoint}: {self._last_error}"
                self._on_event(
                    events.InternalError(text, "check the address and port, and that the command runs there")
                )
