"""`muster stacks`: prints where each rank of a running job is."""

import contextlib
import json
import socket
import time
from typing import NamedTuple

from muster import formatting
from muster.cli.parser import RunParser
from muster.diagnosis.hangs.stack_listing import stack_blocks
from muster.diagnosis.hangs.wait_graph import WaitGraph
from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.display.console import show
from muster.errors import MusterError
from muster.protocol import commands, events
from muster.protocol.channel import CHUNK, Decoder, frame
from muster.protocol.stacks import Stack
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict, find_run, is_alive, scheduler_of

_TIMEOUT = 1.2


class _Query(NamedTuple):
    """Which ranks to ask for their stacks."""

    ranks: RankOutcomes
    request: commands.AskStacks
    expected: int  # How many answers to wait for.
    follower_ranks: int | None  # On a follower of a rendezvous, its own ranks, which are all that it can ask.


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = "Print the Python stacks of a running job's ranks. Equal stacks are grouped, the rarest first."
    parser = RunParser("stacks", description, "  muster stacks\n  muster stacks train --json", live=True)
    parser.add_argument("--json", action="store_true", help="print each rank's stack as JSON")
    options = parser.parse_args(argv)
    run = find_run(options.run, prefer_live=True, to_ask=True)
    if waiting := current_verdict(run).waiting:
        raise MusterError(f"{run.name} has no ranks now: {waiting}")
    if not is_alive(run) or not run.opened:
        raise MusterError(f"{run.name} is not running", hint=f"`muster why {run.name}` says how it ended")
    scheduler = scheduler_of(run)
    if scheduler and (code := scheduler.exec_on(run, ["stacks", "--json"] if options.json else ["stacks"])) is not None:
        return code
    if not run.plan:
        raise MusterError(f"{run.name} has started no rank yet", hint="its screen says what it is waiting for")
    query = _query(run, run.opened.folder, run.plan.hosts)
    with run.connect("stacks") as connection:
        stacks = _ask(connection, query.request, query.ranks.size, query.expected)
    if options.json:
        show(json.dumps([_as_json(rank, query.ranks, stacks.get(rank)) for rank in range(query.ranks.size)]))
    else:
        show(_as_text(query, stacks))
    return 0


def _query(run: Run, folder: str, hosts: tuple[events.PlannedHost, ...]) -> _Query:
    """Choose the ranks that are training: a nested job's, else those that the script started, else the run's."""
    nested = run.nested_job
    ranks = RankOutcomes(nested.folder, nested.hosts) if nested else RankOutcomes(folder, hosts)
    arrived = [entry.event for entry in run.entries() if isinstance(entry.event, events.Arrived)]
    follower_ranks = arrived[0].ranks if len(arrived) == 1 < len(hosts) else None
    request = commands.AskStacks(_TIMEOUT, inner=nested.endpoint if nested else "")
    expected = ranks.size if follower_ranks is None else follower_ranks
    if not nested and (group := next((each for each in reversed(run.own_groups.values()) if each.live), None)):
        ranks = RankOutcomes(folder, (hosts[0]._replace(ranks=group.size),))
        ranks.unseen = set(range(group.size)) - group.seen
        request, expected = request._replace(group=group.number), len(group.live)
    elif not nested and run.is_command:
        hint = "a process becomes a rank when a launcher starts it, or when it calls init_process_group"
        raise MusterError(f"{run.name} has no ranks now", hint=hint)
    return _Query(ranks, request, expected, follower_ranks)


def _as_text(query: _Query, stacks: dict[int, Stack]) -> str:
    ranks = query.ranks
    blocks = stack_blocks(WaitGraph(stacks, ranks.size, ()), ranks.folder, ranks.hosts_of)
    missing = [rank for rank in range(ranks.size) if rank not in stacks and rank not in ranks.unseen]
    if ranks.unseen:
        unseen = formatting.ranks(sorted(ranks.unseen))
        blocks.append(f"Not seen: {unseen}. Muster sees a rank once it calls init_process_group on this host.")
    if len(stacks) == query.follower_ranks:
        leader = next((host for host in ranks.hosts if not host.stream), ranks.hosts[0])
        blocks.append(f"For {formatting.ranks(missing)} too, run this on {leader.name}, which leads the job.")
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
