"""The agent's side of the warm parent. Whatever goes wrong with it, ranks can still start cold."""

import contextlib
import os
import signal
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from muster.agent.connection import Uplink
from muster.agent.host_setup import RANK_FOLDER, Assignment, is_interpreter
from muster.agent.monitor.inbox import Inbox
from muster.agent.output.capture import Tap
from muster.agent.warm_start.profiles import WorkingProfile
from muster.job import plan
from muster.job.model import STDERR, STDOUT
from muster.paths import home_folder
from muster.rank import ipc
from muster.rank.ipc import with_hook
from muster.system import open_files, processes
from muster.system.event_loop import Loop

PROFILES = "imports"  # the folder of import profiles, in MUSTER_HOME


class WarmParent:
    """Starts the warm parent, has it import what the next ranks will need, and has it fork them."""

    def __init__(self, loop: Loop) -> None:
        self.pid: int | None = None
        self.taps: dict[int, Tap] = {}
        self.libraries: tuple[str, ...] = ()
        self.has_torch = False
        self.temporary_folders: set[str] = set()  # libraries made these as they were preloaded
        self.seconds = 0.0  # of importing, since the last fork
        self.reason: str | None = None  # why something, or everything, is not preloaded
        self.on_lost: Callable[[], object] = lambda: None
        self._loop = loop
        self._group = 0
        self._profile: WorkingProfile | None = None
        self._control: Inbox | None = None
        self._order: dict[str, Any] = {}
        self._env: dict[str, str] = {}
        self._streams: list[int] = []
        self._unanswered = 0  # requests to prepare; a launch may come while it is still catching up
        self._why_again: str | None = None
        self._on_ready: Callable[[], object] | None = None
        self._on_forked: Callable[[list[int] | None], object] | None = None

    @property
    def usable(self) -> bool:
        return self._control is not None

    @property
    def helpers(self) -> list[int]:
        """The processes that are ours, and not the job's."""
        return [pid for pid in (self.pid, self._profile and self._profile.copier) if pid]

    def prepare(self, uplink: Uplink, assignment: Assignment, env: dict[str, str]) -> None:
        """Import what ranks with these variables will need. Earlier imports are used where they can be."""
        job = assignment.job
        self._env, self._on_ready = env, None
        if obstacle := why_not_python(assignment) or (None if job.warm else "as --cold asks"):
            self._close(obstacle)
            return
        for stream in {STDOUT, STDERR} - self.taps.keys():
            self.taps[stream] = Tap(self._loop, uplink, assignment.terminal_for(0, stream))
        self._profile = self._profile or WorkingProfile(self._loop, _profile_path(assignment), assignment.scratch)
        late = plan.late_variables(job)
        early_env = {name: value for name, value in env.items() if name not in late}
        self._order = {
            "kind": job.program.kind,
            "target": job.program.target,
            "args": list(job.program.args),
            "argv": plan.command(job, None),
            "env": early_env,
            "late": list(late),
            "secrets": list(job.secrets),
            "profile": self._profile.path,
            "records": not asks_for_help(job.program.args),
            "hook_variables": {
                name: value for name, value in with_hook(early_env, "parent").items() if early_env.get(name) != value
            },
        }
        self._request([0, self.taps[STDOUT].writing, self.taps[STDERR].writing])

    def catch_up(self, streams: list[int]) -> None:
        """Import what the last job's ranks turned out to need, with these as its standard streams."""
        self._request(streams)

    def is_prepared_for(self, env: dict[str, str]) -> bool:
        return env == self._env

    def changes(self, env: dict[str, str]) -> dict[str, str]:
        """Return the variables that a rank has to set."""
        return {name: value for name, value in env.items() if self._order["env"].get(name) != value}

    def when_settled(self, callback: Callable[[], object]) -> None:
        """Call back once it is ready to fork, or is known not to be usable."""
        if self._unanswered:
            self._on_ready = callback
        else:
            callback()

    def fork(self, specs: list[dict[str, Any]], on_forked: Callable[[list[int] | None], object]) -> None:
        """Each spec's `fds` travel with it. The answer is the children's pids, or None if none was started."""
        self._on_forked = on_forked
        self._send([{**spec, "fds": len(spec["fds"])} for spec in specs], [spec["fds"] for spec in specs])

    def close_taps(self) -> None:
        while self.taps:
            _, tap = self.taps.popitem()
            os.close(tap.writing)
            tap.drain()
            tap.close()

    def drain(self) -> None:
        if self._control:
            self._control.drain()

    def release(self) -> None:
        """Let it exit: no more ranks are to be forked."""
        self._close("the warm parent has gone")

    def cancel(self) -> None:
        """Give up an import that is under way."""
        self._on_ready = None
        if self._unanswered:
            self._kill()

    def keep_profile(self) -> None:
        """For the end of a job, whose scratch folder is about to be removed."""
        if self._profile:
            self._profile.close()
            self._order["profile"], self._profile = self._profile.lasting, None

    def hand_over(self) -> dict[str, Any]:
        """Return what `take_over` needs in the program that replaces this one."""
        assert self._control
        open_files.restore()  # that program would take the raised limit for the user's
        os.set_inheritable(fd := self._control.socket.fileno(), True)
        state = {"order": self._order, "libraries": self.libraries, "temporary": sorted(self.temporary_folders)}
        return {**state, "fd": fd, "pid": self.pid, "group": self._group}

    def take_over(self, state: dict[str, Any]) -> None:
        os.set_inheritable(state["fd"], False)
        self._control = Inbox(self._loop, socket.socket(fileno=state["fd"]), self._on_packet)
        self.pid, self._group, self._order = state["pid"], state["group"], state["order"]
        self.libraries, self.temporary_folders = tuple(state["libraries"]), set(state["temporary"])

    def _request(self, streams: list[int]) -> None:
        if not self._control:
            env = self._order["env"] | self._order["hook_variables"]
            self.pid, connection = start_helper(self._order["argv"], env, dict(enumerate(streams)))
            self._group, self._control = self.pid, Inbox(self._loop, connection, self._on_packet)
        self._unanswered, self._streams = self._unanswered + 1, streams
        self._send(self._order, [streams])

    def _send(self, value: Any, fd_lists: Sequence[list[int]]) -> None:
        assert self._control
        try:
            self._control.socket.sendall(ipc.pack(value))
            for fds in fd_lists:
                socket.send_fds(self._control.socket, [b"."], fds)
        except OSError:
            self._control.socket.shutdown(socket.SHUT_RDWR)  # the inbox then reports the loss

    def _on_packet(self, packet: Any) -> None:
        if packet is None:
            self._close("the warm parent ended unexpectedly")
            self.on_lost()
        elif "standby" in packet:
            self.pid = packet["standby"]
        elif self._unanswered and "outdated" in packet:
            self._why_again = f"what had been imported earlier could not be used, because {packet['outdated']}"
            self._kill()
            self._request(self._streams)
        elif self._unanswered:
            self._unanswered -= 1
            self.temporary_folders.update(packet["temporary"])
            self.pid, self.libraries, self.has_torch = packet["pid"], tuple(packet["libraries"]), packet["has_torch"]
            self.seconds += packet["seconds"]
            self.reason = "; ".join(filter(None, [self._why_again, packet["reason"]])) or None
        if self._unanswered:
            return
        on_ready, on_forked, self._on_ready, self._on_forked = self._on_ready, self._on_forked, None, None
        if on_ready:
            on_ready()
        if on_forked:
            on_forked(packet)
            self.forget_cost()

    def forget_cost(self) -> None:
        """Leave the imports so far out of what the next start reports."""
        self.seconds, self._why_again = 0.0, None

    def _kill(self) -> None:
        processes.send([-self._group], signal.SIGKILL)
        self.release()

    def _close(self, reason: str) -> None:
        if self._control:
            self._control.close()
        self._control, self.pid, self.libraries, self.has_torch, self.reason = None, None, (), False, reason
        self._unanswered = 0


