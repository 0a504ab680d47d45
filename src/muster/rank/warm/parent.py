"""The warm parent: a process that imports the script's libraries once, and forks the ranks.

It is started with the script's own command line, and does all its work inside `sitecustomize`. A forked rank returns
from there, and the interpreter then runs the script as it always does. So `__main__`, tracebacks and shutdown are
Python's own, and nothing has to be imitated.

Ranks are forked through a short-lived intermediate process. When that process exits, the ranks become children of the
agent, which is a subreaper. The agent thus owns warm ranks exactly as it owns cold ones, and the warm parent can die
without harming them.

The agent sends a dictionary to ask for preloading or for preflight's scan, and a list of specs to ask for forks.
"""

from __future__ import annotations

import _socket
import gc
import marshal
import os
import sys
import time

from .. import ipc
from ..hook import hook  # noqa: F401  (it is imported here so that the ranks share it)
from ..ipc import CONTROL_FD
from ..paths import first_path_entry
from . import env_vars, profile
from .fork_safety import detach_temporary_folders, fork, reinitialize_after_fork
from .preloader import Preloader, PreloadPlan
from .rank_imports import RERUN_SETTINGS, RankImports
from .trace import digest, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .trace import TraceEntry


def serve() -> str:
    """Answer the agent's requests. Return only in a rank, with the settings for that rank's hook."""
    if encoded := os.environ.pop(RERUN_SETTINGS, None):
        settings = marshal.loads(bytes.fromhex(encoded))
        RankImports([], settings).install()
        return str(settings["hook"])

    os.set_inheritable(CONTROL_FD, False)
    was_collecting = gc.isenabled()
    gc.disable()  # imports make little garbage, and collecting would take a fifth of their time
    parent = None
    while (request := ipc.receive(CONTROL_FD)) is not None:
        if "scan" in request:
            from ..analysis import findings

            findings.scan_and_exit(request["scan"])
        if isinstance(request, dict):
            parent = parent or _WarmParent(request)
            ipc.send(CONTROL_FD, parent.prepare(request, _receive_fds(3)))
            continue
        assert parent
        limit = _allow_open_files(sum(spec["fds"] for spec in request))
        for spec in request:
            spec["fds"] = _receive_fds(spec["fds"])
        own_spec = _fork_all(request)
        if limit:
            _limit_open_files(limit)
        if own_spec is not None:
            os.close(CONTROL_FD)
            if was_collecting:
                gc.enable()
            ranks = [spec for spec in request if "port" not in spec]
            return parent.become_child(own_spec, ranks.index(own_spec) if own_spec in ranks else 0)
    os._exit(0)


