"""One srun step with a task on each node, in which every task connects back to the coordinator over TCP.

Fabrics such as Slingshot let only the tasks of one step reach each other. srun's own streams cannot serve such a step:
it copies its stdin to every task, so one dead node would block the messages to all the others.

Each task makes two connections, which become its stdin and stdout, and its stderr. It proves itself with a token from
its environment. The port is open only until every node has connected.
"""

import contextlib
import hmac
import os
import socket
from collections.abc import Callable, Mapping, Sequence

from muster.engines import Transport, spawn_transport
from muster.engines.bootstrap import SHELL_SCRIPT
from muster.system import sockets
from muster.system.event_loop import Loop

_CALLBACK = "MUSTER_STEP_CALLBACK"  # The port and the token.
_GREETING_SIZE = 320
_MOST_STRANGERS = 1024
_POLL = 0.25
_SRUN_WAIT = 0.15  # srun says why a task ended a moment after the task's connections have closed.
_REASON_WAIT = 2.0  # srun may report a task's exit before it has passed on what the task wrote.
_LAST_WAIT = 2.0  # srun outlives its tasks until Slurm has given up on a node that is dead.
_UNREACHABLE = "cannot connect to the coordinator"

# Any Python 3 can run this. SLURM_LAUNCH_NODE_IPADDR is the address at which Slurm itself reaches srun.
_CONNECT = f"""
import os, socket, sys
port, token = os.environ.pop("{_CALLBACK}").split()
node, address = os.environ["SLURMD_NODENAME"], os.environ["SLURM_LAUNCH_NODE_IPADDR"]
try:
    stream, errors = [socket.create_connection((address, int(port)), 10) for _ in range(2)]
except OSError as error:
    sys.exit("%s {_UNREACHABLE} at %s, port %s: %s" % (node, address, port, error))
for kind, connection, fds in ("stream", stream, (0, 1)), ("errors", errors, (2,)):
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(" ".join([token, kind, node]).encode().ljust({_GREETING_SIZE}))
    for fd in fds:
        os.dup2(connection.fileno(), fd)
os.execvp("sh", ["sh", "-c", sys.argv[1]])
"""
_FIND_PYTHON = (
    'code=$1 script=$2; shift 2; for p in "$@" python3 python; do '
    'command -v "$p" >/dev/null && exec "$p" -I -S -c "$code" "$script"; done; '
    f'echo "$SLURMD_NODENAME {_UNREACHABLE}: it has no Python" >&2; exit 127'
)

# It gets a node's name, and the file descriptors of its task's stream and of its stderr.
OnTask = Callable[[str, int, int], object]


