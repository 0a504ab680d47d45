"""`muster debug`: gives the pdb prompt of a rank that is paused at a breakpoint."""

import contextlib
import os
import select
import socket
import sys
import time

from muster import formatting
from muster.cli.parser import RunParser, whole
from muster.display.console import notice
from muster.errors import MusterError
from muster.protocol.channel import CHUNK, Decoder, frame
from muster.protocol.debugger import DebuggerInput, DebuggerOutput, Paused
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict, find_run, is_alive, scheduler_of

_DESCRIPTION = """\
Give the pdb prompt of a rank that is paused at breakpoint(), on any host.

Ctrl-D or Ctrl-C leaves the rank paused, and you can connect again. pdb's `continue` lets it go on,
and `quit` ends the job."""
_EXAMPLES = "  muster debug\n  muster debug train --rank 5\n  muster debug --continue"
_RECORD_WAIT = 2.0  # A pause takes a moment to reach the run, the longest for a job that a task has launched.
_QUIET_WAIT = 1.0
_MAX_LINE = 16_000


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    parser = RunParser("debug", _DESCRIPTION, _EXAMPLES, live=True)
    parser.add_argument("--rank", type=whole(0), metavar="R", help="the rank (default: the first that is paused)")
    text = "let every paused rank go on, or only --rank, and give no prompt"
    parser.add_argument("--continue", action="store_true", dest="resume", help=text)
    options = parser.parse_args(argv)
    run = find_run(options.run, prefer_live=True, to_ask=True)
    if waiting := current_verdict(run).waiting:
        raise MusterError(f"{run.name} has no ranks now: {waiting}")
    if not is_alive(run) or not run.opened:
        raise MusterError(f"{run.name} is not running", hint=f"`muster why {run.name}` says how it ended")
    flags = [*([] if options.rank is None else [f"--rank={options.rank}"]), *(["--continue"] if options.resume else [])]
    scheduler = scheduler_of(run)
    if scheduler and (code := scheduler.exec_on(run, ["debug", *flags], interactive=True)) is not None:
        return code
    with run.connect("debug") as connection:
        connection.settimeout(None)
        ranks = _paused_ranks(run, options.rank)
        inner = run.nested_job.endpoint if run.nested_job and run.nested_job.paused else ""
        if options.resume:
            _resume(connection, run, ranks, inner)
        else:
            _Session(connection, run, ranks[0], inner).run()
    return 0


def _paused_ranks(run: Run, wanted: int | None) -> list[int]:
    """Return the paused ranks whose prompt Muster serves, or only `wanted`. Raise if there is none."""
    deadline = time.monotonic() + _RECORD_WAIT
    while not (found := [each for each in run.pauses if wanted in (None, each.rank)]) and time.monotonic() < deadline:
        time.sleep(0.05)
        run.refresh()
    if served := [each.rank for each in found if each.is_served]:
        return served
    if found:
        text = f"{_listing(found)} is paused in a debugger that has its own input"
        raise MusterError(text, hint="type where the job was started, or into that debugger")
    if run.pauses:
        raise MusterError(f"rank {wanted} is not paused", evidence=f"paused: {_listing(run.pauses)}")
    raise MusterError(f"no rank of {run.name} is paused", hint="a rank pauses when it calls breakpoint()")


def _listing(pauses: list[Paused]) -> str:
    return formatting.ranks([each.rank for each in pauses])


def _resume(connection: socket.socket, run: Run, ranks: list[int], inner: str) -> None:
    """Send `continue` to each rank once it has shown its prompt."""
    connection.sendall(b"".join(frame(DebuggerInput(rank, "attach", inner=inner)) for rank in ranks))
    decoder, awaited, refusal = Decoder(), set(ranks), ""
    while awaited and select.select([connection], [], [], 10)[0] and (data := connection.recv(CHUNK)):
        for output in decoder.feed(data):
            if isinstance(output, DebuggerOutput) and output.kind != "text" and output.rank in awaited:
                awaited.remove(output.rank)
                if output.kind == "prompt":
                    connection.sendall(frame(DebuggerInput(output.rank, "line", "continue", inner)))
                else:
                    refusal = refusal or output.text
    if refusal or awaited:
        raise MusterError(refusal or f"{formatting.ranks(sorted(awaited))} of {run.name} gave no prompt in 10s")
    notice(f"told {formatting.ranks(ranks)} to continue")


