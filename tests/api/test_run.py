"""`muster.run`, called from these very tests and from scripts."""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import muster
from muster.rank.function import pickling
from tests.support.harness import wait_until

SLEEPS = """
    import os, signal, sys, threading, time, muster

    def train():
        if "stubborn" in os.environ:
            signal.signal(signal.SIGINT, lambda *_: open("ignored", "w").close())
        open(f"ready{os.environ['RANK']}", "w").close()
        time.sleep(1000)
"""


@pytest.fixture
def here(ws, monkeypatch):
    """Makes this process the caller, in the workspace, which then checks that no process is left."""
    monkeypatch.chdir(ws.path)
    for name in ("MUSTER_HOME", "PYTHON_TEST_MARK"):
        monkeypatch.setenv(name, ws.env[name])
    return ws


def rank():
    return int(os.environ["RANK"])


def python(ws, text, *, code=0, **options):
    result = ws.run(sys.executable, ws.write("caller.py", text), **options)
    assert result.returncode == code, result.stderr
    return result


@dataclasses.dataclass
class Config:
    lr: float

    def scaled(self):
        return Config(self.lr * (rank() + 1))


class BadBatch(Exception):
    def __init__(self, index, *, shard):
        super().__init__(f"batch {index} of {shard}")
        self.index = index


def test_results_come_in_rank_order_and_output_is_captured(here, capsys):
    offset, method = 10, Config.scaled

    def train(config, *, label):
        print(f"{label} é {rank()}")
        print("warned", file=sys.stderr)
        return offset + rank(), config.scaled()

    results = muster.run(train, (Config(1.0),), {"label": "rank"}, n=3, name="named")
    assert results == [(10 + each, Config(each + 1.0)) for each in range(3)]
    assert Config.scaled is method
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["rank é 0", "rank é 1", "rank é 2"]
    assert "train on 3 ranks" in err and err.count("warned") == 3 and "job succeeded" in err
    assert "rank é 2" in here.muster("logs", "named").stdout


def test_ranks_have_the_callers_arguments_and_no_command_line_or_record_does(here, monkeypatch):
    monkeypatch.setattr(sys, "argv", argv := ["sweep.py", "--word", "sesame"])
    here.write("parses.py", "import sys; SEEN = list(sys.argv)\ndef seen(): return SEEN")
    monkeypatch.syspath_prepend(here.path)
    seen = importlib.import_module("parses").seen

    def train():
        processes = [psutil.Process(), *psutil.Process().parents()[:3]]
        return sys.argv, seen(), any(argv[-1] in " ".join(each.cmdline()) for each in processes)

    assert muster.run(train, n=2, no_record=True) == [(argv, argv, False)] * 2
    assert not any(b"sesame" in path.read_bytes() for path in here.home.rglob("*") if path.is_file())


def test_the_caller_is_left_alone_and_never_forked(here):
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))

    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return handlers, mask, sys.stdout, sys.stderr, dict(os.environ), sorted(os.listdir("/proc/self/fd"))

    with subprocess.Popen(["sh", "-c", "exit 7"]) as child:
        before, children = state(), set(psutil.Process().children())
        assert muster.run(functools.partial(pow, 2), [5]) == [32]
        assert state() == before and set(psutil.Process().children()) == children
        assert child.wait() == 7
    assert not forks


def test_a_failure_has_the_verdict_and_the_culprits_exception(here, capsys):
    def train():
        if rank() == 1:
            raise BadBatch(7, shard="web")
        time.sleep(1000)

    with pytest.raises(muster.JobFailed, match=r"rank 1 on \S+ raised BadBatch") as caught:
        muster.run(train, n=2)
    failure, cause = caught.value, caught.value.__cause__
    assert failure.verdict == here.why() == pickle.loads(pickle.dumps(failure)).verdict
    assert failure.verdict["cause"]["where"].startswith(f"{__file__}:")
    assert 'raise BadBatch(7, shard="web")' in str(failure)
    assert (type(cause), str(cause), cause.index) == (BadBatch, "batch 7 of web", 7)
    assert "job failed" not in capsys.readouterr().err


class Unloadable:
    def __reduce__(self):
        return int, ("only the rank could load this",)


@pytest.mark.parametrize("is_lock", [True, False])
def test_an_exception_that_cannot_travel_is_described(here, is_lock):
    def train():
        error = ValueError("bad batch")
        error.held = threading.Lock() if is_lock else Unloadable()
        raise error

    with pytest.raises(muster.JobFailed) as caught:
        muster.run(train)
    assert repr(caught.value.__cause__) == "RuntimeError('ValueError: bad batch')"


