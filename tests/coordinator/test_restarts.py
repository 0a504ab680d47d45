"""Restarts and preemption, on one machine."""

import os
import re
import signal
import sys

import psutil
import pytest

from tests.support import steps
from tests.support.harness import Live, wait_until

pytestmark = pytest.mark.integration

MUSTER = "import muster"


def start(ws, *flags, ranks=2):
    job = Live(ws, "muster", "run", "-n", str(ranks), *flags, "train.py")
    ws.wait_for(*(f"ready{rank}" for rank in range(ranks)))
    return job


def test_every_old_process_is_gone_before_the_next_attempt(ws):
    body = """
        if muster.attempt() == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            detach(f"daemon{RANK}", stubborn=True)
            ready()
            wait("ready0", "ready1")
            idle() if RANK else os._exit(3)
        old = [open(name).read() for name in ("ready0", "ready1", "daemon0", "daemon1")]
        alive = any(os.path.exists(f"/proc/{pid}") for pid in old)
        print(muster.attempt(), os.environ["TORCHELASTIC_RESTART_COUNT"], alive)
    """
    steps.script(ws, body, imports=MUSTER)
    result = ws.muster("run", "-n", "2", "--max-restarts", "1", "--shutdown-timeout", "0.3", "train.py")
    assert result.stdout == "2 1 False\n" * 2


def test_the_next_attempt_runs_the_files_as_they_are_now(ws):
    ws.write("settings.py", "RATE = 1\n")
    body = """
        import settings
        print("old", settings.RATE, flush=True)
        ready()
        wait("edited")
        sys.exit(3)
    """
    steps.script(ws, body, imports="import einops")
    job = start(ws, "--max-restarts", "1", ranks=1)
    ws.write("settings.py", "RATE = 22\n")
    ws.write("train.py", "import sys, settings\nprint('new', settings.RATE, 'einops' in sys.modules)\n")
    job.release("edited")
    assert job.finish() == "old 1\nnew 22 False\n"


@pytest.mark.parametrize("command", ["run -n 2", "deepspeed --num_gpus 2"])
def test_each_attempt_is_forked_warm_and_has_a_fresh_store(ws, command):
    body = """
        dist.init_process_group("gloo")
        starts = dist.distributed_c10d._get_default_store().add(f"starts{RANK}", 1)
        print(muster.attempt(), starts, warm, flush=True)
        dist.barrier()
        if muster.attempt() < 3:
            idle() if RANK else os.kill(os.getpid(), signal.SIGKILL)
        dist.destroy_process_group()
    """
    imports = "warm = 'libtorch' in open('/proc/self/maps').read()\nimport torch, torch.distributed as dist\n" + MUSTER
    steps.script(ws, body, imports=imports)
    result = ws.muster(*command.split(), "--max-restarts", "2", "train.py")
    assert result.stdout == "".join(f"{attempt} 1 True\n" * 2 for attempt in (1, 2, 3))


FAILS = """
    import muster, sys
    attempt = muster.attempt()
    if attempt < 4:
        {}
"""


@pytest.mark.parametrize(
    ("line", "attempts", "reason"),
    [
        ("__import__('no_such' + '_module')", 1, "a missing module"),
        ("__import__('bro' + 'ken')", 1, "a syntax error"),
        ("raise ValueError('bad batch')", 2, "the same error at train.py:4, with no step reported"),
        ("muster.progress(7); raise ValueError('bad batch')", 2, "no further than step 7"),
        ("muster.progress(min(attempt, 2)); raise ValueError('bad batch')", 3, "no further than step 2"),
        ("muster.progress(attempt); raise ValueError('bad batch')", 4, None),
        ("raise ValueError(f'bad batch {attempt}')", 4, None),
        ("raise ConnectionError('the bucket is busy')", 4, None),
        ("eval('1 +' + ' ' * attempt + '+' * attempt); sys.exit(1)", 2, "the same error"),
        ("sys.exit(3)", 4, None),
    ],
)
def test_only_the_hopeless_is_not_retried(ws, line, attempts, reason):
    ws.write("broken.py", "def (:\n")
    ws.write("train.py", FAILS.format(line))
    result = ws.muster("run", "--max-restarts", "5", "train.py", code=1 if reason else 0)
    verdict = ws.why()
    assert verdict["attempts"] == attempts, result.stderr
    if reason:
        assert reason in verdict["not_restarted"]
        assert f"Not restarted: {verdict['not_restarted']}." in result.stderr


@pytest.mark.parametrize("line", ["__import__('no_such' + '_module')", "raise ValueError('bad batch')"])
def test_torchruns_restarts_are_tries_whatever_the_error(ws, line):
    ws.write("train.py", FAILS.format(line))
    ws.muster("torchrun", "--max-restarts", "3", "train.py")
    assert ws.why()["attempts"] == 4


