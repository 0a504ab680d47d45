"""Reading SkyPilot's log, which is the only way in which the nodes can report to the user's machine."""

import collections
import contextlib
import io
import re
import sys
from collections.abc import Callable

from muster import formatting
from muster.job.model import STDOUT
from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.runs.relayed import RelayedRun

# SkyPilot begins each line of a node with a coloured label, such as `(worker1, rank=1, pid=4242, ip=10.0.0.2)`.
_LABEL = r"(?:\x1b\[[\d;]*m)*\(([^()]*\bpid=\d+[^()]*)\)(?:\x1b\[[\d;]*m)* ?"


class JobLog(io.TextIOBase):
    """Prints the log, keeps it in the run with one rank for each node, and picks out the nodes' stalls and verdicts."""

    def __init__(self, run: RelayedRun, nodes: int, on_stall: Callable[[events.Stalled], object]) -> None:
        self.verdicts: list[Verdict] = []
        self.last_lines: collections.deque[str] = collections.deque(maxlen=8)
        self._run, self._nodes, self._on_stall = run, nodes, on_stall
        self._concluded: set[str] = set()  # The processes with these labels only repeat their verdicts from now on.
        self._unfinished_line = ""
        self._lines_seen = self._lines_to_skip = 0

    def rewind(self) -> None:
        """Prepare for SkyPilot to send the log again from its start."""
        self._unfinished_line, self._lines_to_skip = "", self._lines_seen

    def write(self, text: str) -> int:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            if self._lines_to_skip:
                self._lines_to_skip -= 1
            else:
                self._lines_seen += 1
                self._on_line(line)
        return len(text)

    def _on_line(self, line: str) -> None:
        found = re.match(_LABEL, line)
        label, text = (found[1], line[found.end() :]) if found else ("", line)
        if event := codec.from_log_line(text):
            self._on_event(label, event)
            return
        rank = re.search(r"\brank=(\d{1,5})\b", label)
        node = min(int(rank[1]), self._nodes - 1) if rank else 0
        self._run.write_output(events.Output(node, STDOUT, f"{text}\n".encode(errors="replace")))
        if text.strip() and not (label and label in self._concluded):
            self.last_lines.append(formatting.printable(text))
            with contextlib.suppress(OSError):
                print(line, file=sys.stdout if label else sys.stderr, flush=True)

    def _on_event(self, label: str, event: codec.Message) -> None:
        if isinstance(event, Verdict):
            self.verdicts.append(event)
            self._concluded.add(label)
        elif isinstance(event, events.Stalled | events.StallEnded):
            self._run.record(event)
        if isinstance(event, events.Stalled):
            self._on_stall(event)
