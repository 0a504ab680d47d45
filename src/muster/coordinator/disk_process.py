"""A process that uses a disk on the coordinator's behalf, since any call on a stalled disk may block for ever.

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
_COMFORTABLE = 4 << 20
_KEEPS_UP = 2.0  # a disk that takes longer than this over its queue is too slow for ranks to wait for
_OVERHEAD = 500  # what Python spends on holding one request

Request = tuple[Any, ...]
Server = Callable[[list[Request]], list[Any]]  # runs in the process, and gives an answer for each request


class _Waiting(NamedTuple):
    since: float
    size: int
    on_answer: Callable[[Any], object] | None


class DiskProcess:
    """Requests and answers are plain values. They are served in order, and asking never blocks."""

    def __init__(self, loop: Loop, server: Server, on_progress: Callable[[], object]) -> None:
        """`on_progress` is called after each batch of answers, and when the process has ended."""
        self.queued = 0  # bytes of memory that unanswered requests take
        self.has_ended = False
        self._loop, self._on_progress = loop, on_progress
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._answered_at, self._awake_at = 0.0, time.monotonic()
        self._fd, theirs = (end.detach() for end in socket.socketpair())
        self._pid = processes.fork("run-writer", lambda: _serve(theirs, server), keep=[theirs])
        os.close(theirs)
        self._channel = Channel(loop, self._fd, self._fd, self._on_answers, lambda: None)
        loop.on_exit[self._pid] = self._on_exit
        loop.after(1, self._keep_time)

    @property
    def idle(self) -> bool:
        return not self._waiting

    @property
    def silence(self) -> float:
        """For how long it has had work, and given no answer. A pause of this process does not count."""
        self._note_awake()
        return time.monotonic() - max(self._waiting[0].since, self._answered_at) if self._waiting else 0.0

    @property
    def is_catching_up(self) -> bool:
        """Whether it is behind, though at a speed that is worth a short wait."""
        return self.queued > _COMFORTABLE and time.monotonic() - self._waiting[0].since < _KEEPS_UP

    def ask(self, request: Request, on_answer: Callable[[Any], object] | None = None) -> None:
        if not self._channel.closed:
            data = marshal.dumps(request)
            self._waiting.append(_Waiting(time.monotonic(), len(data) + _OVERHEAD, on_answer))
            self.queued += len(data) + _OVERHEAD
            self._channel.send(FileChunk(data))

    def await_answer(self, patience: float) -> None:
        """Block until the first request has been answered, for a caller whose loop is not yet running."""
        waiter = select.poll()
        waiter.register(self._fd, select.POLLIN)
        if waiter.poll(patience * 1000):
            self._channel.read()

    def kill(self) -> None:
        self._channel.close()
        if not self.has_ended:
            processes.send([self._pid], signal.SIGKILL)

    def _keep_time(self) -> None:
        self._note_awake()
        if not self._channel.closed:
            self._loop.after(1, self._keep_time)

    def _note_awake(self) -> None:
        last, self._awake_at = self._awake_at, time.monotonic()
        if self._awake_at - last > 2:
            self._answered_at = self._awake_at

    def _on_answers(self, message: Message) -> None:
        assert isinstance(message, FileChunk)
        self._answered_at = time.monotonic()
        for answer in marshal.loads(message.data):
            waiting = self._waiting.popleft()
            self.queued -= waiting.size
            if waiting.on_answer:
                waiting.on_answer(answer)
        self._on_progress()

    def _on_exit(self, _: int) -> None:
        self._channel.close()
        self._waiting.clear()
        self.has_ended, self.queued = True, 0
        self._on_progress()


def within(loop: Loop, patience: float, work: Callable[[], Any]) -> Any:
    """The plain value that `work` returns, or None if that takes longer than `patience`."""
    answers: list[Any] = [None]
    disk = DiskProcess(loop, lambda _: [work()], lambda: None)
    disk.ask((), answers.append)
    disk.await_answer(patience)
    disk.kill()
    return answers[-1]


def _serve(fd: int, server: Server) -> None:
    # A scheduler signals every process of a job, and the verdict is written after that.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    processes.die_with_parent()
    # Whoever reads one of these waits for every writer to close it.
    null = os.open(os.devnull, os.O_RDWR)
    for inherited in (0, 1, 2, *processes.PASSED_ON):
        os.dup2(null, inherited)
    decoder, connection = Decoder(), socket.socket(fileno=fd)
    while data := connection.recv(16 * CHUNK):
        requests = [marshal.loads(piece.data) for piece in decoder.feed(data) if isinstance(piece, FileChunk)]
        # Few at a time, so that the answers fit in a frame, and a slow disk is seen to be at work.
        for start in range(0, len(requests), 64):
            connection.sendall(frame(FileChunk(marshal.dumps(server(requests[start : start + 64])))))
