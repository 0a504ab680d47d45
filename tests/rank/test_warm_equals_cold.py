"""A warm rank cannot tell that it was forked. Plain `python -u` is the standard."""

import json
import re
import signal
import sys
import textwrap
import zipfile

import pytest

pytestmark = pytest.mark.integration

FACTS = """
    import einops
    import gc, inspect, json, multiprocessing, os, resource, signal, sys, threading, warnings
    main = sys.modules["__main__"]
    print(json.dumps({
        "warm": einops.PID != os.getpid(),
        "main": [__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__],
        "globals": [sorted(vars(main)), vars(main) is globals()],
        "argv": [sys.argv, sys.orig_argv[1:]],
        "path": [sys.path, os.getcwd(), os.environ.get("PYTHONPATH")],
        "hidden variables": [name for name in os.environ if name.startswith("MUSTER") and name != "MUSTER_HOME"],
        "environ": [os.environ.__getitem__.__qualname__, os.environ.setdefault.__qualname__],
        "stack": [frame.filename for frame in inspect.stack()],
        "flags": [repr(sys.flags), gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit(), os.umask(0)],
        "hooks": [sys.excepthook is sys.__excepthook__, sys.gettrace(), len(sys.meta_path), len(sys.path_hooks)],
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": [sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), signal.set_wakeup_fd(-1), signal.alarm(0)],
        "limits": resource.getrlimit(resource.RLIMIT_NOFILE),
        "threads": [thread.name for thread in threading.enumerate()],
        "process": [multiprocessing.current_process().name, multiprocessing.get_start_method(allow_none=True)],
        "children": [open(f"/proc/self/task/{os.getpid()}/children").read(), os.getsid(0) == os.getpid()],
        "streams": [[s.name, s.encoding, s.errors, s.write_through, s.isatty()] for s in (sys.stdout, sys.stderr)],
        "warnings": repr(warnings.filters),
        "customized": getattr(sys.modules.get("sitecustomize"), "__file__", None),
    }))
"""


@pytest.fixture(autouse=True)
def stand_in(ws):
    """A library that Muster preloads and that, unlike torch, takes no time."""
    ws.write("site-packages/einops.py", "import multiprocessing, os, random, threading\nPID = os.getpid()\n")
    ws.env["PYTHONPATH"] = str(ws.path / "site-packages")


def warm(ws, script, *args, ranks=1, **options):
    ws.write("train.py", "import einops\n" + textwrap.dedent(script).lstrip("\n"))
    result = ws.muster("run", "-n", str(ranks), "train.py", *args, **options)
    assert "warm start: imported einops" in result.stderr
    return result


@pytest.mark.parametrize(
    ("target", "env"),
    [
        ("code/facts.py", {}),
        ("link.py", {}),
        ("-m code_package.facts", {}),
        ("-m code_package", {}),
        ("code_package", {}),
        ("code/facts.py", {"PYTHONSAFEPATH": "1", "PYTHONOPTIMIZE": "1", "PYTHONWARNINGS": "error", "LC_ALL": "C"}),
    ],
)
def test_a_rank_sees_what_plain_python_sees(ws, target, env):
    for name in ("code/facts.py", "code_package/facts.py", "code_package/__main__.py"):
        ws.write(name, FACTS)
    (ws.path / "link.py").symlink_to("code/facts.py")
    command = [*target.split(), "a b", ""]
    plain = json.loads(ws.run(sys.executable, "-u", *command, env=env).stdout)
    assert json.loads(ws.muster("run", "-n1", *command, env=env).stdout) == plain | {"warm": True}
    assert json.loads(ws.muster("run", "-n1", "--cold", *command, env=env).stdout) == plain


def test_a_zip_application_runs(ws):
    with zipfile.ZipFile(ws.path / "app.pyz", "w") as archive:
        archive.writestr("__main__.py", "import sys\nprint(sys.path[0], __name__)\n")
    assert ws.muster("run", "-n1", "app.pyz").stdout == ws.run(sys.executable, "app.pyz").stdout != ""


def test_the_main_threads_native_id_is_the_ranks(ws):
    """Profilers, and `os.sched_setaffinity`, take this id."""
    warm(ws, "import threading\nassert threading.main_thread().native_id == threading.get_native_id()\n")


