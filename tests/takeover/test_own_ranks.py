"""Ranks that a script, mpirun or srun starts: Muster knows each once it joins a process group."""

import json
import shutil

import pytest

from tests.support.harness import Live, wait_until
from tests.support.own_ranks import TASKS, write, write_stand_in

pytestmark = pytest.mark.integration


@pytest.fixture
def light(ws):
    write_stand_in(ws)


def blamed(ws):
    cause = ws.why()["cause"]
    return cause["kind"], cause["ranks"], cause["where"]


@pytest.mark.parametrize("command", ["python", "run"])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_rank_that_raised_is_blamed(ws, light, command, method):
    body = f"""
        def work(rank):
            join(rank)
            wait("joined0")
            if rank == 1:
                raise ValueError("bad batch")  # here
            time.sleep(600)

        if __name__ == "__main__":
            sys.exit(start(work, "{method}") and 7)
    """
    where = write(ws, body)
    stderr = ws.muster(command, "train.py", code=7).stderr
    assert blamed(ws) == ("exception", [1], where)
    assert "Rank 0 was stopped." in stderr
    assert "own_ranks" not in stderr
    assert json.loads(ws.muster("ps", "--json").stdout)[0]["ranks"] == 2
    assert "bad batch" in ws.muster("logs", "--rank", "1").stdout


@pytest.mark.parametrize(
    ("fault", "kind", "summary"),
    [
        ("import ctypes; ctypes.string_at(0)", "signal", "crashed with SIGSEGV"),
        ("sys.exit(3)", "exit", "exited with code 3"),
    ],
)
def test_a_rank_that_ends_without_an_exception_is_blamed(ws, light, fault, kind, summary):
    body = f"""
        def work(rank):
            join(rank)
            wait("joined0", "joined1")
            if rank == 1:
                {fault}  # here
            time.sleep(600)

        sys.exit(start(work))
    """
    where = write(ws, body)
    ws.muster("python", "train.py", code=1)
    assert blamed(ws) == (kind, [1], where if kind == "signal" else None)
    assert ws.why()["cause"]["summary"] == summary


def test_a_rank_that_was_ended_for_anothers_failure_before_joining_is_not_blamed(ws, light):
    body = """
        def work(rank):
            if rank == 1:
                wait("joined0")
                raise KeyError("early")  # here
            join(rank)
            time.sleep(600)

        sys.exit(start(work))
    """
    where = write(ws, body)
    ws.muster("python", "train.py", code=1)
    assert blamed(ws) == ("exception", [], where)


@pytest.mark.parametrize("command", ["python", "run"])
def test_a_script_may_be_rank_0_of_the_ranks_that_it_starts(ws, light, command):
    body = """
        if sys.argv[1:]:
            join(1)
            wait("joined0")
            raise ValueError("bad batch")  # here
        child = subprocess.Popen([sys.executable, __file__, "child"])
        join(0)
        child.wait()
        raise RuntimeError("[pair.cc:534] Connection closed by peer [127.0.0.1]:4242")
    """
    where = write(ws, body)
    assert "Rank 0 then lost its connection" in ws.muster(command, "train.py", code=1).stderr
    assert blamed(ws) == ("exception", [1], where)


def test_groups_follow_one_another_and_a_handled_failure_is_none(ws, light):
    body = """
        def fails(rank):
            join(rank)
            raise ValueError("handled")

        def twice(rank):
            join(rank)
            join(1 - rank)

        assert start(fails) == 1
        assert start(twice) == 0
        if sys.argv[1:]:
            raise KeyError("the script's own")  # here
    """
    where = write(ws, body)
    assert ws.muster("python", "train.py").stderr.count("muster: ") == 2
    ws.muster("python", "train.py", "then fail", code=1)
    assert blamed(ws) == ("exception", [], where)


def test_own_ranks_give_stacks_report_a_stall_and_save(ws, light):
    body = """
        import muster

        def work(rank):
            join(rank)
            helper = multiprocessing.Process(target=time.sleep, args=(600,), daemon=True)
            helper.start()
            muster.progress(7 + rank)
            muster.should_stop()
            wait("go")
            while not muster.should_stop():
                muster.progress(9)
                time.sleep(0.02)
            print("saved", flush=True)
            wait("go")

        sys.exit(start(work))
    """
    write(ws, body)
    job = Live(ws, "muster", "exec", "--hang-warn", "1", "python", "train.py")
    job.says(r"no progress for 1s: ranks 0, 1 on \S+ sleep in train.py:\d+ in wait")
    stacks = json.loads(ws.muster("stacks", "--json").stdout)
    assert [(each["step"], each["frames"][-1]["function"]) for each in stacks] == [(7, "wait"), (8, "wait")]
    assert ws.why()["cause"]["kind"] == "hang"
    job.release("go")
    job.says("moving again")
    ws.muster("stop")
    assert job.finish(143).count("saved") == 2


def test_a_command_with_no_ranks_is_never_called_stalled(ws):
    assert ws.muster("exec", "--hang-warn", "0.2", "--hang-timeout", "0.3", "sleep", "1.5").stderr.count("\n") == 2


SPAWN = """
    import torch

    def work(rank):
        join(rank)
        for batch in torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork"):
            dist.all_reduce(batch)
        if rank == 1:
            FAULT  # here
        dist.barrier()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_torchs_spawn_with_its_own_port_under_muster_run(ws):
    where = write(ws, SPAWN.replace("FAULT", "raise ValueError('bad batch')"))
    verdict = ws.muster("run", "train.py", code=1).stderr.partition("job failed")[2]
    assert blamed(ws) == ("exception", [1], where)
    assert "ProcessRaisedException" not in verdict


def test_a_hang_names_the_rank_that_the_others_wait_for(ws):
    where = write(ws, SPAWN.replace("FAULT", "time.sleep(600)"))
    ws.muster("exec", "--hang-timeout", "4", "python", "train.py", code=1)
    assert blamed(ws) == ("hang", [1], where)


MPIRUN = "mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-np", "2"


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_the_tasks_of_mpirun_are_ranks(ws, light):
    where = write(ws, TASKS)
    ws.muster(*MPIRUN, "python", "train.py", code=1)
    assert blamed(ws) == ("exception", [1], where)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_each_task_of_mpirun_may_have_its_own_muster(ws, light):
    write(ws, TASKS)
    result = ws.run(*MPIRUN, "muster", "python", "train.py")
    assert (result.returncode, result.stderr.count("muster: run ")) == (1, 1)
    assert "rank 1 on" in result.stderr
    wait_until(lambda: not ws.processes())
