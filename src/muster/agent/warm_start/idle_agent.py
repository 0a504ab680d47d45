"""The agent between two jobs, under `--keep-warm`. `agent/warm_start/keep_warm.py` explains why it stays."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from typing import Any, NoReturn

import muster
from muster.agent.agent import Agent
from muster.agent.warm_start import keep_warm
from muster.agent.warm_start.warm_parent import WarmParent
from muster.paths import remove_tree
from muster.rank import ipc
from muster.system import network, processes
from muster.system.event_loop import Loop
from muster.system.unix_sockets import accept_own

_CATCH_UP_WAIT = 3.0  # seconds for which the launch that has just ended waits for the libraries that it learned of
_ENTRY = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from muster.agent.warm_start.idle_agent import main; main(int(sys.argv[2]))"
)


def serve_and_stay(identity: str, reading: int, writing: int, keeper: int, scratch: str) -> None:
    """Be the agent of one job, and then wait for the next."""
    _serve(
        Agent(reading, writing, keeper, scratch, may_stay=True),
        {"identity": identity, "keeper": keeper, "scratch": scratch, "until": 0.0},
    )


def _serve(agent: Agent, state: dict[str, Any]) -> None:
    agent.run()
    job, parent = agent.job, agent.parent
    until = time.time() + job.keep_warm if job and job.keep_warm else state["until"]
    if job and parent.usable and until > time.time():
        _replace_self({**state, "until": until, "parent": parent.hand_over(), "program": job.program.target})
    _end_parent(parent)


def _replace_self(state: dict[str, Any]) -> NoReturn:
    fd = os.memfd_create("muster-kept", 0)  # the state holds the job's variables, and so stays out of argv
    os.write(fd, json.dumps(state).encode())
    os.set_inheritable(state["keeper"], True)
    root = os.path.dirname(os.path.dirname(os.path.abspath(muster.__file__)))
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _ENTRY, root, str(fd)])


def _end_parent(parent: WarmParent) -> None:
    processes.send(processes.descendants(), signal.SIGKILL)
    for folder in parent.temporary_folders:
        remove_tree(folder)


def main(state_fd: int) -> None:
    with open(state_fd, "rb") as file:
        file.seek(0)
        state = json.load(file)
    processes.set_name("muster-agent")
    os.set_inheritable(state["keeper"], False)
    loop = Loop()
    parent = WarmParent(loop)
    parent.take_over(state["parent"])
    stream = _StandingBy(loop, parent, state).wait()
    if stream is None:
        _end_parent(parent)
    else:
        _serve(Agent(stream, stream, state["keeper"], state["scratch"], may_stay=True, kept=(loop, parent)), state)


class _StandingBy:
    def __init__(self, loop: Loop, parent: WarmParent, state: dict[str, Any]) -> None:
        self._loop, self._parent, self._state = loop, parent, state
        self._path = keep_warm.record_path(state["identity"])
        self._endpoint = f"muster-warm-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._null = os.open(os.devnull, os.O_RDWR)
        self._stream: int | None = None
        self._is_over = self._has_let_go = False
        self._ended_by: socket.socket | None = None  # stays open, so that `muster clean` returns once we have exited

    def wait(self) -> int | None:
        """Return the next job's stream, or None when it is time to exit."""
        loop = self._loop
        if earlier := keep_warm.read(self._path):  # of a launch that ran beside ours
            keep_warm.end(earlier)
        self._listener.bind(f"\0{self._endpoint}")
        self._listener.listen()
        self._listener.setblocking(False)
        if not self._write_record():
            return None
        os.dup2(self._null, 0)
        loop.on_readable(self._listener.fileno(), self._accept)
        loop.on_readable(self._state["keeper"], self._end)
        loop.on_signals([signal.SIGCHLD, signal.SIGTERM, signal.SIGINT], self._on_signal)
        timers = [loop.after(self._state["until"] - time.time(), self._end), loop.after(_CATCH_UP_WAIT, self._let_go)]
        self._parent.on_lost = self._end
        self._parent.catch_up([self._null] * 3)
        self._parent.when_settled(self._on_caught_up)
        loop.run()
        for timer in timers:
            timer.cancel()
        self._parent.on_lost = lambda: None
        loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        if (kept := keep_warm.read(self._path)) and kept.endpoint == self._endpoint:
            os.unlink(self._path)
        if self._ended_by:
            self._ended_by.detach()
        return self._stream

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._loop.reap()
        else:
            self._end()

    def _on_caught_up(self) -> None:
        self._parent.forget_cost()
        if not self._is_over:
            self._write_record()
            self._let_go()

    def _let_go(self) -> None:
        """Tell the last job's coordinator that it may exit."""
        if not self._has_let_go:
            self._has_let_go = True
            with contextlib.suppress(OSError):
                os.write(2, keep_warm.KEPT)
            os.dup2(self._null, 2)

    def _end(self) -> None:
        self._is_over = True
        self._loop.stop()

    def _write_record(self) -> bool:
        state = self._state
        kept = keep_warm.Kept(
            identity=state["identity"],
            endpoint=self._endpoint,
            keeper=os.getppid(),
            agent=os.getpid(),
            machine=network.machine(),
            folder=os.getcwd(),
            program=state["program"],
            libraries=list(self._parent.libraries),
            until=state["until"],
        )
        temporary = f"{self._path}.{os.getpid()}"
        try:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                json.dump(kept._asdict(), file)
            os.rename(temporary, self._path)
        except OSError:
            return False  # nobody could find us, or end us
        return True

    def _accept(self) -> None:
        if self._is_over or not (accepted := accept_own(self._listener)):
            return
        connection = accepted[0]
        request = ipc.receive(connection.fileno())
        if request is False:
            self._ended_by = connection
            self._end()
            return
        with connection, contextlib.suppress(OSError, ValueError):
            if request is not None:  # else it only wanted to know that we are here
                self._begin_job(connection, request)

    def _begin_job(self, connection: socket.socket, env: dict[str, str]) -> None:
        stdin, errors, stream = socket.recv_fds(connection, 1, 3)[1]
        os.set_inheritable(stream, False)
        self._let_go()
        for fd, target in ((stdin, 0), (errors, 2)):
            os.dup2(fd, target)
            os.close(fd)
        os.environ.clear()
        os.environ.update(env)
        self._stream = stream
        self._end()
        connection.sendall(b"y")
