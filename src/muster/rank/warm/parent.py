"""The warm parent: it imports the script's libraries once, and forks the ranks.

It is started with the script's own command line, and does its work inside `sitecustomize`. A forked rank returns from
there, and the interpreter runs the script as it always does. So `__main__`, tracebacks and shutdown are the real
thing, and there is nothing to imitate.

Ranks are forked through a short-lived child. When that exits they fall to the agent, which is a subreaper, so the
agent owns warm ranks exactly as it owns cold ones, and this process can die without harm.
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
from ..ipc import CONTROL
from ..paths import first_path_entry
from . import profile, variables
from .after_fork import make_individual, take_temporary_folders
from .fork_safety import fork
from .preload import Plan, Preloader
from .rank_imports import STARTED_OVER, RankImports
from .trace import digest, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .trace import Entry


def serve() -> str:
    """Answer the agent's requests. This returns only in a rank, with the settings for its hook."""
    if encoded := os.environ.pop(STARTED_OVER, None):
        settings = marshal.loads(bytes.fromhex(encoded))
        RankImports([], settings).install()
        return str(settings["hook"])

    os.set_inheritable(CONTROL, False)
    was_collecting = gc.isenabled()
    gc.disable()  # an import makes little garbage, and looking for it takes a fifth of the time
    parent = None
    while (request := ipc.receive(CONTROL)) is not None:
        if "scan" in request:
            from ..analysis import scan

            scan.answer(request["scan"])
        if isinstance(request, dict):
            parent = parent or _Parent(request)
            ipc.send(CONTROL, parent.prepare(request, _receive_fds(3)))
            continue
        assert parent
        limit = _allow_open_files(sum(spec["fds"] for spec in request))
        for spec in request:
            spec["fds"] = _receive_fds(spec["fds"])
        own = _fork_all(request)
        if limit:
            _limit_open_files(limit)
        if own is not None:
            os.close(CONTROL)
            if was_collecting:
                gc.enable()
            ranks = [spec for spec in request if "port" not in spec]
            return parent.become(own, ranks.index(own) if own in ranks else 0)
    os._exit(0)


class _Parent:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = order
        self._path = [first_path_entry(order["kind"], order["target"]), *sys.path]
        self._preloader = Preloader(self._path)
        self._temporary_folders: list[Any] = []
        self._settings: dict[str, Any] = {}
        self._has_guessed = False

    def prepare(self, order: dict[str, Any], streams: list[int]) -> dict[str, Any]:
        """Import what the next ranks will need, on top of what is here. The report says if that cannot be done."""
        began = time.monotonic()
        _take_streams(streams, first=0)
        changed = variables.differing(self._order["env"], order["env"])
        variables.apply(variables.changes_between(self._order["env"], order["env"]))
        self._order = order
        sys.argv[1:] = order["args"]

        learned = profile.Profile(order["profile"])
        plan = self._plan(learned)
        if outdated := self._preloader.outdated(plan, changed):
            return {"outdated": outdated}
        known = dict(plan.unsafe), dict(plan.proven)
        self._preloader.run(plan, order["late"], [order["env"].get(name, "") for name in order["secrets"]])
        if (plan.unsafe, plan.proven) != known:
            learned.unsafe, learned.proven = plan.unsafe, plan.proven
            learned.save()
        self._temporary_folders += take_temporary_folders()
        # A rank's collector would otherwise write to every preloaded object, and so copy the pages that hold them.
        gc.freeze()

        shared = ("kind", "target", "args", "late", "secrets", "hook_variables")
        self._settings = {name: order[name] for name in shared}
        self._settings.update(path=self._path, guessed=not learned.trace)
        return {
            "pid": os.getpid(),
            "libraries": self._libraries(),
            "has_torch": "torch" in sys.modules,
            "seconds": time.monotonic() - began if self._preloader.imported_anything else 0.0,
            "reason": plan.explain(),
            "temporary": [os.fsdecode(folder.name) for folder in self._temporary_folders],
        }

    def become(self, spec: dict[str, Any], local_rank: int) -> str:
        """Turn this forked process into a rank, or into the server of the TCPStore."""
        if "port" in spec:
            from .. import store_server

            for stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            store_server.serve(spec["fds"][0], spec["fds"][1], spec["port"])
        _take_streams(spec["fds"], first=1)
        os.environ.update(spec["env"])
        sys.argv[1:] = spec["args"]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[1:] = spec["argv"][1:]
        if spec["cpus"]:
            os.sched_setaffinity(0, spec["cpus"])
        make_individual(self._temporary_folders)
        records = self._order["records"] and local_rank < profile.RECORDING_RANKS
        record = f"{self._order['profile']}.rank{local_rank}" if records else None
        settings = {**self._settings, "record": record, "argv": spec["argv"], "hook": spec["hook"]}
        RankImports(self._preloader.imports, settings).install()
        return str(spec["hook"])

    def _plan(self, learned: profile.Profile) -> Plan:
        edited = learned.apply_edits()
        trace = learned.trace
        if not trace and not self._has_guessed:
            self._has_guessed = True
            trace, edited = _guess(self._order)
        doubts = {**edited, **learned.doubts(variables.environment(), digest("\0".join(self._order["args"])))}
        return Plan(trace, doubts, learned.unsafe_modules(doubts), learned.proven_imports(doubts), edited)

    def _libraries(self) -> list[str]:
        imported = (preloaded.name for preloaded in self._preloader.imports)
        names = [name if name == "torch._dynamo" else package_of(name) for name in imported]
        if "torch" in sys.modules and "torch" not in names[:3]:  # the banner names only the first few
            names.insert(0, "torch")
        return list(dict.fromkeys(names))


def _guess(order: dict[str, Any]) -> tuple[list[Entry], dict[str, str]]:
    """Read the script in a child, which may import what it likes."""
    reading, writing = os.pipe()
    if (pid := fork()) == 0:
        try:
            from ..analysis.leading_imports import guess_imports

            ipc.send(writing, guess_imports(order["kind"], order["target"]))
        finally:
            os._exit(0)
    os.close(writing)
    guessed = ipc.receive(reading)
    os.close(reading)
    os.waitpid(pid, 0)
    return guessed or ([], {})


def _allow_open_files(count: int) -> int | None:
    """Make room for the streams of all ranks. Return the limit to put back, which is the one that ranks inherit."""
    limit = os.sysconf("SC_OPEN_MAX")
    if len(os.listdir("/proc/self/fd")) + count + 16 < limit:
        return None
    _limit_open_files(None)
    return limit


def _limit_open_files(soft: int | None) -> None:
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft or hard, hard))


def _take_streams(fds: list[int], first: int) -> None:
    """Make these the standard streams, from number `first` on."""
    for stream, fd in enumerate(fds, first):
        os.dup2(fd, stream)
        os.close(fd)


def _receive_fds(count: int) -> list[int]:
    control = _socket.socket(fileno=CONTROL)
    try:
        _, ancillary, _, _ = control.recvmsg(1, _socket.CMSG_SPACE(4 * count))
    finally:
        control.detach()
    return list(memoryview(ancillary[0][2]).cast("i"))


def _fork_all(specs: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns a spec in the process that is to carry it out, and None here."""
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
                # No rank runs until the agent is its parent and has been told of it.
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
    ipc.send(CONTROL, pids)
    os.write(gate_writing, bytes(len(pids)))
    _close(pids_reading, gate_reading, gate_writing)
    return None


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
