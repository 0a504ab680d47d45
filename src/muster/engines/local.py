"""An agent on this machine. It is forked, which saves starting an interpreter, and its ranks share our input."""

import os
import socket

from muster.agent import processes
from muster.agent.keeper import keep
from muster.agent.loop import Loop
from muster.engines import Carrier, Client


def start(loop: Loop, client: Client, *, in_container: bool) -> None:
    ours, theirs = (end.detach() for end in socket.socketpair())
    errors, their_errors = os.pipe()

    def main() -> None:
        os.dup2(their_errors, 2)
        os.close(their_errors)
        if in_container:
            from muster.engines.porter import Porter

            keep(theirs, theirs, Porter)
        else:
            keep(theirs, theirs)

    pid = processes.fork("muster-keeper", main, keep=(theirs, their_errors))
    os.close(theirs)
    os.close(their_errors)
    client.carried_by(Carrier(loop, pid, errors, client.ended))
    client.connected(ours, ours)
