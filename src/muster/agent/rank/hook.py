"""The hook in every rank: it reports the exception that ended the script, and says where the script is when asked.

It replaces nothing that a script would look at or call. The exception is read from `sys.last_value` as the interpreter
begins to shut down, so it makes no difference who owns `sys.excepthook`.
"""

from __future__ import annotations

import _socket
import _thread
import atexit
import faulthandler
import fcntl
import os
import select
import sys
import threading
import time

from . import describe, packets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_signal = sys.modules["_signal"]


def install(settings: str) -> None:
    address, local_rank, grace = settings.split(":")
    if not any(finder.find_spec("muster", None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        sys.path.append(os.path.join(os.path.dirname(__file__), "importable"))
    try:
        if not faulthandler.is_enabled():
            faulthandler.enable()
        _Hook(address, int(local_rank), float(grace))
    except (OSError, RuntimeError):
        pass  # behind a wrapper that changed user or network: the agent still has the rank's standard error


class _Hook:
    def __init__(self, address: str, local_rank: int, grace: float) -> None:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.connect(f"\0{address}")
            credentials = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
            if credentials[1] != os.geteuid():
                raise PermissionError  # the agent will hang up, and that must not be taken for its death
            # Out of the way of the script's own descriptors, even if it closes them all and opens others.
            high = min(os.sysconf("SC_OPEN_MAX") * 3 // 4, 900)
            self._fd = fcntl.fcntl(connection.fileno(), fcntl.F_DUPFD_CLOEXEC, high)
        finally:
            connection.close()
        self._inode = os.fstat(self._fd).st_ino
        self._pid, self._main_thread = os.getpid(), _thread.get_ident()
        self._grace = grace
        self._size = os.environ.get("WORLD_SIZE")  # the script may change it, to form a smaller group
        self._lock = _thread.allocate_lock()
        self._reported = False
        self._send(("hello", local_rank))
        self._before_shutdown(self._report_exception)

        # Made of builtins, the thread has no Python frame while it waits, and so appears in nobody's stack dump.
        # It waits in poll, which neither fails nor takes a byte if the script has closed or reused the descriptor.
        waiter = select.poll()
        waiter.register(self._fd, select.POLLIN)
        # With every signal blocked, it cannot take one that the script has blocked in order to wait for it.
        previous = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(any, (map(self._answer, iter(waiter.poll, None)),))
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, previous)

    @staticmethod
    def _before_shutdown(callback: Any) -> None:
        """Run before threads are joined, which can take for ever, and before the thread pools' own callbacks."""

        class Callbacks(list):  # type: ignore[type-arg]
            def __reversed__(self) -> Any:
                return iter([callback, *self[::-1]])

        vars(threading)["_threading_atexits"] = Callbacks(getattr(threading, "_threading_atexits", ()))
        atexit.register(callback)

    def _report_exception(self) -> None:
        if self._reported or os.getpid() != self._pid:
            return
        self._reported = True
        try:
            error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
            # Debuggers and test runners set these too, for exceptions that never reached the top.
            if error is not None and (describe.reached_top(traceback) if traceback else isinstance(error, SyntaxError)):
                final = traceback is not None and _only_prints(sys.excepthook)
                self._send(("raised", describe.error(error), final))
        except Exception:
            pass

    def _answer(self, _: object) -> bool:
        """Returns whether to stop listening."""
        try:
            if not self._connected():
                return True
            question = os.read(self._fd, 1)
        except OSError:
            return True
        try:
            if question:
                self._send(("stack", *describe.stack(sys._current_frames().get(self._main_thread), self._size)))
            else:
                # The agent is dead, and the keeper will end this rank. If both were killed, nobody else is left to.
                time.sleep(self._grace + 2)
                os.killpg(0, _signal.SIGKILL)
        except Exception:
            pass
        return not question

    def _connected(self) -> bool:
        """A script may have closed every descriptor, and this number may now be one of its files."""
        try:
            return os.fstat(self._fd).st_ino == self._inode
        except OSError:
            return False

    def _send(self, value: Any) -> None:
        with self._lock:
            if self._connected():
                packets.send(self._fd, value)


def _only_prints(excepthook: Any) -> bool:
    """Any other may be exiting with 0 right now, and then only the exit code can tell whether the rank failed."""
    while getattr(excepthook, "__name__", "") == "_distributed_excepthook":  # torch's, around the one before it
        excepthook = next(cell.cell_contents for cell in excepthook.__closure__ if callable(cell.cell_contents))
    return bool(excepthook is sys.__excepthook__)
