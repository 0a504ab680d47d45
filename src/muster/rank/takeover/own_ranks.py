"""Makes a process a rank when it joins a process group, where a script or mpirun started it and Muster did not.

Until then the process has no thread and no connection of ours. A DataLoader worker never joins a group, and so is
never taken for a rank. `agent/monitor/own_ranks.py` is the other side.

`init_process_group` is left as it is, since scripts import it by name. Two functions that it looks up in its own module
are wrapped: `rendezvous`, which it calls just before it waits for the other ranks, and `_update_default_pg`, for a
group that is made from a store or by MPI.
"""

from __future__ import annotations

import os

from .. import after_import
from ..hook import children

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


class _State:
    address = ""
    # Under `muster run`: the rank that Muster started, and the port and run id of the store that Muster serves.
    first_pid = store_port = run_id = ""
    hook: Any = None
    announced: tuple[int, int, int] | None = None  # the pid, rank and size of a join that is under way


def watch(settings: str) -> None:
    """Patch this process, and those that it forks. `settings` is an address, with the rest of `_State` if known."""
    if _State.address:
        return
    _State.address, _, rest = settings.partition(":")
    if rest:
        _State.first_pid, _State.store_port, _State.run_id = rest.split(":", 2)
    after_import.call("torch.distributed.distributed_c10d", _patch_c10d)
    children.watch_multiprocessing()


def _patch_c10d(c10d: Any) -> None:
    original_rendezvous, original_update = getattr(c10d, "rendezvous", None), getattr(c10d, "_update_default_pg", None)

    def rendezvous(url: Any, rank: Any = -1, world_size: Any = -1, *args: Any, **options: Any) -> Any:
        try:
            _on_rendezvous(url, rank, world_size)
        except Exception:  # torch is about to say what is wrong with these arguments
            pass
        return original_rendezvous(url, rank, world_size, *args, **options)  # type: ignore[misc]

    def update_default_pg(group: Any) -> None:
        original_update(group)  # type: ignore[misc]
        announced, _State.announced = _State.announced, None
        try:
            if group is not None and announced != (os.getpid(), group.rank(), group.size()):
                _join(group.rank(), group.size(), "")
        except Exception:
            pass

    if original_rendezvous and original_update:
        c10d.rendezvous, c10d._update_default_pg = rendezvous, update_default_pg


def _on_rendezvous(url: str, rank: int, size: int) -> None:
    from urllib.parse import parse_qs, urlparse

    parts = urlparse(url)
    query = {name: values[0] for name, values in parse_qs(parts.query).items()}
    if rank == -1:
        rank = int(query.get("rank") or os.environ["RANK"])
    if size == -1:
        size = int(query.get("world_size") or os.environ["WORLD_SIZE"])
    port = os.environ["MASTER_PORT"] if parts.scheme == "env" else str(parts.port or "")
    # With this variable every rank is a client, and on a port of the script's own nobody would serve.
    if _State.store_port and port != _State.store_port and os.environ.get("TORCHELASTIC_RUN_ID") == _State.run_id:
        os.environ.pop(_AGENT_STORE, None)
    _State.announced = os.getpid(), int(rank), int(size)
    _join(int(rank), int(size), port or parts.path)


def _join(rank: int, size: int, meeting: str) -> None:
    """Tell the agent, and install the hook that every rank has. `meeting` tells this group from others, if known."""
    import socket

    from .. import ipc
    from ..hook import hook

    if _State.hook and _State.hook.pid == os.getpid():
        _State.hook.retire()
    _State.hook = None
    if size == 1 and str(os.getpid()) == _State.first_pid:  # Muster knows it as that rank already
        return
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(f"\0{_State.address}")
        if not hook.is_own_user(connection):
            return
        connection.sendall(ipc.pack((rank, size, meeting)))
        settings = connection.recv(4096).decode()
    if settings:
        _State.hook = hook.install_in_own_rank(settings, size)
