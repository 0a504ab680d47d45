"""`muster stacks`: prints where each rank of a running job is."""

import contextlib
import json
import socket
import time

from muster import formatting
from muster.cli.live_ranks import TrainingRanks, find_live_run, training_ranks
from muster.cli.parser import RunParser
from muster.diagnosis.hangs.stack_listing import stack_blocks
from muster.diagnosis.hangs.wait_graph import WaitGraph
from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.display.console import show
from muster.protocol import commands, events
from muster.protocol.channel import CHUNK, Decoder, frame
from muster.protocol.stacks import Stack
from muster.schedulers.runs import scheduler_of

_TIMEOUT = 1.2


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = "Print the Python stacks of a running job's ranks. Equal stacks are grouped, the rarest first."
    parser = RunParser("stacks", description, "  muster stacks\n  muster stacks train --json", live=True)
    parser.add_argument("--json", action="store_true", help="print each rank's stack as JSON")
    options = parser.parse_args(argv)
    run = find_live_run(options.run)
    scheduler = scheduler_of(run)
    if scheduler and (code := scheduler.exec_on(run, ["stacks", "--json"] if options.json else ["stacks"])) is not None:
        return code
    query = training_ranks(run)
    ask = commands.AskStacks(_TIMEOUT, inner=query.inner, group=query.group)
    with run.connect("stacks") as connection:
        stacks = _ask(connection, ask, query.ranks.size, query.expected)
    if options.json:
        show(json.dumps([_as_json(rank, query.ranks, stacks.get(rank)) for rank in range(query.ranks.size)]))
    else:
        show(_as_text(query, stacks))
    return 0


def _as_text(query: TrainingRanks, stacks: dict[int, Stack]) -> str:
    ranks = query.ranks
    blocks = stack_blocks(WaitGraph(stacks, ranks.size, ()), ranks.folder, ranks.hosts_of)
    missing = [rank for rank in range(ranks.size) if rank not in stacks and rank not in ranks.unseen]
    if ranks.unseen:
        unseen = formatting.ranks(sorted(ranks.unseen))
        blocks.append(f"Not seen: {unseen}. Muster sees a rank once it calls init_process_group on this host.")
    if query.leader and len(stacks) == query.expected:
        blocks.append(f"For {formatting.ranks(missing)} too, run this on {query.leader}, which leads the job.")
    elif missing:
        hosts = formatting.listing(ranks.hosts_of(missing), 3)
        blocks.insert(0, f"{formatting.ranks(missing)} on {hosts}: no answer in time")
    return formatting.printable("\n\n".join(blocks))


def _as_json(rank: int, ranks: RankOutcomes, stack: Stack | None) -> dict[str, object]:
    frames = stack and [frame._asdict() for frame in stack.frames]
    return {"rank": rank, "host": ranks.hosts_of([rank])[0], "step": stack and stack.step, "frames": frames}


def _ask(connection: socket.socket, ask: commands.AskStacks, size: int, expected: int) -> dict[int, Stack]:
    """Send the request, and return the stacks that arrive in time."""
    stacks: dict[int, Stack] = {}
    decoder, deadline = Decoder(), time.monotonic() + _TIMEOUT + 0.3
    with contextlib.suppress(OSError):
        connection.sendall(frame(ask))
        while len(stacks) < expected and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (data := connection.recv(CHUNK)):
                break
            answers = list(decoder.feed(data))
            if ask.inner or ask.group:
                received = [
                    each.stack for each in answers if isinstance(each, events.NestedStack) and each.group == ask.group
                ]
            else:
                received = [each for each in answers if isinstance(each, Stack)]
            stacks |= {each.rank: each for each in received if 0 <= each.rank < size}
    return stacks
