"""What the warm parent preloads, what it leaves to the ranks, and that none of it changes a result."""

import glob
import os
import re
import shutil
import subprocess
import textwrap

import pytest

from tests.support.libraries import STAMP, Launcher, library

pytestmark = pytest.mark.integration

CUDA = """
static int initialised;
int cuInit(unsigned flags) { initialised = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return initialised ? 0 : 3; }
"""
READS_MODE = "MODE = os.environ.get('MODE')"


@pytest.fixture
def job(ws):
    return Launcher(ws)


# The first launch


def test_leading_imports_run_once_in_order_with_their_from_names(ws, job):
    for name in ("hydra/__init__", "hydra/wanted", "hydra/unwanted"):
        library(ws, name)
    result = job("import wandb as w, json\nfrom hydra import wanted\nfrom einops import PID as pid\n")
    assert list(result.imports.items()) == [("wandb", 1), ("hydra", 1), ("hydra.wanted", 1), ("einops", 1)]
    assert re.fullmatch(r"muster: warm start: imported wandb, hydra, einops once, in [\d.]+s", result.line)


def test_a_library_may_read_the_files_that_pip_installed_with_target(ws, job):
    ws.write("target/other-1.0.dist-info/RECORD", "other.py,,\n")
    ws.write("target/other-1.0.dist-info/entry_points.txt", "[plugins]\na = other\n")
    library(ws, "wandb", "import importlib.metadata\nimportlib.metadata.entry_points()")
    assert job("import sys\nsys.path.append('target')\nimport wandb\n").early == ["wandb"]


def test_cold_preloads_nothing(job):
    result = job("import einops\n", "run --cold")
    assert result.early == []
    assert "cold" in result.line


def test_a_constant_variable_and_a_plain_path_edit_are_foreseen(ws, job):
    library(ws, "wandb", READS_MODE)
    ws.write("vendored/mine.py", "import wandb\n")
    script = "import os, sys\nos.environ['MODE'] = 'set'\nsys.path.append('vendored')\nfrom mine import wandb\n"
    result = job(f"{script}seen = wandb.MODE\n")
    assert (result.early, result.seen) == (["wandb"], ["set", "set"])


@pytest.mark.parametrize(
    ("rest", "preloaded"),
    [
        ("torch.optim.SGD", ["torch", "torch._dynamo"]),
        ("torch.ones", ["torch"]),
        ("loss: torch.Tensor = torch.optim.SGD; import torch", ["torch", "torch._dynamo"]),
        ("def new(a, b: torch.dtype = None): import torch.optim", ["torch", "torch._dynamo"]),
        ("if name[1:]: torch.compile = torch.optim.SGD", ["torch"]),
        ("def patch() -> None: torch.compile = torch.optim.SGD", ["torch"]),
        ("os.environ['TORCHDYNAMO_DISABLE'] = '1'; torch.optim.SGD", ["torch"]),
        ("os.environ['READ_BY_TORCH'] = name", []),
        ("os.environ[name] = '1'", []),
    ],
)
def test_torch_is_preloaded_from_inside_a_function_where_that_is_safe(ws, job, rest, preloaded):
    library(ws, "torch/__init__", "os.getenv('READ_BY_TORCH')")
    library(ws, "torch/_dynamo")
    script = f"import os\ndef step(name):\n    {rest}\ndef main():\n    import torch._dynamo\nmain()\n"
    assert job(script).early == preloaded


@pytest.mark.parametrize("target", ["train.py", "-m train"])
def test_the_users_modules_are_followed_and_never_run_in_the_parent(ws, job, target):
    ws.write("mine/__init__.py", STAMP + "from .models import net\n")
    ws.write("mine/models/net.py", STAMP + "import mine\nimport einops\nfrom .. import data\n")
    ws.write("mine/data.py", STAMP + "import tiktoken\nRANK = os.environ['RANK']\n")
    for _ in range(2):
        result = job("import mine\nimport wandb\nseen = mine.data.RANK\n", target=target)
        assert (result.early, result.seen) == (["einops", "tiktoken", "wandb"], ["0", "1"])


