"""Leaving a job alone, and coming back to it: --detach, ps, logs -f, stop, clean and --notify."""

import json
import os
import random
import re
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.diagnosis.memory_growth import MemoryGrowthDetector
from tests.support.harness import Live, wait_until
from tests.support.steps import finish, own_process, pid_in, script, start

pytestmark = pytest.mark.integration

TRAIN = """
    for step in range(1, 100_000):
        muster.progress(step, loss=1 / step)
        if muster.should_stop():
            mark(f"saved{RANK}", step)
            break
        if step == 1:
            print("first step")
            ready()
        time.sleep(0.02)
"""


def listed(ws, *flags):
    return json.loads(ws.muster("ps", "--json", *flags).stdout)


def test_a_detached_job_survives_logout_and_saves_when_it_is_stopped(ws):
    script(ws, TRAIN, imports="import muster")
    shell = ws.start("sh", "-c", "muster run -n 2 --detach train.py >name; exec sleep 600")
    wait_until(lambda: psutil.Process(shell.pid).name() == "sleep")
    os.killpg(shell.pid, signal.SIGHUP)
    shell.communicate(timeout=60)  # the job holds neither of the terminal's streams
    name = (ws.path / "name").read_text().strip()

    wait_until(lambda: listed(ws)[0]["step"])
    assert [(row["run"], row["state"], row["ranks"]) for row in listed(ws)] == [(name, "running", 2)]
    assert re.search(rf"{name} +running +\d+\w+ +[\d.]+\w+ +2 ranks +\d+", ws.muster("ps").stdout)
    assert json.loads(ws.muster("stop", "--json").stdout)["status"] == "stopped"
    assert (ws.path / "saved0").read_text() == (ws.path / "saved1").read_text()
    wait_until(lambda: not ws.processes())


def test_detach_reports_a_job_that_never_started(ws):
    ws.write("train.py", "import no_such_module")
    result = ws.muster("run", "--detach", "train.py", code=1)
    assert "no_such_module" in result.stderr
    assert not result.stdout