def start_helper(argv: Sequence[str], env: Mapping[str, str], streams: dict[int, int]) -> tuple[int, socket.socket]:
    """Start a process under the ranks' Python, and return its pid and a socket to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        return processes.spawn(argv, env, {**streams, ipc.CONTROL_FD: theirs.fileno()}), ours


def asks_for_help(args: Sequence[str]) -> bool:
    """A script may well print its help, and exit, before it comes to its imports."""
    return "-h" in args or "--help" in args


def why_not_python(assignment: Assignment) -> str | None:
    """Return why Muster's own code cannot run in the program's interpreter, if it cannot."""
    program = assignment.job.program
    if program.kind == "executable":
        return f"{program.target} is run without Python"
    if not is_interpreter(program.python):
        return f"{program.python} is a wrapper, not an interpreter"
    if os.pathsep in RANK_FOLDER:
        return f"Muster is installed in a folder with {os.pathsep!r} in its name"
    return None


def _profile_path(assignment: Assignment) -> str:
    """Hosts that share a home share the profile. Without a home to write to, it still serves this job's restarts."""
    program = assignment.job.program
    identity = "\0".join([assignment.job.folder, program.python, program.kind, program.target])
    for folder in (os.path.join(home_folder(), PROFILES), assignment.scratch):
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        if os.access(folder, os.W_OK):
            break
    return os.path.join(folder, f"{zlib.crc32(os.fsencode(identity)):08x}{zlib.adler32(os.fsencode(identity)):08x}")
