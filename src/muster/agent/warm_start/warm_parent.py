"""The agent's handle on the warm parent, whose own code is in `rank/warm/`. If it fails, ranks still start cold."""

import contextlib
import os
import signal
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from muster.agent.connection import PacketReader, Uplink
from muster.agent.host_setup import RANK_FOLDER, HostSetup, is_interpreter
from muster.agent.output.capture import OutputPipe
from muster.agent.warm_start.profiles import WorkingProfile
from muster.job.model import STDERR, STDOUT
from muster.job.ranks import late_variables, rank_command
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
        self.pipes: dict[int, OutputPipe] = {}
        self.libraries: tuple[str, ...] = ()
        self.has_torch = False
        self.temporary_folders: set[str] = set()  # libraries made these as they were preloaded
        self.seconds = 0.0  # spent importing since the last fork
        self.reason: str | None = None  # why something, or everything, is not preloaded
        self.on_lost: Callable[[], object] = lambda: None
        self._loop = loop
        self._group = 0
        self._profile: WorkingProfile | None = None
        self._control: PacketReader | None = None
        self._preload_request: dict[str, Any] = {}
        self._env: dict[str, str] = {}
        self._streams: list[int] = []
        self._pending_requests = 0  # unanswered preload requests; a launch may arrive while the parent is catching up
        self._reimport_reason: str | None = None
        self._on_ready: Callable[[], object] | None = None
        self._on_forked: Callable[[list[int] | None], object] | None = None

    @property
    def usable(self) -> bool:
        return self._control is not None

    @property
    def helpers(self) -> list[int]:
        """The processes that belong to the warm start, and not to the job."""
        return [pid for pid in (self.pid, self._profile and self._profile.copier) if pid]

    def prepare(self, uplink: Uplink, setup: HostSetup, env: dict[str, str]) -> None:
        """Start preloading what ranks with this environment will need. Earlier imports are reused where possible."""
        job = setup.job
        self._env, self._on_ready = env, None
        if obstacle := why_hook_cannot_load(setup) or (None if job.warm else "--cold was given"):
            self._close(obstacle)
            return
        for stream in {STDOUT, STDERR} - self.pipes.keys():
            self.pipes[stream] = OutputPipe(self._loop, uplink, setup.terminal_for(0, stream))
        self._profile = self._profile or WorkingProfile(self._loop, _profile_path(setup), setup.scratch)
        per_rank_names = late_variables(job, setup.share)
        early_env = {name: value for name, value in env.items() if name not in per_rank_names}
        self._preload_request = {
            "kind": job.program.kind,
            "target": job.program.target,
            "outline": job.program.outline,
            "args": list(job.program.args),
            "argv": rank_command(job, None),
            "env": early_env,
            "late": list(per_rank_names),
            "secrets": list(job.secrets),
            "profile": self._profile.path,
            "records": not asks_for_help(job.program.args),
            "hook_variables": {
                name: value for name, value in with_hook(early_env, "parent").items() if early_env.get(name) != value
            },
        }
        self._request_preload([0, self.pipes[STDOUT].writing, self.pipes[STDERR].writing])

    def catch_up(self, streams: list[int]) -> None:
        """Preload what the last job's ranks imported, with `streams` as the warm parent's stdin, stdout and stderr."""
        self._request_preload(streams)

    def is_prepared_for(self, env: dict[str, str]) -> bool:
        return env == self._env

    def changes(self, env: dict[str, str]) -> dict[str, str]:
        """Return the environment variables that a rank must set on top of the warm parent's."""
        return {name: value for name, value in env.items() if self._preload_request["env"].get(name) != value}

    def when_ready(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the warm parent is ready to fork, or is known to be unusable."""
        if self._pending_requests:
            self._on_ready = callback
        else:
            callback()

    def fork(self, specs: list[dict[str, Any]], on_forked: Callable[[list[int] | None], object]) -> None:
        """Fork one process for each spec, passing its `fds` along. `on_forked` gets the pids, or None on failure."""
        self._on_forked = on_forked
        self._send([{**spec, "fds": len(spec["fds"])} for spec in specs], [spec["fds"] for spec in specs])

    def close_pipes(self) -> None:
        """Forward the warm parent's remaining output, and close its pipes."""
        while self.pipes:
            _, pipe = self.pipes.popitem()
            os.close(pipe.writing)
            pipe.drain()
            pipe.close()

    def drain(self) -> None:
        if self._control:
            self._control.drain()

    def release(self) -> None:
        """Let the warm parent exit, because no more ranks will be forked."""
        self._close("the process that preloads libraries has exited")

    def cancel(self) -> None:
        """Kill the warm parent if it is still preloading."""
        self._on_ready = None
        if self._pending_requests:
            self._kill()

    def keep_profile(self) -> None:
        """Copy the import profile to its permanent place, before the job's scratch folder is removed."""
        if self._profile:
            self._profile.close()
            self._preload_request["profile"], self._profile = self._profile.permanent_path, None

    def hand_over(self) -> dict[str, Any]:
        """Return the state that `take_over` needs after this process has called `exec`."""
        assert self._control
        open_files.restore()  # the new program would mistake the raised limit for the user's
        os.set_inheritable(fd := self._control.socket.fileno(), True)
        state = {
            "order": self._preload_request,
            "libraries": self.libraries,
            "temporary": sorted(self.temporary_folders),
        }
        return {**state, "fd": fd, "pid": self.pid, "group": self._group}

    def take_over(self, state: dict[str, Any]) -> None:
        """Adopt the warm parent that `hand_over` described."""
        os.set_inheritable(state["fd"], False)
        self._control = PacketReader(self._loop, socket.socket(fileno=state["fd"]), self._on_packet)
        self.pid, self._group, self._preload_request = state["pid"], state["group"], state["order"]
        self.libraries, self.temporary_folders = tuple(state["libraries"]), set(state["temporary"])

    def _request_preload(self, streams: list[int]) -> None:
        if not self._control:
            env = self._preload_request["env"] | self._preload_request["hook_variables"]
            self.pid, connection = start_helper(self._preload_request["argv"], env, dict(enumerate(streams)))
            self._group, self._control = self.pid, PacketReader(self._loop, connection, self._on_packet)
        self._pending_requests, self._streams = self._pending_requests + 1, streams
        self._send(self._preload_request, [streams])

    def _send(self, value: Any, fd_lists: Sequence[list[int]]) -> None:
        assert self._control
        try:
            self._control.socket.sendall(ipc.pack(value))
            for fds in fd_lists:
                socket.send_fds(self._control.socket, [b"."], fds)
        except OSError:
            self._control.socket.shutdown(socket.SHUT_RDWR)  # the reader then reports that the socket has closed

    def _on_packet(self, packet: Any) -> None:
        """Handle a packet from the warm parent: a backup's new pid, a preload report, or the pids of a fork."""
        if packet is None:
            self._close("the process that preloads libraries exited unexpectedly")
            self.on_lost()
        elif "backup" in packet:
            self.pid = packet["backup"]
        elif self._pending_requests and "outdated" in packet:
            self._reimport_reason = f"the libraries had to be imported again, because {packet['outdated']}"
            self._kill()
            self._request_preload(self._streams)
        elif self._pending_requests:
            self._pending_requests -= 1
            self.temporary_folders.update(packet["temporary"])
            self.pid, self.libraries, self.has_torch = packet["pid"], tuple(packet["libraries"]), packet["has_torch"]
            self.seconds += packet["seconds"]
            self.reason = "; ".join(filter(None, [self._reimport_reason, packet["reason"]])) or None
        if self._pending_requests:
            return
        on_ready, on_forked, self._on_ready, self._on_forked = self._on_ready, self._on_forked, None, None
        if on_ready:
            on_ready()
        if on_forked:
            on_forked(packet)
            self.reset_report()

    def reset_report(self) -> None:
        """Leave the imports made so far out of the next start's banner."""
        self.seconds, self._reimport_reason = 0.0, None

    def _kill(self) -> None:
        processes.send([-self._group], signal.SIGKILL)
        self.release()

    def _close(self, reason: str) -> None:
        if self._control:
            self._control.close()
        self._control, self.pid, self.libraries, self.has_torch, self.reason = None, None, (), False, reason
        self._pending_requests = 0


def start_helper(argv: Sequence[str], env: Mapping[str, str], streams: dict[int, int]) -> tuple[int, socket.socket]:
    """Start a process under the ranks' Python, and return its pid and a socket to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        return processes.spawn(argv, env, {**streams, ipc.CONTROL_FD: theirs.fileno()}), ours


def asks_for_help(args: Sequence[str]) -> bool:
    """Return whether the arguments ask for help. A script may print that and exit before it reaches its imports."""
    return "-h" in args or "--help" in args


def why_hook_cannot_load(setup: HostSetup) -> str | None:
    """Return why Muster's own code cannot run in the program's interpreter, if it cannot."""
    program = setup.job.program
    if program.kind == "executable":
        return f"{program.target} is run without Python"
    if not is_interpreter(program.python):
        return f"{program.python} is a wrapper script, not a Python interpreter"
    if os.pathsep in RANK_FOLDER:
        return f"Muster is installed in a folder with {os.pathsep!r} in its name"
    return None


def _profile_path(setup: HostSetup) -> str:
    """Return the path of the program's import profile, which hosts with a shared home folder share.

    If the home folder cannot be written, the profile goes in the scratch folder, where it still serves restarts.
    """
    program = setup.assignment.job.program  # as the user named it, since all functions run through one script
    identity = "\0".join([setup.job.folder, setup.job.program.python, program.kind, program.target])
    for folder in (os.path.join(home_folder(), PROFILES), setup.scratch):
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        if os.access(folder, os.W_OK):
            break
    return os.path.join(folder, f"{zlib.crc32(os.fsencode(identity)):08x}{zlib.adler32(os.fsencode(identity)):08x}")
