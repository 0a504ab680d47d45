"""The hook in every rank: it reports the exception that ended the script, and says how the script is doing when asked.

It replaces nothing that a script would look at or call. The exception is read from `sys.last_value` as the interpreter
begins to shut down, so it makes no difference who owns `sys.excepthook`.
"""

from __future__ import annotations

import _socket
import _thread
import atexit
import faulthandler
import fcntl
import itertools
import os
import select
import sys
import threading
import time

from .. import ipc
from . import exceptions, flight_recorder, own_port, progress_page, stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_signal = sys.modules["_signal"]


def install(settings: str) -> None:
    address, local_rank, grace, attempt, board_path, own_ranks_address, any_port = settings.split(":")
    progress_page.own = progress_page.Board(board_path, int(attempt))
    flight_recorder.note_place(os.environ.get("RANK"), os.environ.get("WORLD_SIZE"))
    if not any(finder.find_spec("muster", None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "importable"))
    if any_port:
        own_port.allow()
    if own_ranks_address:
        from ..takeover import single_rank

        single_rank.follow_children(own_ranks_address)
    try:
        if not faulthandler.is_enabled():
            faulthandler.enable()
        # The script may change WORLD_SIZE, to form a smaller group.
        _Hook(address, int(local_rank), float(grace), board_path, os.environ.get("WORLD_SIZE"))
    except (OSError, RuntimeError):
        pass  # behind a wrapper that changed user or network: the agent still has the rank's standard error


def install_in_own_rank(settings: str, size: int) -> _Hook:
    """Install the hook in a process that Muster did not start, as it joins a process group of `size` ranks."""
    address, rank, grace, attempt, board_path = settings.split(":")
    # Its parent ends it with SIGTERM when another rank fails, and that is no request to stop the job.
    progress_page.own = progress_page.Board(board_path, int(attempt), relays_signals=False)
    flight_recorder.note_place(rank, str(size))
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # in a notebook, sys.stderr has no descriptor
    return _Hook(address, int(rank), float(grace), board_path, str(size))


def is_own_user(connection: Any) -> bool:
    """Return whether the process at the other end of a Unix socket belongs to this user."""
    credentials = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return credentials[1] == os.geteuid()


