"""`breakpoint()` and `muster debug`, for jobs on this machine."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.harness import Live, wait_until
from tests.support.steps import ENDLESS, script

PAUSES = """
    answer = 6 + RANK
    if RANK == 1:
        breakpoint()
        print("answer is", answer)
        mark("done")
    wait("done")
"""


def start(ws, body, *flags, imports="", **options):
    """Starts two ranks with no stdin, as under --detach."""
    script(ws, body, imports=imports)
    return Live(ws, "muster", "run", "-n", "2", *flags, "train.py", **options)


def debug(ws, typed, *args, code=0):
    return ws.muster("debug", *args, input=typed, code=code, timeout=60)


def read_until(fd, text):
    seen = ""
    while text not in seen:
        more = os.read(fd, 4096)
        assert more, seen
        seen += more.decode()
    return seen


@pytest.mark.integration
@pytest.mark.parametrize("flags", [(), ("--cold",)], ids=["warm", "cold"])
def test_a_rank_stays_paused_between_clients(ws, flags):
    job = start(ws, PAUSES, *flags)
    job.says(r"rank 1 on \S+ is paused at train.py:\d+; `muster debug \S+-train --rank 1` gives its prompt")
    first = debug(ws, "p answer * 6\ninteract\nanswer = 'é'\n", *job.said.split("`")[1].split()[2:])
    assert "(Pdb) 42\n" in first.stdout and "rank 1 stays paused" in first.stderr
    assert "has no `interact`" in first.stdout
    assert json.loads(ws.muster("ps", "--json").stdout)[0]["state"] == "paused"
    assert json.loads(ws.muster("top", "--json").stdout)["ranks"][1]["state"] == "paused"
    assert json.loads(ws.muster("stacks", "--json").stdout)[1]["frames"][-1]["file"].endswith("train.py")
    if not flags:
        assert "paused: rank 1" in debug(ws, "", "--rank", "0", code=1).stderr
    second = debug(ws, "p 'x' * 2**21\nnext\ncontinue\n")
    assert "train.py(" in second.stdout.partition("(Pdb)")[0] and '-> mark("done")' in second.stdout
    assert "shows only 1,048,576 characters" in second.stdout
    assert job.finish() == "answer is é\n"
    assert job.said.count("is paused") == 1
    assert "is not running" in debug(ws, "", code=1).stderr


@pytest.mark.integration
def test_a_pause_is_no_stall_but_a_hang_after_it_is(ws):
    body = "muster.progress(1)\nif RANK: breakpoint()\nidle()"
    job = start(ws, body, "--hang-warn", "0.5", "--hang-timeout", "1", imports="import muster")
    job.says("is paused")
    time.sleep(2.5)  # Nothing is to happen.
    assert "no progress" not in job.said
    ws.muster("debug", "--continue")
    job.finish(1)
    assert ws.why()["cause"]["kind"] == "hang"


@pytest.mark.integration
def test_in_the_foreground_pdb_keeps_stdin_and_no_stall_is_reported(ws):
    job = start(ws, PAUSES, "--hang-warn", "0.5", "--hang-timeout", "1", stdin=subprocess.PIPE)
    wait_until(lambda: "has its own input" in debug(ws, "", code=None).stderr)
    time.sleep(2)  # Nothing is to happen.
    stdout, _ = job.process.communicate("p answer\nc\n", timeout=60)
    assert "(Pdb) 7\n" in stdout and job.process.returncode == 0
    assert "no progress" not in job.said and "muster debug" not in job.said


def test_a_terminal_follows_the_rank_and_the_newest_client_takes_over(ws):
    job = start(ws, "for step in range(3):\n    if RANK: breakpoint()\n    str(step)")
    job.says("is paused")
    ours, theirs = pty.openpty()
    client = ws.start("muster", "debug", stdin=theirs, stdout=theirs, stderr=theirs)
    read_until(ours, "(Pdb) ")
    os.write(ours, b"c\n")
    read_until(ours, "(Pdb) ")
    os.write(ours, b"p step + 40\n")
    read_until(ours, "41\r\n(Pdb) ")
    os.write(ours, b"\x04")  # Ctrl-D. readline misses a SIGINT that comes just as it has printed the prompt.
    read_until(ours, "stays paused")
    assert client.wait(60) == 0
    older = ws.start("muster", "debug", stdin=subprocess.PIPE)
    read_until(older.stdout.fileno(), "(Pdb) ")
    assert "(Pdb) 2\n" in debug(ws, "c\np step\nquit\n").stdout
    assert older.wait(60) == 1 and "has taken over rank 1" in older.stderr.read()
    job.finish(1)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    "setup", ["", "muster.should_stop()", "signal.signal(signal.SIGTERM, lambda *_: None) if RANK else None"]
)
def test_stop_ends_a_paused_job_at_once(ws, setup):
    body = f"{setup}\ndef save(): breakpoint()\nif RANK: save()\nwhile True: {setup if 'stop' in setup else 'idle()'}"
    job = start(ws, body, *ENDLESS, imports="import muster")
    job.says("is paused")
    client = ws.start("muster", "debug", stdin=subprocess.PIPE)
    read_until(client.stdout.fileno(), "(Pdb) ")
    assert json.loads(ws.muster("stop", "--json", timeout=60).stdout)["status"] == "stopped"
    job.finish(143)
    assert client.wait(60) == 0 and "the job has ended" in client.stderr.read()


def test_ctrl_c_ends_a_job_that_has_continued_from_one_breakpoint_to_another(ws):
    job = start(ws, "if RANK: breakpoint(); ready(); breakpoint()\nidle()", *ENDLESS)
    job.says("is paused")
    debug(ws, "c\n")
    ws.wait_for("ready1")
    job.process.send_signal(signal.SIGINT)
    job.finish(130)


def test_a_restarted_rank_and_all_ranks_at_once(ws):
    body = "if muster.attempt() == 1: raise OSError('flaky')\nready(); wait('ready0', 'ready1')\npdb.set_trace()\npass"
    job = start(ws, body, "--max-restarts", "1", imports="import muster, pdb")
    job.says("paused at")
    assert "(Pdb) (2, 1)\n" in debug(ws, "p muster.attempt(), RANK\n", "--rank", "1").stdout
    assert "told ranks 0, 1 to continue" in ws.muster("debug", "--continue").stderr
    job.finish()


def test_post_mortem_and_workers_take_turns(ws):
    body = """
        def work(number):
            try:
                1 / 0
            except ZeroDivisionError:
                pdb.post_mortem()
        if RANK:
            workers = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in (10, 20)]
            [worker.start() for worker in workers]
            [worker.join() for worker in workers]
    """
    # A worker has no stdin even in the foreground.
    job = start(ws, body, imports="import multiprocessing, pdb", stdin=subprocess.PIPE)
    job.says("rank 1 .* is paused")
    shown = debug(ws, "p number\nc\np number\nc\n").stdout
    assert "(Pdb) 10\n" in shown and "(Pdb) 20\n" in shown
    job.finish()


@pytest.mark.parametrize(("setting", "printed"), [("0", ""), ("mine.hook", "mine\n")])
def test_pythonbreakpoint_is_respected(ws, setting, printed):
    ws.write("mine.py", "def hook(): print('mine')")
    assert start(ws, PAUSES, env={"PYTHONBREAKPOINT": setting}).finish() == f"{printed}answer is 7\n"


@pytest.mark.parametrize("command", [["run", "task.yaml"], ["./train.sh"]], ids=["task", "command"])
def test_a_job_that_a_task_or_a_command_launched(ws, command):
    script(ws, PAUSES)
    ws.write("task.yaml", "run: torchrun --nproc-per-node 2 train.py")
    ws.write("train.sh", "#!/bin/sh\ntorchrun --nproc-per-node 2 train.py", executable=True)
    job = Live(ws, "muster", *command)
    job.says("is paused at")
    assert "(Pdb) 7\n" in debug(ws, "p answer\nc\n", *job.said.rsplit("`", 2)[1].split()[2:]).stdout
    assert job.finish() == "answer is 7\n"


def test_a_function_of_muster_run(ws):
    text = "import muster\ndef train(x):\n    breakpoint()\n    return x\nprint(muster.run(train, [1]))"
    job = Live(ws, sys.executable, ws.write("caller.py", text), stdin=subprocess.PIPE)
    job.says("is paused at caller.py")
    assert "return x" in debug(ws, "list\nx = 5\nc\n").stdout
    assert job.finish() == "[5]\n"


@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_other_pythons(ws, version):
    python = next(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), None)
    job = start(ws, PAUSES, "--python", python or pytest.skip("needs other Pythons"))
    job.says("is paused")
    assert "(Pdb) 7\n" in debug(ws, "p answer\nwhere\ndebug str(1)\nc\nanswer = 1\nnext\nc\n").stdout
    assert job.finish() == "answer is 1\n"


@pytest.mark.root
def test_another_user_gets_no_prompt(ws):
    job = start(ws, PAUSES)
    job.says("is paused")
    endpoint = json.loads(next(ws.home.glob("runs/*/events.jsonl")).read_text().splitlines()[0])["endpoint"]
    other = f"""
        import contextlib, os, socket
        from muster.protocol.channel import frame
        from muster.protocol.debugger import DebuggerInput
        requests = frame(DebuggerInput(1, "attach")) + frame(DebuggerInput(1, "line", "answer = 0"))
        os.setuid(65534)
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(ConnectionError):
            connection.connect("\\0{endpoint}")
            connection.sendall(requests)
            assert not connection.recv(100)
    """
    assert ws.run(sys.executable, ws.write("other.py", other)).returncode == 0
    ws.muster("debug", "--continue")
    assert job.finish() == "answer is 7\n"


@pytest.mark.slow
def test_torchs_own_breakpoint_and_its_timeout(ws):
    body = """
        dist.init_process_group("gloo")
        secret = 40 + RANK
        dist.breakpoint(1, timeout_s=None)
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
        if RANK: breakpoint()
        dist.all_reduce(torch.ones(1))
    """
    job = start(ws, body, "--hang-timeout", "30", imports="import datetime, torch, torch.distributed as dist")
    job.says(r"warm start: imported torch[^;]*\n.*rank 1 on \S+ is paused at train.py:6")
    assert "(Pdb) 41\n" in debug(ws, "up\np secret\nc\n").stdout
    job.finish(1)
    assert "rank 1 was paused at train.py:9" in job.said


@pytest.mark.slow
def test_ranks_that_the_script_spawned(ws):
    text = """
        import torch.distributed as dist, torch.multiprocessing as mp

        def train(rank):
            dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)
            if rank:
                breakpoint()
            dist.barrier()
            dist.destroy_process_group()

        mp.start_processes(train, nprocs=2, start_method="fork")
    """
    job = Live(ws, "muster", "python", ws.write("spawns.py", text))
    job.says("rank 1 .* is paused at spawns.py")
    assert "(Pdb) 1\n" in debug(ws, "p rank\nc\n").stdout
    job.finish()