def test_the_users_sitecustomize_runs_in_each_rank_before_any_library(ws):
    ws.write("custom/sitecustomize.py", "import os\nos.environ['MODE'] = os.environ['RANK']\n")
    ws.write("site-packages/einops.py", "import os\nMODE = os.environ.get('MODE')\n")
    ws.write("train.py", "import einops, sitecustomize\nprint(einops.MODE, sitecustomize.__file__)\n")
    result = ws.muster("run", "-n2", "train.py", env={"PYTHONPATH": f"{ws.path}/custom:{ws.env['PYTHONPATH']}"})
    assert sorted(result.stdout.splitlines()) == [f"{rank} {ws.path}/custom/sitecustomize.py" for rank in "01"]


def test_children_inherit_the_ranks_variables_and_nothing_of_ours(ws):
    script = """
        import os, subprocess, sys
        child = "import os; print(os.environ['RANK'], [name for name in os.environ if name.startswith('MUSTER_')], "
        child += "os.environ['PYTHONPATH'].count(':'), [fd for fd in os.listdir('/proc/self/fd') if int(fd) < 100])"
        subprocess.run([sys.executable, "-c", child], close_fds=False, check=True)
        subprocess.run(["printenv", "MUSTER_HOOK"])
    """
    lines = sorted(warm(ws, script, ranks=2).stdout.splitlines())
    assert lines == [f"{rank} ['MUSTER_HOME'] 0 ['0', '1', '2', '3']" for rank in "01"]


def test_standard_input_reaches_a_rank(ws):
    assert warm(ws, "import sys\nprint(sys.stdin.read().upper())\n", input="piped").stdout == "PIPED\n"


def test_shutdown_runs_in_pythons_order_in_every_rank(ws):
    note = "lambda word: print(os.environ['RANK'], word)"
    ws.write("site-packages/einops.py", f"import atexit, os\nnote = {note}\natexit.register(note, 'library')\n")
    script = """
        import atexit, os, sys, threading
        atexit.register(einops.note, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), einops.note("thread"))).start()
        never_closed = open(os.environ["RANK"], "w")
        never_closed.write("buffered")
        sys.stdout = open(1, "w", buffering=4096, closefd=False)
        einops.note("main")
    """
    lines = warm(ws, script, ranks=2).stdout.splitlines()
    for rank in "01":
        assert [line[2:] for line in lines if line[0] == rank] == ["main", "thread", "atexit", "library"]
        assert (ws.path / rank).read_text() == "buffered"
    assert len(lines) == 8


def test_a_librarys_temporary_folder_outlasts_another_ranks_exit(ws):
    """Many versions of wandb make one as they are imported, and stage images in it."""
    ws.write("site-packages/wandb.py", "import tempfile\nMEDIA = tempfile.TemporaryDirectory()\n")
    script = """
        import os, time, wandb
        if os.environ["RANK"] == "1":
            os.symlink(f"/proc/{os.getpid()}", "other")
        else:
            while not os.path.lexists("other") or os.path.exists("other"):
                time.sleep(0.01)
            open(os.path.join(wandb.MEDIA.name, "image.png"), "w").close()
    """
    warm(ws, script, ranks=2, env={"TMPDIR": str(ws.path)})


def test_signal_handlers_of_the_script_and_of_a_library_run(ws):
    ws.write("site-packages/einops.py", "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: print('library'))\n")
    script = """
        import einops, os, pathlib, signal, time
        def save(*_):
            print("saved", einops.signal is signal)
            raise SystemExit
        signal.raise_signal(signal.SIGUSR1)
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("interrupt")
        signal.signal(signal.SIGTERM, save)
        pathlib.Path("ready").touch()
        while True:
            time.sleep(0.01)
    """
    ws.write("train.py", script)
    job = ws.start("muster", "run", "-n1", "train.py")
    ws.wait_for("ready")
    job.terminate()
    stdout, stderr = job.communicate(timeout=60)
    assert stdout.splitlines() == ["library", "interrupt", "saved True"]
    assert "warm start: imported einops" in stderr


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("sys.exit()", 0),
        ("sys.exit(259)", 3),
        ("sys.exit('a message')", 1),
        ("os._exit(42)", 42),
        ("raise KeyboardInterrupt", 128 + signal.SIGINT),
        ("os.execvp('sh', ['sh', '-c', 'exit 9'])", 9),
    ],
)
def test_exit_codes(ws, ending, code):
    warm(ws, f"import os, sys\n{ending}\n", code=code)