def test_an_editable_checkout_or_a_file_with_a_librarys_name_is_the_users(ws, job):
    ws.write("checkout/trl/__init__.py", STAMP + "import einops\n")
    ws.write("wandb.py", STAMP + "import tiktoken\n")
    result = job("import trl, wandb\n", env={"PYTHONPATH": f"{ws.path}/checkout:{ws.env['PYTHONPATH']}"})
    assert result.early == ["einops", "tiktoken"]


# Later launches

AWKWARD = {
    "a variable from a function": "def configure(): os.environ.update(MODE='set')\nconfigure()\nimport wandb",
    "a variable from a library": "import sets_mode\nimport wandb",
    "inside a function": "def f():\n os.environ['MODE'] = 'set'\n import wandb\n return wandb\nwandb = f()",
    "by name": "import importlib\nos.environ['MODE'] = 's' + 'et'\nwandb = importlib.import_module('wan' + 'db')",
    "an unknown path": "os.environ['MODE'] = 'set'\nsys.path.insert(0, open('where').read())\nimport wandb",
    "another folder": "os.environ['MODE'] = 'set'\nos.chdir('..')\nimport wandb",
}


@pytest.mark.parametrize("how", AWKWARD)
def test_the_second_launch_imports_each_library_once(ws, job, how):
    library(ws, "wandb", READS_MODE)
    library(ws, "sets_mode", "os.environ['MODE'] = 'set'")
    shutil.copytree(ws.path / "site-packages", ws.path / "other/site-packages")
    ws.write("where", "other/site-packages")
    first = job(f"import os, sys\n{AWKWARD[how]}\nimport einops\nseen = [wandb.MODE, wandb.__file__]\n")
    second = job()
    assert second.seen == first.seen == job(command="run --cold").seen
    assert second.seen[0][0] == "set"
    assert (second.imports["wandb"], second.imports["einops"]) == (1, 1)


def test_a_library_that_replaces_itself_with_another_module_stays_preloaded(ws, job):
    # `import muster` is such a shim in a Python that does not have Muster installed.
    library(ws, "real", large=True)
    library(ws, "shim", "import sys, real\nsys.modules[__name__] = real")
    job("import shim\nseen = shim.__name__\n")
    second = job()
    assert (second.seen, second.imports) == (["real"] * 2, {"shim": 1, "real": 1})


def test_a_restart_preloads_what_the_first_attempt_imported(job):
    script = """
        import os, einops, pathlib, time
        def main():
            import wandb
        main()
        pathlib.Path(os.environ["RANK"]).touch()
        while not (os.path.exists("0") and os.path.exists("1")):
            time.sleep(0.01)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "2":
            os._exit(1)
    """
    result = job(script, "run --max-restarts 2")
    assert result.early == ["einops", "wandb"]
    assert result.imports == {"einops": 1, "wandb": 3}


def test_a_library_is_not_there_until_the_script_imports_it(ws, job):
    library(ws, "wandb", "import einops, signal, sys\nos.environ['SET'] = einops.PATCHED = '1'\nsys.path.append('x')")
    look = "['wandb' in sys.modules, os.getenv('SET'), hasattr(einops, 'PATCHED'), 'x' in sys.path]"
    job(f"import os, sys, einops\nseen = [{look}]\nif os.environ['RANK'] == '0':\n    import wandb\nseen += [{look}]\n")
    result = job()
    absent, present = [False, None, False, False], [True, "1", True, True]
    assert (result.seen, result.imports["wandb"]) == ([[absent, present], [absent, absent]], 1)


