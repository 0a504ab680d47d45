"""How the pods meet before each start of the `muster` command, to pass on the working directory and the run's history.

The first pod listens, and the others connect. Any of them may be new and know nothing, so each brings what it has.
After both sides have proved that they hold the job's token, the other pod sends a `Member`. The first pod then repeats
one `Step` at a time, each answered by that `Member` again, until it says "start" or "leave".
"""

import contextlib
import hmac
import json
import os
import random
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from muster import formatting
from muster.coordinator.state.restarts import NO_HISTORY, RunHistory
from muster.engines.rendezvous import token_proof
from muster.engines.wait_notices import next_notice
from muster.errors import MusterError
from muster.protocol import codec
from muster.schedulers.kubernetes.pod import workdir
from muster.schedulers.kubernetes.pod.settings import Settings
from muster.system import network, sockets

TIMEOUT = 3600.0  # An autoscaler can take long to find GPUs, but pods must not hold theirs for ever.
_SILENCE = 15.0
_MOST_BYTES = 4 << 20  # Of one message. Until a peer has proved itself, it may send `_HANDSHAKE_BYTES`.
_HANDSHAKE_BYTES = 256


class Member(NamedTuple):
    """What one pod brings."""

    number: int  # Its index in the Job.
    times_replaced: int
    history: RunHistory
    has_workdir: bool = True


class Meeting(NamedTuple):
    """What all pods know once they have met."""

    first_address: str
    history: RunHistory


class Step(NamedTuple):
    """What the first pod tells another to do next."""

    action: Literal["wait", "send", "receive", "start", "leave"]
    text: str = ""  # What is awaited, or why the pod must leave.
    size: int = 0  # Of the archive that follows "receive".
    history: RunHistory = NO_HISTORY


class Superseded(MusterError):
    """This pod has no part in the job any more, and what it knows is no verdict on the job."""


def meet(job: Settings, own: Member, say: Callable[[str], None]) -> Meeting:
    """Wait until all pods are there and have the working directory. Raise `MusterError` if that does not happen."""
    waiting = _Waiting(say)
    return _FirstPod(job, own, waiting).meet() if own.number == 0 else _join(job, own, waiting)


class _Waiting:
    """Says from time to time what is awaited, and gives up in the end."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._began, self._due = say, time.monotonic(), next_notice(0)

    def brought_up_to_date(self, own: Member) -> Member:
        """Add the wait to the pod's history. It can be most of what a lost pod costs."""
        history, waited = own.history, time.monotonic() - self._began
        if not history.attempts:
            return own
        return own._replace(history=history._replace(seconds=history.seconds + waited, idle=history.idle + waited))

    def note(self, awaited: str) -> None:
        waited = time.monotonic() - self._began
        if waited > TIMEOUT:
            hint = "`kubectl describe` on the Job and its pods says what holds them up"
            raise MusterError(f"gave up after {formatting.duration(TIMEOUT)} of waiting for {awaited}", hint=hint)
        if waited > self._due:
            self._say(f"after {formatting.duration(waited)}, still waiting for {awaited}")
            self._due = next_notice(waited)