def test_a_rank_that_dies_or_exits(here):
    with pytest.raises(muster.JobFailed) as caught:
        muster.run(lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert (caught.value.verdict["exit_code"], caught.value.__cause__) == (137, None)
    assert muster.run(lambda: [sys.exit, os._exit, str][rank()](0), n=3) == [None, None, "0"]


def test_only_the_last_attempts_results_count(here):
    def train():
        if muster.attempt() == 1 and rank() == 1:
            while not os.path.exists("returned"):
                time.sleep(0.01)
            raise OSError("flaky")
        Path("returned").touch()
        return muster.attempt()

    assert muster.run(train, n=2, max_restarts=1) == [2, 2]


def test_two_calls_at_once_from_threads(here):
    def meet(own, other):
        Path(own).touch()
        while not os.path.exists(other):
            time.sleep(0.01)
        return own

    with concurrent.futures.ThreadPoolExecutor() as pool:
        calls = [pool.submit(muster.run, meet, tuple(names), n=2) for names in ("ab", "ba")]
        assert [call.result() for call in calls] == [["a", "a"], ["b", "b"]]


def test_large_values_travel_whole_and_stay_out_of_the_run(here):
    data = os.urandom(40 << 20)  # This is more than one frame, and more than the coordinator queues.
    assert muster.run(lambda given: given[rank() :], (data,), n=2) == [data, data[1:]]
    assert sum(path.stat().st_size for path in here.home.rglob("*")) < 1 << 20


def test_what_cannot_be_sent_or_brought_back(here, monkeypatch):
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match=r"cannot send lambda .*_thread\.lock.*inside the function"):
        muster.run(lambda: lock)
    with monkeypatch.context() as patch, pytest.raises(pickle.PicklingError, match="larger than the limit"):
        patch.setattr(pickling, "MAX_BYTES", 1 << 20)
        muster.run(len, (bytes(2 << 20),))
    assert not here.home.exists()
    with pytest.raises(pickle.PicklingError, match=r"succeeded, but what rank 0 returned cannot be pickled.*lock"):
        muster.run(lambda: threading.Lock(), max_restarts=2)
    assert here.why()["attempts"] == 1
    with pytest.raises(pickle.UnpicklingError, match="only the rank could load this"):
        muster.run(Unloadable)


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"max_restart": 1}, TypeError, "unexpected keyword argument 'max_restart'; did you mean 'max_restarts'"),
        ({"nprocs": 2}, TypeError, "did you mean 'n'"),
        ({"lr": 0.1}, TypeError, r"kwargs=\{"),
        ({"cold": "no"}, TypeError, "cold must be True or False"),
        ({"args": "ab"}, TypeError, "args must be a tuple"),
        ({"env": {"A": "\0"}}, ValueError, "^env cannot hold a null"),
        ({"n": 0}, ValueError, "^n: expected a whole number"),
        ({"hosts": "localhost", "hostfile": "f"}, ValueError, "^hosts and hostfile cannot be used together"),
        ({"detach": True}, ValueError, "cannot take detach=.*`muster run --detach`"),
        ({"on": "slurm"}, ValueError, "cannot take on=.*submit a script"),
    ],
)
def test_wrong_options_start_nothing(here, options, kind, text):
    with pytest.raises(kind, match=text):
        muster.run(print, **options)
    assert not here.home.exists()


def test_a_call_that_cannot_work_starts_nothing(here):
    async def later(): ...

    with pytest.raises(TypeError, match=r"missing a required argument: 'rank'.*RANK"):
        muster.run(lambda rank: rank)
    with pytest.raises(TypeError, match="async function"):
        muster.run(later)
    assert not here.home.exists()


def test_options_take_python_values(here, monkeypatch):
    monkeypatch.setenv("CARRIED", "yes")
    options = {"hosts": {"localhost": 2}, "env": {"A": "b=c, d", "CARRIED": None}, "python": Path(sys.executable)}
    seen = muster.run(lambda: (os.environ["A"], os.environ["CARRIED"]), **options, cold=True, hang_timeout=None)
    assert seen == [("b=c, d", "yes")] * 2