def test_the_verdict_lists_each_attempt_and_its_cost(ws):
    body = """
        if muster.attempt() == 1 and RANK == 1:
            muster.progress(40)
            raise ValueError("bad batch")
        if muster.attempt() == 2 and RANK == 0:
            muster.progress(10)
            time.sleep(1)  # work that the first attempt had already done
            muster.progress(50)
            os.kill(os.getpid(), signal.SIGKILL)
        if muster.attempt() < 3:
            idle()
    """
    steps.script(ws, body, imports=MUSTER)
    result = ws.muster("run", "-n", "2", "--max-restarts", "2", "train.py")
    verdict = ws.why()
    first, second = verdict["earlier_attempts"]
    assert (verdict["status"], verdict["attempts"]) == ("succeeded", 3)
    assert (first["attempt"], first["step"], first["cause"]["kind"], first["cause"]["ranks"]) == (
        1,
        40,
        "exception",
        [1],
    )
    assert (second["attempt"], second["step"], second["cause"]["kind"]) == (2, 50, "signal")
    assert first["cost_seconds"] >= 1
    assert 0 < first["cost_seconds"] + second["cost_seconds"] < verdict["seconds"]
    ending = result.stderr.partition("job succeeded")[2]
    assert re.search(r"attempt 1 ended .* at step 40, and cost \S+ rank 1 .* raised ValueError at train.py:\d+", ending)
    assert re.search(r"attempt 2 ended .* rank 0 .* was killed by SIGKILL", ending)


@pytest.mark.parametrize("with_screen", [False, True])
def test_earlier_attempts_outlive_the_coordinator(ws, with_screen):
    steps.script(ws, "if muster.attempt() == 1:\n    sys.exit(3)\nready()\nidle()", imports=MUSTER)
    job = start(ws, "--max-restarts", "1", ranks=1)
    job.says("attempt 1 failed")
    coordinator = steps.own_process(job.process, "muster-coord")
    if with_screen:
        coordinator.suspend()  # or it would see the screen go, and give a verdict
        job.process.kill()
    coordinator.kill()
    job.finish(-signal.SIGKILL if with_screen else 1)
    wait_until(lambda: not ws.processes())
    assert [each["cause"]["summary"] for each in ws.why()["earlier_attempts"]] == ["exited with code 3"]


def test_restarts_leave_no_descriptor_open(ws):
    body = """
        print("out", flush=True)
        mark(f"in{muster.attempt()}")
        wait(f"go{muster.attempt()}")
        sys.exit(3)
    """
    steps.script(ws, body, imports=MUSTER)
    job = Live(ws, "muster", "run", "--max-restarts", "9", "train.py")

    def descriptors():
        return sum(steps.own_process(job.process, name).num_fds() for name in ("muster-coord", "muster-agent"))

    for attempt in range(1, 9):
        ws.wait_for(f"in{attempt}")
        assert job.process.stdout.readline() == "out\n"
        if attempt == 2:
            before = descriptors()
        if attempt < 8:
            job.release(f"go{attempt}")
    wait_until(lambda: descriptors() <= before, timeout=10)
    job.process.terminate()
    job.finish(143)


def test_a_hang_is_restarted(ws):
    steps.script(ws, "if muster.attempt() == 1:\n    idle()", imports=MUSTER)
    ws.muster("run", "--max-restarts", "1", "--hang-timeout", "2", "train.py")
    (earlier,) = ws.why()["earlier_attempts"]
    assert (earlier["cause"]["kind"], earlier["cost_seconds"] >= 2) == ("hang", True)


def test_sigterm_reaches_every_rank_and_waits_for_the_save(ws):
    body = """
        def save(*_):
            mark(f"saving{RANK}")
            if RANK == 0:
                wait("disk")
            print("saved", RANK)
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        ready()
        idle()
    """
    steps.script(ws, body)
    job = start(ws, "--max-restarts", "1")
    job.process.terminate()
    ws.wait_for("saving0", "saving1")
    wait_until(lambda: not psutil.pid_exists(steps.pid_in(ws, "ready1")))
    job.process.terminate()  # a scheduler may well repeat itself
    job.release("disk")
    assert sorted(job.finish(143).splitlines()) == ["saved 0", "saved 1"]
    verdict = ws.why()
    assert (verdict["status"], verdict["cause"]["kind"], verdict["attempts"]) == ("stopped", "preempted", 1)


def test_sigusr1_goes_only_to_ranks_that_catch_it(ws):
    body = """
        if RANK == 1:
            signal.signal(signal.SIGUSR1, lambda *_: mark("caught"))
        ready()
        wait("go")
        print("finished", RANK)
    """
    steps.script(ws, body)
    job = start(ws, ranks=3)
    job.process.send_signal(signal.SIGUSR1)
    job.says("passed SIGUSR1 on to rank 1\n")
    ws.wait_for("caught")
    job.release("go")
    assert sorted(job.finish().splitlines()) == ["finished 0", "finished 1", "finished 2"]


def test_ranks_that_save_and_leave_on_sigusr1_were_preempted(ws):
    steps.script(ws, "signal.signal(signal.SIGUSR1, lambda *_: sys.exit())\nready()\nidle()")
    job = start(ws, "--max-restarts", "1")
    job.process.send_signal(signal.SIGUSR1)
    job.finish(128 + signal.SIGUSR1)
    assert (ws.why()["cause"]["kind"], ws.why()["attempts"]) == ("preempted", 1)


