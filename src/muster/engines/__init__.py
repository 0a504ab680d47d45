"""Engines start an agent on a host, and return a byte stream to it: by fork, ssh, a container or a TCP rendezvous."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from muster.job.plan import Host
from muster.system import processes
from muster.system.event_loop import Loop


class Client(Protocol):
    """The coordinator's side of one host's connection, to which an engine reports."""

    def set_transport(self, transport: "Transport") -> None:
        """Take note of what carries the connection."""

    def connected(self, reading: int, writing: int) -> None:
        """Start using the stream to the agent, given its file descriptors."""

    def ended(self) -> None:
        """Take note that the engine has finished, whether or not it ever connected."""


class Engine(Protocol):
    """Starts agents on hosts other than this one."""

    @property
    def waiting_for(self) -> str:
        """What a notice says of a host whose agent has not connected yet."""

    def start(self, host: Host, client: Client) -> None:
        """Start an agent on the host, and report to `client`."""

    def cancel(self) -> None:
        """Start no more agents, because the job has ended."""


class Transport:
    """What carries a stream to an agent, and lasts as long as its keeper. Its stderr explains a lost connection."""

    def __init__(self, loop: Loop, errors: int, on_exit: Callable[[], object]) -> None:
        self.status: int | None = None
        self._loop, self._errors, self._on_exit = loop, errors, on_exit
        self._text = b""
        os.set_blocking(errors, False)
        loop.on_readable(errors, self._read)

    @property
    def stderr(self) -> str:
        """The last few KiB that the process wrote to stderr."""
        return self._text.decode(errors="replace")

    @property
    def stderr_tail(self) -> str:
        """The last lines of stderr, joined into one for a message."""
        lines = [line.strip() for line in self.stderr.splitlines() if line.strip("@ ")]
        # Behind a jump host, ssh's last two lines say only that the jump failed. The reason is before them.
        count = 4 if lines and "UNKNOWN port" in lines[-1] else 2
        return "; ".join(lines[-count:])[-400:]

    def clear_stderr(self) -> None:
        """Drop what was written so far, such as a login script's output, which would not explain a later failure."""
        self._read()
        self._text = b""

    def kill(self) -> None:
        """End the transport, unless it has ended."""
        raise NotImplementedError

    def _read(self) -> None:
        if self._errors < 0:
            return
        try:
            data = os.read(self._errors, 1 << 16)
        except BlockingIOError:
            return
        except OSError:  # A socket was reset.
            data = b""
        self._text = (self._text + data)[-4096:]
        if not data:
            self._close_stderr()

    def _close_stderr(self) -> None:
        self._loop.on_readable(self._errors, None)
        os.close(self._errors)
        self._errors = -1

    def _exited(self, status: int) -> None:
        self.status = status
        self._read()
        self._on_exit()


class TransportProcess(Transport):
    """A local process that carries a stream, such as ssh."""

    def __init__(self, loop: Loop, pid: int, errors: int, on_exit: Callable[[], object]) -> None:
        super().__init__(loop, errors, on_exit)
        self._pid = pid
        loop.on_exit[pid] = self._exited

    def kill(self) -> None:
        """Kill the process and its process group, unless it has exited."""
        if self.status is None:
            processes.send([-self._pid], signal.SIGKILL)


def spawn_transport(
    loop: Loop, argv: Sequence[str], env: Mapping[str, str], on_exit: Callable[[], object]
) -> tuple[TransportProcess, int, int]:
    """Start a transport process. Return it with the file descriptors that read its stdout and write its stdin."""
    (reading, their_output), (their_input, writing), (errors, their_errors) = os.pipe(), os.pipe(), os.pipe()
    pid = processes.spawn(argv, env, {0: their_input, 1: their_output, 2: their_errors})
    for fd in (their_input, their_output, their_errors):
        os.close(fd)
    return TransportProcess(loop, pid, errors, on_exit), reading, writing
