"""However a job ends, nothing that it started lives on, and nothing else is touched."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.harness import wait_until
from tests.support.steps import ENDLESS, finish, own_process, pid_in, script, start

pytestmark = pytest.mark.integration

STUBBORN = """
    detach(f"daemon{RANK}", stubborn=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: mark(f"interrupted{RANK}"))
    ready()
    idle()
"""


@pytest.mark.parametrize("start_flags", [(), ("--cold",)], ids=["warm", "cold"])
@pytest.mark.parametrize("victim", ["screen", "muster-coord", "muster-keeper", "muster-agent"])
def test_sigkill_to_any_one_of_musters_processes_leaves_nothing(ws, victim, start_flags):
    script(ws, STUBBORN)
    scratch = ws.path / "tmp"
    scratch.mkdir()
    job = start(ws, "--shutdown-timeout", "0.3", *start_flags, env={"TMPDIR": str(scratch)})
    assert {pid_in(ws, "daemon0"), pid_in(ws, "ready1")} <= {process.pid for process in ws.processes()}
    (job if victim == "screen" else own_process(job, victim)).kill()
    wait_until(lambda: not ws.processes(), timeout=10)
    assert finish(job)[0] != 0
    verdict = ws.why()
    assert verdict["status"] in ("failed", "stopped")
    assert "killed" in verdict["cause"]["summary"]
    assert verdict["cause"]["kind"] not in ("signal", "out-of-memory"), "Muster's own signal was blamed on a rank"
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("victim", ["muster-coord", "muster-keeper", "muster-agent"])
def test_the_command_returns_only_once_the_ranks_are_gone(ws, victim):
    """Whoever retries a failed command at once must find the GPUs free."""
    script(ws, STUBBORN)
    job = start(ws, "--shutdown-timeout", "1")
    own_process(job, victim).kill()
    finish(job)
    left = {process.pid for process in ws.processes()}
    wait_until(lambda: not ws.processes())
    assert not left & {pid_in(ws, name) for name in ("ready0", "ready1", "daemon0", "daemon1")}


def test_sigkill_to_the_commands_process_group_leaves_nothing(ws):
    script(ws, STUBBORN)
    job = start(ws, "--shutdown-timeout", "0.3")
    os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: not ws.processes(), timeout=10)


def test_ranks_end_even_if_the_keeper_and_the_agent_both_die(ws):
    script(ws, "signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); idle()")
    job = start(ws, "--shutdown-timeout", "0.1")
    both = [own_process(job, name) for name in ("muster-keeper", "muster-agent")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in both:
            process.send_signal(number)
    wait_until(lambda: not ws.processes(), timeout=15)
    assert finish(job)[0] == 1


def test_killing_the_warm_parent_does_not_harm_the_ranks(ws):
    script(ws, "ready(); wait('go')")
    job = start(ws, "--max-restarts", "1")  # a restart to come keeps the parent alive
    ranks = {pid_in(ws, "ready0"), pid_in(ws, "ready1")}
    helpers = [child for child in own_process(job, "muster-agent").children() if child.pid not in ranks]
    assert helpers
    for helper in helpers:
        helper.kill()
    ws.write("go", "")
    assert finish(job)[0] == 0
    assert ws.why()["attempts"] == 1


def test_a_failure_ends_detached_grandchildren_without_using_up_the_grace(ws):
    script(ws, "detach(f'daemon{RANK}'); ready(); wait('ready0', 'ready1'); sys.exit(3) if RANK else idle()")
    ws.muster("run", "-n", "2", *ENDLESS, "train.py", code=3, timeout=60)
    assert not ws.processes()


def test_processes_that_keep_forking_are_ended(ws):
    script(
        ws,
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.closerange(0, 256)
            for _ in range(3000):  # bounded, so that it ends by itself if Muster misses it
                if os.fork():
                    os._exit(0)
                os.setsid()
                ready()
                time.sleep(0.005)
            os._exit(0)
        wait("ready0")
        sys.exit(3)
        """,
    )
    ws.muster("run", "--shutdown-timeout", "0.2", "train.py", code=3)
    last = pid_in(ws, "ready0")
    assert not ws.processes()
    assert not psutil.pid_exists(last)
    assert pid_in(ws, "ready0") == last


