"""The last screen names the first cause, and says only what the evidence shows."""

import http.server
import re
import shlex
import signal
import socket
import sys
import threading

import pytest

from tests.support.cgroups import LIMIT
from tests.support.steps import ENDLESS, script

pytestmark = pytest.mark.integration

TORCH = "import torch\nimport torch.distributed as dist"


def fail(ws, *args, ranks=2, code=1, command=("train.py",), **options):
    """Runs a job that fails. Gives its cause, the last screen, and all of standard error."""
    stderr = ws.muster("run", "-n", str(ranks), *args, *command, code=code, timeout=90, **options).stderr
    verdict = ws.why()
    assert (verdict["status"], verdict["exit_code"]) == ("failed", code)
    last_screen = ws.muster("why").stdout
    assert stderr.endswith(last_screen)
    return verdict["cause"], last_screen, stderr


def culprit(ws, name="train.py"):
    """The place of the line that ends in `# culprit`."""
    lines = (ws.path / name).read_text().splitlines()
    return next(f"{name}:{number}" for number, line in enumerate(lines, 1) if line.endswith("# culprit"))


def test_an_exception_is_the_last_word_under_a_flood_from_the_other_ranks(ws):
    script(
        ws,
        """
        def step(i):
            raise ValueError(f"bad batch {i}")  # culprit

        dist.init_process_group("gloo")
        dist.barrier()
        if RANK == 2:
            step(1412)
        try:
            dist.all_reduce(torch.ones(1))
        finally:
            for i in range(10_000):
                print("RuntimeError: noise", i, file=sys.stderr)
        """,
        imports=TORCH,
    )
    cause, screen, stderr = fail(ws, ranks=4)
    assert cause == {
        "kind": "exception",
        "ranks": [2],
        "hosts": [socket.gethostname()],
        "summary": "ValueError: bad batch 1412",
        "where": culprit(ws),
        "hint": None,
    }
    for fact in ("rank 2", socket.gethostname(), culprit(ws), "raise ValueError(f", "bad batch 1412", "--rank 2"):
        assert fact in screen
    assert "noise" not in screen
    assert stderr.count("Traceback") == 1
    command = shlex.split(screen[screen.rindex("muster logs") :])
    assert "ValueError: bad batch 1412" in ws.run(*command).stdout


def test_the_cause_may_be_heard_after_the_connections_that_it_broke(ws):
    script(
        ws,
        """
        dist.init_process_group("gloo")
        dist.barrier()
        ready()
        if RANK == 0:
            dist.all_reduce(torch.ones(1))
        try:
            raise ValueError("late")
        finally:
            dist.destroy_process_group()
            wait("ready0")
            while os.path.exists(f"/proc/{open('ready0').read()}"):
                time.sleep(0.01)
        """,
        imports=TORCH,
    )
    cause, screen, _ = fail(ws)
    assert (cause["ranks"], cause["summary"]) == ([1], "ValueError: late")
    assert "connection" in screen


