"""A rank's requests to its host's agent. `agent/snapshots.py` answers them."""

import hashlib
import json
import os
import socket
import sys
from typing import Any

import muster

_MAX_FDS = 250
# The agent runs this if the job fails for good. The ranks' Python may not have Muster installed.
_WRITER = "import sys; sys.path.insert(0, sys.argv.pop(1)); from muster.checkpoint.snapshots import last; last.main()"


def progress_page() -> Any:
    """Return this rank's progress page, or None if Muster did not start the script."""
    return getattr(sys.modules.get(muster._PROGRESS_PAGE), "current", None)


class AgentLink:
    """A connection to the agent. Its random address is known only to the job's ranks on this host."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._socket.connect(f"\0{address}")
        except OSError:
            self._socket.close()
            raise

    @classmethod
    def connect(cls) -> "AgentLink | None":
        """Return the link, or None if this rank has no agent."""
        address = getattr(progress_page(), "snapshots_address", None)
        try:
            return cls(address) if address else None
        except OSError:
            return None

    def open(self, directory: str, local_rank: int, local_ranks: int) -> list[int]:
        """Return this rank's share of the slots that earlier attempts used for a directory, as file descriptors."""
        series = int.from_bytes(hashlib.sha256(os.fsencode(directory)).digest()[:6], "little")
        importable = os.path.join(os.path.dirname(muster.__file__), "rank", "importable")
        writer = [sys.executable, "-c", _WRITER, importable]
        return self._ask(request="open", series=series, owner=local_rank, owners=local_ranks, writer=writer)

    def begin(self, generation: int) -> None:
        """Tell the agent which generation now writes to the directory."""
        self._ask(request="begin", generation=generation)

    def allocate(self, size: int) -> int | None:
        """Return a new slot's file descriptor, or None if memory is short."""
        return next(iter(self._ask(request="allocate", size=size)), None)

    def release(self, descriptor: int) -> None:
        """Let the agent forget a slot."""
        self._ask(request="release", slot=os.fstat(descriptor).st_ino)

    def finish(self) -> None:
        """Say that training has ended, so that the slots may go when memory is wanted for another directory."""
        self._ask(request="finish")
        self._socket.close()

    def _ask(self, **request: Any) -> list[int]:
        """Send a request, and return the slots in the answer. If the agent has died, its keeper will end this rank."""
        try:
            self._socket.send(json.dumps(request).encode(), socket.MSG_NOSIGNAL)
            descriptors = socket.recv_fds(self._socket, 1, _MAX_FDS)[1]
        except OSError:
            return []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors
