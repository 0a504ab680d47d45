"""The agent between two jobs, under `--keep-warm`. `keep_warm.py` explains why the agent stays alive."""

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
from muster.system.sockets import accept_same_user, listen_unix

_CATCH_UP_TIMEOUT = 3.0  # seconds that the finished launch waits while its ranks' libraries are preloaded
_ENTRY = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from muster.agent.warm_start.idle_agent import main; main(int(sys.argv[2]))"
)


def serve_and_stay(identity: str, reading: int, writing: int, keeper: int, scratch: str) -> None:
    """Serve one job as its agent, and then wait for the next."""
    _serve(
        Agent(reading, writing, keeper, scratch, may_stay=True),
        {"identity": identity, "keeper": keeper, "scratch": scratch, "until": 0.0},
    )


def _serve(agent: Agent, state: dict[str, Any]) -> None:
    agent.run()
    job, parent = agent.job, agent.parent
    until = time.time() + job.keep_warm if job and job.keep_warm else state["until"]
    if job and parent.usable and until > time.time():
        _exec_idle_agent({**state, "until": until, "parent": parent.hand_over(), "program": job.program.target})
    _kill_parent(parent)


def _exec_idle_agent(state: dict[str, Any]) -> NoReturn:
    """Replace this process with a fresh Python that runs `main`, and keep the warm parent."""
    # The state holds the job's environment variables, which must not appear in argv.
    fd = os.memfd_create("muster-kept", 0)
    os.write(fd, json.dumps(state).encode())
    os.set_inheritable(state["keeper"], True)
    root = os.path.dirname(os.path.dirname(os.path.abspath(muster.__file__)))
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _ENTRY, root, str(fd)])


def _kill_parent(parent: WarmParent) -> None:
    processes.send(processes.descendants(), signal.SIGKILL)
    for folder in parent.temporary_folders:
        remove_tree(folder)


def main(state_fd: int) -> None:
    """Wait for the next job, and serve it. `state_fd` is a file with what the previous agent passed on."""
    with open(state_fd, "rb") as file:
        file.seek(0)
        state = json.load(file)
    processes.set_name("muster-agent")
    os.set_inheritable(state["keeper"], False)
    loop = Loop()
    parent = WarmParent(loop)
    parent.take_over(state["parent"])
    stream = _IdleAgent(loop, parent, state).wait()
    if stream is None:
        _kill_parent(parent)
    else:
        _serve(Agent(stream, stream, state["keeper"], state["scratch"], may_stay=True, kept=(loop, parent)), state)


class _IdleAgent:
    """Listens for the next launch, while the warm parent preloads what the last job's ranks imported."""

    def __init__(self, loop: Loop, parent: WarmParent, state: dict[str, Any]) -> None:
        self._loop, self._parent, self._state = loop, parent, state
        self._path = keep_warm.record_path(state["identity"])
        self._endpoint = f"muster-warm-{os.urandom(8).hex()}"
        self._listener = listen_unix(self._endpoint)
        self._null = os.open(os.devnull, os.O_RDWR)
        self._stream: int | None = None
        self._has_stopped_waiting = self._has_released_coordinator = False
        # Stays open, so that `muster clean` returns only after this process has exited.
        self._stop_connection: socket.socket | None = None

    def wait(self) -> int | None:
        """Return the next job's stream, or None when it is time to exit."""
        loop = self._loop
        if earlier := keep_warm.read_record(self._path):  # left by a launch that ran at the same time as this one
            keep_warm.stop_agent(earlier)
        if not self._write_record():
            return None
        os.dup2(self._null, 0)
        loop.on_readable(self._listener.fileno(), self._accept)
        loop.on_readable(self._state["keeper"], self._stop_waiting)
        loop.on_signals([signal.SIGCHLD, signal.SIGTERM, signal.SIGINT], self._on_signal)
        timers = [
            loop.after(self._state["until"] - time.time(), self._stop_waiting),
            loop.after(_CATCH_UP_TIMEOUT, self._release_coordinator),
        ]
        self._parent.on_lost = self._stop_waiting
        self._parent.catch_up([self._null] * 3)
        self._parent.when_ready(self._on_caught_up)
        loop.run()
        for timer in timers:
            timer.cancel()
        self._parent.on_lost = lambda: None
        loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        if (kept := keep_warm.read_record(self._path)) and kept.endpoint == self._endpoint:
            os.unlink(self._path)
        if self._stop_connection:
            self._stop_connection.detach()
        return self._stream

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._loop.reap()
        else:
            self._stop_waiting()

    def _on_caught_up(self) -> None:
        self._parent.reset_report()
        if not self._has_stopped_waiting:
            self._write_record()
            self._release_coordinator()

    def _release_coordinator(self) -> None:
        """Tell the last job's coordinator that it may exit."""
        if not self._has_released_coordinator:
            self._has_released_coordinator = True
            with contextlib.suppress(OSError):
                os.write(2, keep_warm.KEPT_MARKER)
            os.dup2(self._null, 2)

    def _stop_waiting(self) -> None:
        self._has_stopped_waiting = True
        self._loop.stop()

    def _write_record(self) -> bool:
        state = self._state
        kept = keep_warm.IdleAgentRecord(
            identity=state["identity"],
            endpoint=self._endpoint,
            keeper=os.getppid(),
            agent=os.getpid(),
            machine=network.machine_id(),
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
            return False  # without a record, no launch could find this agent, and `muster clean` could not stop it
        return True

    def _accept(self) -> None:
        """Handle a connection. The request is a job's environment, or False to exit."""
        if self._has_stopped_waiting or not (accepted := accept_same_user(self._listener)):
            return
        connection = accepted[0]
        request = ipc.receive(connection.fileno())
        if request is False:
            self._stop_connection = connection
            self._stop_waiting()
            return
        with connection, contextlib.suppress(OSError, ValueError):
            if request is not None:  # otherwise the caller only checked that this agent is alive
                self._begin_job(connection, request)

    def _begin_job(self, connection: socket.socket, env: dict[str, str]) -> None:
        """Adopt the new launch's environment, stdin, stderr and stream."""
        stdin, errors, stream = socket.recv_fds(connection, 1, 3)[1]
        os.set_inheritable(stream, False)
        self._release_coordinator()
        for fd, target in ((stdin, 0), (errors, 2)):
            os.dup2(fd, target)
            os.close(fd)
        os.environ.clear()
        os.environ.update(env)
        self._stream = stream
        self._stop_waiting()
        connection.sendall(b"y")
