"""The hook that runs in every rank. It reports the exception that ended the script, and answers the agent's requests.

`boot/sitecustomize.py` calls `install` before the script starts. The hook connects to the agent over a Unix socket and
starts one thread, which sleeps until the agent asks for progress counters or a stack. If that socket closes, the agent
has died, and the thread kills the rank after the shutdown timeout.

The hook must never change what the script does. Its thread appears in no stack dump, takes none of the script's
signals, and swallows its own errors. The final exception is read from `sys.last_value` when the interpreter begins to
shut down, so the script is free to replace `sys.excepthook`.

The Python processes that a rank starts get the same hook, as workers. See `children.py`.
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

from .. import ipc, steps
from ..takeover import env_vars
from . import (
    builtin_wrapper,
    children,
    compiling,
    debugger,
    exceptions,
    flight_recorder,
    packages,
    progress_page,
    recorder_dumps,
    rendezvous,
    stacks,
    waiting,
)
from .exceptions import call_or_default

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A script that has run about ten collectives in an `except` block has resumed training.
_PROGRESS_AFTER_OLD_EXCEPTION = 30
_MAX_HISTORY, _MAX_HISTORY_PER_JOB = 2000, 200_000
_OTHER_DISTRIBUTED_LIBRARIES = ("horovod", "mpi4py", "torch_xla", "jax", "hivemind", "ray", "flwr")

_signal = sys.modules["_signal"]
# Keep the originals. gevent and eventlet replace these functions, and each forked child creates its hook later.
_allocate_lock, _start_thread, _get_ident = _thread.allocate_lock, _thread.start_new_thread, _thread.get_ident
_poll = select.poll
_hooks: list[_Hook] = []


class _HookSettings:
    """What a hook needs to know about its agent and its rank. Forked workers reuse their rank's settings."""

    def __init__(
        self, *, address: str, local_rank: int, shutdown_timeout: float, page_path: str, world_size: str | None
    ) -> None:
        self.address = address  # of the agent's socket, in the abstract namespace
        self.local_rank = local_rank
        self.shutdown_timeout = shutdown_timeout
        self.page_path = page_path
        self.world_size = world_size  # as launched; the script may change WORLD_SIZE to form a smaller group


def installed_hooks() -> list[_Hook]:
    """Return this process's hooks. A worker that is also an own rank has two."""
    return [hook for hook in _hooks if hook.pid == os.getpid()]


def install(encoded: str, *, is_worker: bool = False) -> None:
    """Install the hook in a rank or worker that is starting. `encoded` holds the agent's settings, joined by colons."""
    address, local_rank, timeout, attempt, page_path, own_ranks_address, allows_other_ports = encoded.split(":")
    if is_worker and not progress_page.is_progress_page(page_path):
        return  # the hook's environment variables were copied to another host, or have outlived their job
    progress_page.current = progress_page.ProgressPage(page_path, int(attempt))
    flight_recorder.set_launch_rank(os.environ.get("RANK"), os.environ.get("WORLD_SIZE"))
    rendezvous.LaunchSettings.master_port = os.environ.get("MASTER_PORT", "")
    rendezvous.LaunchSettings.allows_other_ports = bool(allows_other_ports)
    if not any(finder.find_spec("muster", None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "importable"))
    if allows_other_ports:
        rendezvous.allow_other_ports()
    recorder_dumps.turn_on_at_first_group()
    compiling.count_graph_replays()
    steps.watch_libraries()
    settings = _HookSettings(
        address=address,
        local_rank=int(local_rank),
        shutdown_timeout=float(timeout),
        page_path=page_path,
        world_size=os.environ.get("WORLD_SIZE"),
    )
    debugger.install(lambda: _connect(address), settings.local_rank)
    extra_env = _prepare_for_own_ranks(own_ranks_address, is_worker) if own_ranks_address else {}
    children.propagate_hook(encoded, lambda: _start_worker(settings), is_rank=not is_worker, extra_env=extra_env)
    try:
        if not faulthandler.is_enabled():
            faulthandler.enable()
        _Hook(settings, is_worker=is_worker)
    except (OSError, RuntimeError):
        pass  # a wrapper script has changed the user or the network namespace; the agent still reads the rank's stderr