def test_a_rank_that_ignores_sigterm_is_killed_five_seconds_after_a_failure(ws):
    script(
        ws,
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready()
        wait("go")
        sys.exit(3) if RANK == 0 else idle()
        """,
    )
    job = start(ws, ranks=4)
    began = time.monotonic()
    ws.write("go", "")
    code, stderr = finish(job)
    assert time.monotonic() - began >= 5
    assert code == 3
    # With a grace for each rank in turn, they would be killed one by one.
    assert stderr.count("did not exit within") == stderr.count("ranks 1-3 did not exit within") == 1
    assert ws.why()["cause"]["ranks"] == [0]


def test_all_ranks_are_asked_to_stop_at_once(ws):
    script(
        ws,
        """
        def save(*_):
            mark(f"asked{RANK}")
            wait("asked0", "asked1", "asked2")
            print("saved", RANK)
            sys.exit(0)

        signal.signal(signal.SIGTERM, save)
        ready()
        idle()
        """,
    )
    job = start(ws, *ENDLESS, ranks=3)
    job.terminate()
    stdout, _ = job.communicate(timeout=60)
    assert sorted(stdout.splitlines()) == ["saved 0", "saved 1", "saved 2"]
    assert job.returncode == 143, "ranks that were stopped did not finish, whatever code they gave"
    assert ws.why()["status"] == "stopped"


def test_a_signal_from_outside_gives_longer_than_a_failure_does(ws):
    script(
        ws,
        """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(6), mark("saved"), sys.exit(0)))
        ready()
        idle()
        """,
    )
    job = start(ws, ranks=1)
    job.terminate()
    code, stderr = finish(job)
    assert code == 143
    assert "30s" in stderr
    assert (ws.path / "saved").exists()


def test_shutdown_timeout_overrides_the_grace_after_a_signal(ws):
    script(ws, STUBBORN)
    job = start(ws, "--shutdown-timeout", "0.2")
    job.terminate()
    assert finish(job, timeout=20)[0] == 143
    assert not ws.processes()


def test_a_stopped_rank_is_woken_to_handle_the_signal(ws):
    script(
        ws,
        """
        signal.signal(signal.SIGTERM, lambda *_: (mark("saved"), sys.exit(0)))
        ready()
        wait("go") if RANK else idle()
        sys.exit(3)
        """,
    )
    job = start(ws, *ENDLESS)
    rank = psutil.Process(pid_in(ws, "ready0"))
    rank.suspend()
    wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    ws.write("go", "")
    assert finish(job)[0] == 3
    assert (ws.path / "saved").exists()


def test_a_rank_that_is_paused_and_resumed_has_not_failed(ws):
    script(ws, "ready(); wait('go')")
    job = start(ws)
    rank = psutil.Process(pid_in(ws, "ready0"))
    rank.suspend()
    wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    ws.write("go", "")
    wait_until(lambda: not psutil.pid_exists(pid_in(ws, "ready1")))
    rank.resume()
    assert finish(job)[0] == 0


def test_what_a_successful_job_leaves_is_named_and_then_ended(ws):
    script(ws, "mark('child', subprocess.Popen(['sleep', '1000'], start_new_session=True).pid)")
    result = ws.muster("run", "--shutdown-timeout", "1", "train.py", timeout=25)
    assert f"sleep (pid {pid_in(ws, 'child')})" in result.stderr
    assert not ws.processes()


def test_a_leftover_that_ignores_sigterm_is_killed(ws):
    script(ws, "detach('daemon', stubborn=True)")
    result = ws.muster("run", "--shutdown-timeout", "0", "train.py", timeout=25)
    assert str(pid_in(ws, "daemon")) in result.stderr
    assert not ws.processes()


def start_upload(ws):
    """A job whose rank has finished, and whose upload goes on until the file `go` appears."""
    script(ws, "ready(); wait('go'); print('uploaded')", name="upload.py")
    script(ws, "subprocess.Popen([sys.executable, 'upload.py'])")
    job = start(ws, *ENDLESS, ranks=1)
    assert any("left running" in line for line in job.stderr)
    return job


def test_a_leftover_may_finish_within_the_grace(ws):
    job = start_upload(ws)
    ws.write("go", "")
    assert job.communicate(timeout=60)[0] == "uploaded\n"
    assert job.returncode == 0


def test_ctrl_c_ends_a_leftover_and_the_job_still_succeeded(ws):
    job = start_upload(ws)
    os.killpg(job.pid, signal.SIGINT)
    code, stderr = finish(job)
    assert code == 0
    assert ws.why()["status"] == "succeeded"
    assert "ranks have" not in stderr, "no rank is left to have a grace"


def test_ctrl_c_reaches_each_rank_once(ws):
    script(
        ws,
        """
        seen = []
        signal.signal(signal.SIGINT, lambda *_: (seen.append(1), mark(f"interrupted{RANK}")))
        ready()
        wait("interrupted0", "interrupted1")
        print(len(seen))
        """,
    )
    job = start(ws, *ENDLESS)
    os.killpg(job.pid, signal.SIGINT)
    assert job.communicate(timeout=60)[0] == "1\n1\n"
    assert job.returncode == 130
    verdict = ws.why()
    assert (verdict["status"], verdict["cause"]["kind"]) == ("stopped", "interrupted")


def test_ctrl_c_does_not_print_a_traceback_for_every_rank(ws):
    script(ws, "ready(); idle()")
    job = start(ws, *ENDLESS, ranks=4)
    os.killpg(job.pid, signal.SIGINT)
    code, stderr = finish(job)
    assert code == 130
    assert stderr.count("Traceback") <= 1


def test_a_second_ctrl_c_ends_the_grace(ws):
    script(ws, STUBBORN)
    job = start(ws, *ENDLESS)
    os.killpg(job.pid, signal.SIGINT)
    ws.wait_for("interrupted0", "interrupted1")
    # One that comes right after the first counts as its echo, so keep pressing as a person would.
    wait_until(lambda: job.send_signal(signal.SIGINT) or job.poll() is not None, timeout=20)
    assert job.returncode in (130, -signal.SIGINT)  # the same to a shell: a press may land as Python shuts down
    assert not ws.processes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_preload_leaves_nothing(ws, number):
    script(ws, "idle()", imports="import torch")
    job = ws.start("muster", "run", "-n", "2", *ENDLESS, "train.py")
    job.stderr.readline()
    job.send_signal(number)
    assert finish(job)[0] == 128 + number
    assert not ws.processes()


def test_a_scheduler_that_signals_every_process_is_not_a_ranks_fault(ws):
    script(ws, "ready(); idle()")
    job = start(ws, *ENDLESS)
    # Paused first, so that all get the signal before any can act on it.
    everyone = ws.processes()
    for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
        for process in everyone:
            if process.is_running():
                process.send_signal(number)
    assert finish(job)[0] == 143
    assert ws.why()["cause"]["kind"] == "preempted"


def test_a_hangup_stops_the_job(ws):
    script(ws, "ready(); idle()")
    job = start(ws, *ENDLESS, before=("env", "--default-signal=HUP"))
    os.killpg(job.pid, signal.SIGHUP)
    assert finish(job)[0] == 129
    assert "SIGHUP" in ws.why()["cause"]["summary"]


@pytest.mark.parametrize("start_flags", [(), ("--cold",)], ids=["warm", "cold"])
def test_under_nohup_a_hangup_to_every_process_is_ignored(ws, start_flags):
    script(ws, "ready(); wait('go')")
    job = start(ws, *start_flags, before=("nohup",))
    for process in ws.processes():
        if process.is_running():
            process.send_signal(signal.SIGHUP)
    assert ws.why()["status"] == "running"
    ws.write("go", "")
    assert finish(job)[0] == 0


def test_bystanders_are_untouched(ws):
    """Those nearest to Muster: a child that it inherited through exec, in its own process group, and another job."""
    script(ws, "ready(); wait('go')", name="other.py")
    other = ws.start("muster", "run", "other.py")
    ws.wait_for("ready0")
    script(ws, "detach('daemon', stubborn=True); sys.exit(3)")
    shell = "sleep 1000 >/dev/null 2>&1 & echo $! >bystander; exec muster run --shutdown-timeout 0.1 train.py"
    assert ws.run("sh", "-c", shell).returncode == 3
    bystander = psutil.Process(pid_in(ws, "bystander"))
    assert bystander.status() != psutil.STATUS_ZOMBIE
    bystander.kill()
    ws.write("go", "")
    assert finish(other)[0] == 0
    wait_until(lambda: not ws.processes())


def test_stop_ends_the_named_job_and_waits_for_it(ws):
    script(ws, STUBBORN)
    job = start(ws, "--name", "first", "--shutdown-timeout", "0.5")
    script(ws, "mark('other'); wait('go')", name="other.py")
    other = ws.start("muster", "run", "other.py")
    ws.wait_for("other")
    assert "stopped" in ws.muster("stop", "first").stderr
    assert not any(psutil.pid_exists(pid_in(ws, name)) for name in ("ready0", "ready1", "daemon0", "daemon1"))
    assert finish(job)[0] == 143
    assert "muster stop" in ws.why("first")["cause"]["summary"]
    ws.write("go", "")
    assert finish(other)[0] == 0


def test_stop_works_while_the_screen_is_suspended(ws):
    script(ws, "ready(); wait('go'); print('x' * 3_000_000); mark('printed'); idle()")
    job = start(ws, ranks=1, stdout=subprocess.DEVNULL)
    job.send_signal(signal.SIGSTOP)
    ws.write("go", "")
    ws.wait_for("printed")
    ws.muster("stop", timeout=30)
    assert not psutil.pid_exists(pid_in(ws, "ready0"))
    job.send_signal(signal.SIGCONT)
    assert finish(job)[0] == 143


def test_stop_leaves_a_finished_run_as_it_was(ws):
    script(ws, "")
    ws.muster("run", "train.py")
    ws.muster("stop")
    assert ws.why()["status"] == "succeeded"
