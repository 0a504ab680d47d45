"""A save is never cut short before its grace has run out, whatever else happens meanwhile."""

import contextlib
import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.support import steps
from tests.support.harness import Live, Workspace, wait_until
from tests.support.hosts import Rig

pytestmark = pytest.mark.integration

# Once told to, each rank writes until the file `disk` appears. It prints as it goes, which needs a reader.
ON_REQUEST = """
    if muster.attempt() > 1:
        sys.exit(not os.path.exists("saved0"))
    while not muster.should_stop():
        ready()
        muster.progress(1)
        time.sleep(0.01)
    mark(f"saving{RANK}")
    while not os.path.exists("disk"):
        print("writing", flush=True)
        time.sleep(0.02)
    mark(f"saved{RANK}")
"""
LONGER_THAN_A_FAILURES_GRACE = 7.5  # the hook's own last resort comes 2 s after that


def start(ws, body, *flags, ranks=2, before=()):
    steps.script(ws, body, imports="import muster")
    job = Live(ws, *before, "muster", "run", "-n", str(ranks), *flags, "train.py", stdout=subprocess.DEVNULL)
    ws.wait_for("ready0", "ready1")
    return job


def assert_saves_though_rank_1_fails(ws, body):
    job = start(ws, body, *steps.ENDLESS)
    job.release("go")
    job.says("for rank 0 to finish saving")
    job.release("disk")
    job.finish(3)
    assert (ws.path / "saved").exists()


def outlasts(ws, *names, seconds):
    processes = [psutil.Process(steps.pid_in(ws, name)) for name in names]
    return not psutil.wait_procs(processes, timeout=seconds)[0]


def events_of(ws, name):
    return "".join(path.read_text() for path in ws.home.glob(f"runs/*-{name}/events.jsonl"))


# Ranks that a script starts itself. They join without torch, whose import would take seconds.
OWN_RANKS = """
    import os, runpy, sys
    from _muster_rank.takeover import own_ranks
    for rank in range(2):
        if not os.fork():
            os.environ["RANK"] = str(rank)
            own_ranks._register_with_agent(rank, 2, "test")
            sys.exit(runpy.run_path("train.py") and 0)
    os.wait(), os.wait()
"""
LAUNCH = "muster", "exec", "sh", "-c", "muster run -n 2 train.py; true"


def test_a_save_on_request_outlives_any_of_musters_own_processes(tmp_path):
    """The jobs run side by side, since each has to be watched for longer than the grace after a failure."""
    run, term = ("muster", "run", "-n", "2", "train.py"), signal.SIGTERM
    cases = [(run, term, [name]) for name in ("screen", "muster-coord", "muster-keeper", "muster-agent")]
    cases += [(LAUNCH, term, ["muster-agent"]), (LAUNCH, signal.SIGUSR1, ["muster-coord"])]
    cases += [(("muster", "exec", "python", "own.py"), term, ["muster-agent"])]
    cases += [(run, term, ["muster-keeper", "muster-agent"])]
    spaces, jobs = [], []
    try:
        for index, (command, _, names) in enumerate(cases):
            (tmp_path / str(index)).mkdir()
            spaces.append(ws := Workspace(tmp_path / str(index)))
            body = ON_REQUEST.replace('print("writing", flush=True)', "pass" if len(names) > 1 else "print()")
            steps.script(ws, body, imports="import muster")
            ws.write("own.py", OWN_RANKS)
            jobs.append(Live(ws, *command, stdout=subprocess.DEVNULL))
        for ws, job, (command, number, names) in zip(spaces, jobs, cases, strict=True):
            ws.wait_for("ready0", "ready1")
            if command == LAUNCH:  # the outer job has to have heard that the inner one calls should_stop
                wait_until(lambda ws=ws: re.search(r'"listens": ?true', events_of(ws, "sh")))
            job.process.send_signal(number)
            ws.wait_for("saving0", "saving1")
            family = psutil.Process(job.process.pid).children(recursive=True)
            outermost = {"screen": job.process} | {each.name(): each for each in reversed(family)}
            for name in names:
                outermost[name].kill()
        assert outlasts(spaces[-1], "ready0", "ready1", seconds=LONGER_THAN_A_FAILURES_GRACE)
        for ws, job, case in zip(spaces, jobs, cases, strict=True):
            job.release("disk")
            wait_until(lambda ws=ws: not ws.processes())
            assert [(ws.path / f"saved{rank}").exists() for rank in (0, 1)] == [True, True], case
            assert "shutdown-timeout" not in (ws.why()["cause"]["hint"] or "")
    finally:
        for ws in spaces:
            ws.close()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT])
def test_a_first_signal_to_stop_lets_a_save_on_request_finish(ws, number):
    job = start(ws, ON_REQUEST)
    job.process.send_signal(signal.SIGUSR1)
    ws.wait_for("saving0", "saving1")
    job.process.send_signal(number)
    job.says("stopping once ranks have saved")
    job.release("disk")
    job.finish(128 + number)
    assert all((ws.path / f"saved{rank}").exists() for rank in (0, 1))


