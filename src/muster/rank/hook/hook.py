"""The hook in every rank: it reports the exception that ended the script, and says how the script is doing when asked.

The exception is read from `sys.last_value` as the interpreter begins to shut down, so it makes no difference who owns
`sys.excepthook`. The Python processes that a rank starts get the same hook, as workers: see `children.py`.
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
from ..takeover import variables
from . import children, exceptions, flight_recorder, own_port, progress_page, stacks, stand_in, waiting
from .exceptions import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOVES_AFTER_AN_OLD_EXCEPTION = 30  # a script that has made some ten collectives in a handler has gone on training
_MOST_HISTORY, _MOST_HISTORY_IN_A_JOB = 2000, 200_000
_OTHER_WAYS_TO_COMMUNICATE = ("horovod", "mpi4py", "torch_xla", "jax", "hivemind", "ray", "flwr")

_signal = sys.modules["_signal"]
# gevent and eventlet replace these, and a hook is also made later, in each forked child.
_allocate_lock, _start_thread, _get_ident = _thread.allocate_lock, _thread.start_new_thread, _thread.get_ident
_poll = select.poll
_hooks: list[_Hook] = []


def installed() -> list[_Hook]:
    """Return this process's hooks. A worker that is also an own rank has two."""
    return [hook for hook in _hooks if hook.pid == os.getpid()]


def install(settings: str, *, is_worker: bool = False) -> None:
    address, local_rank, grace, attempt_number, board_path, own_ranks_address, any_port = settings.split(":")
    if is_worker and not progress_page.is_board(board_path):  # its variables have reached another host, or a later job
        return
    progress_page.own = progress_page.Board(board_path, int(attempt_number))
    flight_recorder.note_place(os.environ.get("RANK"), os.environ.get("WORLD_SIZE"))
    waiting.Launch.port, waiting.Launch.serves_any_port = os.environ.get("MASTER_PORT", ""), bool(any_port)
    if not any(finder.find_spec("muster", None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "importable"))
    if any_port:
        own_port.allow()
    # The script may change WORLD_SIZE, to form a smaller group.
    place = address, int(local_rank), float(grace), board_path, os.environ.get("WORLD_SIZE")
    for_children = _prepare_for_own_ranks(own_ranks_address, is_worker) if own_ranks_address else {}
    children.follow(settings, lambda: _start_worker(place), is_rank=not is_worker, variables=for_children)
    try:
        if not faulthandler.is_enabled():
            faulthandler.enable()
        _Hook(*place, is_worker=is_worker)
    except (OSError, RuntimeError):
        pass  # behind a wrapper that changed user or network: the agent still has the rank's standard error


def install_in_own_rank(settings: str, size: int) -> _Hook:
    """Install the hook in a process that Muster did not start, as it joins a process group of `size` ranks."""
    address, rank, grace, attempt_number, board_path = settings.split(":")
    # Its parent ends it with SIGTERM when another rank fails, and that is no request to stop the job.
    progress_page.own = progress_page.Board(board_path, int(attempt_number), relays_signals=False)
    flight_recorder.note_place(rank, str(size))
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # in a notebook, sys.stderr has no descriptor
    place = address, int(rank), float(grace), board_path, str(size)
    children.follow(f"{settings}::", lambda: _start_worker(place), is_rank=False, variables={})
    return _Hook(*place, is_worker=False)


def _prepare_for_own_ranks(address: str, is_worker: bool) -> dict[str, str]:
    """The children of a job's only rank may turn out to be ranks. Return the variable that tells them where to go."""
    from ..takeover import own_ranks

    store = os.environ.get("MASTER_PORT", ""), os.environ.get("TORCHELASTIC_RUN_ID", "")
    inherited = os.environ.pop(variables.OWN_RANKS, None)
    settings = inherited if inherited and is_worker else ":".join([address, str(os.getpid()), *store])
    own_ranks.watch(settings)
    return {variables.OWN_RANKS: settings}


def _start_worker(place: tuple[str, int, float, str, str | None]) -> None:
    attempt(lambda: _Hook(*place, is_worker=True), None)


