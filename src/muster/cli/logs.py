"""`muster logs`"""

from muster import words
from muster.cli.parser import Parser, whole
from muster.errors import MusterError, UsageError
from muster.job.model import STDOUT
from muster.runs.lines import Lines
from muster.runs.reader import find_run


def main(argv: list[str]) -> int:
    parser = Parser("logs", "Print what a run's ranks wrote, on both streams.", examples="  muster logs --rank 5")
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run, its name or its folder (the newest)")
    parser.add_argument("--rank", type=whole(0), metavar="N", help="only this rank, with no prefix")
    parser.add_argument("--attempt", type=whole(0), metavar="N", help="only this attempt: from 1, or 0 for a setup")
    options = parser.parse_args(argv)
    run = find_run(options.run)
    attempts = run.logged_ranks()
    if options.attempt is not None and options.attempt not in attempts:
        raise UsageError(f"{run.name} has no attempt {options.attempt}", evidence=f"it has: {words.spans(attempts)}")
    size = max(attempts.values(), default=0)
    if options.rank is not None and 0 < size <= options.rank:
        raise UsageError(f"{run.name} has no rank {options.rank}", evidence=f"it has {words.ranks(range(size))}")

    lines = Lines()
    if not attempts:
        lines.say(f"muster: {run.name} started no rank; see `muster why {run.name}`")
    for attempt in attempts if options.attempt is None else [options.attempt]:
        if len(attempts) > 1:
            lines.say(f"muster: attempt {attempt}" if attempt else "muster: setup")
        for rank, stream, data, _ in run.output(attempt, size, lambda rank: options.rank in (None, rank)):
            prefix = b"[rank %d] " % rank if options.rank is None and size > 1 else b""
            lines.write((rank, stream), STDOUT, prefix, data)
            if lines.failure:
                raise MusterError(f"cannot write the logs: {lines.failure.strerror}")
            if lines.all_closed:
                return 0
    return 0