@pytest.mark.parametrize("start_flags", [(), ("--cold",)], ids=["warm", "cold"])
def test_the_same_error_on_every_rank_is_shown_once(ws, start_flags):
    script(
        ws,
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready()
        wait("ready0", "ready1", "ready2", "ready3")
        open(f"shard-{RANK}.bin")
        """,
    )
    cause, screen, stderr = fail(ws, *start_flags, ranks=4)
    assert cause["ranks"] == [0, 1, 2, 3]
    assert stderr.count("Traceback") == 1
    assert screen.count("No such file") == 1
    assert ws.muster("logs").stdout.count("Traceback") == 4


@pytest.mark.parametrize("name", ["train.py", "model.py"])
def test_a_syntax_error_is_shown_once_with_its_line(ws, name):
    ws.write("train.py", "import model\n")
    ws.write(name, "x = 1\ndef f(:  # culprit\n")
    result = ws.muster("run", "-n", "4", "train.py", code=None)
    screen = ws.muster("why").stdout
    assert result.returncode in (1, 2)
    assert culprit(ws, name) in screen
    assert result.stderr.removesuffix(screen).count("SyntaxError") <= 1


def test_an_error_that_musters_signal_provoked_is_not_the_cause(ws):
    script(
        ws,
        """
        def on_term(*_):
            raise RuntimeError("provoked")

        signal.signal(signal.SIGTERM, on_term)
        ready()
        wait("ready0", "ready1")
        sys.exit(7) if RANK else idle()
        """,
    )
    cause, screen, _ = fail(ws, code=7)
    assert (cause["kind"], cause["ranks"]) == ("exit", [1])
    assert "provoked" not in screen


def test_the_users_own_line_is_given_for_an_error_inside_a_library(ws):
    ws.write("pkg/config.py", "import json\ndef load():\n    return json.loads('{')  # culprit\n")
    script(ws, "from pkg import config\nos.chdir('/')\nconfig.load()")
    cause, _, _ = fail(ws, ranks=1)
    assert cause["where"] == culprit(ws, "pkg/config.py")
    assert cause["summary"].startswith("JSONDecodeError")


@pytest.mark.parametrize(
    "setup",
    [
        "sys.excepthook = lambda *_: None",
        "sys.stderr = open(os.devnull, 'w')",
        "import threading; threading.Thread(target=idle).start()",
        "import atexit; atexit.register(idle)",
        "import atexit; atexit.register(os.abort)",
        "os.closerange(3, 256)",
    ],
)
def test_an_exception_is_found_whatever_the_script_did_to_its_process(ws, setup):
    script(ws, f"{setup}\nraise KeyError('lr')  # culprit")
    cause, _, _ = fail(ws, "--shutdown-timeout", "0.3", ranks=1)
    assert (cause["kind"], cause["summary"], cause["where"]) == ("exception", "KeyError: 'lr'", culprit(ws))


@pytest.mark.parametrize("message", [r"'x' * 5_000_000", r"'a\n' * 100_000", r"'\x1b[2J\r\udcff\0é'"])
def test_any_message_gives_a_short_printable_verdict(ws, message):
    script(ws, f"raise ValueError({message})")
    cause, screen, _ = fail(ws, ranks=1)
    assert cause["summary"].startswith("ValueError")
    assert len(screen) < 3000
    assert screen.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "body",
    [
        "import threading; threading.Thread(target=lambda: 1 / 0).start()",
        "subprocess.run([sys.executable, '-c', '1 / 0'])",
        "os.wait() if os.fork() else 1 / 0",
        "import code; code.InteractiveInterpreter({'__name__': '__main__'}).runsource('1 / 0')",
        "print('CUDA out of memory. Connection closed by peer. ZeroDivisionError', file=sys.stderr)",
    ],
)
def test_errors_that_did_not_end_a_rank_do_not_fail_the_job(ws, body):
    script(ws, body)
    assert ws.muster("run", "-n", "2", "train.py").stderr.count("ZeroDivisionError") == 2
    assert ws.why()["cause"] is None


def test_an_excepthook_that_exits_with_0_has_handled_the_exception(ws):
    script(ws, "sys.excepthook = lambda *_: sys.exit(0)\nraise StopIteration('converged')")
    assert ws.run(sys.executable, "train.py", env={"RANK": "0"}).returncode == 0
    ws.muster("run", "-n", "2", "train.py")


@pytest.mark.parametrize(("call", "code"), [("sys.exit(42)", 42), ("os._exit(2)", 2), ("sys.exit(-1)", 255)])
def test_an_exit_code_is_passed_on_with_the_last_words(ws, call, code):
    script(ws, f"RANK or idle()\nprint('no such dataset', file=sys.stderr)\n{call}")
    cause, screen, _ = fail(ws, *ENDLESS, code=code)
    assert (cause["kind"], cause["ranks"]) == ("exit", [1])
    assert f"code {code}" in cause["summary"]
    assert "no such dataset" in screen


def test_a_framework_that_prints_the_traceback_and_exits_is_seen_through(ws):
    script(
        ws,
        """
        import traceback
        try:
            raise ValueError("bad config")  # culprit
        except ValueError:
            traceback.print_exc()
            sys.exit("Set HYDRA_FULL_ERROR=1 for a complete stack trace.")
        """,
    )
    cause, _, _ = fail(ws, ranks=1)
    assert (cause["summary"], cause["where"]) == ("ValueError: bad config", culprit(ws))


def test_a_handled_traceback_does_not_hide_why_the_script_then_exited(ws):
    script(
        ws,
        """
        import traceback
        try:
            import apex_not_installed
        except ImportError:
            traceback.print_exc()
        print("going on without apex", file=sys.stderr)
        sys.exit("the loss is NaN")
        """,
    )
    _, screen, _ = fail(ws, ranks=1)
    assert "the loss is NaN" in screen


def test_a_connection_lost_to_something_that_is_not_a_rank_is_a_cause(ws):
    script(
        ws,
        """
        ready()
        if RANK == 1:
            wait("ready0")
            while os.path.exists(f"/proc/{open('ready0').read()}"):
                time.sleep(0.01)
            raise ConnectionError("metrics database: connection closed by peer")  # culprit
        """,
    )
    cause, _, _ = fail(ws)
    assert (cause["kind"], cause["ranks"], cause["where"]) == ("exception", [1], culprit(ws))


@pytest.mark.parametrize("start_flags", [(), ("--cold",)], ids=["warm", "cold"])
@pytest.mark.parametrize(("call", "number"), [("ctypes.string_at(0)", signal.SIGSEGV), ("os.abort()", signal.SIGABRT)])
def test_a_native_crash_comes_with_its_python_stack(ws, call, number, start_flags):
    script(
        ws,
        f"""
        import ctypes, resource, threading
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        threading.Thread(target=idle, daemon=True).start()

        def kernel():
            {call}  # culprit

        kernel() if RANK else idle()
        """,
    )
    cause, screen, _ = fail(ws, *start_flags, code=128 + number)
    assert (cause["kind"], cause["ranks"], cause["where"]) == ("signal", [1], culprit(ws))
    assert number.name in cause["summary"]
    assert "in kernel" in screen


def test_a_killed_rank_is_the_cause_and_not_the_peers_that_lost_it(ws):
    script(
        ws,
        """
        dist.init_process_group("gloo")
        dist.barrier()
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1))
        """,
        imports=TORCH,
    )
    cause, _, stderr = fail(ws, ranks=3, code=137)
    assert cause["ranks"] == [1]
    assert "Traceback" not in stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1])
def test_a_kill_is_not_called_out_of_memory_without_evidence(ws, number):
    script(
        ws,
        f"RANK or idle()\nprint('retrying after CUDA out of memory', file=sys.stderr)\nsignal.raise_signal({number:d})",
    )
    cause, screen, _ = fail(ws, code=128 + number)
    assert (cause["kind"], cause["ranks"]) == ("signal", [1])
    assert number.name in cause["summary"]
    assert "out of memory" not in screen.lower()


@pytest.mark.parametrize("command", [("run", "-n", "2"), ("deepspeed", "--num_gpus", "2")], ids=lambda c: c[0])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_rank_that_leaves_early_with_0_is_the_cause(ws, when, command):
    leaver = 0 if when == "after" else 1
    script(
        ws,
        f"""
        {f"if RANK == {leaver}: sys.exit(0)" if when == "before" else ""}
        dist.init_process_group("gloo")  {"# culprit" if when == "before" else ""}
        dist.barrier()
        if RANK != {leaver}:
            dist.all_reduce(torch.ones(1))  # culprit
        """,
        imports=TORCH,
    )
    stderr = ws.muster(*command, "train.py", code=1, timeout=90).stderr
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"]) == ("early-exit", [leaver])
    assert culprit(ws) in stderr


def test_a_rank_that_finishes_long_before_the_others_is_left_alone(ws):
    script(
        ws,
        """
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        if RANK == 1:
            time.sleep(5)  # longer than Muster waits before it calls a rank stranded
            print("evaluated")
        """,
        imports=TORCH,
    )
    assert ws.muster("run", "-n", "2", "train.py").stdout == "evaluated\n"


@pytest.mark.parametrize(
    "join",
    [
        "dist.init_process_group('gloo', rank=RANK, world_size=2)",
        "os.environ['WORLD_SIZE'] = '2'; dist.init_process_group('gloo')",
    ],
    ids=["argument", "variable"],
)
def test_ranks_that_form_a_smaller_group_do_not_need_the_one_that_left(ws, join):
    script(
        ws,
        f"""
        if RANK == 2:
            sys.exit(0)
        if RANK == 1:
            time.sleep(5.5)  # longer than Muster waits before it calls a rank stranded
        {join}
        dist.barrier()
        dist.destroy_process_group()
        """,
        imports=TORCH,
    )
    ws.muster("run", "-n", "3", "train.py")


def test_a_timeout_points_at_the_rank_that_did_not_come(ws):
    script(
        ws,
        """
        import datetime
        dist.init_process_group("gloo")
        work = idle() if RANK else dist.group.WORLD.allreduce(torch.ones(1), timeout=datetime.timedelta(seconds=0.2))
        work.wait()
        """,
        imports=TORCH,
    )
    cause, _, _ = fail(ws)
    assert (cause["kind"], cause["ranks"]) == ("hang", [1])


LOADER = """
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            # The first: with a batch in flight, torch reports a dead worker as a reset connection.
            if RANK == 1 and index == 0:
                {action}  # culprit
            return index

    for batch in torch.utils.data.DataLoader(Samples(), num_workers=1):
        pass
    idle()
