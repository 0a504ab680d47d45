"""`muster profile`: samples a running job's ranks, or records a trace of one with `torch.profiler`."""

import argparse
import base64
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from muster import formatting, paths
from muster.cli.live_ranks import find_live_run, training_ranks
from muster.cli.parser import RunParser, seconds, whole
from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.display.console import notice, show
from muster.display.profile import flame_graph, summary
from muster.errors import MusterError, UsageError
from muster.protocol import codec
from muster.protocol.channel import CHUNK, Decoder, frame
from muster.protocol.events import PlannedHost
from muster.protocol.profiles import ANSWER_WAIT, MAX_SECONDS, MAX_STEPS, AskProfile, RankProfile, TracePiece
from muster.runs.reader import Run
from muster.schedulers.runs import scheduler_of

_EXAMPLES = """\
  muster profile
  muster profile train --seconds 30 --output flame.json
  muster profile --torch --rank 1"""
_SAMPLING_SECONDS, _TRACE_SECONDS, _TRACE_STEPS = 10.0, 60.0, 3


class _Answers(NamedTuple):
    """What the ranks answered. Under a scheduler, this travels as JSON from the coordinator's host to the user's."""

    folder: str
    hosts: tuple[PlannedHost, ...]
    profiles: tuple[RankProfile, ...] = ()
    trace: str = ""  # In base64.
    leader: str = ""  # On a follower of a rendezvous, the host that can ask the other hosts' ranks.


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    options = _parse(argv)
    run = find_live_run(options.run)
    if options.relay:
        show(json.dumps(codec.plain(_ask_here(run, options))))
        return 0
    output = options.output or (f"{run.name}-rank{options.rank}.trace.json.gz" if options.torch else None)
    if output and not os.access(os.path.dirname(output) or ".", os.W_OK):
        raise UsageError(f"cannot write {output}", hint="give --output a file in a directory that you can write to")
    if options.torch:
        notice(f"tracing {formatting.count(options.steps, 'step')} of rank {options.rank} of {run.name}")
    else:
        notice(f"sampling {run.name} for {formatting.duration(options.seconds)}")
    answers = _ask(run, options)
    if isinstance(answers, int):
        return answers
    if options.torch and output:
        _write_trace(answers, output, options)
    else:
        _show_profiles(run, answers, options)
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    description = "Sample every rank of a running job, and print where the time goes. The odd rank comes first."
    parser = RunParser("profile", description, _EXAMPLES, live=True)
    text = "how long to sample (default: 10); with --torch, how long the steps may take (default: 60)"
    parser.add_argument("--seconds", type=seconds, help=text)
    text = "also write a flame graph: in speedscope's format if FILE ends in .json, and otherwise as folded stacks"
    parser.add_argument("--output", metavar="FILE", help=text)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    text = "write a torch.profiler trace of a few steps instead, to --output or to a file named after the run"
    parser.add_argument("--torch", action="store_true", help=text)
    parser.add_argument("--rank", type=whole(0), metavar="R", help="the rank that --torch traces (default: 0)")
    text = "the steps that --torch traces (default: 3)"
    parser.add_argument("--steps", type=whole(1, MAX_STEPS), metavar="N", help=text)
    parser.add_argument("--relay", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if not options.torch and (options.rank is not None or options.steps):
        raise UsageError("--rank and --steps choose what --torch traces", hint="add --torch, or leave them out")
    if options.seconds is None:
        options.seconds = _TRACE_SECONDS if options.torch else _SAMPLING_SECONDS
    if not 0.1 <= options.seconds <= MAX_SECONDS:
        raise UsageError(f"--seconds must be from 0.1 to {MAX_SECONDS}")
    if options.output is not None:
        options.output = _checked_output(options.output)
    options.rank, options.steps = options.rank or 0, (options.steps or _TRACE_STEPS) if options.torch else 0
    return options


def _checked_output(given: str) -> str:
    path = paths.for_output(given, "--output")
    if not given or os.path.isdir(path):
        raise UsageError(f"--output needs the name of a file, not {given!r}")
    if path.lower().endswith((".svg", ".html", ".png", ".pdf")):
        hint = "write a .json file and open it in speedscope, or a .txt file and give that to flamegraph.pl"
        raise UsageError(f"--output {given}: Muster writes a profile's data, and does not draw it", hint=hint)
    return path


def _ask(run: Run, options: argparse.Namespace) -> _Answers | int:
    """Return the answers, or the exit code of the command that failed to fetch them from the coordinator's host."""
    if scheduler := scheduler_of(run):
        arguments = ["profile", "--relay", f"--seconds={options.seconds}"]
        if options.torch:
            arguments += ["--torch", f"--rank={options.rank}", f"--steps={options.steps}"]
        with tempfile.TemporaryFile() as file:
            with _stdout_to(file.fileno()):
                code = scheduler.exec_on(run, arguments)
            if code:
                return code
            if code == 0:
                file.seek(0)  # A site's prolog may have printed lines of its own first.
                answers: _Answers = codec.build(_Answers, json.loads(file.readlines()[-1]))
                return answers
    return _ask_here(run, options)


@contextlib.contextmanager
def _stdout_to(fd: int) -> Iterator[None]:
    original = os.dup(1)
    os.dup2(fd, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def _ask_here(run: Run, options: argparse.Namespace) -> _Answers:
    found = training_ranks(run)
    if options.rank >= found.ranks.size:
        raise UsageError(f"{run.name} has no rank {options.rank}: it has {formatting.count(found.ranks.size, 'rank')}")
    number = int.from_bytes(os.urandom(6), "big")
    ask = AskProfile(number, options.seconds, options.steps, options.rank, inner=found.inner, group=found.group)
    answers = _Answers(found.ranks.folder, found.ranks.hosts, leader=found.leader)
    if options.torch:
        return answers._replace(trace=_receive_trace(run, ask, found.leader))
    profiles: dict[int, RankProfile] = {}
    for answer in _receive(run, ask):
        if isinstance(answer, RankProfile) and 0 <= answer.rank < found.ranks.size and _is_whole(answer):
            profiles[answer.rank] = answer
        if len(profiles) >= found.expected:
            break
    return answers._replace(profiles=tuple(profiles[rank] for rank in sorted(profiles)))


def _is_whole(profile: RankProfile) -> bool:
    """Check the numbers in a profile, which may come from a host that joined over the network."""
    indices = range(len(profile.frames))
    return all(stack.seconds >= 0 and all(each in indices for each in stack.frames) for stack in profile.stacks)


def _receive_trace(run: Run, ask: AskProfile, leader: str) -> str:
    pieces: list[str] = []
    for answer in _receive(run, ask):
        if not isinstance(answer, TracePiece):
            continue
        if answer.problem:
            raise MusterError(f"cannot trace rank {ask.rank}: {formatting.printable(answer.problem)}")
        if not answer.data:
            return "".join(pieces)
        pieces.append(answer.data)
    hint = f"for another host's rank, run this on {leader}" if leader else f"`muster why {run.name}` says how it stands"
    raise MusterError(f"no trace came from rank {ask.rank}", hint=hint)


def _receive(run: Run, ask: AskProfile) -> Iterator[codec.Message]:
    """Send the request, and yield the answers until the job ends, or the time is up and they have stopped coming."""
    decoder, deadline = Decoder(), time.monotonic() + ask.longest_wait
    with run.connect("profile") as connection, contextlib.suppress(OSError):
        connection.sendall(frame(ask))
        while (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (data := connection.recv(CHUNK)):
                return
            for answer in decoder.feed(data):
                deadline = max(deadline, time.monotonic() + ANSWER_WAIT)
                yield answer


def _show_profiles(run: Run, answers: _Answers, options: argparse.Namespace) -> None:
    ranks = RankOutcomes(answers.folder, answers.hosts)
    if not (groups := summary.summarize(answers.profiles)):
        hint = "a rank cannot answer while it starts, is stopped, or holds the GIL in native code; try `muster stacks`"
        raise MusterError(f"no rank of {run.name} gave a sample", hint=hint)
    sampled = {rank for group in groups for rank in group.ranks}
    missing = [rank for rank in range(ranks.size) if rank not in sampled]
    if options.json:
        described = [summary.as_json(group, ranks.hosts_of) for group in groups]
        show(json.dumps({"run": run.name, "seconds": options.seconds, "groups": described, "not_sampled": missing}))
    else:
        blocks = summary.as_text(groups, ranks.folder, ranks.hosts_of)
        if missing and answers.leader:
            blocks.append(f"For {formatting.ranks(missing)} too, run this on {answers.leader}, which leads the job.")
        elif missing:
            hosts = formatting.listing(ranks.hosts_of(missing), 3)
            blocks.insert(0, f"{formatting.ranks(missing)} on {hosts}: no sample; `muster stacks` may show why")
        show(formatting.printable("\n\n".join(blocks)))
    if options.output:
        write = flame_graph.speedscope if options.output.lower().endswith(".json") else flame_graph.folded
        _write(options.output, os.fsencode(write(answers.profiles, ranks.folder)))
        notice(f"wrote {options.output}; speedscope opens it")


def _write_trace(answers: _Answers, output: str, options: argparse.Namespace) -> None:
    import gzip

    data = base64.b64decode(answers.trace)
    _write(output, data if output.lower().endswith(".gz") else gzip.decompress(data))
    notice(f"wrote {output}; Perfetto and chrome://tracing open it")
    if options.json:
        show(json.dumps({"rank": options.rank, "trace": os.path.abspath(output)}))


def _write(path: str, data: bytes) -> None:
    try:
        with open(path, "wb") as file:
            file.write(data)
    except OSError as error:
        raise MusterError(f"cannot write {path}: {error.strerror}") from None
