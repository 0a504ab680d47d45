"""Keep the hook installed when a rank calls `exec`, and install it in the Python processes that a rank starts.

Such a child process is called a worker. A worker shares its rank's progress page, so `muster.progress` and
`muster.should_stop` work there, and it reports its stack on request. The agent treats a worker as the rank only if the
worker joins a process group and the rank has not.

`os.environ` is never changed. The hook's environment variables are added at the moment that a child starts, and the
child removes them again.
"""

from __future__ import annotations

import _posixsubprocess
import os
import sys

from .. import ipc
from ..import_hooks import call_after_import
from . import builtin_wrapper, loader_workers, progress_page
from .exceptions import call_or_default

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ARGV, _EXECUTABLES, _ENVIRONMENT = 0, 1, 5  # positions among the arguments of fork_exec, in every version of Python
_COMMAND_WRAPPERS = (
    "sh",
    "bash",
    "dash",
    "zsh",
    "env",
    "uv",
    "nice",
    "nohup",
    "numactl",
    "taskset",
    "timeout",
    "stdbuf",
)

# The pid, name and return code of each child that crashed or failed. Appending takes no lock, so it is safe in a signal
# handler.
deaths: list[tuple[int, str, int]] = []
_terminated: set[int] = set()  # children that were sent SIGKILL in place of their parent's SIGTERM
_signal = sys.modules["_signal"]


class _State:
    """What the patched functions need to know. It is global because the patches are."""

    settings = ""
    rank_pid = 0  # the process that is still the rank after an `exec`, or 0 in a worker
    extra_env: dict[str, str] = {}  # noqa: RUF012
    start_worker: Callable[[], object] | None = None
    watches_multiprocessing = False


def propagate_hook(
    settings: str, start_worker: Callable[[], object], *, is_rank: bool, extra_env: dict[str, str]
) -> None:
    """Arrange for the children of this process to get the hook, with these `settings`.

    `start_worker` is called in each forked child. `extra_env` is added to the environment of each new Python program.
    """
    is_first_call = not _State.settings
    _State.settings, _State.start_worker, _State.extra_env = settings, start_worker, extra_env
    _State.rank_pid = os.getpid() if is_rank else 0
    if is_first_call:
        _patch_process_creation()
        _patch_kill()
        watch_multiprocessing()
        call_after_import("multiprocessing.popen_fork", _record_deaths)
        call_after_import("subprocess", _record_deaths)


