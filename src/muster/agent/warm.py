"""The agent's side of the warm parent. Whatever goes wrong with it, ranks can still start cold."""

import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from muster.agent import codec, processes
from muster.agent.assignment import RANK_FOLDER, Assignment, is_interpreter, with_hook
from muster.agent.capture import Tap
from muster.agent.events import Checked
from muster.agent.inbox import Inbox
from muster.agent.loop import Loop
from muster.agent.uplink import Uplink
from muster.job import plan
from muster.job.model import STDERR, STDOUT
from muster.rank import ipc


class WarmParent:
    """It also reads the user's code, under the ranks' Python. So it is started for a cold job too, and soon exits."""

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        assignment: Assignment,
        env: dict[str, str],
        on_scanned: Callable[[Checked | None], object],
        *,
        preload: bool = True,
    ) -> None:
        job = assignment.job
        warm = job.warm and preload
        self._born = time.time_ns()
        self._basis: dict[str, list[str]] | None = None  # what the scan found, on which the preload rests
        self.pid: int | None = None
        self.taps: dict[int, Tap] = {}
        self.libraries: tuple[str, ...] = ()
        self.has_torch = False
        self.was_lost = False  # it was killed, and nothing speaks against another
        self.temporary_folders: list[str] = []  # libraries made these as they were preloaded
        self.seconds = 0.0
        self.reason = _obstacle(assignment)
        self._env = env
        self._asked: Sequence[str] = ()
        self._control: Inbox | None = None
        self._findings: Inbox | None = None
        self._ready = False
        self._on_ready: Callable[[], object] | None = None
        self._on_forked: Callable[[list[int] | None], object] | None = None
        if self.reason:
            loop.after(0, lambda: on_scanned(None))
            return

        for stream in (STDOUT, STDERR):
            self.taps[stream] = Tap(loop, uplink, assignment.terminal_for(0, stream))
        (control, their_control), (findings, their_findings) = socket.socketpair(), socket.socketpair()
        fds = {stream: tap.writing for stream, tap in self.taps.items()}
        fds |= {ipc.CONTROL: their_control.detach(), ipc.FINDINGS: their_findings.detach()}
        early_env = {name: value for name, value in env.items() if name not in plan.late_variables(job)}
        argv = plan.command(job, None) if warm else [job.program.python, "-c", ""]
        self.pid = self._group = processes.spawn(argv, with_hook(early_env, "parent"), fds)
        for fd in fds.values():
            os.close(fd)

        def on_findings(packet: Any) -> None:
            if self._findings:
                self._findings.close()
            self._basis = packet and packet["basis"]
            on_scanned(None if packet is None else codec.build(Checked, packet))

        self._findings = Inbox(loop, findings, on_findings)
        self._control = Inbox(loop, control, self._on_packet)
        order = {"kind": job.program.kind, "target": job.program.target, "warm": warm, "plan": job.warm}
        # A script may well print its help, and exit, before it comes to its imports.
        checked = preload and job.check != "never" and {"-h", "--help"}.isdisjoint(job.program.args)
        order |= {"check": checked, "compare": assignment.expected.host_count > 1}
        self._send({**order, "late": plan.late_variables(job), "late_flags": job.late_flags})
        if not warm:
            self._close("as --cold asks")

    @property
    def usable(self) -> bool:
        return self._control is not None

    def suits(self, env: dict[str, str]) -> bool:
        """Whether the preload read only what ranks with these variables would have read."""
        return all(env.get(name) == self._env.get(name) for name in self._asked)

    def may_be_outdated(self) -> bool:
        """Whether a file of the user's has changed since it was read. A second's slack covers a file server's clock."""
        try:
            return any(os.stat(file).st_ctime_ns > self._born - 10**9 for file in (self._basis or {}).get("files", ()))
        except OSError:
            return True

    def renew(self, fresh: "WarmParent") -> bool:
        """Take a later scan, if the program still begins with the same imports, and sets no other variables."""
        old, new = self._basis, fresh._basis
        if not (old and new and new["statements"][: len(old["statements"])] == old["statements"]):
            return False
        self._born, old["files"] = fresh._born, new["files"]
        return set(new["written"]) <= set(old["written"])

    def close_taps(self) -> None:
        while self.taps:
            _, tap = self.taps.popitem()
            tap.drain()
            tap.close()

    def changes(self, env: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in env.items() if self._env.get(name) != value}

    def when_settled(self, callback: Callable[[], object]) -> None:
        """Call back once it is ready to fork, or is known not to be usable."""
        if self._ready or not self.usable:
            callback()
        else:
            self._on_ready = callback

    def fork(self, specs: list[dict[str, Any]], on_forked: Callable[[list[int] | None], object]) -> None:
        """Each spec's `fds` travel with it. The answer is the children's pids, or None if none was started."""
        self._on_forked = on_forked
        self._send([{**spec, "fds": len(spec["fds"])} for spec in specs], [spec["fds"] for spec in specs])

    def drain(self) -> None:
        if self._control:
            self._control.drain()

    def release(self) -> None:
        """Let it exit: no more ranks are to be forked."""
        self._close("the warm parent has gone")

    def kill(self) -> None:
        if self.usable and not self._on_forked:
            self._on_ready, self.was_lost = None, True
            processes.send([-self._group], signal.SIGKILL)
            self.release()

    def _send(self, value: Any, fd_lists: Sequence[list[int]] = ()) -> None:
        assert self._control
        try:
            self._control.socket.sendall(ipc.pack(value))
            for fds in fd_lists:
                socket.send_fds(self._control.socket, [b"."], fds)
        except OSError:
            self._control.socket.shutdown(socket.SHUT_RDWR)  # the inbox then reports the loss

    def _on_packet(self, packet: Any) -> None:
        if packet is None:
            self.was_lost = self._ready
            self._close("the warm parent ended unexpectedly")
        elif not self._ready:
            self._ready = True
            self.temporary_folders = packet["temporary"]
            self.pid, self.libraries, self.has_torch = packet["pid"], tuple(packet["libraries"]), packet["has_torch"]
            self.seconds, self.reason, self._asked = packet["seconds"], packet["reason"], packet["asked"]
        on_ready, on_forked, self._on_ready, self._on_forked = self._on_ready, self._on_forked, None, None
        if on_ready:
            on_ready()
        if on_forked:
            on_forked(packet)

    def _close(self, reason: str) -> None:
        if self._control:
            self._control.close()
        self._control, self.pid, self.libraries, self.has_torch, self.reason = None, None, (), False, reason


def _obstacle(assignment: Assignment) -> str | None:
    program = assignment.job.program
    if program.kind == "executable":
        return f"{program.target} is run without Python"
    if not is_interpreter(program.python):
        return f"{program.python} is a wrapper, not an interpreter"
    if os.pathsep in RANK_FOLDER:
        return f"Muster is installed in a folder with {os.pathsep!r} in its name"
    return None