def test_ps_gives_the_cause_and_never_shows_a_dead_run_as_running(ws):
    ws.write("bad.py", "raise ValueError('bad batch')")
    ws.muster("run", "bad.py", code=1)
    script(ws, "ready(); idle()")
    job = start(ws)
    assert [row["state"] for row in listed(ws)] == ["running", "failed"]
    doomed = [psutil.Process(job.pid), own_process(job, "muster-coord")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            process.send_signal(number)
    wait_until(lambda: not ws.processes())
    assert [row["state"] for row in listed(ws)] == ["failed", "failed"]
    assert "ValueError: bad batch" in ws.muster("ps").stdout


def test_logs_follow_one_rank_through_a_restart_to_the_verdict(ws):
    body = """
        print("attempt", muster.attempt(), "rank", RANK)
        ready()
        wait("go")
        if muster.attempt() == 1:
            idle() if RANK else sys.exit(3)
    """
    script(ws, body, imports="import muster")
    job = start(ws, "--max-restarts", "1")
    follower = ws.start("muster", "logs", "-f", "--rank", "1")
    assert follower.stdout.readline() == "attempt 1 rank 1\n"
    ws.write("go", "")
    assert follower.stdout.read() == "attempt 2 rank 1\n"
    assert "job succeeded" in follower.stderr.read()
    assert finish(job)[0] == 0
    rows = map(json.loads, ws.muster("logs", "--json", "--attempt", "2").stdout.splitlines())
    assert sorted((row["rank"], row["text"]) for row in rows) == [(0, "attempt 2 rank 0"), (1, "attempt 2 rank 1")]
    assert "has no host elsewhere" in ws.muster("logs", "--host", "elsewhere", code=2).stderr


def test_clean_prunes_old_runs_and_never_a_live_one(ws):
    script(ws, "ready(); idle()")
    job = start(ws, "--name", "live")
    ws.write("done.py", "")
    for name in ("older", "newer"):
        ws.muster("run", "--name", name, "done.py")

    def cleaned(*flags):
        return [name[10:] for name in json.loads(ws.muster("clean", "--json", *flags).stdout)["deleted"]]

    assert cleaned() == []
    assert cleaned("--all", "--dry-run") == ["newer", "older"]
    assert cleaned("--keep", "1") == ["older"]
    assert cleaned("--all") == ["newer"]
    assert [row["state"] for row in listed(ws)] == ["running"]
    assert "as in 12h" in ws.muster("clean", "--older-than", "soon", code=2).stderr
    ws.muster("stop")
    finish(job)


def test_notify_gets_a_stall_and_then_the_verdict(ws):
    script(ws, "muster.progress(1); wait('go'); sys.exit(4)", imports="import muster")
    job = Live(ws, "muster", "run", "--hang-warn", "1", "--notify", "cat >>told", "train.py")
    ws.wait_for("told")
    job.release("go")
    job.finish(4)
    stall, *_, verdict = map(json.loads, (ws.path / "told").read_text().splitlines())
    assert (stall["status"], stall["cause"]["kind"]) == ("running", "hang")
    assert verdict == ws.why()


def test_a_failed_notify_command_changes_no_outcome_and_is_not_recorded(ws):
    ws.write("train.py", "")
    result = ws.muster("run", "--notify", "echo refused; exit 9 # hook-t0ken", "train.py")
    assert "the --notify command exited with code 9: refused" in result.stderr
    assert not any(b"t0ken" in path.read_bytes() for path in ws.home.rglob("*") if path.is_file())


def test_a_failed_notify_command_shows_all_that_it_said(ws):
    ws.write("train.py", "")
    result = ws.muster("run", "--notify", "echo 403 Forbidden; echo see the help >&2; exit 1", "train.py")
    assert "exited with code 1, and said:\n  403 Forbidden\n  see the help\n" in result.stderr


def test_on_a_terminal_a_bare_stop_asks_which_of_several_runs(ws):
    script(ws, "mark(sys.argv[1]); idle()")
    jobs = {}
    for name in ("older", "middle", "newer"):
        jobs[name] = ws.start("muster", "run", "--name", name, "train.py", name)
        ws.wait_for(name)
    keyboard, terminal = os.openpty()

    def stop(typed):
        os.write(keyboard, typed)
        return ws.run("muster", "stop", "--json", stdin=terminal, stderr=terminal)

    assert stop(b"\n").returncode == 2
    assert json.loads(stop(b"7\n3\n").stdout)["run"].endswith("older")
    assert json.loads(ws.muster("stop", "--json").stdout)["run"].endswith("newer")
    assert json.loads(stop(b"").stdout)["run"].endswith("middle"), "with one run there is nothing to ask"
    assert [finish(job)[0] for job in jobs.values()] == [143] * 3
    for fd in (keyboard, terminal):
        os.close(fd)


def test_a_killed_coordinator_is_notified_too(ws):
    script(ws, "ready(); idle()")
    job = start(ws, "--notify", "cat >told")
    own_process(job, "muster-coord").kill()
    assert finish(job)[0] != 0
    assert json.loads((ws.path / "told").read_text())["status"] == "failed"
    assert not psutil.pid_exists(pid_in(ws, "ready0"))


def test_growing_memory_is_foretold_and_its_curve_is_in_the_verdict(limited, ws):
    body = """
        hoard = []
        while not os.path.exists("go"):
            muster.progress(len(hoard))
            hoard.append(b"x" * (1 << 20))
            time.sleep(0.16)
        hoard += [b"x" * (8 << 20) for _ in range(128)]
    """
    script(ws, body, imports="import muster")
    job = Live(ws, *limited, "muster", "run", "train.py")
    job.says(r"is growing by \d+ MiB a minute, most in rank 0; at that rate it reaches the limit of 256 MiB")
    job.release("go")
    job.finish(137)
    assert ws.why()["cause"]["kind"] == "out-of-memory"
    assert "shared" in job.said.partition("job failed")[2]


CURVES = {
    "flat": lambda second: 0,
    "a cache that fills": lambda second: int(4000 * (1 - 0.5 ** (second / 3))),
    "slow first steps": lambda second: 60 * min(second, 25),
    "an evaluation every minute": lambda second: 3000 * (second % 60 > 45),
    "one step up": lambda second: 3000 * (second > 100),
}


def forecasts(curve, noise):
    growth = MemoryGrowthDetector()
    used = ((second, (2000 + curve(second) + noise.randint(0, 20)) << 20) for second in range(600))
    return [found for now, size in used if (found := growth.add(now, size, (16 << 30) - size, training=True))]


@pytest.mark.parametrize("curve", CURVES)
@given(noise=st.integers(0, 9).map(random.Random))
def test_memory_that_levels_off_gets_no_warning(curve, noise):
    assert forecasts(CURVES[curve], noise) == []


@given(st.integers(5, 20), st.integers(0, 2).map(random.Random))
def test_a_leak_is_measured(rate, noise):
    assert forecasts(lambda second: rate * second, noise)[0].rate == pytest.approx(rate << 20, rel=0.4)
