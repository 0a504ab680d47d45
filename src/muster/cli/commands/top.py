"""`muster top`: shows a job's hosts and ranks, and keeps the view up to date."""

import contextlib
import json
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from muster.cli.parser import RunParser
from muster.display import messages
from muster.display.console import show
from muster.display.top import Overview
from muster.protocol.verdict import Verdict
from muster.runs import status
from muster.runs.metrics import Point
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict, find_run

_KEYS = "q quit   r ranks   h hosts   up, down, space, b scroll"
_SCROLL = {b"j": 1, b"\x1b[B": 1, b"k": -1, b"\x1b[A": -1}
_PAGE = {b" ": 1, b"\x1b[6~": 1, b"b": -1, b"\x1b[5~": -1}


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = "Watch a job's hosts and ranks. If the output is not a terminal, print them once."
    parser = RunParser("top", description, "  muster top\n  muster top train --json", live=True)
    parser.add_argument("--once", action="store_true", help="print every rank once, and exit")
    parser.add_argument("--json", action="store_true", help="print every rank once, as JSON")
    options = parser.parse_args(argv)
    run = find_run(options.run, prefer_live=True)
    verdict = current_verdict(run)
    if options.json:
        view = _view(run, verdict)
        point = view.job or Point(0, 0)
        job = {"step": point.step, "rate": point.rate, "total": point.total, "metrics": point.metrics}
        show(
            json.dumps(
                {"run": run.name, "state": status.state(run, verdict), **job, "ranks": [r._asdict() for r in view.rows]}
            )
        )
    elif options.once or verdict.status != "running" or not (sys.stdout.isatty() and sys.stdin.isatty()):
        show("\n".join(_view(run, verdict).lines(200, None)))
    else:
        with _full_screen():
            verdict = _watch(run, verdict)
        if verdict.status != "running":
            print(messages.verdict(verdict), file=sys.stderr)
    return 0


def _view(run: Run, verdict: Verdict) -> Overview:
    """Return the view of the run or, while it has launched one, of its nested job.

    A task's own ranks are only shells.
    """
    launched = run.launched() if verdict.status == "running" and not verdict.waiting else None
    return Overview(launched, current_verdict(launched)) if launched else Overview(run, verdict)


def _watch(run: Run, verdict: Verdict) -> Verdict:
    """Redraw the view until the job ends or the user quits, and return the last verdict."""
    by_host, skip, checked_at = None, 0, time.monotonic()
    while verdict.status == "running":
        width, height = os.get_terminal_size()
        width, height = width or 80, height or 24
        view = _view(run, verdict)
        lines = view.lines(width, height - 1, by_host=by_host, skip=skip)[: height - 1]
        skip = view.skipped
        lines = [f"\x1b[7m{line}\x1b[m" if line.startswith("!") else line for line in lines]
        drawn = "".join(f"\x1b[{row};1H\x1b[K{line}" for row, line in enumerate(lines, 1))
        below = f"\x1b[{len(lines) + 1};1H\x1b[J\x1b[{height};1H\x1b[2m{_KEYS[: width - 1]}\x1b[m"
        sys.stdout.buffer.write((drawn + below).encode(errors="replace"))
        sys.stdout.buffer.flush()
        key = os.read(0, 16) if select.select([0], [], [], 1)[0] else None
        if key in (b"q", b"Q", b"\x04", b""):
            break
        if key in (b"r", b"h"):
            by_host, skip = key == b"h", 0
        skip += _SCROLL.get(key or b"", 0) + _PAGE.get(key or b"", 0) * max(height - 8, 1)
        run.refresh()
        if run.recorded or time.monotonic() - checked_at > (1 if run.is_here else 5):
            checked_at, verdict = time.monotonic(), current_verdict(run)
    return verdict


@contextlib.contextmanager
def _full_screen() -> Iterator[None]:
    """Switch to the terminal's alternate screen, and switch back on exit and on Ctrl-Z."""
    before = termios.tcgetattr(0)

    def enter(*_: object) -> None:
        tty.setcbreak(0)
        os.write(1, b"\x1b[?1049h\x1b[?25l")

    def restore() -> None:
        with contextlib.suppress(OSError, termios.error):
            os.write(1, b"\x1b[?25h\x1b[?1049l")
            termios.tcsetattr(0, termios.TCSADRAIN, before)

    def suspend(*_: object) -> None:
        restore()
        os.kill(os.getpid(), signal.SIGSTOP)
        enter()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGTSTP, suspend)
    enter()
    try:
        yield
    finally:
        restore()
