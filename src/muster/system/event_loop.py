"""A small event loop on epoll. Importing asyncio would take longer than a whole launch does."""

import heapq
import itertools
import os
import select
import signal
import time
from collections.abc import Callable, Iterable

from muster.system import processes

Callback = Callable[[], object]


class Timer:
    """A callback that is scheduled on a `Loop`, and can be cancelled."""

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Runs callbacks on one thread, when file descriptors are ready, timers are due or signals arrive."""

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._masks: dict[int, int] = {}
        self._unwatched: set[int] = set()  # file descriptors that stopped being watched since the last poll
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._running = True
        self.on_exit: dict[int, Callable[[int], object]] = {}  # callbacks by pid, which the handler of SIGCHLD calls

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        """Call `callback` whenever `fd` is readable. None stops that."""
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        """Call `callback` whenever `fd` is writable. None stops that."""
        self._watch(self._writers, fd, callback)

    def after(self, seconds: float, callback: Callback) -> Timer:
        """Call `callback` once, after a delay."""
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def every(self, seconds: float, callback: Callback) -> None:
        """Call `callback` repeatedly, for as long as the loop exists."""

        def repeat() -> None:
            self.every(seconds, callback)
            callback()

        self.after(seconds, repeat)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], object]) -> None:
        """Call `callback(number)` from the loop when one of these signals arrives."""
        handled = set(numbers)
        readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        for number in handled:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)

        def deliver() -> None:
            # A signal that is sent to the whole job kills ranks too. It caused their exits, so it is delivered before
            # SIGCHLD.
            for number in sorted(handled.intersection(os.read(readable, 4096)), key=signal.SIGCHLD.__eq__):
                callback(number)

        self.on_readable(readable, deliver)

    def reap(self) -> None:
        """Reap the children that have exited, and call their `on_exit` callbacks. Call this on SIGCHLD."""
        for pid, status, _ in processes.reap():
            if callback := self.on_exit.pop(pid, None):
                callback(status)

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        """Run callbacks until `stop` is called. The loop can then be run again."""
        while self._running:
            wait = min(max(self._timers[0][0] - time.monotonic(), 0), 3600) if self._timers else -1
            self._unwatched.clear()
            # A callback may close a file descriptor and open another with the same number. An event for the old one
            # must not reach the new one.
            for fd, mask in self._poll.poll(wait):
                if mask & ~select.EPOLLOUT and fd not in self._unwatched and (reader := self._readers.get(fd)):
                    reader()
                if mask & ~select.EPOLLIN and fd not in self._unwatched and (writer := self._writers.get(fd)):
                    writer()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                if callback := heapq.heappop(self._timers)[2].callback:
                    callback()
        self._running = True

    def _watch(self, table: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        if callback:
            table[fd] = callback
        else:
            table.pop(fd, None)
        old = self._masks.pop(fd, 0)
        new = (select.EPOLLIN if fd in self._readers else 0) | (select.EPOLLOUT if fd in self._writers else 0)
        if new:
            self._masks[fd] = new
        if new != old:
            if not new:
                self._poll.unregister(fd)
                self._unwatched.add(fd)
            elif old:
                self._poll.modify(fd, new)
            else:
                self._poll.register(fd, new)
