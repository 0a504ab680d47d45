"""Hosts that die, are cut off or pause, and parts of Muster that are killed."""

import signal
import time

import psutil
import pytest

from tests.support import steps
from tests.support.harness import wait_until
from tests.support.hosts import Rig

pytestmark = pytest.mark.integration

HOSTS = ("n1", "n2", "n3")
LIMIT = 3
SHORT = ("--host-timeout", str(LIMIT))

BODY = """
    detach(f"daemon{RANK}")
    ready()
    wait("go")
"""


@pytest.fixture
def rig(needs_root):
    with Rig(3) as hosts:
        yield hosts


def start(ws, rig, *flags, hosts=HOSTS, body=BODY):
    steps.script(ws, body)
    job = ws.start(*rig.on("n1"), "muster", "run", "--hosts", ",".join(hosts), "-n", "1", *flags, "train.py")
    ws.wait_for(*(f"ready{rank}" for rank in range(len(hosts))))
    return job


def launcher(job):
    (process,) = psutil.Process(job.pid).children()
    return process


def assert_lost(ws, job, host):
    code, screen = steps.finish(job)
    cause = ws.why()["cause"]
    assert (code, cause["kind"], cause["hosts"]) == (1, "host-lost", [host]), screen
    assert host in screen.rpartition("job failed")[2]
    return cause


def assert_clean(rig, *hosts):
    wait_until(lambda: not rig.processes(*hosts), timeout=30)


@pytest.mark.parametrize(("host", "rank"), [("n2", 0), ("n3", 1)])
def test_a_host_that_dies_is_named_and_the_rest_stop(ws, rig, host, rank):
    job = start(ws, rig, *SHORT, "--max-restarts", "1", hosts=("n2", "n3"))
    rig.do("off", host)
    assert assert_lost(ws, job, host)["ranks"] == [rank]
    assert rig.processes(*set(HOSTS) - {host}) == []


def test_a_host_that_is_cut_off_is_named_and_stops_its_own_ranks(ws, rig):
    job = start(ws, rig, *SHORT)
    rig.do("cut", "n3")
    assert_lost(ws, job, "n3")
    assert rig.processes("n1", "n2") == []
    assert_clean(rig, "n3")


def test_hosts_stop_when_the_launchers_machine_dies(ws, rig):
    start(ws, rig, *SHORT)
    rig.do("off", "n1")
    assert_clean(rig, "n2", "n3")


@pytest.mark.slow
def test_by_default_a_loss_is_named_within_30_seconds(ws, rig):
    job = start(ws, rig)
    rig.do("cut", "n2")
    began = time.monotonic()
    assert_lost(ws, job, "n2")
    assert time.monotonic() - began < 30
    assert_clean(rig, *HOSTS)


def test_a_lost_host_is_the_cause_even_if_a_symptom_is_heard_first(ws, rig):
    body = """
        ready()
        wait("go")
        if RANK == 0:
            raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.77.0.2]:4321")
        idle()
    """
    job = start(ws, rig, "--host-timeout", "6", body=body)
    rig.do("off", "n2")
    ws.write("go", "")
    assert_lost(ws, job, "n2")


def pause(processes, seconds):
    for process in processes:
        process.suspend()
    time.sleep(seconds)  # the fault itself
    for process in processes:
        process.resume()


def test_pauses_shorter_than_the_limit_are_no_loss(ws, rig):
    job = start(ws, rig, "--host-timeout", "5", body="ready(); wait('go')")
    pause(rig.processes("n2"), 2.5)
    pause(launcher(job).children(recursive=True), 2.5)
    rig.do("cut", "n3")
    time.sleep(1)  # together, the three outlast the limit
    rig.do("mend", "n3")
    ws.write("go", "")
    code, screen = steps.finish(job)
    assert code == 0, screen


def test_a_pause_longer_than_the_limit_is_a_loss(ws, rig):
    job = start(ws, rig, *SHORT)
    paused = [*rig.named("n2", "muster-keeper"), *rig.named("n2", "muster-agent")]  # a keeper continues its agent
    for process in paused:
        process.suspend()
    assert_lost(ws, job, "n2")
    for process in paused:
        process.resume()
    assert_clean(rig, *HOSTS)


