"""`muster stacks`"""

import contextlib
import json
import socket
import time

from muster import formatting
from muster.cli.parser import RunParser
from muster.diagnosis.hangs.hang_report import HangReport
from muster.diagnosis.hangs.wait_graph import Waits
from muster.diagnosis.rank_outcomes import Ranks
from muster.display.console import show
from muster.errors import MusterError
from muster.protocol import commands, events
from muster.protocol.channel import CHUNK, Decoder, frame
from muster.protocol.stacks import Stack
from muster.schedulers.runs import current_verdict, find_run, is_alive, scheduler_of

_PATIENCE = 1.2


def main(argv: list[str]) -> int:
    description = "Print where a running job's ranks are, grouped by stack, with the odd ones first."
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
    inner = run.nested_job
    ranks = Ranks(inner.folder, inner.hosts) if inner else Ranks(run.opened.folder, run.plan.hosts)
    # On a joined host that does not lead, only its own agent can be asked.
    arrived = [entry.event for entry in run.entries() if isinstance(entry.event, events.Arrived)]
    follows = len(arrived) == 1 < len(run.plan.hosts)
    ask = commands.AskStacks(_PATIENCE, inner=inner.endpoint if inner else "")
    expected = arrived[0].ranks if follows else ranks.size
    if not inner and (group := next((each for each in reversed(run.own_groups.values()) if each.live), None)):
        ranks = Ranks(run.opened.folder, (run.plan.hosts[0]._replace(ranks=group.size),))
        ranks.unseen = set(range(group.size)) - group.seen
        ask, expected = ask._replace(group=group.number), len(group.live)
    elif not inner and run.is_command:
        hint = "a process becomes a rank when a launcher starts it, or when it calls init_process_group"
        raise MusterError(f"{run.name} has no ranks now", hint=hint)
    with run.connect("stacks") as connection:
        stacks = _ask(connection, ask, ranks.size, expected)
    if options.json:
        show(json.dumps([_as_json(rank, ranks, stacks.get(rank)) for rank in range(ranks.size)]))
        return 0
    blocks = HangReport(Waits(stacks, ranks.size, ()), ranks.folder, ranks.hosts_of).stacks()
    unheard = [rank for rank in range(ranks.size) if rank not in stacks and rank not in ranks.unseen]
    if ranks.unseen:
        unseen = formatting.ranks(sorted(ranks.unseen))
        blocks.append(f"Not seen: {unseen}. Muster sees a rank once it calls init_process_group on this host.")
    if follows and len(stacks) == arrived[0].ranks:
        blocks.append(f"For {formatting.ranks(unheard)} too, run this on {ranks.hosts[0].name}, which leads the job.")
    elif unheard:
        blocks.insert(
            0, f"{formatting.ranks(unheard)} on {formatting.listing(ranks.hosts_of(unheard), 3)}: no answer in time"
        )
    show(formatting.printable("\n\n".join(blocks)))
    return 0


def _as_json(rank: int, ranks: Ranks, stack: Stack | None) -> dict[str, object]:
    frames = stack and [frame._asdict() for frame in stack.frames]
    return {"rank": rank, "host": ranks.hosts_of([rank])[0], "step": stack and stack.step, "frames": frames}


def _ask(connection: socket.socket, ask: commands.AskStacks, size: int, expected: int) -> dict[int, Stack]:
    stacks: dict[int, Stack] = {}
    decoder, deadline = Decoder(), time.monotonic() + _PATIENCE + 0.3
    with contextlib.suppress(OSError):
        connection.sendall(frame(ask))
        while len(stacks) < expected and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (data := connection.recv(CHUNK)):
                break
            answers = list(decoder.feed(data))
            if ask.inner or ask.group:
                heard = [
                    each.stack for each in answers if isinstance(each, events.NestedStack) and each.group == ask.group
                ]
            else:
                heard = [each for each in answers if isinstance(each, Stack)]
            stacks |= {each.rank: each for each in heard if 0 <= each.rank < size}
    return stacks