class _Session:
    """Shows what one rank's debugger prints, and sends it a line at each prompt."""

    def __init__(self, connection: socket.socket, run: Run, rank: int, inner: str) -> None:
        self._connection, self._run, self._rank, self._inner = connection, run, rank, inner
        self._decoder = Decoder()
        self._is_terminal = os.isatty(0) and os.isatty(1)
        self._typed = b""  # What has been read from stdin, and not sent yet.
        self._has_input_ended = False

    def run(self) -> None:
        """Serve the prompt until the input or the job ends."""
        if self._is_terminal:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (it gives `input` a history)
        try:
            self._send(DebuggerInput(self._rank, "attach"))
            while True:
                line = self._read_line(self._await_prompt())
                self._send(DebuggerInput(self._rank, "line", line))
        except (EOFError, KeyboardInterrupt):
            _show("\n")
            self._run.refresh()
            if any(each.rank == self._rank for each in self._run.pauses):
                notice(f"rank {self._rank} stays paused; `muster debug {self._run.name} --rank {self._rank}` returns")
        except ConnectionError:
            notice(f"the job has ended; `muster why {self._run.name}` says how")

    def _send(self, request: DebuggerInput) -> None:
        self._connection.sendall(frame(request._replace(inner=self._inner)))

    def _await_prompt(self) -> str:
        """Show the rank's output until it prompts. Raise `EOFError` if it runs on, and nothing is left to send it."""
        is_running = False
        while True:
            watched = [self._connection.fileno(), *([0] if is_running and not self._has_input_ended else [])]
            ready = select.select(watched, [], [], None if is_running else _QUIET_WAIT)[0]
            if self._connection.fileno() in ready and (prompt := self._receive()) is not None:
                return prompt
            if 0 in ready:
                self._read_stdin()
            if not ready:
                is_running = self._say_if_running()
            if is_running and self._has_input_ended and not self._typed:
                raise EOFError

    def _receive(self) -> str | None:
        """Show the output that has arrived, and return the prompt if there is one in it."""
        if not (data := self._connection.recv(CHUNK)):
            raise ConnectionResetError
        prompt = None
        for output in self._decoder.feed(data):
            match output:
                case DebuggerOutput(_, "closed", text):
                    raise MusterError(text)
                case DebuggerOutput(_, "prompt", text):
                    prompt = text
                case DebuggerOutput(_, _, text):
                    _show(text)
        return prompt

    def _say_if_running(self) -> bool:
        """Return whether the rank has left the debugger, and is not only busy with a command."""
        self._run.refresh()
        others = self._run.pauses
        if any(each.rank == self._rank for each in others):
            return False
        still = f" Still paused: {_listing(others)}." if others else ""
        notice(f"rank {self._rank} is running.{still} Waiting for its next breakpoint; Ctrl-D leaves")
        return True

    def _read_line(self, prompt: str) -> str:
        while True:
            line = input(prompt) if self._is_terminal and not self._typed else self._read_plain_line(prompt)
            if len(line) <= _MAX_LINE:
                return line
            notice(f"a line may have {_MAX_LINE:,} characters, so that one was not sent")

    def _read_plain_line(self, prompt: str) -> str:
        _show(prompt)
        while b"\n" not in self._typed and not self._has_input_ended:
            if self._connection in select.select([self._connection, sys.stdin], [], [])[0]:
                self._receive()
            else:
                self._read_stdin()
        if not self._typed:
            raise EOFError
        line, _, self._typed = self._typed.partition(b"\n")
        return line.decode(errors="replace").removesuffix("\r")

    def _read_stdin(self) -> None:
        data = os.read(0, CHUNK)
        self._typed += data
        self._has_input_ended = not data


def _show(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()