def test_killing_the_command_asks_for_a_save(ws):
    job = start(ws, ON_REQUEST)
    job.release("disk")
    job.process.kill()
    ws.wait_for("saved0", "saved1")
    wait_until(lambda: not ws.processes())
    assert "Ranks 0, 1 stopped through should_stop()" in ws.muster("why").stdout


@pytest.mark.root
def test_a_restart_waits_for_the_save_though_a_host_is_lost_meanwhile(ws):
    with Rig(3) as rig:
        flags = "--hosts", "n1,n2,n3", "--spares", "1", "--hang-timeout", "2"
        job = start(ws, ON_REQUEST, *flags, ranks=1, before=rig.on("n1"))
        (agent,) = rig.named("n2", "muster-agent")
        (saver,) = rig.named("n1", "muster-agent")
        ranks = [child for child in saver.children() if child.pid == os.getsid(child.pid)]
        agent.terminate()
        ws.wait_for("saving0", "saving1")
        for process in (agent.parent(), agent, *agent.children()):
            with contextlib.suppress(psutil.NoSuchProcess):  # the others may have ended it already
                process.kill()
        assert not psutil.wait_procs(ranks, timeout=LONGER_THAN_A_FAILURES_GRACE)[0]
        job.release("disk")
        job.finish()
        assert ws.why()["attempts"] == 2


@pytest.mark.parametrize("listens", [False, True], ids=["no handler", "should_stop"])
def test_a_periodic_save_has_the_grace_when_another_rank_fails(ws, listens):
    body = f"""
        def save_checkpoint():
            ready()
            wait("disk")
            mark("saved")
        if RANK == 1:
            ready()
            wait("go")
            sys.exit(3)
        {listens} and muster.should_stop()
        save_checkpoint()
        while not ({listens} and muster.should_stop()):
            time.sleep(0.01)
    """
    assert_saves_though_rank_1_fails(ws, body)


def test_a_save_in_a_worker_has_the_grace_too(ws):
    body = """
        def save_checkpoint():
            ready()
            wait("disk")
            mark("saved")
        if RANK == 1:
            ready()
            wait("go")
            sys.exit(3)
        os.fork() or save_checkpoint()
        idle()
    """
    assert_saves_though_rank_1_fails(ws, body)


def test_a_save_that_can_never_finish_is_not_waited_for(ws):
    body = """
        dist.init_process_group("gloo")
        while not muster.should_stop():
            ready()
            time.sleep(0.01)
        if RANK == 1:
            os.fork() or idle()  # the child keeps the connection open, as a host that has vanished does
            os._exit(3)
        dist.barrier()
    """
    steps.script(ws, body, imports="import muster, torch.distributed as dist")
    job = Live(ws, "muster", "run", "-n", "2", "train.py")
    ws.wait_for("ready0", "ready1")
    job.process.terminate()
    job.finish(143)


def test_a_signal_during_the_clean_up_after_a_failure_is_in_the_verdict(ws):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (mark("stopping"), wait("disk"), sys.exit()))
        ready()
        wait("go") if RANK else idle()
        os._exit(3)
    """
    for restarts, code, status in (("1", 143, "stopped"), ("0", 3, "failed")):
        job = start(ws, body, "--max-restarts", restarts, *steps.ENDLESS)
        job.release("go")
        ws.wait_for("stopping")
        job.process.send_signal(signal.SIGTERM)
        wait_until(
            lambda: (
                b'"Interrupted"'
                in max(ws.home.glob("runs/*/events.jsonl"), key=lambda f: f.stat().st_mtime).read_bytes()
            )
        )
        job.release("disk")
        job.finish(code)
        assert ws.why()["status"] == status
        assert re.search("SIGTERM", job.said)
        assert "exited with code 3" in job.said
        for name in ("ready0", "ready1", "go", "stopping", "disk"):
            (ws.path / name).unlink()


def test_a_paused_agent_is_continued_and_is_no_stall_of_the_ranks(ws):
    body = """
        ready()
        while not os.path.exists("go"):
            print("x" * 20_000, flush=True)
            muster.progress(1)
            time.sleep(0.01)
    """
    job = start(ws, body, "--hang-timeout", "1.5", "--host-timeout", "10")
    steps.own_process(job.process, "muster-agent").suspend()
    job.says("Muster's agent was paused")
    job.release("go")
    job.finish()


@pytest.mark.parametrize("flags", [(), ("--cold",)], ids=["warm", "cold"])
def test_a_rank_that_has_saved_survives_a_sigterm_while_python_exits(ws, flags):
    """Slurm signals every process of a job, and some of them later than others."""
    body = """
        class Unloading:
            def __del__(self, kill=os.kill, pid=os.getpid()):
                kill(pid, 15)
        sys.modules["large"] = Unloading()
        while not muster.should_stop():
            ready()
            time.sleep(0.01)
    """
    job = start(ws, body, *flags)
    job.process.terminate()
    job.finish(143)
    assert "Ranks 0, 1 stopped through should_stop()" in job.said
