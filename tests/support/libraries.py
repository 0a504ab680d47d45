"""Stand-in libraries, in a folder named site-packages, and a way to see which of them a job got preloaded."""

import collections
import json
import re
import textwrap

# A module that holds the pid of another process was imported before the fork.
STAMP = "import os\nPID = os.getpid()\n"
COUNT = "with open(os.environ['IMPORT_LOG'], 'a') as log: print(__name__, file=log)\n"
REPORT = """
import json, os, sys
stamps = {name: getattr(module, "__dict__", {}).get("PID") for name, module in list(sys.modules.items())}
early = sorted(name for name, pid in stamps.items() if pid not in (None, os.getpid()) and name[0] != "_")
print(json.dumps([int(os.environ["RANK"]), early, globals().get("seen")]))
"""


def library(ws, name, body="", *, large=False):
    """Muster imports a small library again when it has to. A `large` one makes the rank start over."""
    ws.write(f"site-packages/{name}{'/__init__' if large else ''}.py", STAMP + COUNT + textwrap.dedent(body))
    for number in range(31 if large else 0):
        ws.write(f"site-packages/{name}/part{number}.py", "")


class Launcher:
    def __init__(self, ws):
        self._ws, self._log = ws, ws.home.with_name("imported")
        for name in ("einops", "tiktoken", "wandb"):
            library(ws, name)
        ws.env |= {"PYTHONPATH": str(ws.path / "site-packages"), "IMPORT_LOG": str(self._log)}

    def __call__(self, script=None, command="run", target="train.py", env=None):
        """Run a script on two ranks.

        The result has what rank 0 got preloaded, each rank's `seen`, how often each library ran, and the banner's line.
        """
        if script is not None:
            self._ws.write("train.py", textwrap.dedent(script) + REPORT)
        self._log.write_text("")
        result = self._ws.muster(*command.split(), "-n", "2", *target.split(), env=env, timeout=90)
        reports = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("[")]
        (_, result.early, first), (_, _, second) = sorted(reports[-2:], key=lambda report: report[0])
        result.line = re.findall(r"^muster: (?:warm|cold) start.*", result.stderr, re.MULTILINE)[-1]
        result.seen, result.imports = [first, second], collections.Counter(self._log.read_text().split())
        return result
