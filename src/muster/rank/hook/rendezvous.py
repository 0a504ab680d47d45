"""Describe the rendezvous that a rank is waiting in, and let a script rendezvous on a port of its own."""

from __future__ import annotations

import os
import sys

from ..import_hooks import call_after_import
from .waiting import find_distributed_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any


class LaunchSettings:
    """The rendezvous that the launcher set up. It is recorded at startup, since the script may change `os.environ`."""

    master_port = ""
    allows_other_ports = False


def describe(frames: list[FrameType]) -> dict[str, Any] | None:
    """Return the fields of a `protocol.stacks.PendingRendezvous` if the stack is inside `init_process_group`."""
    if (frame := find_distributed_frame(frames, "init_process_group")) is None:
        return None
    arguments = frame.f_locals
    scheme, _, rest = str(arguments.get("init_method") or "").partition("://")
    location, _, query = rest.partition("?")
    options = {name: value for name, _, value in (each.partition("=") for each in query.split("&"))}
    address, port = location, ""
    if scheme == "env":
        address, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    elif scheme == "tcp":
        address, _, port = location.rpartition(":")

    def resolve(name: str) -> int:
        if arguments[name] != -1:
            return int(arguments[name])
        return int(options.get(name) or os.environ.get(name.upper(), "-1"))

    is_connecting = find_distributed_frame(frames, "_create_c10d_store") is not None
    is_client = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and not LaunchSettings.allows_other_ports
    return {
        "address": address,
        "port": port,
        "rank": resolve("rank"),
        "size": resolve("world_size"),
        "given_port": LaunchSettings.master_port,
        "is_unserved": is_connecting and is_client and port not in ("", LaunchSettings.master_port),
    }


def allow_other_ports() -> None:
    """Let the script rendezvous on a port other than `MASTER_PORT`. Only `muster run` does this.

    Muster serves the TCPStore on `MASTER_PORT`, and so tells torch that every rank is a client. On any other port there
    would then be no server. For those ports, torch gets its usual rule back, by which rank 0 serves.
    """
    served_port = os.environ.get("MASTER_PORT")

    def patch(module: Any) -> None:
        original = getattr(module, "_torchelastic_use_agent_store", None)

        def use_agent_store() -> bool:
            # Read the caller's arguments from its frame. Wrapping the caller would put one of Muster's frames into the
            # stack of every rank that waits in the rendezvous.
            caller = sys._getframe(1).f_locals
            port = caller.get("port", served_port)
            return bool(original and original()) and (
                str(port) == served_port or _is_listening(caller.get("hostname"), port)
            )

        module._torchelastic_use_agent_store = use_agent_store

    call_after_import("torch.distributed.rendezvous", patch)


def _is_listening(host: Any, port: Any) -> bool:
    """Return whether the port accepts connections, as it does if the script has started a TCPStore there itself."""
    import socket

    try:
        socket.create_connection((host, port), timeout=1).close()
    except (OSError, TypeError):
        return False
    return True