def test_a_patch_by_a_library_that_is_no_longer_imported_is_gone(ws, job):
    library(ws, "base", "class Layer:\n    def forward(self): return 'plain'", large=True)
    library(ws, "faster", "import base\nbase.Layer.forward = lambda self: 'fast'", large=True)
    job(
        "import sys, base\nif '--fast' in sys.argv:\n    import faster\nseen = base.Layer().forward()\n",
        target="train.py --fast",
    )
    assert job(target="train.py --fast").seen == ["fast"] * 2
    assert job().seen == ["plain"] * 2


# What changes between two launches, and the script before and after. `late` is imported after the change.
CHANGES = {
    "a constant": ("os.environ['MODE'] = 'old'", "os.environ['MODE'] = 'new'"),
    "a new variable": ("", "os.environ.update({'MO' + 'DE': 'new'})"),
    "a removed variable": ("os.environ['MODE'] = 'old'", ""),
    "a variable by rank": ("", "os.environ['MODE'] = os.environ['RANK']"),
    "an attribute": ("", "base.VALUE = 'patched'"),
    "a method": ("", "setattr(base.Layer, 'forward', lambda self: 'patched')"),
    "the standard library": ("", "import json; json.dumps = functools.partial(json.dumps, indent=None)"),
    "a stub": ("", "sys.modules['optional'] = sys"),
    "a blocked module": ("", "sys.modules['einops'] = None"),
    "a path": ("", "sys.path.insert(0, os.path.abspath('vendored'))"),
    "a file that it reads": (
        "",
        "pathlib.Path('settings').write_text('new') if os.environ['RANK'] == '0' else time.sleep(0.3)",
    ),
}
LATE = """
    import base, json
    try:
        import optional
    except ImportError:
        optional = None
    try:
        import einops
    except ImportError:
        einops = None
    SAW = [os.getenv("MODE"), base.VALUE, base.Layer().forward(), type(json.dumps).__name__, bool(optional)]
    SAW += [einops and einops.__file__, open("settings").read()]
"""


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("change", CHANGES)
def test_an_edit_gives_what_a_cold_start_gives(ws, job, change, large):
    library(ws, "base", "VALUE = 'plain'\nclass Layer:\n    def forward(self): return 'plain'", large=large)
    library(ws, "late", LATE, large=large)
    ws.write("vendored/einops.py", "")
    ws.write("settings", "old")
    before, after = (
        f"import functools, os, pathlib, sys, time, base\nprint('begun')\n{line}\nimport late\nseen = late.SAW\n"
        for line in CHANGES[change]
    )
    old = job(before)
    results = [job(after), job(), job(), job(command="run --cold")]
    assert [result.seen for result in results] == [results[-1].seen] * 4 != [old.seen] * 4
    assert [result.stdout.count("begun") for result in results] == [2] * 4
    assert "starting the script again" not in results[2].stderr
    assert results[2].imports["base"] == 1


@pytest.mark.parametrize("line", ["base.configure('new')", "base.SETTINGS['mode'] = 'new'"])
def test_a_small_librarys_state_is_set_before_the_next_import(ws, job, line):
    library(ws, "base", "SETTINGS = {'mode': 'old'}\ndef configure(mode): SETTINGS['mode'] = mode")
    library(ws, "late", "import base\nSAW = base.SETTINGS['mode']")
    job("import base, late\n")
    assert job(f"import base\n{line}\nimport late\nseen = late.SAW\n").seen == job().seen == ["new", "new"]


def test_other_arguments_and_variables_give_their_own_result(ws, job):
    library(ws, "late", READS_MODE, large=True)
    script = """
        import os, sys
        open(f"ran{os.environ['RANK']}", "a").write("x")
        os.environ.setdefault("MODE", sys.argv[1])
        import late
        seen = late.MODE
    """
    job(script, target="train.py first")
    result = job(target="train.py second")
    assert result.seen == ["second"] * 2
    assert (
        "late itself, because it reads the environment variable MODE, which may come from the arguments" in result.line
    )
    assert job(target="train.py second").imports == {"late": 1}
    assert job(target="train.py second", env={"MODE": "shell"}).seen == ["shell"] * 2
    assert (ws.path / "ran0").read_text() == "xxxx"


