"""`--notify`: the user's command, with a verdict's JSON as its input."""

import json
import os
import signal
import subprocess
import tempfile

from muster import formatting
from muster.display import messages
from muster.protocol.verdict import Verdict
from muster.system import processes

PATIENCE = 30.0
_MOST_SHOWN = 1900  # bytes; with its indents, this fits in what a `Carrier` keeps


def run(command: str, verdict: Verdict) -> str | None:
    """What went wrong, if anything. The command itself is never shown: it may hold a token."""
    # Files, since a pipe would keep us waiting for whatever the command leaves in the background.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(f"{json.dumps(messages.verdict_json(verdict))}\n".encode())
        given.seek(0)
        process = subprocess.Popen(command, shell=True, stdin=given, stdout=said, stderr=said, start_new_session=True)
        try:
            status = process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            processes.send([-process.pid], signal.SIGKILL)
            ending = f"was ended after {formatting.duration(PATIENCE)}"
        else:
            if not status:
                return None
            ending = formatting.ending(status)
        said.seek(skipped := max(os.fstat(said.fileno()).st_size - _MOST_SHOWN, 0))
        text = "..." * bool(skipped) + said.read(_MOST_SHOWN).decode(errors="ignore")
    lines = [formatting.printable(line) for line in text.splitlines() if line.strip()]
    shown = (
        ": " + lines[0] if len(lines) == 1 else ", and said:" * bool(lines) + "".join(f"\n  {line}" for line in lines)
    )
    return f"the --notify command {ending}{shown}"
