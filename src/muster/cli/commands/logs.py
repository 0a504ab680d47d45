"""`muster logs`: prints or follows the output of a run's ranks."""

import argparse
import collections
import json
import time
from collections.abc import Callable, Iterator

from muster import formatting
from muster.cli.parser import RunParser, whole
from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.display import messages
from muster.display.line_buffer import MOST_HELD, LineBuffer
from muster.errors import MusterError, UsageError
from muster.job.model import STDOUT
from muster.protocol.events import Output, Stalled, StallEnded
from muster.runs.logs import LogReader
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict, find_run, is_alive

_EXAMPLES = "  muster logs --rank 5\n  muster logs -f --tail 20 --host node-b"

_Piece = tuple[int, int, Output]  # Some output, with its attempt and that attempt's number of ranks.


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    parser = RunParser("logs", "Print the stdout and stderr of a run's ranks.", _EXAMPLES)
    parser.add_argument(
        "-f", "--follow", action="store_true", help="keep printing until the job ends, then its verdict"
    )
    parser.add_argument("--rank", type=whole(0), metavar="N", help="only this rank, with no prefix")
    parser.add_argument("--host", metavar="NAME", help="only this host's ranks")
    parser.add_argument("--attempt", type=whole(0), metavar="N", help="only this attempt, from 1; 0 is a task's setup")
    parser.add_argument("--tail", type=whole(0), metavar="N", help="start with the last N lines")
    parser.add_argument("--json", action="store_true", help="print each line as a JSON object")
    options = parser.parse_args(argv)
    run = find_run(options.run, prefer_live=options.follow)
    lines = LineBuffer()
    whole_run, run = run, _run_with_output(run, options, lines)
    following = options.follow and is_alive(run)
    attempts = run.logged_ranks()
    if attempts or not following:
        _check_selection(run, options, following=following)
    if not attempts and not following:
        lines.say(f"muster: {run.name} started no rank; see `muster why {run.name}`")
    if attempts:
        _mention_other_hosts(run, lines)
    _print_logs(run, options, lines, following=following, attempt_count=len(attempts))
    if options.follow and not lines.is_stdout_closed:
        while run is not whole_run and options.attempt is None and is_alive(whole_run):
            time.sleep(0.1)
            whole_run.refresh()
        lines.say(messages.verdict(current_verdict(whole_run)))
    return 0


def _mention_other_hosts(run: Run, lines: LineBuffer) -> None:
    here = {part.name for part in run.followers()}
    if elsewhere := [joined for joined in run.joined if joined.run and joined.run not in here]:
        places = formatting.listing([f"{joined.run} on {joined.name}" for joined in elsewhere], 3)
        lines.say(formatting.printable(f"muster: other hosts keep their ranks' logs in runs of their own: {places}"))


def _print_logs(
    run: Run, options: argparse.Namespace, lines: LineBuffer, *, following: bool, attempt_count: int
) -> None:
    """Print the selected output, until it ends or stdout is closed."""
    unfinished: dict[tuple[int, int], bytes] = {}
    shown, announce = None, _announcer(run, lines)
    pieces = _outputs(run, options, following, announce)
    for attempt, size, output in filter(
        None, pieces if options.tail is None else _from_last_lines(pieces, options.tail)
    ):
        rank, stream, data, _ = output
        if options.json:
            for line in _whole_lines(unfinished, output):
                lines.say(_as_json(run, attempt, output, line), STDOUT)
        else:
            if attempt != shown and (attempt_count > 1 or shown is not None):
                lines.say(f"muster: attempt {attempt}" if attempt else "muster: setup")
            prefix = b"[rank %d] " % rank if options.rank is None and size > 1 else b""
            lines.write((rank, stream), STDOUT, prefix, data)
        shown = attempt
        if lines.failure:
            raise MusterError(f"cannot write the logs: {lines.failure.strerror}")
        if lines.is_stdout_closed:
            return


def _run_with_output(run: Run, options: argparse.Namespace, lines: LineBuffer) -> Run:
    """Return the run that has the wanted output. A command's own log has everything, but not by rank."""
    selects = options.rank is not None or options.host is not None or options.attempt is not None
    while run.is_command and options.follow and selects and is_alive(run) and not (run.nested_job or run.own_groups):
        time.sleep(0.1)
        run.refresh()
    if (selects or options.json) and (launch := run.last_launch()):
        return launch
    if run.own_groups and options.rank is not None:
        lines.say("muster: the script started these ranks itself, and they share one log")
        options.rank = None
    return run