def install_in_own_rank(encoded: str, world_size: int) -> _Hook:
    """Install the hook in a process that Muster did not start, at the moment that it joins a process group."""
    address, rank, timeout, attempt, page_path = encoded.split(":")
    # The parent of such a rank sends it SIGTERM when another rank fails, which is not a request to stop the job.
    progress_page.current = progress_page.ProgressPage(page_path, int(attempt), relays_signals=False)
    flight_recorder.set_launch_rank(rank, str(world_size))
    recorder_dumps.turn_on()
    compiling.count_graph_replays()
    steps.watch_libraries()
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # in a notebook, sys.stderr has no file descriptor
    settings = _HookSettings(
        address=address,
        local_rank=int(rank),
        shutdown_timeout=float(timeout),
        page_path=page_path,
        world_size=str(world_size),
    )
    debugger.install(lambda: _connect(address), settings.local_rank)
    children.propagate_hook(f"{encoded}::", lambda: _start_worker(settings), is_rank=False, extra_env={})
    return _Hook(settings, is_worker=False)


def _prepare_for_own_ranks(address: str, is_worker: bool) -> dict[str, str]:
    """Watch for ranks that a job's only process starts itself, as with `torch.multiprocessing.spawn`.

    Return the environment variable that tells those children how to reach the agent.
    """
    from ..takeover import own_ranks

    store = os.environ.get("MASTER_PORT", ""), os.environ.get("TORCHELASTIC_RUN_ID", "")
    inherited = os.environ.pop(env_vars.OWN_RANKS, None)
    settings = inherited if inherited and is_worker else ":".join([address, str(os.getpid()), *store])
    own_ranks.watch(settings)
    return {env_vars.OWN_RANKS: settings}


def _start_worker(settings: _HookSettings) -> None:
    call_or_default(lambda: _Hook(settings, is_worker=True), None)


def is_own_user(connection: Any) -> bool:
    """Return whether the process at the other end of a Unix socket belongs to this user."""
    credentials = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return credentials[1] == os.geteuid()


