"""`muster completion`."""

import os
import pty
import shlex

import pytest

from muster.cli.commands.completion import candidates
from tests.support.harness import wait_until


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("re", ["rerun", "report"]),
        ("data me", ["merge"]),
        ("data prepare --append", ["--append-eod"]),
        ("run --max-res", ["--max-restarts"]),
        ("torchrun --nnodes 2 --nproc", ["--nproc-per-node"]),
        ("run --on s", ["slurm", "sky"]),
        ("run --on=k", ["kubernetes"]),
        ("run -n 2 train.py --max-r", []),
        ("run tra", []),
        ("accelerate launch --", []),
    ],
)
def test_candidates(line, offered):
    assert candidates(shlex.split(line)) == offered


def test_bash_completes_runs_flags_and_files(ws):
    ws.write("training.py", "")
    ws.muster("run", "--name", "baseline", "training.py")
    ws.write(
        "rc", 'eval "$(muster completion bash)"\nbind -x \'"\\C-t": echo "$READLINE_LINE" >>typed; READLINE_LINE=\''
    )
    ours, theirs = pty.openpty()
    shell = ws.start("bash", "--rcfile", "rc", "-i", stdin=theirs, stdout=theirs, stderr=theirs, env={"HISTFILE": ""})
    ws.write("typed", "")
    os.read(ours, 4096)  # Waits for the prompt.
    os.write(ours, b"muster wh\tbas\t--js\t\x14muster run --on=sl\ttrai\t\x14")
    wait_until(lambda: (ws.path / "typed").read_text().count("\n") == 2)
    shell.kill(), shell.wait(), os.close(ours), os.close(theirs)
    assert (ws.path / "typed").read_text() == "muster why baseline --json \nmuster run --on=slurm training.py \n"
