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
import os
import sys

from .. import ipc
from ..hook import hook  # noqa: F401  (it is imported here so that the ranks share it)
from ..ipc import CONTROL, FINDINGS
from . import quick_exit
from .after_fork import make_individual, take_temporary_folders
from .fork_safety import fork
from .preload import Preloader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def serve() -> str:
    """Returns only in a rank, with the settings for its hook."""
    for fd in (CONTROL, FINDINGS):
        os.set_inheritable(fd, False)
    order = ipc.receive(CONTROL)
    if order is None:
        os._exit(0)
    plans = _start_scan(order)
    if not order["warm"]:
        os._exit(0)

    collecting = gc.isenabled()
    gc.disable()  # an import makes little garbage, and looking for it takes a fifth of the time
    report = Preloader(order).run(plans)
    os.close(plans)
    quick_exit.prepare()
    folders = take_temporary_folders()
    # A rank's collector would otherwise write to every preloaded object, and so copy the pages that hold them.
    gc.freeze()
    ipc.send(CONTROL, {**report, "temporary": [os.fsdecode(folder.name) for folder in folders]})

    while (specs := ipc.receive(CONTROL)) is not None:
        for spec in specs:
            spec["fds"] = _receive_fds(spec["fds"])
        own = _fork_all(specs)
        if own is not None:
            os.close(CONTROL)
            if collecting:
                gc.enable()
            settings = _become(own)
            make_individual(folders)
            return settings
    os._exit(0)


def _start_scan(order: dict[str, Any]) -> int:
    """Read the user's code in a child, which may import what it likes. Returns the pipe on which it answers."""
    reading, writing = os.pipe()
    if fork() == 0:
        try:
            os.close(CONTROL)
            from ..analysis import scan

            scan.main(order, plans=writing, findings=FINDINGS)
        finally:
            os._exit(0)
    os.close(writing)
    os.close(FINDINGS)
    return reading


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


def _become(spec: dict[str, Any]) -> str:
    if "port" in spec:
        from .. import store_server

        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        store_server.serve(spec["fds"][0], spec["fds"][1], spec["port"])
    for stream, fd in enumerate(spec["fds"], 1):
        os.dup2(fd, stream)
        os.close(fd)
    os.environ.update(spec["env"])
    sys.argv[1:] = spec["args"]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = spec["argv"][1:]
    if spec["cpus"]:
        os.sched_setaffinity(0, spec["cpus"])
    return str(spec["hook"])


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