class _Hook:
    def __init__(self, address: str, local_rank: int, grace: float, board_path: str, size: str | None) -> None:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.connect(f"\0{address}")
            if not is_own_user(connection):
                raise PermissionError  # the agent will hang up, and that must not be taken for its death
            self._fd = _out_of_the_way(connection.fileno())
        finally:
            connection.close()
        self._inode = os.fstat(self._fd).st_ino
        self.pid, self._main_thread = os.getpid(), _thread.get_ident()
        self._grace = grace
        self._size = size
        self._lock = _thread.allocate_lock()
        self._reported = False
        self._answering = _thread.allocate_lock()
        self._exiting = self._retired = False
        self._counted, self._sequence = 0, 0
        atexit.register(self._fall_silent)
        _dump_to(board_path)
        self._before_shutdown(self._report_exception)

        # Made of builtins, the thread has no Python frame while it waits, and so appears in nobody's stack dump.
        # It waits in poll, which neither fails nor takes a byte if the script has closed or reused the descriptor.
        waiter = select.poll()
        waiter.register(self._fd, select.POLLIN)
        work = itertools.chain(map(self._greet, [local_rank]), map(self._answer, iter(waiter.poll, None)))
        # With other signals blocked, it cannot take one that the script has blocked in order to wait for it.
        previous = _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {ipc.DUMP_SIGNAL})
        self._answering.acquire()
        try:
            _thread.start_new_thread(any, (work,))
            self._answering.acquire()  # the script's first line may take the GIL for good
        finally:
            self._answering.release()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, previous)

    def retire(self) -> None:
        """Leave this group, in order to join another with a new hook."""
        self._retired = self._reported = self._exiting = True
        self._send(("left",))

    def report_end(self, error: BaseException | None, code: int) -> None:
        """Report how a child of multiprocessing ends, which will not run the usual callbacks."""
        self._reported = True
        try:
            if error is not None:
                self._report(error, final=True)
            self._send(("ending", code))
        except Exception:
            pass
        self._fall_silent()

    def _greet(self, local_rank: int) -> bool:
        try:
            self._send(("hello", local_rank, _thread.get_native_id()))
        except OSError:
            pass
        finally:
            self._answering.release()
        return False

    @staticmethod
    def _before_shutdown(callback: Any) -> None:
        """Run before threads are joined, which can take for ever, and before the thread pools' own callbacks."""

        class Callbacks(list):  # type: ignore[type-arg]
            def __reversed__(self) -> Any:
                return iter([callback, *self[::-1]])

        vars(threading)["_threading_atexits"] = Callbacks(getattr(threading, "_threading_atexits", ()))
        atexit.register(callback)

    def _report_exception(self) -> None:
        if self._reported or os.getpid() != self.pid:
            return
        self._reported = True
        try:
            error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
            # Debuggers and test runners set these too, for exceptions that never reached the top.
            if error is not None and (
                exceptions.reached_top(traceback) if traceback else isinstance(error, SyntaxError)
            ):
                self._report(error, final=traceback is not None and _only_prints(sys.excepthook))
        except Exception:
            pass

    def _report(self, error: BaseException, *, final: bool) -> None:
        described = exceptions.error(error)
        self._send(("raised", described, final))
        if isinstance(error, RuntimeError) and "Timed out waiting" in described["message"]:
            self._send(("timed-out", described["frames"], _attempt(flight_recorder.groups_at_timeout, [])))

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
                self._reply(question)
            elif self._retired:
                os.close(self._fd)
            else:
                # The agent is dead, and the keeper will end this rank. If both were killed, nobody else is left to.
                time.sleep(self._grace + 2)
                os.killpg(0, _signal.SIGKILL)
        except Exception:
            pass
        return not question

    def _reply(self, question: bytes) -> None:
        with self._answering:
            if self._exiting:
                return
            if question == ipc.LOOK:  # in two parts, since the first is quick and the second may not be
                self._send(("stack", *stacks.look(self._main_thread, self._size)))
                self._send(("groups", _attempt(flight_recorder.groups, [])))
            else:
                self._sample(position=question == ipc.POSITION)

    def _sample(self, *, position: bool) -> None:
        in_distributed, place = stacks.glance(self._main_thread, position=position)
        counted, unfinished = _attempt(flight_recorder.counters, (self._counted, False))
        if counted == self._counted:
            self._sequence = _attempt(flight_recorder.sequence, 0) or self._sequence
        self._counted = counted
        moves = counted + self._sequence
        # With no counter, one long wait looks the same as many short ones.
        waiting = unfinished or (in_distributed and (moves > 0 or not flight_recorder.has_world()))
        self._send(("sample", moves, waiting, place, time.thread_time()))

    def _fall_silent(self) -> None:
        """A thread that is inside torch's native code as the interpreter ends makes the process abort.

        Any part of an answer can lead there, since it may drop the last reference to an object of the script's.
        """
        if os.getpid() == self.pid:
            self._exiting = True
            if self._answering.acquire(timeout=5):
                self._answering.release()
            try:
                self._send(("exiting",))
            except OSError:
                pass

    def _connected(self) -> bool:
        """A script may have closed every descriptor, and this number may now be one of its files."""
        try:
            return os.fstat(self._fd).st_ino == self._inode
        except OSError:
            return False

    def _send(self, value: Any) -> None:
        with self._lock:
            if self._connected():
                ipc.send(self._fd, value)


def _attempt(question: Any, otherwise: Any) -> Any:
    try:
        return question()
    except Exception:
        return otherwise


def _out_of_the_way(fd: int) -> int:
    """A copy above the script's own descriptors, even if it closes them all and opens others."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(os.sysconf("SC_OPEN_MAX") * 3 // 4, 900))


def _dump_to(path: str) -> None:
    """For when the GIL is held, and only faulthandler can say where."""
    try:
        with open(path, "ab", buffering=0) as file:
            faulthandler.register(ipc.DUMP_SIGNAL, _out_of_the_way(file.fileno()), all_threads=True)
    except (OSError, RuntimeError, ValueError):
        pass


def _only_prints(excepthook: Any) -> bool:
    """Any other may be exiting with 0 right now, and then only the exit code can tell whether the rank failed."""
    while getattr(excepthook, "__name__", "") == "_distributed_excepthook":  # torch's, around the one before it
        excepthook = next(cell.cell_contents for cell in excepthook.__closure__ if callable(cell.cell_contents))
    return bool(excepthook is sys.__excepthook__)