def test_a_projects_defaults_apply_but_cannot_submit(here, capsys):
    here.write("pyproject.toml", '[tool.muster]\nn = 2\non = "slurm"\nnnodes = 4\npartition = "gpu"')
    assert muster.run(rank) == [0, 1]
    assert "runs here, although pyproject.toml has on = 'slurm'" in capsys.readouterr().err
    assert "was a call of muster.run()" in here.muster("rerun", code=2).stderr


def test_a_script_needs_no_guard_and_finds_its_neighbours(ws):
    ws.write("code/model.py", "def size(): return 3")
    ws.write("code/late.py", "VALUE = 4")
    ws.write("json.py", "raise SystemExit('a file in the working directory was taken for a library')")
    body = """
        import muster, model, pickle

        class Config: ...

        def train():
            import late
            return model.size() + late.VALUE, pickle.loads(pickle.dumps(Config()))

        print("once")
        for total, config in muster.run(train, n=2):
            print(total, type(config) is Config)
    """
    ws.write("code/unguarded.py", body)
    ws.write("code/importer.py", "import unguarded")
    for script in ("code/unguarded.py", "code/importer.py"):
        if "importer" in script:  # Plain pickle would look for the class in a module that the rank must not import.
            ws.write("code/unguarded.py", body.replace("pickle.loads(pickle.dumps(Config()))", "Config()"))
        result = ws.run(sys.executable, script)
        assert result.stdout == "once\n7 True\n7 True\n", result.stderr
    assert "code/model.py" in ws.muster("show", "--json").stdout


def test_a_module_that_was_loaded_by_its_path(here, monkeypatch):
    spec = importlib.util.spec_from_file_location("plugin", here.write("far/away.py", "def train(): return 9"))
    monkeypatch.setitem(sys.modules, "plugin", plugin := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(plugin)
    assert muster.run(plugin.train) == [9]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_the_ranks_before_it_is_raised(ws, presses):
    text = SLEEPS + "\n    try: muster.run(train, n=2)\n    except KeyboardInterrupt: print('caught'); input()\n"
    env = {"stubborn": "1"} if presses == 2 else {}
    caller = ws.start(sys.executable, "-u", ws.write("caller.py", text), stdin=subprocess.PIPE, env=env)
    ws.wait_for("ready0", "ready1")
    os.killpg(caller.pid, signal.SIGINT)
    if presses == 2:
        ws.wait_for("ignored")
        time.sleep(0.6)  # A signal that is repeated at once counts as one.
        os.killpg(caller.pid, signal.SIGINT)
    assert caller.stdout.readline() == "caught\n"
    assert [process.pid for process in ws.processes()] == [caller.pid]
    assert ws.why()["status"] == "stopped"
    caller.communicate("\n")


def test_the_job_ends_with_its_caller_even_if_that_has_forked(ws):
    text = SLEEPS + (
        "\n    threading.Thread(target=muster.run, args=[train]).start()"
        "\n    while not os.path.exists('ready0'): time.sleep(0.01)"
        "\n    if os.fork(): os.kill(os.getpid(), signal.SIGKILL)"
        "\n    os.read(0, 1)\n"
    )
    caller = ws.start(sys.executable, ws.write("caller.py", text), stdin=subprocess.PIPE)
    caller.wait()
    wait_until(lambda: len(ws.processes()) == 1)
    assert ws.why()["status"] == "stopped"
    caller.communicate("\n")
    wait_until(lambda: not ws.processes())


def test_another_python_needs_no_library_but_the_same_version(here, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    text = """
        import importlib.util, muster, sys
        def train(): return importlib.util.find_spec("cloudpickle"), muster.attempt(), lambda: 5
        [(installed, attempt, returned)] = muster.run(train, python=sys.argv[1])
        print(installed, attempt, returned())
    """
    script = here.write("caller.py", text)
    assert here.run(sys.executable, script, tmp_path / "bare/bin/python").stdout == "None 1 5\n"
    here.write("needs.py", "import muster, sys, yaml; muster.run(lambda: yaml, python=sys.argv[1])")
    said = here.run(sys.executable, "needs.py", tmp_path / "bare/bin/python").stderr
    assert "no module named 'yaml'" in said and "the function or its arguments need it" in said
    other = next(Path.home().glob(".pyenv/versions/3.8*/bin/python"), None) or pytest.skip("needs other Pythons")
    assert "is Python 3.8; name one of the same version" in here.run(sys.executable, script, other).stderr


def test_importing_muster_imports_nothing_else(ws):
    text = "import sys; before = set(sys.modules); import muster; print(set(sys.modules) - before)"
    assert python(ws, text).stdout == "{'muster'}\n"
