"""A child process that does the coordinator's disk I/O, because any call on a stalled disk may block for ever.

A thread would not do. One that waits in the kernel keeps its process from exiting, and every child of that process
would inherit its files and block as it closed them.
"""

import collections
import marshal
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from muster.protocol.channel import CHUNK, Channel, Decoder, frame
from muster.protocol.codec import Message
from muster.protocol.commands import FileChunk
from muster.system import processes
from muster.system.event_loop import Loop

STALLED_AFTER = 5.0
_BEHIND_AFTER = 4 << 20  # With this many bytes queued, the disk counts as behind.
_KEEPS_UP = 2.0  # Ranks are not made to wait for a disk that needs more seconds than this for its queue.
_OVERHEAD = 500  # The bytes that Python needs to hold one request.

Request = tuple[Any, ...]
Server = Callable[[list[Request]], list[Any]]  # It runs in the child, and returns an answer for each request.


class _PendingRequest(NamedTuple):
    """A request that has not been answered yet."""

    since: float
    size: int
    on_answer: Callable[[Any], object] | None


class DiskProcess:
    """Sends requests to the child without blocking. They are served in order, and must be values that `marshal` takes.

    `on_progress` is called after each batch of answers, and when the child has ended.
    """

    def __init__(self, loop: Loop, server: Server, on_progress: Callable[[], object]) -> None:
        self.queued = 0  # The bytes of memory that unanswered requests take.
        self.has_ended = False
        self._loop, self._on_progress = loop, on_progress
        self._pending: collections.deque[_PendingRequest] = collections.deque()
        self._answered_at, self._awake_at = 0.0, time.monotonic()
        self._fd, theirs = (end.detach() for end in socket.socketpair())
        self._pid = processes.fork("run-writer", lambda: _serve(theirs, server), keep=[theirs])
        os.close(theirs)
        self._channel = Channel(loop, self._fd, self._fd, self._on_answers, lambda: None)
        loop.on_exit[self._pid] = self._on_exit
        loop.after(1, self._watch_for_pauses)

    @property
    def idle(self) -> bool:
        return not self._pending

    @property
    def silence(self) -> float:
        """The seconds for which the child has had work and given no answer. A pause of this process does not count."""
        self._note_awake()
        return time.monotonic() - max(self._pending[0].since, self._answered_at) if self._pending else 0.0

    @property
    def is_catching_up(self) -> bool:
        """Whether the child is behind, but fast enough to be worth a short wait."""
        return self.queued > _BEHIND_AFTER and time.monotonic() - self._pending[0].since < _KEEPS_UP

    def ask(self, request: Request, on_answer: Callable[[Any], object] | None = None) -> None:
        """Send a request. `on_answer` is called with its answer."""
        if not self._channel.closed:
            data = marshal.dumps(request)
            self._pending.append(_PendingRequest(time.monotonic(), len(data) + _OVERHEAD, on_answer))
            self.queued += len(data) + _OVERHEAD
            self._channel.send(FileChunk(data))

    def await_answer(self, timeout: float) -> None:
        """Block until the first request has been answered, for a caller whose loop is not yet running."""
        waiter = select.poll()
        waiter.register(self._fd, select.POLLIN)
        if waiter.poll(timeout * 1000):
            self._channel.read()

    def kill(self) -> None:
        """Kill the child. Unanswered requests are lost."""
        self._channel.close()
        if not self.has_ended:
            processes.send([self._pid], signal.SIGKILL)

    def _watch_for_pauses(self) -> None:
        self._note_awake()
        if not self._channel.closed:
            self._loop.after(1, self._watch_for_pauses)

    def _note_awake(self) -> None:
        last, self._awake_at = self._awake_at, time.monotonic()
        if self._awake_at - last > 2:
            self._answered_at = self._awake_at

    def _on_answers(self, message: Message) -> None:
        assert isinstance(message, FileChunk)
        self._answered_at = time.monotonic()
        for answer in marshal.loads(message.data):
            pending = self._pending.popleft()
            self.queued -= pending.size
            if pending.on_answer:
                pending.on_answer(answer)
        self._on_progress()

    def _on_exit(self, _: int) -> None:
        self._channel.close()
        self._pending.clear()
        self.has_ended, self.queued = True, 0
        self._on_progress()


def call_with_timeout(loop: Loop, timeout: float, work: Callable[[], Any]) -> Any:
    """Run `work` in a child process, and return its result, or None if it takes more than `timeout` seconds."""
    answers: list[Any] = [None]
    disk = DiskProcess(loop, lambda _: [work()], lambda: None)
    disk.ask((), answers.append)
    disk.await_answer(timeout)
    disk.kill()
    return answers[-1]


def _serve(fd: int, server: Server) -> None:
    # A scheduler signals every process of a job, and the verdict is written after that.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    processes.die_with_parent()
    processes.release_streams()
    decoder, connection = Decoder(), socket.socket(fileno=fd)
    while data := connection.recv(16 * CHUNK):
        requests = [marshal.loads(chunk.data) for chunk in decoder.feed(data) if isinstance(chunk, FileChunk)]
        # Small batches keep the answers within one frame, and show that a slow disk is still working.
        for start in range(0, len(requests), 64):
            connection.sendall(frame(FileChunk(marshal.dumps(server(requests[start : start + 64])))))
