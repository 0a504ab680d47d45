"""A job on a real Slurm goes on as the same run after the loss of any one node. Slurm takes 30 s to notice one."""

import json

import pytest

from tests.support.clusters import Login
from tests.support.harness import wait_until
from tests.support.hosts import Rig
from tests.support.steps import script

pytestmark = [pytest.mark.slow, pytest.mark.root, pytest.mark.slurm]

# Ranks of the first start ignore SIGTERM, and note the time until they are killed.
STUBBORN = """
    if "SLURM_RESTART_COUNT" in os.environ:
        mark(f"began{RANK}", str(time.time()))
        sys.exit(print("again on", socket.gethostname()))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ready()
    while True:
        with open("alive", "a") as file:
            print(time.time(), file=file)
        time.sleep(0.1)
"""


@pytest.fixture
def login(ws):
    script(ws, STUBBORN, imports="import socket")
    with Rig(5) as rig:  # The controller is on n1, and jobs start on n2.
        yield Login(ws, rig.start_slurm())


def lose(ws, login, how, node):
    ws.wait_for("ready0")
    wait_until(lambda: (ws.path / "alive").exists() and len((ws.path / "alive").read_text().split()) > 60)
    login.rig.do(how, node)
    wait_until(lambda: (ws.path / "began0").exists(), timeout=200)


def check_the_run(ws, login, node):
    wait_until(lambda: login.why()["status"] == "succeeded")
    assert len(json.loads(login.muster("ps", "--json", "--all").stdout)) == 1
    cause = login.why()["earlier_attempts"][-1]["cause"]
    assert cause["kind"] == "host-lost"
    assert cause["hosts"] == [node]
    assert max(map(float, (ws.path / "alive").read_text().split())) < float((ws.path / "began0").read_text())


@pytest.mark.parametrize(
    ("how", "node", "flags"),
    [
        ("off", "n3", "--nnodes 2"),
        ("cut", "n3", "--nnodes 2"),
        ("off", "n2", "--nnodes 2"),
        ("cut", "n2", "--nnodes 2"),
        ("off", "n2", "--nnodes 2 --spares 1"),
        ("cut", "n2", "--nnodes 1"),  # Its coordinator has lost nobody, and would go on for ever.
        ("cut", "n2", "--nnodes 1:2"),  # Its coordinator goes on alone.
    ],
)
def test_a_submitted_job_goes_on_and_no_two_attempts_run_at_once(ws, login, how, node, flags):
    job = login.submit(*flags.split(), "--max-restarts", "2", "--host-timeout", "5", "--sbatch=-xn1", "train.py")
    lose(ws, login, how, node)
    assert node not in job.finish()
    check_the_run(ws, login, node)


@pytest.mark.parametrize("before", ["", "srun"])
def test_a_batch_script_of_the_users_own_goes_on_without_its_batch_host(ws, login, before):
    text = f"#!/bin/sh\n#SBATCH -N2 -xn1\n{before} muster run --max-restarts 1 --host-timeout 5 train.py\n"
    login.run("sbatch", "--output=out", "--open-mode=append", input=text)
    lose(ws, login, "cut", "n2")
    wait_until(lambda: "job succeeded" in (ws.path / "out").read_text())
    assert json.loads(login.muster("ps", "--json").stdout)[0]["attempts"] == 2


def test_a_spare_takes_over_in_the_same_step_though_slurm_removes_the_dead_node(ws, login):
    script(ws, "ready(); wait('go'); print('done on', socket.gethostname())", imports="import socket")
    job = login.submit("--nnodes", "2", "--spares", "1", "--host-timeout", "5", "--sbatch=-xn1", "train.py")
    ws.wait_for("ready0", "ready1")
    login.rig.do("off", "n3")
    wait_until(lambda: login.field(job.number, "NodeList") == "n[2,4]", timeout=120)
    job.release("go")
    job.process.wait(120)
    assert sorted(job.finish().splitlines()) == ["done on n2", "done on n4"]
    assert (login.why()["attempts"], login.field(job.number, "Restarts")) == (2, "0")