def test_a_paused_coordinator_is_not_blamed_on_hosts_and_the_job_starts_again(ws, rig):
    body = "import muster; mark(f'attempt{muster.attempt()}-{RANK}'); ready(); idle()"
    job = start(ws, rig, "--host-timeout", "1.5", "--max-restarts", "1", body=body)
    (coordinator,) = rig.named("n1", "muster-coord")
    for attempt in (1, 2):
        ws.wait_for(*(f"attempt{attempt}-{rank}" for rank in range(3)))
        coordinator.suspend()
        assert_clean(rig, "n2", "n3")
        coordinator.resume()
    code, screen = steps.finish(job)
    verdict = ws.why()
    assert (code, verdict["attempts"], verdict["not_restarted"]) == (1, 2, "no restart was left"), screen
    for cause in (verdict["cause"], verdict["earlier_attempts"][0]["cause"]):
        assert (cause["kind"], cause["hosts"]) == ("setup", [])
        assert "Muster's own process, the coordinator, was paused for" in cause["summary"]
    assert "lost" not in screen


# With a limit that no test can outwait, what follows is noticed by itself and not through silence.
PATIENT = ("--host-timeout", "3600")


@pytest.mark.parametrize("victim", ["muster", "muster-coord"])
def test_killing_the_launcher_or_the_coordinator_leaves_nothing(ws, rig, victim):
    job = start(ws, rig, *PATIENT)
    (launcher(job) if victim == "muster" else rig.named("n1", victim)[0]).kill()
    assert steps.finish(job)[0] != 0
    assert_clean(rig, *HOSTS)
    assert ws.why()["status"] == ("stopped" if victim == "muster" else "failed")


def test_killing_ssh_loses_its_host(ws, rig):
    job = start(ws, rig, *PATIENT)
    (ssh,) = (process for process in rig.named("n1", "ssh") if "n3" in process.cmdline())
    ssh.kill()
    assert "SIGKILL" in assert_lost(ws, job, "n3")["summary"]
    assert_clean(rig, *HOSTS)


@pytest.mark.parametrize("victim", ["muster-agent", "muster-keeper"])
def test_killing_a_remote_supervisor_leaves_nothing(ws, rig, victim):
    job = start(ws, rig, *PATIENT)
    (process,) = rig.named("n2", victim)
    process.kill()
    code, screen = steps.finish(job)
    cause = ws.why()["cause"]
    assert (code, cause["hosts"]) == (1, ["n2"]), screen
    assert "killed" in cause["summary"]
    assert_clean(rig, *HOSTS)


def test_ctrl_c_reaches_every_rank(ws, rig):
    body = """
        signal.signal(signal.SIGINT, lambda *_: (print("saved", RANK), sys.exit()))
        ready()
        idle()
    """
    job = start(ws, rig, *PATIENT, *steps.ENDLESS, body=body)
    launcher(job).send_signal(signal.SIGINT)
    assert sorted(job.communicate(timeout=60)[0].splitlines()) == ["saved 0", "saved 1", "saved 2"]
    assert job.returncode == 130
    assert rig.processes(*HOSTS) == []


def test_ctrl_c_while_connecting(ws, rig):
    # One login never ends by itself, and the other host's sshd never greets.
    (rig.own_home("n2") / ".bashrc").write_text(f"touch {ws.path}/logging-in; cat >/dev/null\n")
    rig.shell("n3", "kill -STOP $(cat /run/sshd.pid)")
    steps.script(ws, "ready()")
    job = ws.start(*rig.on("n1"), "muster", "run", "--hosts", "n1,n2,n3", *PATIENT, *steps.ENDLESS, "train.py")
    ws.wait_for("logging-in")
    launcher(job).send_signal(signal.SIGINT)
    assert steps.finish(job)[0] == 130
    assert ws.why()["cause"]["kind"] == "interrupted"
    assert not list(ws.path.glob("ready*"))
    assert_clean(rig, *HOSTS)


def test_a_host_that_is_dead_at_the_start_is_a_finding(ws, rig):
    rig.do("off", "n3")
    steps.script(ws, "ready()")
    job = ws.start(*rig.on("n1"), "muster", "run", "--hosts", "n1,n2,n3", *SHORT, "train.py")
    assert steps.finish(job)[0] == 1
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["hosts"]) == ("check", ["n3"])
    assert rig.processes("n1", "n2") == []