class _Link:
    """A connection between two pods. Every failure of it is an `OSError` or a `ValueError`."""

    def __init__(self, connection: socket.socket, job: Settings) -> None:
        connection.settimeout(_SILENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._reader, self._job = connection, connection.makefile("rb"), job

    def shake_hands(self, own_side: str, other_side: str) -> None:
        self.send(nonce := os.urandom(16).hex())
        other_nonce = self.receive(str, _HANDSHAKE_BYTES)
        self.send(token_proof(own_side, nonce, other_nonce))
        given = self.receive(str, _HANDSHAKE_BYTES).encode(errors="replace")
        if not hmac.compare_digest(given, token_proof(other_side, other_nonce, nonce).encode()):
            raise OSError("it belongs to another job")

    def send(self, value: object) -> None:
        self._connection.sendall(json.dumps(codec.plain(value)).encode() + b"\n")

    def receive(self, kind: type, limit: int = _MOST_BYTES) -> Any:
        if not (line := self._reader.readline(limit)):
            raise OSError("the connection closed")
        return codec.build(kind, json.loads(line))

    def send_workdir(self, header: Callable[[int], object]) -> None:
        with open(workdir.archive_path() or "", "rb") as archive:
            self.send(header(os.fstat(archive.fileno()).st_size))
            self._connection.sendfile(archive)

    def receive_workdir(self, size: int) -> None:
        workdir.receive(self._reader.read, size, self._job.workdir_digest)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class _FirstPod:
    """Serves each of the other pods in a thread, and decides in the main thread."""

    def __init__(self, job: Settings, own: Member, waiting: _Waiting) -> None:
        self._job, self._own, self._waiting = job, own, waiting
        self._present: dict[_Link, Member] = {}
        self._own_address = "127.0.0.1"
        self._awaited = ""
        self._last_step: Step | None = None
        self._is_decided = threading.Event()
        self._fetching = threading.Lock()

    def meet(self) -> Meeting:
        threads: list[threading.Thread] = []
        with sockets.listen_tcp(self._job.meeting_port) as listener:
            listener.settimeout(0.05)
            try:
                while (history := self._history_if_all_are_ready()) is None:
                    self._waiting.note(self._awaited)
                    with contextlib.suppress(OSError):
                        threads = [thread for thread in threads if thread.is_alive()]
                        threads.append(threading.Thread(target=self._serve, args=listener.accept()[:1], daemon=True))
                        threads[-1].start()
                self._last_step = Step("start", history=history)
            finally:
                self._is_decided.set()
                for thread in threads:
                    thread.join(1)
        return Meeting(self._own_address, history)

    def _history_if_all_are_ready(self) -> RunHistory | None:
        job, everyone = self._job, [self._waiting.brought_up_to_date(self._own), *self._present.copy().values()]
        if _is_superseded(self._own, everyone):
            raise Superseded("the job has gone on without this pod")
        members = {each.number: each for each in everyone if not _is_superseded(each, everyone)}
        if absent := [job.pod_name(index) for index in range(job.pods) if index not in members]:
            self._awaited = formatting.listing(absent, 3)
            return None
        history = max((each.history for each in members.values()), key=lambda history: history.attempts)
        # The Job replaces the pods of a job that has failed for good, too. Only a pod that lived on can tell.
        if job.pods > 1 and not history.attempts and all(each.times_replaced for each in members.values()):
            self._last_step = Step("leave", _EVERY_POD_HAS_GONE)
            raise Superseded(_EVERY_POD_HAS_GONE)
        if workdir.is_missing(job.workdir_digest) or not all(each.has_workdir for each in members.values()):
            self._awaited = "the working directory, which any `muster` command on the submitting machine sends"
            return None
        return history

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), contextlib.closing(_Link(connection, self._job)) as link:
            link.shake_hands("first pod", "other pod")
            self._own_address = sockets.plain_address(connection.getsockname())
            try:
                while self._take_step(link, link.receive(Member)):
                    pass
            finally:
                self._present.pop(link, None)

    def _take_step(self, link: _Link, member: Member) -> bool:
        """Tell one pod what to do next, and return whether it will answer."""
        self._present[link] = member
        is_missing = workdir.is_missing(self._job.workdir_digest)
        if _is_superseded(member, [self._own, *self._present.copy().values()]):
            link.send(Step("leave", "the job has gone on without this pod"))
            return False
        if is_missing and member.has_workdir and self._fetching.acquire(blocking=False):
            try:
                link.send(Step("send"))
                link.receive_workdir(link.receive(int))
            finally:
                self._fetching.release()
        elif not is_missing and not member.has_workdir:
            link.send_workdir(lambda size: Step("receive", size=size))
        elif not self._is_decided.wait(1):
            link.send(Step("wait", self._awaited))
        else:
            if self._last_step:
                link.send(self._last_step)
            return False
        return True


_EVERY_POD_HAS_GONE = "the job is not started again: either it has ended, or all its pods were lost at once"


def _is_superseded(member: Member, everyone: list[Member]) -> bool:
    """Return whether a pod that was paused or cut off has missed an attempt, or has been replaced."""
    return any(
        0 < member.history.attempts < other.history.attempts
        or (other.number == member.number and other.times_replaced > member.times_replaced)
        for other in everyone
    )


def _join(job: Settings, own: Member, waiting: _Waiting) -> Meeting:
    first_pod = job.pod_name(0)
    while True:
        # For a while the name has the addresses of both a lost pod and its replacement.
        addresses = network.resolve(f"{first_pod}.{job.job}")
        try:
            if not addresses:
                raise OSError("its name has no address yet")
            address = random.choice(addresses)
            with contextlib.closing(_Link(socket.create_connection((address, job.meeting_port), 3), job)) as link:
                link.shake_hands("other pod", "first pod")
                return Meeting(address, _take_steps(link, job, own, waiting))
        except (OSError, ValueError) as error:
            waiting.note(f"{first_pod}: {str(getattr(error, 'strerror', None) or error).lower()}")
            time.sleep(0.3)


def _take_steps(link: _Link, job: Settings, own: Member, waiting: _Waiting) -> RunHistory:
    while True:
        link.send(waiting.brought_up_to_date(own)._replace(has_workdir=not workdir.is_missing(job.workdir_digest)))
        step: Step = link.receive(Step)
        match step.action:
            case "wait":
                waiting.note(step.text)
            case "send":
                link.send_workdir(lambda size: size)
            case "receive":
                link.receive_workdir(step.size)
            case "leave":
                raise Superseded(step.text)
            case "start":
                return step.history
