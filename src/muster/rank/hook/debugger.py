"""Tell the agent when this process is at pdb's prompt, and serve that prompt to `muster debug` if stdin cannot.

`breakpoint()`, `pdb.set_trace()`, `pdb.post_mortem()` and `torch.distributed.breakpoint()` all prompt through
`Pdb.interaction`, so only that is wrapped, and only once pdb is imported. `sys.breakpointhook` stays Python's own, and
so follows PYTHONBREAKPOINT.

Each pause is one connection to the agent's `HookServer`. `agent/breakpoints.py` is the other side.
"""

from __future__ import annotations

import _socket
import os
import sys

from .. import ipc
from ..import_hooks import call_after_import
from . import exceptions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_OUTPUT = 1 << 20  # characters between two prompts
_PACKET_CHARACTERS = 1 << 15


class _Agent:
    """How this process reaches its agent. A forked worker inherits this, and an own rank replaces it."""

    connect: Callable[[], int] | None = None
    local_rank = 0


def install(connect: Callable[[], int], local_rank: int) -> None:
    """Report the pauses of this process as those of `local_rank`. `connect` returns a new connection to the agent."""
    if _Agent.connect is None:
        call_after_import("pdb", _wrap_interaction)
    _Agent.connect, _Agent.local_rank = connect, local_rank


def _wrap_interaction(pdb: Any) -> None:
    original = getattr(getattr(pdb, "Pdb", None), "interaction", None)
    if original is None:  # the user has a module of that name
        return

    def interaction(self: Any, frame: Any, traceback: Any) -> Any:
        console = self.stdin if isinstance(getattr(self, "stdin", None), _Console) else None
        if console and console.fd is not None:  # this is the inner debugger of pdb's `debug` command
            return original(self, frame, traceback)
        # ipdb draws its own prompt, and remote-pdb has its own socket. They keep those, and only count as paused.
        is_plain = bool(console) or (self.use_rawinput and type(self).cmdloop is pdb.Pdb.cmdloop)
        try:
            fd, is_served = _pause(_where(frame, traceback), is_plain, has_stdin=not console and _has_stdin())
        except OSError:
            return original(self, frame, traceback)
        if is_served:
            console = self.stdin = self.stdout = console or _Console(self)
            console.fd = fd
            # pdb would otherwise take the SIGINT that stops the job for a request to pause again.
            self.use_rawinput, self.nosigint = False, True
            # `interact` reads the rank's own stdin, and so would end at once and print into the job's output.
            self.do_interact = lambda _: self.error("`muster debug` has no `interact`; type Python at this prompt")
        try:
            return original(self, frame, traceback)
        finally:
            if console:
                console.flush()
                console.fd = None
            _resume(fd)

    pdb.Pdb.interaction = interaction


def _pause(where: str, is_plain: bool, *, has_stdin: bool) -> tuple[int, bool]:
    """Report the pause. Return its connection, and whether the prompt is to be served there."""
    assert _Agent.connect
    fd = _Agent.connect()
    os.set_blocking(fd, True)  # the script may have given sockets a default timeout
    ipc.send(fd, ("paused", _Agent.local_rank, where, bool(is_plain), has_stdin))
    return fd, bool(ipc.receive(fd))


def _resume(fd: int) -> None:
    connection = _socket.socket(fileno=fd)
    try:
        connection.shutdown(_socket.SHUT_RDWR)  # a process that was forked at the prompt holds the socket too
    except OSError:
        pass
    connection.close()


def _has_stdin() -> bool:
    try:
        return not os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(os.devnull))
    except (OSError, ValueError, AttributeError):  # the script has put an object of its own there
        return sys.stdin is not None


def _where(frame: Any, traceback: Any) -> str:
    """Return the innermost line of the user's own code, since `torch.distributed.breakpoint` stops inside torch."""
    from ..paths import display_path, is_installed

    walked = exceptions.walk(frame or getattr(traceback, "__traceback__", traceback))
    own = [each for each in walked if not is_installed(each[0].f_code.co_filename)]
    places = [f"{display_path(each.f_code.co_filename)}:{line}" for each, line in own or walked]
    return places[-1] if places else "an unknown line"


class _Console:
    """The stdin and stdout of a debugger whose prompt is served. What it prints between two pauses is kept."""

    encoding = "utf-8"

    def __init__(self, debugger: Any) -> None:
        self.fd: int | None = None
        self._debugger = debugger
        self._unsent = ""
        self._written = 0

    def write(self, text: str) -> int:
        room, self._written = _MAX_OUTPUT - self._written, self._written + len(text)
        if len(text) <= room or (text == self._debugger.prompt):
            self._unsent += text
        elif room >= 0:
            self._unsent += f"{text[:room]}\n*** Muster shows only {_MAX_OUTPUT:,} characters of one command\n"
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        """Send the whole lines. An unfinished one may be the prompt."""
        if self.fd is not None:
            lines, newline, self._unsent = self._unsent.rpartition("\n")
            self._send("text", lines + newline)

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        """Send the prompt, and wait for a line. A client that leaves is not noticed here, so the rank stays paused."""
        self.flush()
        self._send("text", self._unsent[:-_PACKET_CHARACTERS])
        prompt, self._unsent, self._written = self._unsent[-_PACKET_CHARACTERS:], "", 0
        while self.fd is not None:
            self._send("prompt", prompt)
            kind, text = ipc.receive(self.fd) or ("closed", "")
            if kind == "line":
                return f"{text}\n"
            if kind != "attach":
                break
            self._debugger.print_stack_entry(self._debugger.stack[self._debugger.curindex])
        return ""

    def _send(self, kind: str, text: str) -> None:
        assert self.fd is not None
        parts = [text[start : start + _PACKET_CHARACTERS] for start in range(0, len(text), _PACKET_CHARACTERS)]
        try:
            for part in parts if kind == "text" else [text]:
                ipc.send(self.fd, (kind, part))
        except OSError:
            pass  # the agent has gone, which `readline` is about to find
