import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPT = Path(__file__).with_name("training.py")


def outcome(stdout, stderr):
    results = [json.loads(line[line.index("{") :]) for line in stdout.splitlines() if "{" in line]
    starts = [int(step) for step in re.findall(r"^attempt \d+ starts at step (\d+)", stderr, re.MULTILINE)]
    return SimpleNamespace(results=results, starts=starts, said=stderr)


@pytest.fixture
def train(ws):
    """Runs the cases of training.py one after another, under the launcher that the words give."""

    def run(words, *cases, code=0, prefix=(), **options):
        result = ws.run(*prefix, *words.split(), SCRIPT, json.dumps(cases), **options)
        assert result.returncode == code, result.stderr
        return outcome(result.stdout, result.stderr)

    return run


def saves(folder):
    return [int(path.parent.name[5:]) for path in sorted(folder.glob("step-*/manifest.json"))]
