"""`muster top`, in a real terminal."""

import json
import re
import shutil

import pytest

from muster.display.top import Overview
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.runs import layout, metrics
from muster.runs.reader import Run
from muster.runs.writer import RunWriter, replace_file
from tests.support.harness import wait_until
from tests.support.steps import finish, script, start

pytestmark = pytest.mark.integration


class Tmux:
    def __init__(self, ws, command):
        self._ws = ws
        self("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", f"{command}; echo left with $?; read line")

    def __call__(self, *words):
        return self._ws.run("tmux", "-S", "../tmux", "-f", "/dev/null", *words).stdout

    def shows(self, pattern):
        return wait_until(lambda: re.search(pattern, screen := self("capture-pane", "-p")) and screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("kill-server")
        wait_until(lambda: not any(each.name().startswith("tmux") for each in self._ws.processes()))


def test_top_shows_progress_marks_the_stalled_rank_and_gives_the_terminal_back(ws):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    body = """
        dist.init_process_group("gloo")
        ready()
        for step in range(1, 100_000):
            muster.progress(step, loss=0.25)
            if RANK == 1 and os.path.exists("stall"):
                idle()
            dist.barrier()
            time.sleep(0.02)
    """
    script(ws, body, imports="import muster, torch.distributed as dist")
    job = start(ws, "--hang-warn", "2", "--shutdown-timeout", "0.2")
    with Tmux(ws, "muster top") as terminal:
        screen = terminal.shows(r"\n +\S+ +1 +running +\d+ +[\d.]+ +\d+% +\d+M")
        assert "loss 0.25" in screen
        ws.write("stall", "")
        terminal.shows(r"\n +\S+ +0 +waiting.*\n! +\S+ +1 +stalled")
        assert [row["state"] for row in json.loads(ws.muster("top", "--json").stdout)["ranks"]] == [
            "waiting",
            "stalled",
        ]
        terminal("send-keys", "q")
        assert "STATE" not in terminal.shows("left with 0")
    with Tmux(ws, "muster top") as terminal:
        terminal.shows("STATE")
        ws.muster("stop")
        assert "job stopped" in terminal.shows("left with 0")
    finish(job)


def test_a_thousand_ranks_fit_80_columns_with_the_slow_one_first(tmp_path):
    hosts = tuple(events.PlannedHost(f"gpu-node-with-a-long-name-{n:03}", 8 * n, 8) for n in range(125))
    writer = RunWriter(str(tmp_path), pytest.fail)
    writer.write(events.Entry(0, None, events.Planned(1, hosts)))
    gauges = (events.RankUsage(rank, 12.5, 180 << 30, gpu=100, gpu_memory=79 << 30) for rank in range(1000))
    readings = tuple(metrics.Reading(gauge, 1_234_567, 0.125) for gauge in gauges)
    replace_file(str(tmp_path), layout.LATEST, metrics.encode(metrics.Latest(metrics.Point(0, 1), readings)))
    run = Run(str(tmp_path))
    run.straggling = events.Straggling((777,), (hosts[97].name,), 0.4)
    lines = Overview(run, Verdict("run", "running", None, 1, 5)).lines(80, 23)
    assert len(lines) <= 23
    assert max(map(len, lines)) <= 80
    table = lines[next(index for index, line in enumerate(lines) if "STATE" in line) + 1 :]
    assert table[0].split() == [
        "!",
        "gpu-n~name-097",
        "777",
        "slow",
        "1234567",
        "0.125",
        "1250%",
        "180G",
        "100%",
        "79.0G",
    ]
    assert table[1].split()[2] == "776-783"
    assert table[1].endswith("632G")
