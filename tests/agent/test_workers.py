"""The processes that a rank starts: progress follows the training into them, and their faults are named."""

import os
import re

import pytest

from tests.support import steps
from tests.support.harness import Live

pytestmark = pytest.mark.integration

HAND_OVERS = {
    "exec": "os.execv(sys.executable, [sys.executable, *sys.argv])",
    "exec through a shell": "os.execvp('sh', ['sh', '-c', 'python train.py'])",
    "child": "sys.exit(subprocess.call([sys.executable, *sys.argv]))",
    "child with other variables": "sys.exit(subprocess.call(sys.orig_argv, env={'RANK': str(RANK), 'AGAIN': '1'}))",
    "os.system": "sys.exit(os.system('python train.py'))",
    "fork": "os.fork() and os._exit(os.wait()[1])",
}


@pytest.mark.parametrize("way", HAND_OVERS)
def test_progress_and_should_stop_follow_the_training(ws, way):
    body = f"""
        if "AGAIN" not in os.environ:
            os.environ["AGAIN"] = "1"
            muster.should_stop()
            {HAND_OVERS[way]}
        for step in range(1, 100_000):
            muster.progress(step)
            if muster.should_stop():
                break
            ready()
            time.sleep(0.01)
        print("saved at", step)
    """
    steps.script(ws, body, imports="import muster")
    job = Live(ws, "muster", "run", "-n", "2", "train.py")
    ws.wait_for("ready0", "ready1")
    assert "last reported step" in ws.muster("stacks").stdout
    job.process.terminate()
    first, second = job.finish(143).splitlines()
    assert first == second
    assert "Ranks 0, 1 stopped through should_stop()" in job.said


@pytest.mark.parametrize(
    "act",
    [
        "os.execvp('sh', ['sh', '-c', 'until [ -e go ]; do sleep 1; done'])",
        "subprocess.run([sys.executable, '-I', 'wait.py'])",
    ],
    ids=["another program", "an isolated Python"],
)
def test_what_cannot_be_seen_is_no_stall(ws, act):
    ws.write("wait.py", "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.2)\n")
    steps.script(ws, f"muster.progress(1)\n{act}", imports="import muster")
    job = Live(ws, "muster", "run", "--hang-timeout", "1", "train.py")
    job.says("which Muster cannot see into")
    job.release("go")
    job.finish()


def test_the_hook_changes_nothing_about_how_children_start_and_end(ws):
    script = """
        import multiprocessing, os, signal, subprocess, sys, time, muster
        class Outer(multiprocessing.Process):
            def run(self):
                inner = multiprocessing.get_context("spawn").Process(target=self.is_picklable)
                inner.start()
                inner.join()
                sys.exit(inner.exitcode)
            def is_picklable(self):
                pass
        class Tools:
            shell = os.system
        def listen(has_called):
            muster.should_stop()
            has_called.set()
            time.sleep(100)
        if __name__ == "__main__":
            with multiprocessing.Pool(1) as pool:
                print(pool.map(os.system, ["true"]), Tools().shell("true"), os.execve in os.supports_fd)
            os.putenv("NATIVE", "kept")
            subprocess.run([sys.executable, "-c", "import os; print(os.environ['NATIVE'])"])
            (outer := Outer()).start()
            outer.join()
            (child := multiprocessing.Process(target=listen, args=[has_called := multiprocessing.Event()])).start()
            has_called.wait()
            child.terminate()
            child.join(5)
            print(outer.exitcode, child.exitcode)
            code = "import muster, time; print(muster.should_stop(), flush=True); time.sleep(100)"
            child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True)
            child.stdout.readline()
            os.killpg(child.pid, signal.SIGTERM)
            print(child.wait(5))
    """
    ws.write("train.py", script)
    assert ws.muster("run", "train.py").stdout == "[0] 0 True\nkept\n0 -15\n-15\n"


def test_a_signal_that_a_parent_passes_on_asks_for_a_save_whatever_ended_workers_counted(ws):
    body = """
        if sys.argv[1:]:
            while not muster.should_stop():
                ready()
                time.sleep(0.01)
            sys.exit(mark("saved"))
        child = subprocess.Popen([sys.executable, "train.py", "child"])
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        wait("ready0")
        os.waitpid(os.fork() or os._exit(any(muster.should_stop() for _ in range(50_000))), 0)
        signal.raise_signal(signal.SIGTERM)
        child.wait()
    """
    steps.script(ws, body, imports="import muster")
    ws.muster("run", "--shutdown-timeout", "10", "train.py", code=143)
    assert (ws.path / "saved").exists()


