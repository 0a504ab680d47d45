"""`--keep-warm`: the next launch imports nothing, gets no stale result, and nothing stays longer than was asked."""

import json
import os
import signal
import socket
import sys

import pytest

from tests.support.harness import wait_until
from tests.support.libraries import Launcher, library

pytestmark = pytest.mark.integration

KEEP = "run --keep-warm 10m"
SCRIPT = """
    import os, sys, einops
    def main():
        import wandb
        return [wandb.MODE, *sys.argv[1:]]
    seen = main()
"""


@pytest.fixture
def job(ws):
    launcher = Launcher(ws)
    library(ws, "wandb", "MODE = os.environ.get('MODE')", large=True)
    yield launcher
    ws.muster("clean")


def kept(ws, name):
    return next(process for process in ws.processes() if process.name() == name)


@pytest.mark.parametrize("command", ["run", "torchrun", "deepspeed --no_local_rank"])
def test_the_next_launch_imports_nothing_with_other_arguments_and_edited_code(job, command):
    job(SCRIPT, f"{command} --keep-warm 10m")
    for words in (f"{command} --keep-warm 1h", command, command):
        result = job(
            SCRIPT.replace("main()\n", "main() + ['edited']\n"), words, "train.py --lr 2", env={"OTHER": words}
        )
        assert (result.imports, result.seen) == ({}, [[None, "--lr", "2", "edited"]] * 2)
        assert result.line == "muster: warm start: einops, wandb had been imported already"


def test_a_rank_gets_its_own_launchs_variables_and_input(ws, job):
    ws.write("train.py", "import einops, os\nprint(os.getenv('OLD'), os.getenv('NEW'), input())\n")
    assert ws.muster(*KEEP.split(), "train.py", env={"OLD": "1"}, input="first\n").stdout == "1 None first\n"
    result = ws.muster("run", "train.py", env={"NEW": "2"}, input="second\n")
    assert (result.stdout, "imported already" in result.stderr) == ("None 2 second\n", True)


def test_a_changed_variable_an_upgrade_and_a_new_file_are_seen(ws, job):
    job(SCRIPT, KEEP)
    result = job(env={"MODE": "new"})
    assert (result.seen, "because the environment variable MODE has changed" in result.line) == ([["new"]] * 2, True)

    file = ws.path / "site-packages/wandb/__init__.py"
    times = file.stat()
    file.write_text(file.read_text().replace("get('MODE')", "get('NONE')"))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns + 10**9))  # Python's own cache goes by the second
    result = job(env={"MODE": "new"})
    assert (result.seen, "wandb/__init__.py has changed" in result.line) == ([[None]] * 2, True)

    ws.write("wandb.py", "MODE = 'mine'\n")
    assert job(env={"MODE": "new"}).seen == [["mine"]] * 2


def test_it_is_no_run_and_clean_ends_it(ws, job):
    job(SCRIPT, KEEP)
    listed = ws.muster("ps", "--json")
    assert [run["status"] for run in json.loads(listed.stdout)] == ["succeeded"]
    assert f"einops, wandb for train.py in {ws.path}" in listed.stderr
    assert "would stop keeping train.py" in ws.muster("clean", "--dry-run").stderr
    assert ws.processes()
    assert json.loads(ws.muster("clean", "--json").stdout)["kept_warm"] == [str(ws.path / "train.py")]
    assert not ws.processes()
    assert "kept warm" not in ws.muster("ps").stderr


def test_it_ends_by_itself(ws, job):
    job(SCRIPT, "run --keep-warm 1.5s")
    assert ws.processes()
    wait_until(lambda: not ws.processes())


@pytest.mark.parametrize("name", ["muster-warm", "muster-agent", os.path.basename(sys.executable)])
def test_killing_any_part_ends_the_rest_and_harms_no_launch(ws, job, name):
    job(SCRIPT, KEEP)
    kept(ws, name).kill()
    wait_until(lambda: not ws.processes())
    assert job().imports == {"einops": 1, "wandb": 1}


def test_a_failed_or_stopped_job_leaves_only_what_is_kept(ws, job):
    job(SCRIPT, KEEP)
    before = {process.pid for process in ws.processes()}
    head = "import einops, pathlib, subprocess, time\nsubprocess.Popen(['setsid', 'sleep', '600'])\n"
    ws.write("train.py", f"{head}raise ValueError('bad')\n")
    ws.muster("run", "-n", "2", "train.py", code=1)
    assert ws.why()["cause"]["where"] == "train.py:3"
    ws.write("train.py", f"{head}pathlib.Path('ready').touch()\ntime.sleep(600)\n")
    launch = ws.start("muster", "run", "-n", "2", "train.py")
    ws.wait_for("ready")
    assert job(SCRIPT).seen == [[None]] * 2  # beside it, with an agent of its own
    launch.send_signal(signal.SIGINT)
    assert "imported already" in launch.communicate(timeout=60)[1]
    assert {process.pid for process in ws.processes()} == before


@pytest.mark.root
def test_only_its_owner_can_reach_it(ws, job):
    job(SCRIPT, KEEP)
    (record,) = (ws.home / "warm").iterdir()
    assert record.stat().st_mode & 0o077 == 0
    address = f"\0{json.loads(record.read_text())['endpoint']}"
    with socket.socket(socket.AF_UNIX) as connection:
        os.seteuid(65534)
        try:
            connection.connect(address)
        finally:
            os.seteuid(0)
        assert connection.recv(1) == b""
    assert job().imports == {}


def test_a_duration_that_cannot_be_read_starts_nothing(ws):
    assert "as in 30m" in ws.muster("run", "--keep-warm", "soon", "train.py", code=2).stderr
