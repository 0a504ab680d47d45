"""`--notify`: running the user's command with a verdict's JSON on its stdin."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable

from muster import formatting
from muster.display import messages
from muster.engines import TransportProcess
from muster.protocol.verdict import Verdict
from muster.system import processes
from muster.system.event_loop import Loop

TIMEOUT = 30.0
_MOST_SHOWN = 1900  # With its indents, this many bytes of output fit in what a `TransportProcess` keeps.


def run_notify_command(command: str, verdict: Verdict) -> str | None:
    """Run the command, and return what went wrong, if anything. The command is never shown: it may hold a token."""
    # These are files, because a pipe would keep us waiting for whatever the command leaves in the background.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as output:
        stdin.write(f"{json.dumps(messages.verdict_json(verdict))}\n".encode())
        stdin.seek(0)
        process = subprocess.Popen(
            command, shell=True, stdin=stdin, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            processes.send([-process.pid], signal.SIGKILL)
            ending = f"was ended after {formatting.duration(TIMEOUT)}"
        else:
            if not status:
                return None
            ending = formatting.ending(status)
        output.seek(skipped := max(os.fstat(output.fileno()).st_size - _MOST_SHOWN, 0))
        text = output.read(_MOST_SHOWN).decode(errors="ignore")
    return _describe_failure(ending, f"...{text}" if skipped else text)


def notify_in_background(
    loop: Loop, command: str, verdict: Verdict, on_done: Callable[[str], object], *, ignore_sigterm: bool
) -> None:
    """Run the command in a child process, so that the loop does not wait. `on_done` gets what went wrong, if any."""
    errors, their_errors = os.pipe()

    def main() -> None:
        if ignore_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
        os.write(their_errors, (run_notify_command(command, verdict) or "").encode(errors="replace"))

    pid = processes.fork("muster-notify", main, keep=[their_errors])
    os.close(their_errors)
    child: TransportProcess = TransportProcess(loop, pid, errors, lambda: on_done(child.stderr))


def _describe_failure(ending: str, output: str) -> str:
    text = f"the --notify command {ending}"
    lines = [formatting.printable(line) for line in output.splitlines() if line.strip()]
    if len(lines) > 1:
        return "\n  ".join([f"{text}, and said:", *lines])
    return f"{text}: {lines[0]}" if lines else text