def test_a_traceback_and_a_librarys_warning_read_as_under_plain_python(ws):
    ws.write("site-packages/einops.py", "import warnings\nwarnings.warn('old', DeprecationWarning, stacklevel=2)\n")
    script = """
        def step():
            try:
                {}["key"]
            except KeyError as error:
                raise ValueError("bad") from error
        step()
    """
    stderr = warm(ws, script, code=1).stderr
    warning, traceback = ws.run(sys.executable, "train.py").stderr.split("Traceback", 1)
    assert "train.py:1: DeprecationWarning" in warning
    assert warning in stderr
    assert traceback in stderr
    assert set(re.findall(r'File "(.*?)"', stderr)) == {str(ws.path / "train.py")}


def test_multiprocessing_works_under_every_start_method(ws):
    script = """
        import multiprocessing, os
        def work(number):
            return number * 2, os.environ["RANK"]
        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                context = multiprocessing.get_context(method)
                with context.Pool(1) as pool:
                    assert pool.map(work, [1, 2]) == [(2, os.environ["RANK"]), (4, os.environ["RANK"])]
                child = context.Process(target=int, args=["fails"])
                child.start()
                child.join()
                print(method, child.exitcode)
    """
    result = warm(ws, script, ranks=2)
    assert sorted(result.stdout.splitlines()) == sorted(["fork 1", "forkserver 1", "spawn 1"] * 2)
    assert "leaked" not in result.stderr


def test_unseeded_streams_differ_by_rank_and_by_attempt_and_seeded_ones_do_not(ws):
    script = """
        import json, os, random, tempfile, uuid
        import numpy.random, torch
        draw = lambda: [random.random(), numpy.random.rand(), torch.rand(2).tolist()]
        unseeded = [*draw(), torch.initial_seed(), str(uuid.uuid4()), tempfile.mktemp()]
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        torch.distributed.init_process_group("gloo")
        print(json.dumps([unseeded, draw()]))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        raise SystemExit(attempt == "0")
    """
    ws.write("train.py", script)
    result = ws.muster("run", "-n2", "--max-restarts=1", "train.py")
    assert "warm start: imported numpy, torch" in result.stderr
    unseeded, seeded = zip(*map(json.loads, result.stdout.splitlines()), strict=True)
    assert [len(set(map(repr, values))) for values in zip(*unseeded, strict=True)] == [4] * 6
    assert len(set(map(repr, seeded))) == 1


def test_sympys_unseeded_stream_differs_by_rank(ws):
    """It has a generator of its own, and comes with torch._dynamo."""
    result = warm(ws, "import sympy\nprint(sympy.randprime(2, 10**15))\n", ranks=2)
    assert len(set(result.stdout.split())) == 2


def test_dataloader_workers_under_every_start_method(ws):
    script = """
        import os, torch
        class Numbers(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index + 10 * torch.utils.data.get_worker_info().num_workers
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                loader = torch.utils.data.DataLoader(
                    Numbers(), batch_size=2, num_workers=1, multiprocessing_context=method, persistent_workers=True
                )
                print([batch.tolist() for batch in loader])
    """
    result = warm(ws, script)
    assert result.stdout.splitlines() == ["[[10, 11], [12, 13]]"] * 3
    assert "einops, torch" in result.stderr
    assert "left running" not in result.stderr


def test_a_script_that_closes_every_descriptor_keeps_its_own_files_whole(ws):
    ws.write("data", "ABCDEF")
    script = """
        import os
        os.closerange(3, 4096)
        files = [open("data", "rb", buffering=0) for _ in range(12)]
        assert {file.read() for file in files} == {b"ABCDEF"}
    """
    assert "Exception" not in warm(ws, script, ranks=4).stderr
