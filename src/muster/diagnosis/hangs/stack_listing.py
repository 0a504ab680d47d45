"""Formats the ranks' stacks for `muster stacks`, with one block for ranks that have the same stack."""

from collections.abc import Sequence

from muster import formatting
from muster.diagnosis import tracebacks
from muster.diagnosis.hangs.descriptions import HostsOf, frames_since_fork, notable_workers
from muster.diagnosis.hangs.hang_report import MOST_FRAMES, HangReport
from muster.diagnosis.hangs.wait_graph import WaitGraph
from muster.protocol.stacks import Frame, Stack


def stack_blocks(waits: WaitGraph, folder: str, hosts_of: HostsOf) -> list[str]:
    """Return a block of text for each distinct stack, with the culprits first, and then the hang report's remarks."""
    report = HangReport(waits, folder, hosts_of)

    def positions(rank: int) -> object:
        return tuple((frame.file, frame.line, frame.function) for frame in waits.stacks[rank].frames)

    blocks = [
        "\n  ".join([report.describer.sentence(ranks), *_stack_lines(ranks[0], waits.stacks[ranks[0]], folder)])
        for ranks in report.describer.group(waits.stacks, also_by=positions)
    ]
    return blocks + report.remarks()


def _stack_lines(rank: int, stack: Stack, folder: str) -> list[str]:
    """Format a rank's last step, its stack and its workers' stacks. A deep stack loses its outer library frames."""
    lines = []
    if stack.step is not None:
        metrics = "".join(f", {name} {formatting.metric(value)}" for name, value in stack.metrics.items())
        when = f" (at step {stack.metrics_step})" if metrics and stack.metrics_step != stack.step else ""
        lines.append(f"rank {rank} last reported step {stack.step}{metrics}{when}")
    if outer := stack.frames[:-MOST_FRAMES]:
        lines += [*_innermost(list(filter(tracebacks.is_user_code, outer)), folder), "..."]
    lines += _innermost(stack.frames, folder)
    for worker in notable_workers(stack):
        if frames := frames_since_fork(worker):
            lines.append(f"the stack of rank {rank}'s worker {worker.pid}:")
            lines += [f"  {line}" for line in _innermost(frames, folder)]
    return lines


def _innermost(frames: Sequence[Frame], folder: str) -> list[str]:
    return [line for frame in frames[-MOST_FRAMES:] for line in tracebacks.frame_lines(frame, folder)]
