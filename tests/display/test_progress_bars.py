"""On a terminal, progress bars leave the screen that torchrun leaves. Both run in tmux."""

import re
import shutil
import subprocess

import pytest

from tests.support.harness import wait_until

pytestmark = pytest.mark.integration

HEAD = "import os, sys, time\nif os.environ['RANK'] != '0':\n    sys.exit()\n"
SCRIPTS = {
    "tqdm.write": """
        from tqdm import tqdm
        for i in tqdm(range(8), bar_format="{bar:10} {n}/{total}", mininterval=0):
            time.sleep(0.15 * (i % 3))
            tqdm.write(f"loss {i}")
    """,
    "print beside a bar": """
        from tqdm import tqdm
        for i in tqdm(range(100), bar_format="{bar:10} {n}/{total}", mininterval=0, miniters=1):
            if i % 25 == 0:
                print(f"loss {i}")
    """,
    "nested bars, as Lightning's": """
        from tqdm import tqdm
        options = {"bar_format": "{desc} {n}/{total}", "mininterval": 0, "file": sys.stdout}
        for epoch in tqdm(range(3), desc="Epoch", **options):
            for batch in tqdm(range(3), desc="Validation", leave=False, position=1, **options):
                time.sleep(0.06)
            tqdm.write(f"saved {epoch}", file=sys.stderr)
    """,
    "rich": """
        from rich.live import Live
        with Live("starting", auto_refresh=False) as live:
            for i in range(6):
                time.sleep(0.15 * (i % 2))
                live.update(f"step {i}\\nloss {1 / (i + 1):.2f}", refresh=True)
                print(f"logged {i}", file=sys.stderr if i % 2 else sys.stdout)
    """,
}


def screen_left_by(ws, command):
    tmux = ["tmux", "-S", ws.home.with_name("tmux"), "-f", "/dev/null"]
    shell = f"{command} --nproc-per-node 2 train.py; echo finished; read"
    env = ws.env | {"OMP_NUM_THREADS": "1", "LANG": "C.UTF-8"}
    subprocess.run([*tmux, "new", "-d", "-x", "100", "-y", "50", "bash", "-c", shell], cwd=ws.path, env=env, check=True)

    def capture():
        text = subprocess.run([*tmux, "capture-pane", "-pJ"], capture_output=True, text=True, check=True).stdout
        return text if "finished" in text else None

    try:
        return [line.rstrip() for line in re.sub(r"(?m)^muster: .*\n", "", wait_until(capture)).rstrip().splitlines()]
    finally:
        subprocess.run([*tmux, "kill-server"], check=True)
        wait_until(lambda: not ws.processes())


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_screen_is_the_same_as_under_torchrun(ws, name):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    ws.write("train.py", HEAD + ws.write("train.py", SCRIPTS[name]).read_text())
    expected = screen_left_by(ws, "torchrun")
    assert len(expected) > 4
    assert screen_left_by(ws, "muster torchrun") == expected