def test_a_variable_that_native_code_reads_is_not_stale(ws, job):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    source = """#include <stdlib.h>
        int mode; __attribute__((constructor)) void load(void) { mode = getenv("NATIVE_MODE") != 0; }"""
    binary = ws.path / "site-packages/libnative.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", binary], input=source.encode(), check=True)
    library(ws, "native", f"import ctypes\nMODE = ctypes.c_int.in_dll(ctypes.CDLL({str(binary)!r}), 'mode').value")
    job("import os, sys\nos.environ.update(dict.fromkeys(sys.argv[1:], '1'))\nimport native\nseen = native.MODE\n")
    unrelated = job(target="train.py OTHER_MODE")
    assert (unrelated.seen, unrelated.imports) == ([0, 0], {"native": 1})
    result = job(target="train.py NATIVE_MODE")
    assert result.seen == [1, 1]
    assert result.stderr.count("starting the script again from its first line") == 1


def test_a_rank_that_has_begun_its_work_is_warned_and_not_started_over(ws, job):
    library(ws, "late", READS_MODE, large=True)
    script = """
        import os, subprocess, sys
        worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        os.environ.update(dict.fromkeys(sys.argv[1:], "set"))
        import late
        seen = late.MODE
        worker.communicate()
    """
    job(script)
    result = job(target="train.py MODE")
    assert (
        "warm start imported late before the script started, but it reads the environment variable MODE"
        in result.stderr
    )
    assert job(target="train.py MODE").seen == ["set", "set"]


def test_a_library_that_the_script_replaces_first_is_not_stale(ws, job):
    library(ws, "wandb", "VERSION = 1")
    script = """
        import os, pathlib, sys, time
        file = pathlib.Path("site-packages/wandb.py")
        if sys.argv[1:] and os.environ["RANK"] == "0":
            pathlib.Path("new").write_text("VERSION = 2")
            os.rename("new", file)
        while sys.argv[1:] and "2" not in file.read_text():
            time.sleep(0.01)
        import wandb
        seen = wandb.VERSION
    """
    assert job(script).seen == job().seen == [1, 1]
    assert job(target="train.py --upgrade").seen == [2, 2]


def test_a_library_behind_a_lazy_loader_is_left_to_the_ranks(ws, job):
    library(ws, "late", "from . import part1", large=True)
    script = """
        import importlib.util, sys, einops
        spec = importlib.util.find_spec("late")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        late = sys.modules["late"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(late)
        seen = late.part1.__name__
    """
    job(script)
    result = job()
    assert (result.seen, result.early) == (["late.part1"] * 2, ["einops"])
    assert "again" not in result.stderr


def test_a_library_that_loads_another_by_hand_is_preloaded(ws, job):
    library(ws, "late", "from . import part1", large=True)
    body = """
        import importlib.util, sys
        spec = importlib.util.find_spec("late")
        late = sys.modules["late"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(late)
    """
    library(ws, "outer", body, large=True)
    job("import outer\nseen = outer.late.part1.__name__\n")
    result = job()
    assert (result.seen, result.imports) == (["late.part1"] * 2, {"outer": 1, "late": 1})