@pytest.mark.parametrize(
    ("number", "target"),
    [(signal.SIGTERM, "muster"), (signal.SIGUSR1, "muster"), (signal.SIGTERM, "rank"), (signal.SIGTERM, "everyone")],
)
def test_should_stop_turns_true_at_one_step_on_ranks_that_are_steps_apart(ws, number, target):
    steps.script(ws, steps.APART, imports=MUSTER)
    job = start(ws, "--max-restarts", "1", ranks=3)
    pids = {
        "muster": [job.process.pid],
        "rank": [steps.pid_in(ws, "ready1")],
        "everyone": [process.pid for process in reversed(ws.processes())],
    }
    for pid in pids[target]:
        os.kill(pid, number)
    job.says(r"should_stop\(\) returns true")
    job.release("go")
    assert job.finish(128 + number) == "saved at 16\n" * 3
    assert (ws.why()["cause"]["kind"], ws.why()["attempts"]) == ("preempted", 1)
    assert "Ranks 0-2 stopped through should_stop()" in job.said


def test_should_stop_works_behind_a_wrapper_that_would_die_of_the_signal(ws):
    steps.script(ws, steps.APART, imports=MUSTER)
    ws.write("wrap.sh", "#!/bin/sh\npython train.py\necho copied\n", executable=True)
    job = Live(ws, "muster", "run", "-n", "3", "--no-python", "./wrap.sh")
    ws.wait_for("ready0", "ready1", "ready2")
    job.process.terminate()
    job.says(r"should_stop\(\) returns true")
    job.release("go")
    assert sorted(job.finish(143).splitlines()) == ["copied"] * 3 + ["saved at 16"] * 3


def test_a_warning_before_the_first_call_is_not_lost(ws):
    steps.script(ws, "ready()\nwait('go')\nprint(muster.should_stop())", imports=MUSTER)
    job = start(ws)
    job.process.send_signal(signal.SIGUSR1)
    job.says("no rank on this host has a handler for SIGUSR1")
    job.release("go")
    assert job.finish(128 + signal.SIGUSR1) == "True\n" * 2


def test_should_stop_agrees_among_ranks_that_race(ws):
    body = """
        calls = 1
        while not muster.should_stop():
            calls += 1
            if calls == 1000:
                ready()
        print(calls)
    """
    steps.script(ws, body, imports=MUSTER)
    job = start(ws, ranks=3)
    job.process.terminate()
    first, *others = job.finish(143).split()
    assert others == [first] * 2


def test_should_stop_asks_nobody(ws):
    body = """
        ready()
        wait("go")
        mark("answers", sum(muster.should_stop() for _ in range(1000)))
    """
    steps.script(ws, body, imports=MUSTER)
    job = start(ws, ranks=1)
    agent = steps.own_process(job.process, "muster-agent")
    agent.suspend()
    job.release("go")
    ws.wait_for("answers")
    agent.resume()
    job.finish()
    assert (ws.path / "answers").read_text() == "0"


def test_a_save_that_fails_is_no_preemption(ws):
    body = """
        while not muster.should_stop():
            ready()
            time.sleep(0.01)
        if RANK == 1:
            raise OSError(28, "No space left on device")
    """
    steps.script(ws, body, imports=MUSTER)
    job = start(ws, "--max-restarts", "1")
    job.process.terminate()
    job.finish(1)
    verdict = ws.why()
    assert (verdict["cause"]["kind"], verdict["cause"]["ranks"], verdict["attempts"]) == ("exception", [1], 1)
    assert "the checkpoint may be incomplete" in job.said


def test_a_rank_that_never_comes_to_its_next_call_is_ended(ws):
    steps.script(ws, "muster.should_stop()\nready()\nidle()", imports=MUSTER)
    job = start(ws, "--shutdown-timeout", "0.5")
    job.process.terminate()
    job.finish(143)
    assert "ranks have not stopped" in job.said
    assert "--shutdown-timeout" in ws.why()["cause"]["hint"]


CALLS = """
    import sys, muster
    muster.progress(1, loss=0.5, note="any value")
    print(muster.attempt(), muster.should_stop(), "torch" in sys.modules)
    sys.exit(muster.attempt() < int(sys.argv[1]))
"""


def test_the_three_functions_under_no_launcher(ws):
    ws.write("train.py", CALLS)
    result = ws.run(sys.executable, "train.py", "1")
    assert (result.returncode, result.stdout, result.stderr) == (0, "1 False False\n", "")


def test_the_three_functions_under_torchrun(ws):
    ws.write("train.py", CALLS)
    result = ws.run("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--max-restarts", "1", "train.py", "2")
    assert (result.returncode, result.stdout) == (0, "1 False False\n2 False False\n"), result.stderr


@pytest.mark.slow
def test_the_three_functions_under_deepspeed(ws):
    ws.write("train.py", CALLS)
    result = ws.run("deepspeed", "--num_gpus", "1", "--no_local_rank", "train.py", "1")
    assert (result.returncode, "\n1 False False\n" in result.stdout) == (0, True), result.stderr
