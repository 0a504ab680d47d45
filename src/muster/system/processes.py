"""Start and signal processes, and find all descendants of this one.

Under a subreaper, no descendant can leave the process tree, however it detaches. So ancestry alone decides which
processes belong to a job.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

from muster.system import open_files, procfs

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
KILL_WAIT = 3.0  # a process that outlasts SIGKILL this long is stuck in the kernel
COORDINATOR = "muster-coord"  # the coordinator's process name
PASSED_ON: set[int] = set()  # file descriptors that `muster exec` inherited, and passes on to its command


def signals_to_handle(numbers: Iterable[int]) -> set[int]:
    """Return these signals without SIGHUP if that is ignored, as under nohup. The ranks then inherit it as ignored."""
    return {number for number in numbers if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN}


def become_subreaper() -> None:
    """Make orphaned descendants become children of this process, and not of init."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Have the kernel send this process SIGKILL when its parent exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def release_streams() -> None:
    """Point the inherited streams at /dev/null, since the reader of a pipe waits until every writer has closed it."""
    null = os.open(os.devnull, os.O_RDWR)
    for inherited in (0, 1, 2, *PASSED_ON):
        os.dup2(null, inherited)


def set_name(name: str) -> None:
    """Set the process name that `ps` and `top` show."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def fork(name: str, main: Callable[[], object], keep: Iterable[int]) -> int:
    """Run `main` in a child with its own session, and return its pid. It keeps only the standard streams and `keep`."""
    # Until the child has handlers of its own, the parent's must not run in it.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pid = os.fork()
    if pid == 0:
        _run_child(name, main, keep)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return pid


def _run_child(name: str, main: Callable[[], object], keep: Iterable[int]) -> NoReturn:
    try:
        os.setsid()
        set_name(name)
        signal.set_wakeup_fd(-1)
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *keep, *PASSED_ON}:
            with contextlib.suppress(OSError):  # one of them was the file descriptor that listed the folder
                os.close(fd)
        open_files.restore()
        main()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def which(program: str, env: Mapping[str, str]) -> str | None:
    """Return the path of an executable, searching the PATH of `env`, or None."""
    paths = [program] if "/" in program else [os.path.join(folder, program) for folder in os.get_exec_path(env)]
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def spawn(argv: Sequence[str], env: Mapping[str, str], fds: Mapping[int, int], cpus: Sequence[int] = ()) -> int:
    """Start a program in its own session, and return its pid. `fds` maps its file descriptors to this process's."""
    with open_files.with_user_limit(fds) as sources:
        return _spawn(argv, env, sources, cpus)


def _spawn(argv: Sequence[str], env: Mapping[str, str], fds: Mapping[int, int], cpus: Sequence[int]) -> int:
    # Copy to other numbers first, so that placing one descriptor cannot overwrite another's source.
    taken = {*fds, *fds.values(), *PASSED_ON}
    spares = [fd for fd in range(3, 3 + len(taken) + len(fds)) if fd not in taken][: len(fds)]
    actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, *pair) for pair in zip(fds.values(), spares, strict=True)]
    for spare, target in zip(spares, fds, strict=True):
        actions += [(os.POSIX_SPAWN_DUP2, spare, target), (os.POSIX_SPAWN_CLOSE, spare)]
    own_cpus = os.sched_getaffinity(0)
    try:
        if cpus:
            os.sched_setaffinity(0, cpus)
        return os.posix_spawn(
            which(argv[0], env) or argv[0],
            list(argv),
            env,
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these for itself
        )
    finally:
        if cpus:
            os.sched_setaffinity(0, own_cpus)


def reap() -> Iterator[tuple[int, int, int]]:
    """Reap each child that has exited. Yield its pid, its exit code or negated signal, and its peak resident bytes."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if not pid:
                return
            yield pid, os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024


def descendants(spare: Iterable[int] = ()) -> list[int]:
    """Return every descendant of this process, except those in `spare` and their descendants."""
    return procfs.ProcessTable().below(os.getpid(), spare)


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal to processes, or to process groups given as negative ids. A stopped process is also continued."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)


def may_signal(pid: int) -> bool:
    """Return whether a process exists and this user is allowed to signal it."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def describe(pid: int) -> str:
    """Return a process's name and pid, for a message. Its arguments are left out, because they may hold secrets."""
    return f"{name} (pid {pid})" if (name := procfs.name(pid)) else f"pid {pid}"