@pytest.mark.parametrize("version", ["3.8", "3.10", "3.12", "3.13"])
def test_other_pythons_learn_and_start_over(ws, job, version):
    python = next(iter(glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python"))), None)
    if not python:
        pytest.skip("needs other Pythons, from pyenv")
    library(ws, "late", READS_MODE, large=True)
    command = f"run --python {python}"
    script = "import os, sys\nos.environ.update(dict.fromkeys(sys.argv[1:], 'set'))\nimport late\nseen = late.MODE\n"
    job(script, command)
    assert job(command=command).imports == {"late": 1}
    result = job(command=command, target="train.py MODE")
    assert result.seen == ["set"] * 2
    assert "Warning" not in result.stderr


def test_a_large_librarys_random_draw_moves_a_seeded_stream_as_it_does_cold(ws, job):
    library(ws, "rich", "import random\nFIRST_ID = random.getrandbits(24), random.random()", large=True)
    cold = job("import random\nrandom.seed(1)\nimport rich\nseen = random.random()\n")
    warm = job()
    assert (cold.early, warm.early, warm.seen) == ([], ["rich"], cold.seen)


def test_a_standard_submodule_that_a_library_loaded_first_is_still_there(ws, job):
    library(ws, "first", "import xml")
    library(ws, "second", "import xml.dom")
    job("import xml.dom\nseen = xml.dom.__name__\nimport first, second\n")
    job("import first, xml.dom\nseen = xml.dom.__name__\nimport second\n")
    warm = job()
    assert (warm.early, warm.seen) == (["first", "second"], ["xml.dom"] * 2)


def test_a_variable_that_differs_between_ranks_costs_only_the_imports_after_it(ws, job):
    for name in ("before", "after"):
        library(ws, name, "CACHE = os.environ.get('KERNEL_CACHE')", large=True)
    job("import os, before\nos.environ['KERNEL_CACHE'] = os.environ['RANK']\nimport after\nseen = before.CACHE\n")
    warm = job()
    assert (warm.early, warm.seen) == (["before"], [None] * 2)


@pytest.mark.parametrize("act", ["os.mkdir(name)", "open(name, 'x').close()", "os.system(f'mkdir {name}')"])
def test_a_script_that_has_changed_something_is_never_started_over(ws, job, act):
    library(ws, "wandb", READS_MODE, large=True)
    script = f"import os\nname = os.environ['RANK'] + os.environ['NEXT']\n{act}\n"
    script += "os.environ['MODE'] = name[1:]\nimport wandb\n"
    job(script, env={"NEXT": "a"})
    result = job(env={"NEXT": "b"})
    assert "It is too late to import it again" in result.stderr
    assert "exists" not in result.stderr


def test_a_library_gets_the_scripts_own_stderr_and_has_the_last_word_on_its_logger(ws, job):
    body = """
        import logging, sys
        log = logging.getLogger("wandb")
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(30)
    """
    library(ws, "wandb", body, large=True)
    script = """
        import io, logging, sys
        logging.getLogger("wandb").setLevel(10)
        sys.stderr = captured = io.StringIO()
        import wandb
        wandb.log.info("hidden")
        wandb.log.warning("shown")
        seen = captured.getvalue()
    """
    cold, warm = job(script), job()
    assert (warm.early, warm.seen, cold.seen) == (["wandb"], ["shown\n"] * 2, ["shown\n"] * 2)


def test_a_variable_that_ends_in_a_short_argument_is_not_foreseen_when_that_changes(ws, job):
    library(ws, "wandb", READS_MODE, large=True)
    job(
        "import os, sys\nos.environ['MODE'] = 'cache' + sys.argv[1]\nimport wandb\nseen = wandb.MODE\n",
        target="train.py 1",
    )
    result = job(target="train.py 2")
    assert (result.early, result.seen, "starting the script again" in result.stderr) == ([], ["cache2"] * 2, False)


def test_a_secret_that_the_script_sets_is_not_stored(ws, job):
    library(ws, "wandb", "KEY = os.environ['WANDB_API_KEY']")
    job("import os, einops\nos.environ['WANDB_API_KEY'] = 'hunter' + '2'\nimport wandb\nseen = len(wandb.KEY)\n")
    result = job()
    assert (result.seen, result.early) == ([7, 7], ["einops"])
    assert not [path for path in ws.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_librarys_warning_meets_the_scripts_filters(ws, job):
    library(ws, "wandb", "import warnings\nwarnings.warn('noisy')")
    assert "UserWarning: noisy" in job("import wandb\n").stderr
    result = job("import warnings\nwarnings.filterwarnings('ignore', module='wandb')\nimport wandb\n")
    assert (result.early, "noisy" in result.stderr) == (["wandb"], False)


def test_the_scripts_logging_comes_before_a_librarys(ws, job):
    library(ws, "wandb", "import logging\nlogging.basicConfig(level='ERROR')")
    job("import logging\nlogging.basicConfig(level='INFO')\nimport wandb\nseen = logging.root.level\n")
    result = job()
    assert (result.early, result.seen) == (["wandb"], [20, 20])


@pytest.mark.parametrize("damage", [b"", b"\xfb\x00", b"not a profile"])
def test_a_damaged_profile_is_learned_again(ws, job, damage):
    job("def main():\n    import wandb\nmain()\n")
    for path in (ws.home / "imports").iterdir():
        path.write_bytes(damage)
    assert [job().early, job().early] == [[], ["wandb"]]


@pytest.mark.parametrize("command", ["run", "torchrun", "deepspeed"])
def test_what_all_ranks_share_is_set_before_the_import(ws, job, command):
    names = ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "MINE"]
    library(ws, "einops", f"SAW = [os.getenv(name) for name in {names}]")
    script = f"import os, einops\nseen = [einops.SAW, [os.getenv(name) for name in {names}]]\n"
    result = job(script, f"{command} --env MINE=yes --include localhost:3,1", env={"CUDA_VISIBLE_DEVICES": "3,2,1"})
    assert result.early == ["einops"]
    at_import, in_rank = result.seen[1]
    assert at_import == in_rank
    assert (at_import[0], *at_import[-2:]) == ("2", "3,1", "yes")


@pytest.mark.parametrize("before", [None, "0"])
def test_the_nvml_check_is_set_for_the_preload_only(ws, job, before):
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    library(ws, "einops", f"SAW = os.getenv('{name}')")
    result = job(f"import os, einops\nseen = [einops.SAW, os.getenv('{name}')]\n", "torchrun", env={name: before})
    assert result.seen == [["1", before]] * 2


def test_learning_runs_no_code_during_a_step(job):
    script = """
        import sys, einops
        def step():
            import einops, json
            try:
                import absent
            except ImportError:
                pass
        step()
        seen = []
        sys.setprofile(lambda frame, event, _: seen.append(frame.f_globals["__name__"]))
        step()
        sys.setprofile(None)
        seen = [len(seen) > 0, [name for name in seen if "muster" in name]]
    """
    assert job(script).seen == job().seen == [[True, []]] * 2


# Unsafe imports

UNSAFE = {
    "subscript": ("os.environ['RANK']", "reads the environment variable RANK"),
    "getenv": ("os.getenv('LOCAL_RANK', 0)", "reads the environment variable LOCAL_RANK"),
    "membership": ("'MASTER_PORT' in os.environ", "reads the environment variable MASTER_PORT"),
    "bytes": ("os.environb.get(b'RANK')", "reads the environment variable RANK"),
    "caught": ("try: os.environ['RANK']\nexcept BaseException: pass", "reads the environment variable RANK"),
    "thread": ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "starts a thread"),
    "native thread": (
        "import ctypes; c = ctypes.CDLL(None); c.pthread_create(ctypes.byref(ctypes.c_long()), None, c.pause, None)",
        "starts a native thread",
    ),
    "process": ("import subprocess as s; P = s.Popen(['cat'], stdin=s.PIPE)", "starts a process"),
    "file": ("LOG = open('log', 'a')", "keeps a file or socket open"),
    "random": ("import random; SALT = random.random()", "uses a global random generator"),
    "users-code": ("import plugin", "runs plugin.py"),
    "raises": ("if 'RANK' not in list(os.environ): raise OSError", "fails with OSError"),
    "exits": ("if 'RANK' not in list(os.environ): raise SystemExit", "fails with SystemExit"),
    "crashes": ("if 'RANK' not in list(os.environ): os.kill(PID, 9)", "crashes or exits the interpreter"),
}


@pytest.mark.parametrize(("body", "why"), UNSAFE.values(), ids=UNSAFE)
def test_an_unsafe_import_costs_only_itself_and_is_tried_once(ws, job, body, why):
    ws.write("plugin.py", STAMP)
    library(ws, "tiktoken", f"{body}\nRANK = dict(os.environ).get('RANK')")
    for tries in (1, 0):
        result = job("import einops\nimport tiktoken\nimport wandb\nseen = tiktoken.RANK\n")
        assert (result.early, result.seen) == (["einops", "wandb"], ["0", "1"])
        assert result.imports == {"einops": 1, "tiktoken": 2 + tries, "wandb": 1}
        assert f"each rank imports tiktoken itself, because it {why}" in result.line
        assert "Traceback" not in result.stderr


def test_what_an_unsafe_library_imports_is_still_preloaded(ws, job):
    library(ws, "lightning/__init__", "import einops\nfrom . import rank_zero\nimport tiktoken")
    library(ws, "lightning/rank_zero", "RANK = os.environ['RANK']")
    library(ws, "wandb", "import lightning")
    job("def main():\n    import lightning, wandb\n    return lightning.rank_zero.RANK\nseen = main()\n")
    job()
    result = job()
    assert result.seen == ["0", "1"]
    assert result.imports == {"einops": 1, "tiktoken": 1, "lightning": 2, "lightning.rank_zero": 2, "wandb": 2}
    assert (
        "each rank imports lightning itself, because lightning.rank_zero reads the environment variable RANK"
        in result.line
    )


def test_an_upgraded_library_is_tried_again(ws, job):
    library(ws, "wandb", "os.environ['RANK']")
    assert "cold start: each rank imports wandb itself" in job("import wandb\n").line
    library(ws, "wandb")
    assert job().early == ["wandb"]


def test_with_a_virtual_local_rank_the_mask_differs_by_rank(ws, job):
    library(ws, "wandb", "MASK = os.getenv('CUDA_VISIBLE_DEVICES')")
    script = "import einops, wandb\nseen = wandb.MASK\n"
    result = job(script, "torchrun --virtual-local-rank", env={"CUDA_VISIBLE_DEVICES": "5,4"})
    assert (result.early, result.seen) == (["einops"], ["5", "4"])


def test_scanning_the_environment_and_a_thread_that_has_ended_are_harmless(ws, job):
    body = """
        import threading
        dict(os.environ), os.environ.copy(), list(os.environ.items()), {**os.environ}
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()
    """
    library(ws, "einops", body)
    job("def main():\n    import einops, wandb\nmain()\n", env={"RANK": "9"})
    assert job(env={"RANK": "9"}).early == ["einops", "wandb"]


def test_a_failing_import_is_the_ranks_own_error(ws, job):
    library(ws, "wandb", "raise ValueError('broken install')")
    ws.write("train.py", "import einops\nimport wandb\n")
    result = ws.muster("run", "-n", "2", "train.py", code=1)
    cause = ws.why()["cause"]
    assert (cause["summary"], cause["where"]) == ("ValueError: broken install", "train.py:2")
    assert result.stderr.count("Traceback (most recent call last)") == 1


@pytest.mark.parametrize(("call", "early"), [("", ["einops", "wandb"]), (".cuInit(0)", ["einops"])])
def test_cuda_may_be_loaded_but_not_initialised(ws, job, call, early):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc, to build a stand-in for the GPU driver")
    driver = ws.path / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", driver], input=CUDA.encode(), check=True)
    library(ws, "wandb", f"import ctypes\nctypes.CDLL('libcuda.so.1'){call}")
    result = job("import einops, wandb\n", env={"LD_LIBRARY_PATH": str(ws.path)})
    assert result.early == early
    assert ("CUDA" in result.line) == bool(call)


def test_cuda_that_only_a_fork_would_notice(ws, job):
    """As after torch's own `is_available()`, which leaves `is_initialized()` false."""
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", ws.path / "libcuda.so.1"], input=CUDA.encode())
    body = """
        driver = __import__("ctypes").CDLL("./libcuda.so.1")
        class version: cuda = "13.0"
        class cuda:
            asked_in = None
            is_initialized = lambda: False
            _is_in_bad_fork = lambda: cuda.asked_in not in (None, os.getpid())
    """
    library(ws, "torch", body)
    library(ws, "wandb", "import torch\ntorch.cuda.asked_in = PID")
    result = job("import torch, wandb\nseen = torch.cuda._is_in_bad_fork()\n")
    assert (result.early, result.seen) == (["torch"], [False, False])
    assert "CUDA" in result.line


def test_a_used_openmp_pool_is_not_forked(ws, job):
    work = "torch.ones(1 << 22).exp().sum().item()"
    library(ws, "wandb", f"import torch\ntorch.set_num_threads(2)\n{work}")
    result = job(f"import torch, einops, wandb\nseen = {work} > 0\n", env={"OMP_NUM_THREADS": "2"})
    assert (result.early, result.seen) == (["einops"], [True, True])
    assert re.search(r"imported torch, einops .*imports wandb itself.*OpenMP", result.line)


def test_torch_takes_the_thread_count_that_other_arguments_give(ws, job):
    script = """
        import os, sys
        if "--two" in sys.argv:
            os.environ["OMP_NUM_THREADS"] = "2"
        import torch
        seen = torch.get_num_threads()
    """
    assert job(script).seen == [1, 1]
    assert job(target="train.py --two").seen == job(command="run --cold", target="train.py --two").seen


# Real libraries


def loaded_in_rank(source):
    """A script that fails if torch, or one of the libraries built on it, really runs in the rank."""
    head = """
        import sys
        def refuse(event, args):
            file = getattr(args[0], "co_filename", "") if event == "exec" else ""
            assert not file.endswith(("/torch/__init__.py", "/_dynamo/__init__.py", "/trainer.py", "/peft_model.py"))
        sys.addaudithook(refuse)
    """
    return textwrap.dedent(head) + textwrap.dedent(source)


def test_torch_really_starts_warm_and_can_use_its_threads(ws):
    """With one rank, nothing sets OMP_NUM_THREADS."""
    script = """
        import os
        import numpy, torch
        assert "OMP_NUM_THREADS" not in os.environ
        assert torch.ones(1 << 22).sum() == 1 << 22 and (numpy.ones((512, 512)) @ numpy.ones((512, 512))).min() == 512
    """
    ws.write("train.py", loaded_in_rank(script))
    assert "itself" not in ws.muster("run", "-n", "1", "train.py", timeout=90).stderr


@pytest.mark.parametrize("command", ["torchrun", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_trainer_deepspeed_and_peft_really_start_warm_from_inside_a_function(ws, command):
    """Only under deepspeed is OMP_NUM_THREADS unset."""
    script = """
        import os
        def main():
            os.environ["TOKENIZERS_PARALLELISM"] = str(False)
            from transformers import Trainer
            from peft import LoraConfig, get_peft_model
            import deepspeed, torch
            torch.distributed.init_process_group("gloo")
            model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(512, 512)), LoraConfig(target_modules=["0"]))
            model(torch.ones(512, 512)).sum().backward()
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        main()
    """
    ws.write("train.py", script)
    ws.muster(command, "-n", "1", "train.py", timeout=150)
    ws.write("train.py", loaded_in_rank(script))
    result = ws.muster(command, "-n", "2", "train.py", timeout=150)
    assert re.search(r"warm start: imported torch, transformers.*deepspeed.* once, in [\d.]+s\n", result.stderr)
