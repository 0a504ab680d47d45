"""Under `muster run`, let a script rendezvous on a port of its own.

Muster serves the TCPStore on `MASTER_PORT`, and so tells torch that every rank is a client. On any other port nobody
would serve. There, torch is left to its usual rule, by which rank 0 does.
"""

from __future__ import annotations

import os
import sys

from .. import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def allow() -> None:
    served_port = os.environ.get("MASTER_PORT")

    def patch(rendezvous: Any) -> None:
        original = getattr(rendezvous, "_torchelastic_use_agent_store", None)

        def use_agent_store() -> bool:
            # Wrapping the caller would put a frame of ours into the stack of every rank that waits for the others.
            caller = sys._getframe(1).f_locals
            port = caller.get("port", served_port)
            return bool(original and original()) and (
                str(port) == served_port or _is_served(caller.get("hostname"), port)
            )

        rendezvous._torchelastic_use_agent_store = use_agent_store

    after_import.call("torch.distributed.rendezvous", patch)


def _is_served(host: Any, port: Any) -> bool:
    """The script may have started a store there itself."""
    import socket

    try:
        socket.create_connection((host, port), timeout=1).close()
    except (OSError, TypeError):
        return False
    return True
