"""The TCPStore for one attempt's rendezvous, on the first host: its address, its port and its server process."""

import errno
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from muster import formatting
from muster.agent.connection import Uplink
from muster.agent.host_setup import RANK_FOLDER, HostSetup, is_interpreter
from muster.job.model import Job
from muster.job.plan import Master
from muster.protocol.events import InternalError
from muster.rank.store_server import LIFELINE_FD, LISTENER_FD, NO_TORCH_EXIT_CODE
from muster.system import processes, procfs
from muster.system.event_loop import Loop
from muster.system.network import is_own_address


class TCPStoreServer:
    """Holds MASTER_PORT, and runs the TCPStore's server unless rank 0 does, as under `muster deepspeed`.

    If torch is preloaded, the server is forked along with the ranks. Otherwise it is started at the first connection,
    so that a job without torch never pays for it.
    """

    def __init__(self, loop: Loop, uplink: Uplink, setup: HostSetup) -> None:
        self._loop, self._uplink, self._setup = loop, uplink, setup
        job, master = setup.job, setup.assignment.master
        one_host_store = job.conventions.one_host_store if setup.expected.host_count == 1 else None
        self.address = _master_address(master, is_named=one_host_store == "host-name")
        self.pid: int | None = None
        # torchrun and deepspeed listen on every address, and a script may rely on that.
        loopback = one_host_store == "loopback"
        self._port = _open_port(job, master, loopback, uplink.notify)
        self.port = self._port.number
        self._lifeline = os.pipe()  # the server exits when this pipe closes
        self._cpu = 0.0
        if job.serves_store:
            loop.on_readable(self._port.socket.fileno(), self._spawn_server)

    def fork_spec(self) -> dict[str, Any] | None:
        """Return what the warm parent needs to fork the server, or None if none is needed. Call `forked` afterwards."""
        if self.pid or not self._setup.job.serves_store or self._port.socket.fileno() < 0:
            return None
        self._loop.on_readable(self._port.socket.fileno(), None)
        return {"port": self.port, "fds": [self._port.socket.fileno(), self._lifeline[0]]}

    def forked(self, pid: int | None) -> None:
        """Record the forked server's pid. With None, the fork failed, and the server starts at the first connection."""
        self.pid = pid
        if pid is None:
            self._loop.on_readable(self._port.socket.fileno(), self._spawn_server)

    def is_starting(self) -> bool:
        """Return whether a rank's connection is waiting while the server is busy, as it is while importing torch."""
        if not (self.pid and (status := procfs.status(self.pid))):
            return False
        before, self._cpu = self._cpu, status.cpu
        waiting = select.poll()
        waiting.register(self._port.socket, select.POLLIN)
        return status.cpu > before and bool(waiting.poll(0))

    def on_exit(self, status: int) -> None:
        """Report that the server has died, unless it only found that torch is not installed."""
        self.pid = None
        self._port.close()
        if status != NO_TORCH_EXIT_CODE:
            self._uplink.send(InternalError(f"the TCPStore server process {formatting.ending(status)}"))

    def close(self) -> None:
        """Kill the server, and release the port."""
        if self._port.socket.fileno() >= 0:
            self._loop.on_readable(self._port.socket.fileno(), None)
        if self.pid:
            processes.send([self.pid], signal.SIGKILL)
            os.waitpid(self.pid, 0)  # until then it holds the port, which the next attempt may have to use
        self._port.close()
        for fd in self._lifeline:
            os.close(fd)

    def _spawn_server(self) -> None:
        self._loop.on_readable(self._port.socket.fileno(), None)
        python = self._setup.job.program.python
        argv = [python if is_interpreter(python) else sys.executable, os.path.join(RANK_FOLDER, "store_server.py")]
        with open(os.devnull, "r+b") as null:
            fds = dict.fromkeys((0, 1, 2), null.fileno())
            fds |= {LISTENER_FD: self._port.socket.fileno(), LIFELINE_FD: self._lifeline[0]}
            env = self._setup.environment(self._setup.expected)
            self.pid = processes.spawn([*argv, str(self.port)], env, fds)


def _master_address(master: Master, *, is_named: bool) -> str:
    """Return MASTER_ADDR. With several hosts, the coordinator may replace it with an address that it has tested."""
    if master.address:
        return master.address
    if is_named and is_own_address(name := socket.getfqdn()):
        return name
    return "127.0.0.1"


def _open_port(job: Job, master: Master, loopback: bool, notify: Callable[[str], None]) -> "Port":
    """Bind the requested MASTER_PORT, or a free port if that fails."""
    try:
        return Port(master.port, loopback=loopback, listen=job.serves_store)
    except OSError as error:
        port = Port(0, loopback=loopback, listen=job.serves_store)
        problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        notify(f"MASTER_PORT {master.port} {problem}; using MASTER_PORT={port.number}")
        return port


class Port:
    """A bound TCP port. With `listen`, the socket is ready to be handed to the TCPStore's server.

    Without `listen`, it is only a reservation: the kernel does not hand the port out as a free one, yet lets rank 0
    listen on it. The kernel would let another job's rank 0 listen too, so Muster's jobs also bind a Unix socket that is
    named after the port.
    """

    def __init__(self, number: int, *, loopback: bool, listen: bool) -> None:
        dual = not loopback and socket.has_dualstack_ipv6()
        self.socket = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if dual:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self.socket.bind(("127.0.0.1" if loopback else "", number))
            self.number: int = self.socket.getsockname()[1]
            self._claim.bind(f"\0muster-port-{self.number}")
            if listen:
                self.socket.listen(socket.SOMAXCONN)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self.socket.close()
        self._claim.close()