class _WarmParent:
    """The preloaded libraries, and the agent's latest request to preload them."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._path = [first_path_entry(request["kind"], request["target"]), *sys.path]
        self._preloader = Preloader(self._path)
        self._temporary_folders: list[Any] = []
        self._settings: dict[str, Any] = {}
        self._has_guessed = False

    def prepare(self, request: dict[str, Any], streams: list[int]) -> dict[str, Any]:
        """Import the libraries that the next ranks will need, and return a report for the agent.

        If what was imported earlier no longer suits the request, the report holds only the reason, as "outdated".
        """
        start_time = time.monotonic()
        _redirect_streams(streams, first=0)
        changed = env_vars.differing(self._request["env"], request["env"])
        env_vars.apply(env_vars.changes_between(self._request["env"], request["env"]))
        self._request = request
        sys.argv[1:] = request["args"]

        saved = profile.Profile(request["profile"])
        plan = self._plan(saved)
        if outdated := self._preloader.outdated(plan, changed):
            return {"outdated": outdated}
        known = dict(plan.unsafe), dict(plan.proven)
        self._preloader.run(plan, request["late"], [request["env"].get(name, "") for name in request["secrets"]])
        if (plan.unsafe, plan.proven) != known:
            saved.unsafe, saved.proven = plan.unsafe, plan.proven
            saved.save()
        self._temporary_folders += detach_temporary_folders()
        # A rank's garbage collector would otherwise write to every preloaded object, and so copy the pages that hold
        # them.
        gc.freeze()

        shared = ("kind", "target", "args", "late", "secrets", "hook_variables")
        self._settings = {name: request[name] for name in shared}
        self._settings.update(path=self._path, guessed=not saved.trace)
        return {
            "pid": os.getpid(),
            "libraries": self._library_names(),
            "has_torch": "torch" in sys.modules,
            "seconds": time.monotonic() - start_time if self._preloader.imported_anything else 0.0,
            "reason": plan.explain(),
            "temporary": [os.fsdecode(folder.name) for folder in self._temporary_folders],
        }

    def become_child(self, spec: dict[str, Any], local_rank: int) -> str:
        """Turn this forked process into a rank, or into the server of the TCPStore."""
        if "port" in spec:
            from .. import store_server

            for stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            store_server.serve(spec["fds"][0], spec["fds"][1], spec["port"])
        _redirect_streams(spec["fds"], first=1)
        os.environ.update(spec["env"])
        sys.argv[1:] = spec["args"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[1:] = spec["argv"][1:]
        if spec["cpus"]:
            os.sched_setaffinity(0, spec["cpus"])
        reinitialize_after_fork(self._temporary_folders)
        records = self._request["records"] and local_rank < profile.RECORDING_RANKS
        record = f"{self._request['profile']}.rank{local_rank}" if records else None
        settings = {**self._settings, "record": record, "argv": spec["argv"], "hook": spec["hook"]}
        RankImports(self._preloader.imports, settings).install()
        return str(spec["hook"])

    def _plan(self, saved: profile.Profile) -> PreloadPlan:
        """Build the plan from the saved profile, or from a guess if there is no profile yet."""
        edited = saved.apply_edits()
        trace = saved.trace
        if not trace and not self._has_guessed:
            self._has_guessed = True
            trace, edited = _guess_imports(self._request)
        unpredictable = {
            **edited,
            **saved.unpredictable(env_vars.environment(), digest("\0".join(self._request["args"]))),
        }
        return PreloadPlan(
            trace, unpredictable, saved.unsafe_modules(unpredictable), saved.proven_imports(unpredictable), edited
        )

    def _library_names(self) -> list[str]:
        imported = (preloaded.name for preloaded in self._preloader.imports)
        names = [name if name == "torch._dynamo" else package_of(name) for name in imported]
        if "torch" in sys.modules and "torch" not in names[:3]:  # the banner names only the first few
            names.insert(0, "torch")
        return list(dict.fromkeys(names))


def _guess_imports(request: dict[str, Any]) -> tuple[list[TraceEntry], dict[str, str]]:
    """Guess the script's imports in a child process, so that the analysis leaves this process unchanged."""
    reading, writing = os.pipe()
    if (pid := fork()) == 0:
        try:
            from ..analysis.guess_imports import guess_imports

            ipc.send(writing, guess_imports(request["kind"], request["target"], request["outline"]))
        finally:
            os._exit(0)
    os.close(writing)
    guessed = ipc.receive(reading)
    os.close(reading)
    os.waitpid(pid, 0)
    return guessed or ([], {})


def _allow_open_files(count: int) -> int | None:
    """Raise the limit on open files if `count` more would not fit. Return the limit to restore for the ranks."""
    limit = os.sysconf("SC_OPEN_MAX")
    if len(os.listdir("/proc/self/fd")) + count + 16 < limit:
        return None
    _limit_open_files(None)
    return limit


def _limit_open_files(soft: int | None) -> None:
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft or hard, hard))


def _redirect_streams(fds: list[int], first: int) -> None:
    """Make `fds` the standard streams, starting with stream number `first`."""
    for stream, fd in enumerate(fds, first):
        os.dup2(fd, stream)
        os.close(fd)


def _receive_fds(count: int) -> list[int]:
    control = _socket.socket(fileno=CONTROL_FD)
    try:
        _, ancillary, _, _ = control.recvmsg(1, _socket.CMSG_SPACE(4 * count))
    finally:
        control.detach()
    return list(memoryview(ancillary[0][2]).cast("i"))


def _fork_all(specs: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Fork one process for each spec. Return that spec in the new process, and None in the warm parent."""
    pids_reading, pids_writing = os.pipe()
    gate_reading, gate_writing = os.pipe()
    spawner = fork()
    if spawner == 0:
        pids = []
        for spec in specs:
            pids.append(fork())
            if pids[-1] == 0:
                os.setsid()
                others = [fd for other in specs if other is not spec for fd in other["fds"]]
                _close(pids_reading, pids_writing, gate_writing, *others)
                # A rank waits here until the agent has become its parent and has been sent its pid.
                if not os.read(gate_reading, 1):
                    os._exit(1)
                os.close(gate_reading)
                return spec
        ipc.send(pids_writing, pids)
        os._exit(0)
    _close(pids_writing, *(fd for spec in specs for fd in spec["fds"]))
    pids = ipc.receive(pids_reading)
    os.waitpid(spawner, 0)
    if pids is None:
        os._exit(1)
    ipc.send(CONTROL_FD, pids)
    os.write(gate_writing, bytes(len(pids)))
    _close(pids_reading, gate_reading, gate_writing)
    return None


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