def is_own_user(connection: Any) -> bool:
    """Return whether the process at the other end of a Unix socket belongs to this user."""
    credentials = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return credentials[1] == os.geteuid()


class _Hook:
    def __init__(
        self, address: str, local_rank: int, grace: float, board_path: str, size: str | None, *, is_worker: bool
    ) -> None:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.connect(f"\0{address}")
            if not is_own_user(connection):
                raise PermissionError  # the agent will hang up, and that must not be taken for its death
            self._fd = _out_of_the_way(connection.fileno())
        finally:
            connection.close()
        self._inode = os.fstat(self._fd).st_ino
        self.pid, self._main_thread = os.getpid(), _get_ident()
        self._grace = grace
        self._deadline = 0.0  # of a request to save or stop, by the monotonic clock
        self._size = size
        self._is_worker = is_worker
        # A fork may have copied the flight recorder's lock while another thread held it.
        self._has_inherited_group = is_worker and flight_recorder.has_world()
        self._handling = 0, 0  # the id of the exception in flight, and the count of moves when it was first seen
        self._lock = _allocate_lock()
        self._reported = False
        self._answering = _allocate_lock()
        self._exiting = self._retired = False
        self._counted, self._sequence = 0, 0
        atexit.register(self._fall_silent)
        if not is_worker:
            _dump_to(board_path)
        self._before_shutdown(self._report_exception)

        # Made of builtins, the thread has no Python frame while it waits, and so appears in nobody's stack dump.
        # It waits in poll, which neither fails nor takes a byte if the script has closed or reused the descriptor.
        waiter = _poll()
        waiter.register(self._fd, select.POLLIN)
        work = itertools.chain(map(self._greet, [local_rank]), map(self._answer, iter(waiter.poll, None)))
        # With other signals blocked, it cannot take one that the script has blocked in order to wait for it.
        previous = _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {ipc.DUMP_SIGNAL})
        self._answering.acquire()
        try:
            _start_thread(any, (work,))
            self._answering.acquire()  # the script's first line may take the GIL for good
        finally:
            self._answering.release()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, previous)
        _hooks.append(self)

    def retire(self) -> None:
        """Leave this group, in order to join another with a new hook."""
        self._retired = self._reported = self._exiting = True
        self._send(("left",))

    def report_end(self, error: BaseException | None, code: int) -> None:
        """Report how a child of multiprocessing ends, which will not run the usual callbacks."""
        if self._retired:
            return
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
            self._send(("hello", local_rank, _thread.get_native_id(), self._is_worker))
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
        self._send_deaths()
        self._send(("raised", described, final, attempt(lambda: exceptions.interrupted_by(error), None)))
        frames = [frame for frame, _ in exceptions.walk(error.__traceback__)]
        meeting = attempt(lambda: waiting.rendezvous(frames), None)
        if meeting or (isinstance(error, RuntimeError) and "Timed out waiting" in described["message"]):
            groups = [] if meeting else attempt(lambda: flight_recorder.groups_at_timeout(self._history), [])
            fields = {"frames": described["frames"], "rendezvous": meeting, "groups": groups}
            self._send(("timed-out", {**fields, "blocked": waiting.is_blocked_on_a_collective(frames[-1])}))

    @property
    def _history(self) -> int:
        return max(min(_MOST_HISTORY, _MOST_HISTORY_IN_A_JOB // int(self._size or 1)), 1)

    def _send_deaths(self) -> None:
        while children.deaths:
            self._send(("child-died", *children.deaths.pop(0)))

    def _answer(self, _: object) -> bool:
        """Returns whether to stop listening."""
        try:
            if not self._connected():
                return True
            question = os.read(self._fd, 1)
        except OSError:
            return True
        try:
            if question == ipc.DEADLINE:
                self._deadline = ipc.receive(self._fd)
            elif question:
                self._reply(question)
            elif self._retired or self._is_worker:
                os.close(self._fd)
            else:
                # The agent is dead, and the keeper will end this rank. If both were killed, nobody else is left to.
                time.sleep(max(self._grace, self._deadline - time.monotonic()) + 2)
                os.killpg(0, _signal.SIGKILL)
        except Exception:
            pass
        return not question

    def _reply(self, question: bytes) -> None:
        with self._answering:
            if self._exiting:
                return
            self._send_deaths()
            if question in (ipc.SAMPLE, ipc.POSITION):
                self._sample(position=question == ipc.POSITION)
                return
            is_fresh = self._handling[0] != id(stacks.exception_in_flight(self._main_thread)) or (
                self._moves() - self._handling[1] < _MOVES_AFTER_AN_OLD_EXCEPTION
            )
            # In two parts, since the first is quick and the second may not be.
            self._send(("stack", stacks.look(self._main_thread, self._size, with_exception=is_fresh), question))
            if question != ipc.STACK:
                history = self._history if question == ipc.HISTORY else 0
                self._send(("groups", attempt(lambda: flight_recorder.groups(history), [])))

    def _moves(self) -> int:
        return self._counted + self._sequence + (progress_page.own.reports if progress_page.own else 0)

    def _sample(self, *, position: bool) -> None:
        sample = {"waiting": False, "in_group": False, "collectives": 0, "hook_cpu": time.thread_time()}
        in_distributed, place = stacks.glance(self._main_thread, position=position)
        if not self._has_inherited_group:
            counted, unfinished = attempt(flight_recorder.counters, (self._counted, False))
            if counted == self._counted:
                self._sequence = attempt(flight_recorder.sequence, 0) or self._sequence
            self._counted = counted
            sample["collectives"] = collectives = counted + self._sequence
            sample["in_group"] = in_group = flight_recorder.has_world()
            # With no counter, one long wait looks the same as many short ones.
            sample["waiting"] = unfinished or (in_distributed and (collectives > 0 or not in_group))
        if position and (handling := id(stacks.exception_in_flight(self._main_thread))) != self._handling[0]:
            self._handling = handling, self._moves()
        self._send(("sample", {**sample, "position": place, "trains_alone": position and _trains_alone()}))

    def _fall_silent(self) -> None:
        """A thread that is inside torch's native code as the interpreter ends makes the process abort.

        Any part of an answer can lead there, since it may drop the last reference to an object of the script's.
        """
        if os.getpid() == self.pid:
            self._exiting = True
            if self._answering.acquire(timeout=5):
                self._answering.release()
            try:
                self._send_deaths()
                self._send(("exiting", _trains_alone()))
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


def _trains_alone() -> bool:
    """Return whether this process has built an optimizer, and has never joined a process group."""
    optimizer = getattr(sys.modules.get("torch.optim.optimizer"), "Optimizer", None)
    if optimizer is None or flight_recorder.has_ever_joined():
        return False
    kinds = type.__subclasses__(optimizer)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    # torch wraps the `step` of an optimizer's class when the first one is built.
    is_built = any(getattr(vars(kind).get("step"), "hooked", False) for kind in kinds)
    return is_built and sys.modules.keys().isdisjoint(_OTHER_WAYS_TO_COMMUNICATE)


def _out_of_the_way(fd: int) -> int:
    """A copy above the script's own descriptors, even if it closes them all and opens others."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(os.sysconf("SC_OPEN_MAX") * 3 // 4, 900))


def _dump_to(path: str) -> None:
    """For when the GIL is held, and only faulthandler can say where."""
    try:
        with open(path, "ab", buffering=0) as file:
            faulthandler.register(ipc.DUMP_SIGNAL, _out_of_the_way(file.fileno()), all_threads=True)
    except (OSError, RuntimeError, ValueError):
        return
    set_handler = _signal.signal

    def signal(number: Any, handler: Any, /) -> Any:
        if number == ipc.DUMP_SIGNAL and progress_page.own:  # the agent must not send it from now on
            progress_page.own.note_dump_signal_taken()
        return set_handler(number, handler)

    stand_in.replace(_signal, signal)


def _only_prints(excepthook: Any) -> bool:
    """Any other may be exiting with 0 right now, and then only the exit code can tell whether the rank failed."""
    while getattr(excepthook, "__name__", "") == "_distributed_excepthook":  # torch's, around the one before it
        excepthook = next(cell.cell_contents for cell in excepthook.__closure__ if callable(cell.cell_contents))
    return bool(excepthook is sys.__excepthook__)