def _env_with_hook(paths: Any, argv: Any, env: Any, role: str = "worker") -> dict[str, str] | None:
    """Return a child's environment with the hook added, or None if the child should not get the hook."""
    try:
        if not _may_run_python([*map(os.fsdecode, paths)], [*map(os.fsdecode, argv)]):
            return None
        env = (
            _inherited_env() if env is None else {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        )
    except (TypeError, ValueError, AttributeError):  # the original function is about to raise the proper error
        return None
    if "MUSTER_HOOK" in env:
        return None
    return {**_State.extra_env, **ipc.with_hook(env, role, _State.settings)}


def _inherited_env() -> dict[str, str]:
    """Return the environment that a child would inherit. `os.environ` lacks what `os.putenv` or native code set."""
    try:
        import ctypes

        environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
        return _parse_env(iter(map(environ.__getitem__, range(sys.maxsize)).__next__, None))
    except (ImportError, OSError, ValueError):
        return dict(os.environ)


def _parse_env(entries: Any) -> dict[str, str]:
    pairs = (os.fsdecode(each).partition("=") for each in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def _may_run_python(paths: list[str], argv: list[str]) -> bool:
    """Return whether a program is Python, a Python or shell script, or a wrapper whose arguments mention one."""
    name = os.path.basename(paths[0]) if paths else ""
    if name.startswith("python"):
        return True
    if name in _COMMAND_WRAPPERS:
        return any(part in word for word in argv[1:] for part in ("python", ".py", ".sh", "torchrun", "accelerate"))
    for path in filter(os.path.isfile, paths):
        try:
            with open(path, "rb", buffering=0) as file:
                start = file.read(200)
        except OSError:
            continue
        return start.startswith(b"#!") and (b"python" in start.partition(b"\n")[0] or name.endswith(".sh"))
    return False


def _patch_process_creation() -> None:
    """Wrap each function that forks or starts a program, so that the child gets the hook."""
    real_fork, real_fork_exec = os.fork, vars(_posixsubprocess)["fork_exec"]
    real_posix_spawn, real_execv, real_execve, real_system = os.posix_spawn, os.execv, os.execve, os.system

    def fork() -> int:
        pid = real_fork()
        if pid == 0 and _State.start_worker:
            deaths.clear()
            _State.start_worker()
        return pid

    def fork_exec(*args: Any) -> Any:
        given = args[_ENVIRONMENT]
        env = None if given is None else _parse_env(given)
        if hook_env := _env_with_hook(args[_EXECUTABLES], args[_ARGV] or (), env):
            entries = [os.fsencode(f"{name}={value}") for name, value in hook_env.items()]
            args = (*args[:_ENVIRONMENT], entries, *args[_ENVIRONMENT + 1 :])
        return real_fork_exec(*args)

    def posix_spawn(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        return real_posix_spawn(path, argv, _env_with_hook([path], argv, env) or env, **options)

    def role() -> str:
        return "rank" if os.getpid() == _State.rank_pid else "worker"

    def execv(path: Any, argv: Any, /) -> Any:
        hook_env = _env_with_hook([path], argv, None, role())
        return real_execve(path, argv, hook_env) if hook_env else real_execv(path, argv)

    def execve(path: Any, argv: Any, env: Any) -> Any:
        return real_execve(path, argv, _env_with_hook([path], argv, env, role()) or env)

    def system(command: Any) -> int:
        hook_env = _env_with_hook(["sh"], ["sh", command], None) or {}
        added = ["PYTHONPATH", "MUSTER_HOOK", *_State.extra_env] if hook_env else []
        for name in added:
            os.putenv(name, hook_env[name])
        try:
            return real_system(command)
        finally:
            for name in added:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)

    # subprocess, multiprocessing and the other `os.exec` functions all go through these.
    _posixsubprocess.fork_exec = fork_exec
    builtin_wrapper.replace(os, fork, posix_spawn, execv, execve, system)
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        vars(sys.modules["subprocess"])["_fork_exec"] = fork_exec


def _patch_kill() -> None:
    """Wrap `os.kill` and `os.killpg`, so that a parent's `terminate()` still ends its child.

    A child that calls `should_stop` treats SIGTERM as a request to stop the whole job, and relays it to the agent. Such
    a child is sent SIGKILL instead.
    """
    real_kill, real_killpg = os.kill, os.killpg

    def kill_relaying_children(number: int, is_target: Callable[[int], bool]) -> bool:
        if number != _signal.SIGTERM or not progress_page.current or _is_in_sigterm_handler():
            return False
        has_killed_any = False
        for pid in progress_page.current.relaying_pids:
            try:
                if is_target(pid) and ipc.is_live_descendant(pid):
                    _terminated.add(pid)
                    real_kill(pid, _signal.SIGKILL)
                    has_killed_any = True
            except OSError:  # the child has already exited
                pass
        return has_killed_any

    def kill(pid: int, number: int, /) -> None:
        if not kill_relaying_children(number, lambda each: each == pid):
            real_kill(pid, loader_workers.signal_for(pid, number))

    def killpg(group: int, number: int, /) -> None:
        if group not in (0, os.getpgrp()):
            kill_relaying_children(number, lambda each: os.getpgid(each) == group)
        real_killpg(group, number)

    builtin_wrapper.replace(os, kill, killpg)


def _is_in_sigterm_handler() -> bool:
    """Return whether the script's own SIGTERM handler is running, as it is when a scheduler preempts the job."""
    handler = getattr(_signal.getsignal(_signal.SIGTERM), "__code__", None)
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not handler:
        frame = frame.f_back
    return frame is not None


def watch_multiprocessing() -> None:
    """Make the children of `multiprocessing` report how they end."""
    if not _State.watches_multiprocessing:
        _State.watches_multiprocessing = True
        call_after_import("multiprocessing.process", _patch_process)


def _patch_process(module: Any) -> None:
    """Wrap `Process.run` to report how it ends.

    multiprocessing catches the exception that ends a child and exits without running `atexit` handlers, so the hook
    would not see that exception.
    """
    original = module.BaseProcess._bootstrap

    def _bootstrap(process: Any, *args: Any, **options: Any) -> Any:
        target, own_run = process.run, vars(process).get("run")

        def run() -> None:
            # Take this wrapper off, because the script may pickle the object in order to start a child of its own.
            if own_run:
                process.run = own_run
            else:
                del process.run
            if _State.settings:
                call_after_import("torch.utils.data._utils.signal_handling", _adjust_worker_handlers)
            try:
                target()
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # hide this frame
                _report_end(error)
                raise
            _report_end(None)

        process.run = run
        return original(process, *args, **options)

    module.BaseProcess._bootstrap = _bootstrap


def _adjust_worker_handlers(signal_handling: Any) -> None:
    """Act after a DataLoader worker has replaced its signal handlers.

    faulthandler is enabled again, so that a crash shows a stack, and the worker is made to outlive SIGTERM.
    """
    import faulthandler

    set_handlers = signal_handling._set_worker_signal_handlers

    def set_both() -> None:
        was_enabled = faulthandler.is_enabled()
        faulthandler.disable()
        set_handlers()
        if was_enabled:
            faulthandler.enable(2)
        call_or_default(loader_workers.outlive_sigterm, None)

    signal_handling._set_worker_signal_handlers = set_both


def _report_end(error: BaseException | None) -> None:
    """Tell the agent the exit code of this multiprocessing child, and the exception that ended it."""
    code = 0 if error is None else 1
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        # torch.multiprocessing catches the rank's exception, and exits with 1.
        error = error.__context__ if code else None
    for hook in getattr(sys.modules.get(f"{__package__}.hook"), "installed_hooks", list)():
        hook.report_end(error, code)


class _ReturnCodeRecorder:
    """A descriptor for `Popen.returncode` that records crashes. It has no `__get__`, so reads are unaffected."""

    def __set__(self, popen: Any, code: Any) -> None:
        attributes = vars(popen)
        has_just_ended = attributes.get("returncode") is None and isinstance(code, int)
        if code == -_signal.SIGKILL and attributes.get("pid") in _terminated:
            _terminated.discard(attributes["pid"])
            code = -_signal.SIGTERM
        attributes["returncode"] = code
        # A positive code counts only for multiprocessing, whose Popen has no `args`. Other programs use such codes for
        # ordinary answers, as grep does.
        is_death = (
            has_just_ended
            and (code < 0 or (code > 0 and "args" not in attributes))
            and code not in ipc.DELIBERATE_EXIT_CODES
        )
        if is_death and isinstance(attributes.get("pid"), int):
            args = attributes.get("args")
            name = os.path.basename(str(args[0])) if isinstance(args, (list, tuple)) and args else ""
            deaths[:] = [*deaths[-7:], (attributes["pid"], name, code)]


def _record_deaths(module: Any) -> None:
    module.Popen.returncode = _ReturnCodeRecorder()
