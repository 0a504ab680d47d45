"""The task that SkyPilot is given, and the lines in which its nodes report back."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from muster.job.model import Script

VERDICT_MARK = "muster-verdict:"

# SkyPilot puts a Python on every node for its own use, and notes where.
_START = """\
set -euo pipefail
for name in $(compgen -A function); do export -f "$name"; done
runtime=${SKY_RUNTIME_DIR:-$HOME}
python=$(cat "$runtime/.sky/python_path" 2>/dev/null || command -v python3)
"""
_ENTRY = "import sys; sys.path.insert(0, sys.argv.pop(1)); from muster.cli.sky_node import main; main()"


def strict_script(script: Script, file_name: str, package: str) -> str:
    """SkyPilot's own shell goes on after a failure. So Muster runs the user's text, from a quoted document."""
    text = script.text.lstrip("\n")
    first_line = len(script.text) - len(text) + 1
    end = "MUSTER_END"
    while end in text:
        end += "_"
    arguments = shlex.join([script.stage, file_name, str(first_line)])
    return f"""{_START}"$python" -I -c '{_ENTRY}' {package} {arguments} 3<<'{end}'\n{text.rstrip()}\n{end}\n"""


def overridden(resources: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """As on SkyPilot's command line, a flag wins over the file, in each of the file's alternatives too."""
    beaten = {*chosen, *(("cloud", "region", "zone") if "infra" in chosen else ())}
    result = {key: value for key, value in resources.items() if key not in beaten}
    for key in result.keys() & {"any_of", "ordered"}:
        result[key] = [{name: value for name, value in each.items() if name not in beaten} for each in result[key]]
    return result | dict(chosen)


def split_line(line: str) -> tuple[str, int, str]:
    """A line of SkyPilot's log: the label of the process that wrote it, its node's rank, and the text."""
    found = re.match(r"(?:\x1b\[[\d;]*m)*\(([^()]*\bpid=\d+[^()]*)\)(?:\x1b\[[\d;]*m)* ?", line)
    if not found:
        return "", 0, line
    rank = re.search(r"\brank=(\d{1,5})\b", found[1])
    return found[1], int(rank[1]) if rank else 0, line[found.end() :]