def _announcer(run: Run, lines: LineBuffer) -> Callable[[], None]:
    """Return a function that first says whether the job is queued, stalled or paused, and then each announcement."""
    announced: int | None = None

    def announce() -> None:
        nonlocal announced
        lines.release_due()
        if announced is None and (
            (verdict := current_verdict(run)).waiting or (verdict.status == "running" and (verdict.cause or run.pauses))
        ):
            lines.say(messages.verdict(verdict))
        elif announced is not None:
            is_in_the_logs = run.nested_job or run.is_relayed  # The nested job has printed its stalls there.
            for attempt, event in run.announcements[announced:]:
                if not (is_in_the_logs and isinstance(event, Stalled | StallEnded)):
                    lines.say(messages.announcement(event, attempt))
        announced = len(run.announcements)

    return announce


def _check_selection(run: Run, options: argparse.Namespace, *, following: bool) -> None:
    attempts = run.logged_ranks()
    if options.attempt is not None and options.attempt not in attempts and not following:
        raise UsageError(
            f"{run.name} has no attempt {options.attempt}", evidence=f"it has: {formatting.spans(attempts)}"
        )
    size = max(attempts.values(), default=0)
    if options.rank is not None and 0 < size <= options.rank:
        raise UsageError(f"{run.name} has no rank {options.rank}", evidence=f"it has {formatting.ranks(range(size))}")
    names = list(dict.fromkeys(n for plan in run.plans.values() for n in (*(h.name for h in plan.hosts), *plan.spares)))
    if options.host is not None and options.host not in names:
        raise UsageError(f"{run.name} has no host {options.host}", evidence=f"it has {formatting.listing(names, 12)}")


def _outputs(
    run: Run, options: argparse.Namespace, following: bool, on_idle: Callable[[], object]
) -> Iterator[_Piece | None]:
    """Yield each piece of output, and None whenever all that has been written so far has been read."""
    readers: dict[tuple[str, int], LogReader] = {}
    folders = [run.folder]
    finished: set[int] = set()
    checked_at = time.monotonic()
    sizes = run.logged_ranks()
    while True:
        if len(folders) <= len(run.joined):
            folders[1:] = [part.folder for part in run.followers()]
        for attempt in [each for each in sizes if each not in finished and options.attempt in (None, each)]:
            is_over, wanted = not following or attempt < max(sizes), _wanted(run, attempt, options)
            for folder in folders:
                reader = readers.setdefault((folder, attempt), LogReader(folder, attempt, wanted))
                for output in reader.to_the_end(sizes[attempt]) if is_over else reader.so_far():
                    yield attempt, sizes[attempt], output
            if is_over:
                finished.add(attempt)
        if not following or options.attempt in finished:
            return
        yield None
        on_idle()
        time.sleep(0.1)
        run.refresh()
        sizes |= _planned_sizes(run)
        is_over = run.recorded is not None and not run.recorded.requeued
        if is_over or time.monotonic() - checked_at > (5 if run.submitted else 1):
            checked_at, following = time.monotonic(), is_alive(run)


def _from_last_lines(pieces: Iterator[_Piece | None], count: int) -> Iterator[_Piece | None]:
    """Yield the last lines of what has been written so far, and then everything that follows."""
    kept: collections.deque[_Piece] = collections.deque(maxlen=count)
    unfinished: dict[tuple[int, int], bytes] = {}
    attempt = size = 0
    while piece := next(pieces, None):
        attempt, size, output = piece
        lines = _whole_lines(unfinished, output)
        kept.extend((attempt, size, output._replace(data=line + b"\n")) for line in lines[max(len(lines) - count, 0) :])
    kept.extend((attempt, size, Output(*source, rest)) for source, rest in unfinished.items() if rest)
    yield from kept
    yield from pieces


def _planned_sizes(run: Run) -> dict[int, int]:
    return {attempt: sum(host.ranks for host in plan.hosts) for attempt, plan in run.plans.items()}


def _wanted(run: Run, attempt: int, options: argparse.Namespace) -> Callable[[int], bool]:
    hosts = [host for host in run.plans[attempt].hosts if host.name == options.host] if attempt in run.plans else []
    there = {rank for host in hosts for rank in range(host.first_rank, host.first_rank + host.ranks)}
    return lambda rank: options.rank in (None, rank) and (options.host is None or rank in there)


def _whole_lines(unfinished: dict[tuple[int, int], bytes], output: Output) -> list[bytes]:
    """Return the lines that `output` completes, and keep the rest in `unfinished`."""
    source = output.rank, output.stream
    *lines, rest = (unfinished.pop(source, b"") + output.data).split(b"\n")
    if output.data and len(rest) < MOST_HELD // 64:
        unfinished[source] = rest
    elif rest:
        lines.append(rest)
    return lines


def _as_json(run: Run, attempt: int, output: Output, line: bytes) -> str:
    host = RankOutcomes("", run.plans[attempt].hosts).hosts_of([output.rank])[0] if attempt in run.plans else None
    stream = "stdout" if output.stream == STDOUT else "stderr"
    text = line.decode(errors="replace")
    return json.dumps({"attempt": attempt, "rank": output.rank, "host": host, "stream": stream, "text": text})
