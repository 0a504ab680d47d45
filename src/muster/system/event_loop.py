"""A small event loop. asyncio would cost more to import than a whole launch takes."""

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
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self) -> None:
        self._poll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._masks: dict[int, int] = {}
        self._dropped: set[int] = set()  # no longer watched since the last poll
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._running = True
        self.on_exit: dict[int, Callable[[int], object]] = {}  # by pid, for whoever handles SIGCHLD to call

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._writers, fd, callback)

    def after(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def every(self, seconds: float, callback: Callback) -> None:
        def repeat() -> None:
            self.every(seconds, callback)
            callback()

        self.after(seconds, repeat)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], object]) -> None:
        handled = set(numbers)
        readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        for number in handled:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)

        def deliver() -> None:
            # A signal sent to the whole job kills ranks too. It is the cause, so it goes before their deaths.
            for number in sorted(handled.intersection(os.read(readable, 4096)), key=signal.SIGCHLD.__eq__):
                callback(number)

        self.on_readable(readable, deliver)

    def reap(self) -> None:
        """For SIGCHLD, in a process that hears of its children only through `on_exit`."""
        for pid, status, _ in processes.reap():
            if callback := self.on_exit.pop(pid, None):
                callback(status)

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        """Run until `stop` is called. It can then be run again."""
        while self._running:
            wait = min(max(self._timers[0][0] - time.monotonic(), 0), 3600) if self._timers else -1
            self._dropped.clear()
            # A callback may close a descriptor and open another with its number, whose event this is not.
            for fd, mask in self._poll.poll(wait):
                if mask & ~select.EPOLLOUT and fd not in self._dropped and (reader := self._readers.get(fd)):
                    reader()
                if mask & ~select.EPOLLIN and fd not in self._dropped and (writer := self._writers.get(fd)):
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
        new = select.EPOLLIN * (fd in self._readers) | select.EPOLLOUT * (fd in self._writers)
        if new:
            self._masks[fd] = new
        if new != old:
            if not new:
                self._poll.unregister(fd)
                self._dropped.add(fd)
            elif old:
                self._poll.modify(fd, new)
            else:
                self._poll.register(fd, new)
