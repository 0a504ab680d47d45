"""`--notify`: the user's command, with a verdict's JSON as its input."""

import json
import os
import signal
import subprocess
import tempfile

from muster import words
from muster.agent import processes
from muster.agent.events import Verdict
from muster.runs import render

PATIENCE = 30.0


def run(command: str, verdict: Verdict) -> str | None:
    """What went wrong, if anything. The command itself is never shown: it may hold a token."""
    # Files, since a pipe would keep us waiting for whatever the command leaves in the background.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(f"{json.dumps(render.verdict_json(verdict))}\n".encode())
        given.seek(0)
        process = subprocess.Popen(command, shell=True, stdin=given, stdout=said, stderr=said, start_new_session=True)
        try:
            status = process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            processes.send([-process.pid], signal.SIGKILL)
            return f"the --notify command was ended after {words.duration(PATIENCE)}"
        said.seek(max(os.fstat(said.fileno()).st_size - 4096, 0))
        last = said.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"the --notify command {words.ending(status)}" + f": {last[:200]}" * bool(last) if status else None