def _connect(address: str) -> int:
    """Connect to the agent, and return the socket's file descriptor."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(f"\0{address}")
        if not is_own_user(connection):
            raise PermissionError  # the agent will close the connection, which would look as if it had died
        return _dup_to_high_fd(connection.fileno())
    finally:
        connection.close()


class _Hook:
    """One process's connection to the agent, and the thread that answers requests on it."""

    def __init__(self, settings: _HookSettings, *, is_worker: bool) -> None:
        self._fd = _connect(settings.address)
        self._inode = os.fstat(self._fd).st_ino
        self.pid, self._main_thread = os.getpid(), _get_ident()
        self._shutdown_timeout = settings.shutdown_timeout
        self._deadline = 0.0  # by the monotonic clock, when a request to save or stop runs out
        self._world_size = settings.world_size
        self._is_worker = is_worker
        # A fork may have copied the flight recorder's lock while another thread held it.
        self._has_inherited_group = is_worker and flight_recorder.has_default_group()
        self._exception_id = 0  # of the exception that the main thread is handling
        self._progress_at_exception = 0  # the progress count when that exception was first seen
        self._send_lock = _allocate_lock()
        self._reported = False
        self._reply_lock = _allocate_lock()
        self._exiting = self._retired = False
        self._recorder_count, self._sequence = 0, 0
        self._packages = packages.ImportedPackages() if settings.local_rank == 0 and not is_worker else None
        atexit.register(self._stop_replying)
        if not is_worker:
            _register_stack_dump(settings.page_path)
        self._before_shutdown(self._report_exception)
        self._start_listening(settings.local_rank)
        _hooks.append(self)

    def _start_listening(self, local_rank: int) -> None:
        """Start the thread that answers the agent, and wait until that thread has introduced itself."""
        # The thread's loop is built from builtins, so it has no Python frame while it waits and appears in no stack
        # dump. It waits in poll, which neither fails nor consumes a byte if the script has closed or reused the file
        # descriptor.
        waiter = _poll()
        waiter.register(self._fd, select.POLLIN)
        work = itertools.chain(map(self._send_hello, [local_rank]), map(self._handle_request, iter(waiter.poll, None)))
        # The thread inherits this mask, so it cannot receive a signal that the script has blocked in order to wait for
        # it.
        previous = _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - {ipc.DUMP_SIGNAL})
        self._reply_lock.acquire()
        try:
            _start_thread(any, (work,))
            self._reply_lock.acquire()  # wait now, because the script's first line may hold the GIL for ever
        finally:
            self._reply_lock.release()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, previous)

    def retire(self) -> None:
        """Tell the agent that this process has left its process group. A new hook serves the next group."""
        self._retired = self._reported = self._exiting = True
        self._send(("left",))

    def report_end(self, error: BaseException | None, code: int) -> None:
        """Report how a multiprocessing child ends, since such a child runs no exit handlers."""
        if self._retired:
            return
        self._reported = True
        try:
            if error is not None:
                self._report(error, final=True)
            self._send(("ending", code))
        except Exception:
            pass
        self._stop_replying()

    def _send_hello(self, local_rank: int) -> bool:
        try:
            self._send(("hello", local_rank, _thread.get_native_id(), self._is_worker))
        except OSError:
            pass
        finally:
            self._reply_lock.release()
        return False

    @staticmethod
    def _before_shutdown(callback: Any) -> None:
        """Run `callback` first at shutdown: before thread pools' own handlers, and before threads are joined.

        Joining the threads can take for ever.
        """

        class Callbacks(list):  # type: ignore[type-arg]
            """The exit handlers of `threading`, which runs them in reverse order."""

            def __reversed__(self) -> Any:
                return iter([callback, *self[::-1]])

        vars(threading)["_threading_atexits"] = Callbacks(getattr(threading, "_threading_atexits", ()))
        atexit.register(callback)

    def _report_exception(self) -> None:
        """Report the exception that ended the script, if there is one."""
        if self._reported or os.getpid() != self.pid:
            return
        self._reported = True
        try:
            error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
            # Debuggers and test runners set these too, for exceptions that never reached the top.
            if error is not None and (
                exceptions.was_uncaught(traceback) if traceback else isinstance(error, SyntaxError)
            ):
                self._report(error, final=traceback is not None and _only_prints(sys.excepthook))
        except Exception:
            pass

    def _report(self, error: BaseException, *, final: bool) -> None:
        """Send an exception to the agent. For a timeout, also send what the rank was waiting for.

        `final` means that the process is certain to exit with an error.
        """
        described = exceptions.describe(error)
        self._send_deaths()
        self._send(("raised", described, final, call_or_default(lambda: exceptions.describe_interrupted(error), None)))
        frames = [frame for frame, _ in exceptions.walk(error.__traceback__)]
        joining = call_or_default(lambda: rendezvous.describe(frames), None)
        if joining or (isinstance(error, RuntimeError) and "Timed out waiting" in described["message"]):
            groups = (
                [] if joining else call_or_default(lambda: flight_recorder.groups_at_timeout(self._history_length), [])
            )
            fields = {"frames": described["frames"], "rendezvous": joining, "groups": groups}
            self._send(("timed-out", {**fields, "blocked": waiting.is_blocked_on_collective(frames[-1])}))

    @property
    def _history_length(self) -> int:
        """How many collectives' call sites this rank reports, so that the total for a large job stays bounded."""
        return max(min(_MAX_HISTORY, _MAX_HISTORY_PER_JOB // int(self._world_size or 1)), 1)

    def _send_deaths(self) -> None:
        while children.deaths:
            self._send(("child-died", *children.deaths.pop(0)))

    def _handle_request(self, _: object) -> bool:
        """Read and answer one request from the agent. Return whether to stop listening."""
        try:
            if not self._is_connected():
                return True
            request = os.read(self._fd, 1)
        except OSError:
            return True
        try:
            if request == ipc.DEADLINE:
                self._deadline = ipc.receive(self._fd)
            elif request == ipc.PROFILE:
                self._profile(ipc.receive(self._fd))
            elif request:
                self._reply(request)
            elif self._retired or self._is_worker:
                os.close(self._fd)
            else:
                # The agent has died, and the keeper will kill this rank. If the keeper was killed too, only the rank
                # itself is left to do it.
                time.sleep(max(self._shutdown_timeout, self._deadline - time.monotonic()) + 2)
                os.killpg(0, _signal.SIGKILL)
        except Exception:
            pass
        return not request

    def _reply(self, request: bytes) -> None:
        with self._reply_lock:
            if self._exiting:
                return
            self._send_deaths()
            if request in (ipc.SAMPLE, ipc.POSITION):
                self._sample(position=request == ipc.POSITION)
                return
            is_fresh = self._exception_id != id(stacks.exception_in_flight(self._main_thread)) or (
                self._progress_count() - self._progress_at_exception < _PROGRESS_AFTER_OLD_EXCEPTION
            )
            # The reply comes in two packets, because the stack is quick to collect and the groups may not be.
            self._send(
                ("stack", stacks.describe(self._main_thread, self._world_size, with_exception=is_fresh), request)
            )
            if request != ipc.STACK:
                history = self._history_length if request == ipc.HISTORY else 0
                self._send(("groups", call_or_default(lambda: flight_recorder.groups(history), [])))

    def _profile(self, request: tuple[Any, ...]) -> None:
        with self._reply_lock:
            if not self._exiting:
                from .. import profiling

                profiling.answer(request, self._main_thread, self._send, has_own_group=not self._has_inherited_group)

    def _progress_count(self) -> int:
        """Return a number that rises with each collective and each call of `muster.progress`."""
        return self._recorder_count + self._sequence + (progress_page.current.reports if progress_page.current else 0)

    def _sample(self, *, position: bool) -> None:
        """Send the progress counters and, with `position`, the stack without source lines."""
        sample = {"waiting": False, "in_group": False, "collectives": 0, "hook_cpu": time.thread_time()}
        recorder_count, unfinished = self._recorder_count, False
        if not self._has_inherited_group:
            recorder_count, unfinished = call_or_default(flight_recorder.counters, (recorder_count, False))
        in_distributed, seen = stacks.sample(self._main_thread, position=position, has_unfinished_collective=unfinished)
        if not self._has_inherited_group:
            if recorder_count == self._recorder_count:
                self._sequence = call_or_default(flight_recorder.sequence_number, 0) or self._sequence
            self._recorder_count = recorder_count
            sample["collectives"] = collectives = recorder_count + self._sequence
            sample["in_group"] = in_group = flight_recorder.has_default_group()
            # Without a counter, one long wait cannot be told from many short ones.
            is_counted = collectives > 0 or not in_group
            sample["waiting"] = unfinished or seen["connecting"] or (in_distributed and is_counted)
        if position and (handling := id(stacks.exception_in_flight(self._main_thread))) != self._exception_id:
            self._exception_id, self._progress_at_exception = handling, self._progress_count()
        sample["replays"] = compiling.Graphs.replays
        self._send(("sample", {**sample, **seen, "trains_alone": position and _trains_alone()}))
        self._send_packages()

    def _send_packages(self) -> None:
        if self._packages and (news := call_or_default(self._packages.news, None)):
            self._send(("imported", news))

    def _stop_replying(self) -> None:
        """Finish the current reply and give no more, because the interpreter is about to exit.

        The process aborts if a thread is inside torch's native code when the interpreter ends. Any part of a reply can
        lead there, since it may drop the last reference to one of the script's objects.
        """
        if os.getpid() == self.pid:
            self._exiting = True
            if self._reply_lock.acquire(timeout=5):
                self._reply_lock.release()
            try:
                self._send_deaths()
                self._send(("exiting", _trains_alone()))
                self._send_packages()
            except OSError:
                pass

    def _is_connected(self) -> bool:
        """Return whether the file descriptor is still the agent's socket. The script may have closed and reused it."""
        try:
            return os.fstat(self._fd).st_ino == self._inode
        except OSError:
            return False

    def _send(self, value: Any) -> None:
        with self._send_lock:
            if self._is_connected():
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
    return is_built and sys.modules.keys().isdisjoint(_OTHER_DISTRIBUTED_LIBRARIES)


def _dup_to_high_fd(fd: int) -> int:
    """Duplicate `fd` to a high number, which the script will not reuse even if it closes all its files."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(os.sysconf("SC_OPEN_MAX") * 3 // 4, 900))


def _register_stack_dump(path: str) -> None:
    """Make faulthandler append all stacks to `path` on the dump signal. That works even while the GIL is held."""
    try:
        with open(path, "ab", buffering=0) as file:
            faulthandler.register(ipc.DUMP_SIGNAL, _dup_to_high_fd(file.fileno()), all_threads=True)
    except (OSError, RuntimeError, ValueError):
        return
    set_handler = _signal.signal

    def signal(number: Any, handler: Any, /) -> Any:
        if number == ipc.DUMP_SIGNAL and progress_page.current:
            progress_page.current.note_dump_signal_taken()
        return set_handler(number, handler)

    builtin_wrapper.replace(_signal, signal)


def _only_prints(excepthook: Any) -> bool:
    """Return whether `excepthook` is Python's default, which only prints.

    Any other hook may be exiting with code 0 right now, and then only the exit code can tell whether the rank failed.
    """
    while getattr(excepthook, "__name__", "") == "_distributed_excepthook":  # torch's wrapper around the previous hook
        excepthook = next(cell.cell_contents for cell in excepthook.__closure__ if callable(cell.cell_contents))
    return bool(excepthook is sys.__excepthook__)
