"""Starts an agent on another host through the system's ssh, and so with the user's config, keys and jump hosts."""

import collections
import math
import os
import random
from collections.abc import Callable

from muster.engines import Client, spawn_transport
from muster.engines.bootstrap import SHELL_SCRIPT, Bootstrap
from muster.job.model import Job
from muster.job.plan import Host
from muster.system.event_loop import Loop

_MOST_AT_ONCE = 32
_TRIES = 12
_LONGEST_WAIT = 3.0
# sshd and jump hosts give these errors when too many logins arrive at once.
_TRANSIENT = ("_exchange_identification", "connection reset by", "connection closed by", "maxstartups")
# A permanent failure behind a jump host ends with the same errors, but has one of these before them.
_PERMANENT = ("host key verification", "permission denied", "could not resolve", "connect to host", "open failed")


def _is_transient(stderr_tail: str) -> bool:
    contains = stderr_tail.lower().__contains__
    return any(map(contains, _TRANSIENT)) and not any(map(contains, _PERMANENT))


class Ssh:
    """The engine that logs in to each host. It limits the logins under way, and retries those that sshd drops."""

    waiting_for = "the ssh login has not finished"

    def __init__(self, loop: Loop, job: Job, port: int | None) -> None:
        self._loop, self._job, self._port = loop, job, port
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._connecting = 0
        self._cancelled = False

    def start(self, host: Host, client: Client, tries: int = 1) -> None:
        """Queue a login to the host, and report to `client`."""
        self._waiting.append(lambda: self._connect(host, client, tries))
        self._start_waiting()

    def cancel(self) -> None:
        """Start no more logins."""
        self._cancelled = True

    def _start_waiting(self) -> None:
        while self._waiting and self._connecting < _MOST_AT_ONCE:
            self._waiting.popleft()()

    def _connect(self, host: Host, client: Client, tries: int) -> None:
        if self._cancelled:
            client.ended()
            return
        self._connecting += 1
        connected = False

        def free_slot() -> None:
            timer.cancel()
            self._connecting -= 1
            self._start_waiting()

        def on_ready(reading: int, writing: int) -> None:
            nonlocal connected
            connected = True
            free_slot()
            transport.clear_stderr()
            client.connected(reading, writing)

        def on_exit() -> None:
            if not connected:
                free_slot()
            if not connected and tries < _TRIES and _is_transient(transport.stderr_tail):
                # The wait is random, or logins that were dropped together would all retry together.
                wait = random.uniform(0.05, min(0.2 * 2**tries, _LONGEST_WAIT))
                self._loop.after(wait, lambda: self.start(host, client, tries + 1))
            else:
                client.ended()

        transport, reading, writing = spawn_transport(self._loop, self._command(host), os.environ, on_exit)
        client.set_transport(transport)
        # ssh has its own timeout for connecting. This longer one is for a login script that hangs.
        timer = self._loop.after(6 * self._job.host_timeout, transport.kill)
        Bootstrap.of_shell(self._loop, reading, writing, self._job, host, on_ready)

    def _command(self, host: Host) -> list[str]:
        limit = math.ceil(self._job.host_timeout)
        # No option here weakens the checking of host keys. BatchMode turns a prompt that nobody could answer into an
        # error.
        options = {"BatchMode": "yes", "RemoteCommand": "none", "ConnectTimeout": limit}
        options |= {"ServerAliveInterval": limit, "ServerAliveCountMax": 2}
        port = ["-p", str(self._port)] if self._port else []
        flags = [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
        name = host.name.replace("[", "").replace("]", "")
        return ["ssh", "-T", *flags, *port, "--", name, f"exec sh -c '{SHELL_SCRIPT}'"]
