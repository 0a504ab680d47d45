"""Follow a rank through `exec`, and into the Python processes that it starts.

Such a child gets a worker's hook. It shares the rank's page, so `muster.progress` and `muster.should_stop` work there,
and it gives its stack when asked. The agent takes it for the rank only if it joins a process group that the rank has
not. `os.environ` stays as it is: the hook's variables are added as a child starts, and the child takes them out again.
"""

from __future__ import annotations

import _posixsubprocess
import os
import sys

from .. import after_import, ipc
from . import progress_page, stand_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ARGV, _EXECUTABLES, _ENVIRONMENT = 0, 1, 5  # among the arguments of fork_exec, in every version of Python
_RUN_A_COMMAND = ("sh", "bash", "dash", "zsh", "env", "uv", "nice", "nohup", "numactl", "taskset", "timeout", "stdbuf")

# The pid, name and status of children that have died. Appending takes no lock, and so is safe in a signal handler.
deaths: list[tuple[int, str, int]] = []
_terminated: set[int] = set()  # children that got SIGKILL in place of their parent's SIGTERM
_signal = sys.modules["_signal"]


class _State:
    settings = ""
    rank_pid = 0  # the process that is still the rank after an `exec`
    variables: dict[str, str] = {}  # noqa: RUF012
    start_worker: Callable[[], object] | None = None
    watches_multiprocessing = False


def follow(settings: str, start_worker: Callable[[], object], *, is_rank: bool, variables: dict[str, str]) -> None:
    """`start_worker` is called in each forked child. `variables` are added for every child."""
    is_first_call = not _State.settings
    _State.settings, _State.start_worker, _State.variables = settings, start_worker, variables
    _State.rank_pid = os.getpid() * is_rank
    if is_first_call:
        _patch_ways_to_start_a_program()
        _patch_ways_to_end_a_child()
        watch_multiprocessing()
        after_import.call("multiprocessing.popen_fork", _note_deaths)
        after_import.call("subprocess", _note_deaths)


