"""`muster stacks`"""

import contextlib
import socket
import sys
import time

from muster import words
from muster.agent import events, wire
from muster.cli.parser import Parser
from muster.diagnosis.ranks import Ranks
from muster.diagnosis.stalls import Telling
from muster.diagnosis.waits import Waits
from muster.errors import MusterError
from muster.runs.reader import find_run

_PATIENCE = 1.2


def main(argv: list[str]) -> int:
    description = "Print where a running job's ranks are, grouped by stack, with the odd ones first."
    parser = Parser("stacks", description, examples="  muster stacks\n  muster stacks train")
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run, its name or its folder (the newest live one)")
    run = find_run(parser.parse_args(argv).run, prefer_live=True)
    if not run.is_alive() or not run.opened:
        raise MusterError(f"{run.name} is not running", hint=f"`muster why {run.name}` says how it ended")
    if not run.plans:
        raise MusterError(f"{run.name} has started no rank yet", hint="its screen says what it is waiting for")
    ranks = Ranks(run.opened.folder, run.plans[max(run.plans)].hosts)
    # On a joined host that does not lead, only its own agent can be asked.
    arrived = [entry.event for entry in run.entries() if isinstance(entry.event, events.Arrived)]
    follows = len(arrived) == 1 < len(ranks.hosts)
    with run.connect("stacks") as connection:
        stacks = _ask(connection, ranks.size, arrived[0].ranks if follows else ranks.size)
    blocks = Telling(Waits(stacks, ranks.size, ()), ranks.folder, ranks.hosts_of).stacks()
    unheard = [rank for rank in range(ranks.size) if rank not in stacks]
    if follows and len(stacks) == arrived[0].ranks:
        blocks.append(f"For {words.ranks(unheard)} too, run this on {ranks.hosts[0].name}, which leads the job.")
    elif unheard:
        blocks.insert(0, f"{words.ranks(unheard)} on {words.listing(ranks.hosts_of(unheard), 3)}: no answer in time")
    sys.stdout.buffer.write(words.printable("\n\n".join(blocks) + "\n").encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()
    return 0


def _ask(connection: socket.socket, size: int, expected: int) -> dict[int, events.Stack]:
    stacks: dict[int, events.Stack] = {}
    decoder, deadline = wire.Decoder(), time.monotonic() + _PATIENCE + 0.3
    with contextlib.suppress(OSError):
        connection.sendall(wire.frame(events.AskStacks(_PATIENCE)))
        while len(stacks) < expected and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (data := connection.recv(wire.CHUNK)):
                break
            heard = (each for each in decoder.feed(data) if isinstance(each, events.Stack))
            stacks |= {each.rank: each for each in heard if 0 <= each.rank < size}
    return stacks