@pytest.mark.parametrize("act", ["sys.exit('no such config')", "subprocess.run(['false'], check=True)"])
def test_a_command_that_was_allowed_to_fail_is_not_the_cause(ws, act):
    steps.script(ws, f"subprocess.run([sys.executable, '-c', 'import apex'], capture_output=True)\n{act}")
    ws.muster("run", "train.py", code=1)
    cause = ws.why()["cause"]
    assert "apex" not in f"{cause['summary']} {cause['hint']}"


WORK = """
    import concurrent.futures, ctypes, multiprocessing, os, subprocess, sys, time
    def crash():
        ctypes.string_at(0)
    def be_killed():
        os.kill(os.getpid(), 9)
    def read_shard():
        time.sleep(1000)
    if __name__ == "__main__" and os.environ["RANK"] == "1":
        {}
"""


@pytest.mark.parametrize(
    ("act", "said"),
    [
        ("multiprocessing.Pool(1).apply(be_killed)", r"its worker python \(pid \d+\) was killed by SIGKILL"),
        ("multiprocessing.get_context('spawn').Pool(2).apply(read_shard)", r"\) sleeps in train.py:7 in read_shard"),
        ("os.fork() and os.wait() or read_shard()", r"\) sleeps in train.py:7 in read_shard"),
        ("subprocess.run(['sleep', '1000'])", r"inside subprocess.py:\d+ in \w+\n.*worker sleep \(pid \d+\) sleeps"),
        (
            "concurrent.futures.ProcessPoolExecutor(1).submit(crash).result()",
            r"crashed with SIGSEGV\n(.*\n)+ +train.py:3 in crash",
        ),
        ("subprocess.run([sys.executable, '-c', '1 / 0'], check=True, stderr=-3)", "ZeroDivisionError"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_named(ws, act, said):
    ws.write("train.py", WORK.format(act))
    result = ws.muster("run", "-n", "2", "--hang-timeout", "2", "train.py", code=1)
    verdict = result.stderr.partition("job failed")[2]
    assert re.search(said, verdict), result.stderr
    assert ws.why()["cause"]["ranks"] == [1]
    assert "only slow" not in verdict or "sleeps" in said


def test_a_worker_that_the_kernel_kills_for_memory_is_out_of_memory(ws, limited):
    act = "concurrent.futures.ProcessPoolExecutor(1).submit(eval, '[bytearray(b\"x\") * 2**33]').result()"
    ws.write("train.py", WORK.format(act))
    result = ws.run(*limited, "muster", "run", "-n", "2", "train.py")
    assert ws.why()["cause"]["kind"] == "out-of-memory", result.stderr
    assert re.search(r"lost its worker python3? \(pid \d+\) to the kernel", result.stderr)


def test_a_loader_workers_crash_is_shown_at_its_own_line(ws):
    script = """
        import ctypes, torch
        class Samples(list):
            def __getitem__(self, index):
                return ctypes.string_at(0)
        list(torch.utils.data.DataLoader(Samples([0]), num_workers=1))
    """
    ws.write("train.py", script)
    result = ws.muster("run", "train.py", code=1)
    assert ws.why()["cause"]["where"] == "train.py:4", result.stderr
    assert re.search(r"lost its DataLoader worker \(pid \d+\), which crashed with SIGSEGV", result.stderr)


def test_musters_signal_never_reaches_a_scripts_handler_and_progress_never_raises(ws):
    script = """
        import ctypes, os, signal, muster
        class Tensor:
            def __int__(self):
                raise RuntimeError("it has two elements")
        muster.progress(Tensor(), loss=Tensor())
        signal.signal(61, lambda *_: os._exit(9))
        ctypes.PyDLL(None).read(os.open("disk", os.O_RDWR), ctypes.create_string_buffer(1), 1)
    """
    ws.write("train.py", script)
    os.mkfifo(ws.path / "disk")
    job = Live(ws, "muster", "run", "--hang-warn", "1", "train.py")
    job.says("does not answer")
    job.release("disk")
    job.finish()
