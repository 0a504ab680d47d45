"""An agent on another host, through the system's ssh and so with the user's config, keys and jump hosts."""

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
# How sshd and jump hosts shed a burst of logins.
_PASSING = ("_exchange_identification", "connection reset by", "connection closed by", "maxstartups")
# A jump that fails for good ends in the same words, after one of these.
_LASTING = ("host key verification", "permission denied", "could not resolve", "connect to host", "open failed")


def _may_pass(last_words: str) -> bool:
    said = last_words.lower().__contains__
    return any(map(said, _PASSING)) and not any(map(said, _LASTING))


class Ssh:
    """The engine that logs in to each host. It limits the logins under way, and retries those that sshd sheds."""

    waiting_for = "the ssh login has not finished"

    def __init__(self, loop: Loop, job: Job, port: int | None) -> None:
        self._loop, self._job, self._port = loop, job, port
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._connecting = 0
        self._cancelled = False

    def start(self, host: Host, client: Client, tries: int = 1) -> None:
        self._waiting.append(lambda: self._connect(host, client, tries))
        self._admit()

    def cancel(self) -> None:
        self._cancelled = True

    def _admit(self) -> None:
        while self._waiting and self._connecting < _MOST_AT_ONCE:
            self._waiting.popleft()()

    def _connect(self, host: Host, client: Client, tries: int) -> None:
        if self._cancelled:
            client.ended()
            return
        self._connecting += 1
        connected = False

        def make_way() -> None:
            timer.cancel()
            self._connecting -= 1
            self._admit()

        def on_ready(reading: int, writing: int) -> None:
            nonlocal connected
            connected = True
            make_way()
            carrier.forget_words()
            client.connected(reading, writing)

        def on_exit() -> None:
            if not connected:
                make_way()
            if not connected and tries < _TRIES and _may_pass(carrier.last_words):
                # Spread over the whole interval, or those that were shed together would come back together.
                wait = random.uniform(0.05, min(0.2 * 2**tries, _LONGEST_WAIT))
                self._loop.after(wait, lambda: self.start(host, client, tries + 1))
            else:
                client.ended()

        carrier, reading, writing = spawn_transport(self._loop, self._command(host), os.environ, on_exit)
        client.carried_by(carrier)
        # ssh bounds the connection itself. This is for a login script that hangs, with room for one that is only slow.
        timer = self._loop.after(6 * self._job.host_timeout, carrier.kill)
        Bootstrap.of_shell(self._loop, reading, writing, self._job, host, on_ready)

    def _command(self, host: Host) -> list[str]:
        limit = math.ceil(self._job.host_timeout)
        # Nothing here bears on host keys. Batch mode turns a question that nobody could answer into an error.
        options = {"BatchMode": "yes", "RemoteCommand": "none", "ConnectTimeout": limit}
        options |= {"ServerAliveInterval": limit, "ServerAliveCountMax": 2}
        port = ["-p", str(self._port)] if self._port else []
        flags = [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
        name = host.name.replace("[", "").replace("]", "")
        return ["ssh", "-T", *flags, *port, "--", name, f"exec sh -c '{SHELL_SCRIPT}'"]