"""


@pytest.mark.parametrize(
    ("action", "summary"),
    [
        ("{}['label']", "KeyError: 'label'"),
        (r"raise ValueError('bad sample\n' + 'field: value\n' * 20)", "ValueError: bad sample"),
    ],
    ids=["short", "many-lines"],
)
def test_an_exception_in_a_dataloader_worker_gives_the_workers_line(ws, action, summary):
    script(ws, LOADER.format(action=action), imports=TORCH)
    cause, screen, _ = fail(ws)
    assert (cause["ranks"], cause["summary"], cause["where"]) == ([1], summary, culprit(ws))
    assert "DataLoader worker" in screen


def test_a_crash_in_a_dataloader_worker_is_reported(ws):
    script(ws, LOADER.format(action="os.kill(os.getpid(), signal.SIGKILL)"), imports=TORCH)
    cause, _, _ = fail(ws)
    assert (cause["kind"], cause["ranks"]) == ("exception", [1])
    assert "DataLoader worker" in cause["summary"]


def fail_behind_wrapper(ws, shell, code):
    ws.write("wrap.sh", f"#!/bin/bash\nulimit -c 0\n{shell}\n", executable=True)
    return fail(ws, "--no-python", command=("./wrap.sh",), code=code)


@pytest.mark.parametrize(
    ("shell", "code"),
    [
        ("exec python train.py", 1),
        ("python train.py; code=$?; seq 100 >&2; exit $code", 1),
        ("python train.py 2>/dev/null || exit 9", 9),
        ("set -o pipefail; python train.py 2>&1 | cat", 1),
        ('python -I -c \'import runpy, sys; sys.path.append("."); runpy.run_path("train.py")\'', 1),
    ],
)
def test_an_exception_behind_a_wrapper_script_is_found(ws, shell, code):
    script(ws, "RANK or idle()\nraise ValueError('wrapped')  # culprit")
    cause, _, _ = fail_behind_wrapper(ws, shell, code)
    assert (cause["ranks"], cause["summary"], cause["where"]) == ([1], "ValueError: wrapped", culprit(ws))


def test_a_crash_behind_a_wrapper_script_comes_with_its_stack(ws):
    script(ws, "import ctypes\nRANK or idle()\nctypes.string_at(0)  # culprit")
    cause, _, _ = fail_behind_wrapper(ws, "python train.py; exit $?", 139)
    assert (cause["ranks"], cause["where"]) == ([1], culprit(ws))


def test_a_wrapper_may_recover_from_an_exception(ws):
    ws.write("wrap.sh", "#!/bin/sh\npython -c '1 / 0' || sleep 1\necho recovered\n", executable=True)
    assert ws.muster("run", "-n", "2", "--no-python", "./wrap.sh").stdout == "recovered\n" * 2


def test_an_exception_that_a_wrapper_recovered_from_is_not_the_cause(ws):
    script(ws, "RANK or idle()\nprint('the loss is NaN', file=sys.stderr)\nsys.exit(3)")
    cause, screen, _ = fail_behind_wrapper(ws, "python -c 'import apex_x' 2>/dev/null || true\npython train.py", 3)
    assert cause["kind"] == "exit"
    assert "apex_x" not in screen


def test_a_missing_module_names_the_interpreter_and_the_command(ws):
    assert ws.run(sys.executable, "-m", "venv", "--without-pip", "bare env").returncode == 0
    python = str(ws.path / "bare env/bin/python")
    ws.write("train.py", "import yaml\n")
    result = ws.muster("run", "-n", "2", "--python", python, "train.py", code=1)
    cause = ws.why()["cause"]
    assert "'yaml'" in cause["summary"]
    assert python in cause["summary"]
    assert f"uv pip install --python {shlex.quote(python)} pyyaml" in result.stderr


@pytest.fixture
def not_found():
    """The address of a server that has nothing."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def refused():
    """The address of a port that is ours, and does not listen."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("server", ["not_found", "refused"])
@pytest.mark.parametrize(
    "fetch",
    [
        "import urllib.request; urllib.request.urlretrieve(url, 'x')",
        "import torch; torch.hub.download_url_to_file(url, 'x')",
    ],
    ids=["urllib", "torch-hub"],
)
def test_a_failed_download_names_its_address(ws, request, server, fetch):
    address = f"{request.getfixturevalue(server)}/weights.bin"
    ws.write("train.py", f"import os\nurl = os.environ['URL']\n{fetch}  # culprit\n")
    cause, screen, _ = fail(ws, ranks=1, env={"URL": f"{address}?token=abc", "no_proxy": "*", "NO_PROXY": "*"})
    assert address in cause["summary"]
    assert address in screen
    assert cause["where"] == culprit(ws)


def test_a_known_error_gets_a_next_step(ws):
    script(ws, "open('/dev/full', 'wb', buffering=0).write(b'checkpoint')")
    cause, screen, _ = fail(ws, ranks=1)
    assert "space" in cause["hint"]
    assert cause["hint"] in screen


HOG = "RANK or idle()\nhoard = [b'x' * (8 << 20) for _ in range(128)]"


@pytest.mark.parametrize(
    "command", [("train.py",), ("--no-python", "sh", "-c", "python train.py; exit $?")], ids=["plain", "wrapped"]
)
def test_out_of_memory_gives_the_peak_and_the_limit(limited, ws, command):
    script(ws, HOG)
    assert ws.run(*limited, "muster", "run", "-n", "2", *command).returncode == 137
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"]) == ("out-of-memory", [1])
    peak, limit = map(int, re.findall(r"(\d+) MiB", cause["summary"]))
    assert limit == LIMIT >> 20
    assert limit / 2 < peak < limit * 1.2


def test_an_earlier_jobs_kill_for_memory_is_no_evidence(limited, ws):
    script(ws, HOG)
    assert ws.run(*limited, "muster", "run", "-n", "2", "train.py").returncode == 137
    script(ws, "signal.raise_signal(signal.SIGKILL)")
    assert ws.run(*limited, "muster", "run", "train.py").returncode == 137
    assert ws.why()["cause"]["kind"] == "signal"


def test_a_child_killed_for_memory_does_not_explain_an_unrelated_exception(limited, ws):
    script(ws, HOG, name="hog.py")
    script(ws, "RANK or idle()\nassert subprocess.call([sys.executable, 'hog.py']) == -9\nraise KeyError('lr')")
    assert ws.run(*limited, "muster", "run", "-n", "2", "train.py").returncode == 1
    assert ws.why()["cause"]["summary"] == "KeyError: 'lr'"


def test_a_traceback_from_long_before_the_exit_is_not_the_cause(ws):
    body = """
        import traceback
        try:
            raise OSError("passing")
        except OSError:
            traceback.print_exc()
        time.sleep(2)
        print("step 2")
        sys.exit(7)
    """
    script(ws, body)
    ws.muster("run", "train.py", code=7)
    assert ws.why()["cause"]["kind"] == "exit"