class SharedStep:
    """Starts the step. Either `on_task` is called for every node, once all have connected, or `on_failure` is called.

    Each task then runs the bootstrap's `SHELL_SCRIPT`.
    """

    def __init__(
        self,
        loop: Loop,
        srun: Sequence[str],
        env: Mapping[str, str],
        nodes: Sequence[str],
        pythons: Sequence[str],
        on_task: OnTask,
        on_failure: Callable[[], object],
    ) -> None:
        self._loop, self._nodes, self._on_task, self._on_failure = loop, dict.fromkeys(nodes), on_task, on_failure
        self._token = os.urandom(16).hex()
        self._listener = sockets.listen_tcp(0)
        self._strangers: dict[socket.socket, bytes] = {}  # What each has sent of its greeting.
        self._arrived: dict[tuple[str, str], socket.socket] = {}
        self._is_starting = True
        self._tasks: set[Task] = set()
        env = {**env, _CALLBACK: f"{self._listener.getsockname()[1]} {self._token}"}
        argv = [*srun, "sh", "-c", _FIND_PYTHON, "sh", _CONNECT, SHELL_SCRIPT, *pythons]
        self.srun, self._output, writing = spawn_transport(loop, argv, env, self._on_srun_exit)
        os.close(writing)
        loop.on_readable(self._output, self._discard_output)
        loop.on_readable(self._listener.fileno(), self._accept)
        loop.after(_POLL, self._look_for_failure)

    @property
    def awaited(self) -> list[str]:
        """The nodes that have yet to connect."""
        return [node for node in self._nodes if self._is_starting and (node, "errors") not in self._arrived]

    @property
    def why_it_failed(self) -> str:
        """A task's own reason for not connecting, or else the first line that srun printed."""
        lines = self.srun.stderr.splitlines() or ["srun gave no reason"]
        return next((line for line in lines if _UNREACHABLE in line), lines[0])

    def transport(self, node: str, errors: int, on_exit: Callable[[], object]) -> Transport:
        """Return the transport for a task that was passed to `on_task`."""
        self._tasks.add(task := Task(self._loop, errors, on_exit, node, self.srun, self._on_task_closed))
        return task

    def cancel(self) -> None:
        """End the step if it is still starting. The tasks that have connected exit when their connections close."""
        if self._is_starting:
            self._stop_listening()
            self.srun.kill()
            for connection in self._arrived.values():
                connection.close()

    def _discard_output(self) -> None:
        if not os.read(self._output, 1 << 16):  # Only a site's prolog writes here.
            self._loop.on_readable(self._output, None)
            os.close(self._output)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if len(self._strangers) >= _MOST_STRANGERS + 2 * len(self._nodes):
                self._forget(next(iter(self._strangers))).close()
            self._strangers[connection] = b""
            self._loop.on_readable(connection.fileno(), lambda: self._read_greeting(connection))

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._loop.on_readable(connection.fileno(), None)
        del self._strangers[connection]
        return connection

    def _read_greeting(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(_GREETING_SIZE - len(self._strangers[connection]))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._strangers[connection] = greeting = self._strangers[connection] + data
        if data and len(greeting) < _GREETING_SIZE:
            return
        self._forget(connection)
        token, _, rest = greeting.partition(b" ")
        kind, _, node = rest.decode(errors="replace").strip().partition(" ")
        if not hmac.compare_digest(token, self._token.encode()) or node not in self._nodes:
            connection.close()
            return
        self._arrived[node, kind] = connection
        if len(self._arrived) == 2 * len(self._nodes):
            self._stop_listening()
            for name in self._nodes:
                self._on_task(name, self._arrived[name, "stream"].detach(), self._arrived[name, "errors"].detach())

    def _stop_listening(self) -> None:
        self._is_starting = False
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for connection in list(self._strangers):
            self._forget(connection).close()

    def _look_for_failure(self) -> None:
        """Give up if a task has ended without connecting, since srun itself goes on while any other task runs."""
        if not self._is_starting:
            return
        said = self.srun.stderr
        if self.srun.status is not None or _UNREACHABLE in said or "Node failure" in said:
            self._fail()
        elif ": task " in said:
            self._loop.after(_REASON_WAIT, self._fail)
        else:
            self._loop.after(_POLL, self._look_for_failure)

    def _fail(self) -> None:
        if self._is_starting:
            self.cancel()
            self._on_failure()

    def _on_task_closed(self, task: "Task") -> None:
        if self.srun.status is not None:
            self._loop.after(0, task.finish)
        elif all(each.has_closed for each in self._tasks):  # The last one waits for srun, so that nothing is left.
            self._loop.after(_LAST_WAIT, self.srun.kill)
        else:
            self._loop.after(_SRUN_WAIT, task.finish)

    def _on_srun_exit(self) -> None:
        self._look_for_failure()
        for task in self._tasks:
            if task.has_closed:
                task.finish()


class Task(Transport):
    """One node's task. Its keeper has exited when the connection that is its stderr closes."""

    def __init__(
        self,
        loop: Loop,
        errors: int,
        on_exit: Callable[[], object],
        node: str,
        srun: Transport,
        on_closed: Callable[["Task"], object],
    ) -> None:
        super().__init__(loop, errors, on_exit)
        self._node, self._srun, self._on_closed = node, srun, on_closed

    @property
    def has_closed(self) -> bool:
        return self._errors < 0

    @property
    def stderr(self) -> str:
        """What the task wrote to stderr, or else what srun said of its node."""
        lines = [line for line in self._srun.stderr.splitlines() if self._node in line.replace(":", " ").split()]
        return super().stderr or "\n".join(lines)

    def kill(self) -> None:
        """Stop waiting for the task. An agent ends its ranks by itself when it hears nothing from the coordinator."""
        if not self.has_closed:
            self._close_stderr()

    def finish(self) -> None:
        """Report that the task has ended. Its exit code is not known."""
        if self.status is None:
            self._exited(0)

    def _close_stderr(self) -> None:
        super()._close_stderr()
        self._on_closed(self)