def _hooked(paths: Any, argv: Any, env: Any, role: str = "worker") -> dict[str, str] | None:
    """Return the environment with the hook, or None for a program that is not to have it."""
    try:
        if not _may_run_python([*map(os.fsdecode, paths)], [*map(os.fsdecode, argv)]):
            return None
        env = _inherited() if env is None else {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    except (TypeError, ValueError, AttributeError):  # the real call is about to say what is wrong
        return None
    if "MUSTER_HOOK" in env:
        return None
    return {**_State.variables, **ipc.with_hook(env, role, _State.settings)}


def _inherited() -> dict[str, str]:
    """Return what a child would inherit. `os.environ` lacks what `os.putenv` or native code has set."""
    try:
        import ctypes

        environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
        return _as_variables(iter(map(environ.__getitem__, range(sys.maxsize)).__next__, None))
    except (ImportError, OSError, ValueError):
        return dict(os.environ)


def _as_variables(entries: Any) -> dict[str, str]:
    pairs = (os.fsdecode(each).partition("=") for each in entries)
    return {name: value for name, equals, value in pairs if name and equals}


def _may_run_python(paths: list[str], argv: list[str]) -> bool:
    name = os.path.basename(paths[0]) if paths else ""
    if name.startswith("python"):
        return True
    if name in _RUN_A_COMMAND:
        return any(part in word for word in argv[1:] for part in ("python", ".py", ".sh", "torchrun", "accelerate"))
    for path in filter(os.path.isfile, paths):
        try:
            with open(path, "rb", buffering=0) as file:
                start = file.read(200)
        except OSError:
            continue
        return start.startswith(b"#!") and (b"python" in start.partition(b"\n")[0] or name.endswith(".sh"))
    return False


def _patch_ways_to_start_a_program() -> None:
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
        env = None if given is None else _as_variables(given)
        if hooked := _hooked(args[_EXECUTABLES], args[_ARGV] or (), env):
            entries = [os.fsencode(f"{name}={value}") for name, value in hooked.items()]
            args = (*args[:_ENVIRONMENT], entries, *args[_ENVIRONMENT + 1 :])
        return real_fork_exec(*args)

    def posix_spawn(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        return real_posix_spawn(path, argv, _hooked([path], argv, env) or env, **options)

    def role() -> str:
        return "rank" if os.getpid() == _State.rank_pid else "worker"

    def execv(path: Any, argv: Any, /) -> Any:
        hooked = _hooked([path], argv, None, role())
        return real_execve(path, argv, hooked) if hooked else real_execv(path, argv)

    def execve(path: Any, argv: Any, env: Any) -> Any:
        return real_execve(path, argv, _hooked([path], argv, env, role()) or env)

    def system(command: Any) -> int:
        hooked = _hooked(["sh"], ["sh", command], None) or {}
        added = [name for name in ("PYTHONPATH", "MUSTER_HOOK", *_State.variables) if hooked]
        for name in added:
            os.putenv(name, hooked[name])
        try:
            return real_system(command)
        finally:
            for name in added:
                os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)

    # subprocess, multiprocessing and the other `os.exec` functions all go through these.
    _posixsubprocess.fork_exec = fork_exec
    stand_in.replace(os, fork, posix_spawn, execv, execve, system)
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        vars(sys.modules["subprocess"])["_fork_exec"] = fork_exec


def _patch_ways_to_end_a_child() -> None:
    """`should_stop` takes SIGTERM for a request to stop the job. A parent's `terminate()` must still end the child."""
    real_kill, real_killpg = os.kill, os.killpg

    def end_those_that_relay(number: int, is_meant: Callable[[int], bool]) -> bool:
        if number != _signal.SIGTERM or not progress_page.own or _is_passing_a_signal_on():
            return False
        has_ended_any = False
        for pid in progress_page.own.relaying_pids:
            try:
                if is_meant(pid) and _is_descendant(pid):
                    _terminated.add(pid)
                    real_kill(pid, _signal.SIGKILL)
                    has_ended_any = True
            except OSError:  # it has gone
                pass
        return has_ended_any

    def kill(pid: int, number: int, /) -> None:
        if not end_those_that_relay(number, lambda each: each == pid):
            real_kill(pid, number)

    def killpg(group: int, number: int, /) -> None:
        if group not in (0, os.getpgrp()):
            end_those_that_relay(number, lambda each: os.getpgid(each) == group)
        real_killpg(group, number)

    stand_in.replace(os, kill, killpg)


def _is_passing_a_signal_on() -> bool:
    """Return whether the script's own handler for SIGTERM is running, as when a scheduler preempts the job."""
    handler = getattr(_signal.getsignal(_signal.SIGTERM), "__code__", None)
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not handler:
        frame = frame.f_back
    return frame is not None


def _is_descendant(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, parent = file.read(1024).rpartition(b")")[2].split()[:2]
    except (OSError, ValueError):
        return False
    return state != b"Z" and (int(parent) == os.getpid() or _is_descendant(int(parent)))


def watch_multiprocessing() -> None:
    if not _State.watches_multiprocessing:
        _State.watches_multiprocessing = True
        after_import.call("multiprocessing.process", _patch_process)


def _patch_process(module: Any) -> None:
    """multiprocessing catches what ends its child and leaves without `atexit`, so the hook would not see it."""
    original = module.BaseProcess._bootstrap

    def _bootstrap(process: Any, *args: Any, **options: Any) -> Any:
        target, own_run = process.run, vars(process).get("run")

        def run() -> None:
            # The script may pickle this object, in order to start a child of its own.
            vars(process).update(run=own_run) if own_run else vars(process).pop("run")
            if _State.settings:
                after_import.call("torch.utils.data._utils.signal_handling", _keep_crash_dumps)
            try:
                target()
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
                _report_end(error)
                raise
            _report_end(None)

        process.run = run
        return original(process, *args, **options)

    module.BaseProcess._bootstrap = _bootstrap


def _keep_crash_dumps(signal_handling: Any) -> None:
    """A DataLoader worker replaces faulthandler's handlers, and would then crash without showing where."""
    import faulthandler

    set_handlers = signal_handling._set_worker_signal_handlers

    def set_both() -> None:
        was_enabled = faulthandler.is_enabled()
        faulthandler.disable()
        set_handlers()
        if was_enabled:
            faulthandler.enable(2)

    signal_handling._set_worker_signal_handlers = set_both


def _report_end(error: BaseException | None) -> None:
    code = 0 if error is None else 1
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        # torch.multiprocessing catches the rank's exception, and exits with 1.
        error = error.__context__ if code else None
    for hook in getattr(sys.modules.get(f"{__package__}.hook"), "installed", list)():
        hook.report_end(error, code)


class _NotedReturnCode:
    """Takes note as a `Popen` learns how its process ended. With no `__get__`, reading the attribute is as before."""

    def __set__(self, popen: Any, code: Any) -> None:
        attributes = vars(popen)
        is_news = attributes.get("returncode") is None and isinstance(code, int)
        if code == -_signal.SIGKILL and attributes.get("pid") in _terminated:
            _terminated.discard(attributes["pid"])
            code = -_signal.SIGTERM
        attributes["returncode"] = code
        # Other programs exit with all kinds of codes, to say no more than "no".
        is_death = (
            is_news and (code < 0 or (code > 0 and "args" not in attributes)) and code not in ipc.ENDED_ON_PURPOSE
        )
        if is_death and isinstance(attributes.get("pid"), int):
            args = attributes.get("args")
            name = os.path.basename(str(args[0])) if isinstance(args, (list, tuple)) and args else ""
            deaths[:] = [*deaths[-7:], (attributes["pid"], name, code)]


def _note_deaths(module: Any) -> None:
    module.Popen.returncode = _NotedReturnCode()
