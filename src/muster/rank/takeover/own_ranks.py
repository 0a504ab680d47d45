"""Register a process as a rank when it joins a process group, if a script or mpirun started it and Muster did not.

Such a process is called an own rank. Until it joins, it has no thread or connection of Muster's. A DataLoader worker
never joins a process group, so it is never mistaken for a rank. A command's process that trains without a process group
becomes one when `rank/steps/` first sees it train. `agent/monitor/own_ranks.py` is the agent's side.

`init_process_group` itself is not wrapped, because scripts import it by name. Two functions that it looks up in its own
module are wrapped instead: `rendezvous`, which it calls just before it waits for the other ranks, and
`_update_default_pg`, which also covers a group that is made from a TCPStore or by MPI.
"""

from __future__ import annotations

import os

from .. import steps
from ..hook import children
from ..import_hooks import call_after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


class _State:
    """What the wrapped functions need to know. Forked children inherit it."""

    address = ""
    # Under `muster run`: the pid of the rank that Muster started, and the port and run id of Muster's TCPStore.
    first_pid = store_port = run_id = ""
    hook: Any = None
    announced: tuple[int, int, int] | None = None  # the pid, rank and world size of a join that is in progress


def watch(settings: str) -> None:
    """Watch this process and its forks for `init_process_group`.

    `settings` is the agent's address. Under `muster run`, a pid, a port and a run id follow, joined by colons.
    """
    if _State.address:
        return
    _State.address, _, rest = settings.partition(":")
    if rest:
        _State.first_pid, _State.store_port, _State.run_id = rest.split(":", 2)
    call_after_import("torch.distributed.distributed_c10d", _patch_c10d)
    children.watch_multiprocessing()
    if not rest:  # a command's process that trains on one device never joins a process group
        steps.WithoutHook.register = lambda: _register_with_agent(0, 1, f"pid {os.getpid()}")
        steps.watch_libraries()


def _patch_c10d(c10d: Any) -> None:
    original_rendezvous, original_update = getattr(c10d, "rendezvous", None), getattr(c10d, "_update_default_pg", None)

    def rendezvous(url: Any, rank: Any = -1, world_size: Any = -1, *args: Any, **options: Any) -> Any:
        try:
            _on_rendezvous(url, rank, world_size)
        except Exception:  # torch is about to raise the proper error for these arguments
            pass
        return original_rendezvous(url, rank, world_size, *args, **options)  # type: ignore[misc]

    def update_default_pg(group: Any) -> None:
        original_update(group)  # type: ignore[misc]
        announced, _State.announced = _State.announced, None
        try:
            if group is not None and announced != (os.getpid(), group.rank(), group.size()):
                _register_with_agent(group.rank(), group.size(), "")
        except Exception:
            pass

    if original_rendezvous and original_update:
        c10d.rendezvous, c10d._update_default_pg = rendezvous, update_default_pg


def _on_rendezvous(url: str, rank: int, size: int) -> None:
    """Register with the agent before the rendezvous, so that a rank that hangs there can be reported."""
    from urllib.parse import parse_qs, urlparse

    parts = urlparse(url)
    query = {name: values[0] for name, values in parse_qs(parts.query).items()}
    if rank == -1:
        rank = int(query.get("rank") or os.environ["RANK"])
    if size == -1:
        size = int(query.get("world_size") or os.environ["WORLD_SIZE"])
    port = os.environ["MASTER_PORT"] if parts.scheme == "env" else str(parts.port or "")
    # This environment variable makes every rank a TCPStore client, so on the script's own port there would be no
    # server.
    if _State.store_port and port != _State.store_port and os.environ.get("TORCHELASTIC_RUN_ID") == _State.run_id:
        os.environ.pop(_AGENT_STORE, None)
    _State.announced = os.getpid(), int(rank), int(size)
    _register_with_agent(int(rank), int(size), port or parts.path)


def _register_with_agent(rank: int, size: int, group_key: str) -> None:
    """Announce this rank to the agent, and install the hook. `group_key` identifies the process group, if known."""
    import socket

    from .. import ipc
    from ..hook import hook

    if _State.hook and _State.hook.pid == os.getpid():
        _State.hook.retire()
    _State.hook = None
    if size == 1 and str(os.getpid()) == _State.first_pid:  # the agent already knows this process as the only rank
        return
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(f"\0{_State.address}")
        if not hook.is_own_user(connection):
            return
        connection.sendall(ipc.pack((rank, size, group_key)))
        settings = connection.recv(4096).decode()
    if settings:
        _State.hook = hook.install_in_own_rank(settings, size)
