"""What the warm parent preloads, and what it leaves to the ranks.

Most tests use stand-ins, named after libraries that Muster knows, in a folder named site-packages.
"""

import json
import re
import shutil
import subprocess
import textwrap

import pytest

# A module that holds the pid of another process was imported before the fork.
STAMP = "import os\nPID = os.getpid()\n"
REPORT = """
import json, os, sys
stamps = {name: vars(module).get("PID") for name, module in list(sys.modules.items())}
early = sorted(name for name, pid in stamps.items() if pid not in (None, os.getpid()))
print(json.dumps([int(os.environ["RANK"]), early, globals().get("seen")]))
"""
CUDA = """
static int initialised;
int cuInit(unsigned flags) { initialised = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return initialised ? 0 : 3; }
"""


def library(ws, name, body=""):
    ws.write(f"site-packages/{name}.py", STAMP + textwrap.dedent(body))


@pytest.fixture
def stand_ins(ws):
    for name in ("einops", "tiktoken", "wandb", "unheard_of"):
        library(ws, name)
    ws.env["PYTHONPATH"] = str(ws.path / "site-packages")


@pytest.fixture
def job(ws, stand_ins):
    """Runs a script on two ranks. The result has what was preloaded, each rank's `seen`, and the banner's last line."""

    def job(script, command="run", target="train.py", env=None):
        ws.write("train.py", textwrap.dedent(script) + REPORT)
        result = ws.muster(*command.split(), "-n", "2", *target.split(), env=env, timeout=90)
        (_, early, first), (_, same, second) = sorted(map(json.loads, result.stdout.splitlines()))
        assert early == same
        (result.line,) = re.findall(r"^muster: (?:warm|cold) start.*", result.stderr, re.MULTILINE)
        result.early, result.seen = early, [first, second]
        return result

    return job


def test_leading_imports_run_once_in_order_with_their_from_names(ws, job):
    note = "with open('order', 'a') as file: print(__name__, file=file)\n"
    for name in ("wandb", "einops", "hydra/__init__", "hydra/wanted", "hydra/unwanted"):
        library(ws, name, note)
    result = job("import wandb as w, json\nfrom hydra import wanted\nfrom einops import PID as pid\n")
    assert (ws.path / "order").read_text().split() == ["wandb", "hydra", "hydra.wanted", "einops"]
    assert result.early == ["einops", "hydra", "hydra.wanted", "wandb"]
    assert "wandb, hydra, einops" in result.line
    assert "no more" not in result.line


def test_cold_preloads_nothing(job):
    result = job("import einops\n", "run --cold")
    assert result.early == []
    assert "cold" in result.line


def test_inert_statements_do_not_end_the_preload(job):
    script = '''
        """A docstring."""
        from __future__ import annotations
        import dataclasses, logging, os, typing
        from pathlib import Path
        HERE = Path(__file__).resolve().parent
        log = logging.getLogger(__name__)
        seen = int(os.environ["RANK"])
        @dataclasses.dataclass
        class Options:
            sizes: list = dataclasses.field(default_factory=list)
        def later():
            import unheard_of
        if typing.TYPE_CHECKING:
            import wandb
        try:
            import not_installed_anywhere
        except ImportError:
            import tiktoken
        if __name__ == "__main__":
            import einops
    '''
    result = job(script)
    assert (result.early, result.seen) == (["einops", "tiktoken"], [0, 1])


@pytest.mark.parametrize(
    "statement",
    [
        "os.environ['MODE'] = 'set'",
        "os.environ.update(MODE='set')",
        "x = os.environ.setdefault('MODE', 'set')",
        "def f(x=os.environ.setdefault('MODE', 'set')): pass",
        "class C: os.environ['MODE'] = 'set'",
        "if os.getenv('RANK'): os.environ['MODE'] = 'set'",
        "for name in ['MODE']: os.environ[name] = 'set'",
        "x = [os.environ.setdefault(name, 'set') for name in ['MODE']]",
        "configure()",
        "@configure\nclass C: pass",
        "import sets_mode",
        "import unheard_of",
    ],
)
def test_the_preload_stops_where_a_later_import_could_change(ws, job, statement):
    library(ws, "wandb", "MODE = os.environ.get('MODE')")
    library(ws, "unheard_of", "os.environ['MODE'] = 'set'")
    ws.write("sets_mode.py", "import os\nos.environ['MODE'] = 'set'\n")
    head = "import os, einops\ndef configure(*_): os.environ['MODE'] = 'set'\n"
    result = job(f"{head}{statement}\nimport wandb\nseen = wandb.MODE\n")
    assert (result.early, result.seen) == (["einops"], ["set", "set"])
    assert re.search(r"(train\.py:[34]|sets_mode\.py:2) ", result.line)


def test_a_change_to_the_path_decides_which_library_is_imported(ws, job):
    ws.write("vendored/wandb.py", "WHOSE = 'mine'\n")
    result = job("import sys, einops\nsys.path.insert(0, 'vendored')\nimport wandb\nseen = wandb.WHOSE\n")
    assert (result.early, result.seen) == (["einops"], ["mine", "mine"])


def test_an_import_on_one_rank_only_stays_there(job):
    script = "import os, sys, einops\nif os.environ['RANK'] == '0':\n    import wandb\nseen = 'wandb' in sys.modules\n"
    result = job(script)
    assert (result.early, result.seen) == (["einops"], [True, False])


@pytest.mark.parametrize("target", ["train.py", "-m train"])
def test_the_users_modules_are_followed_and_never_run(ws, job, target):
    ws.write("mine/__init__.py", STAMP + "from .models import net\n")
    ws.write("mine/models/net.py", STAMP + "import mine\nimport einops\nfrom .. import data\n")
    ws.write("mine/data.py", STAMP + "import tiktoken\nRANK = os.environ['RANK']\n")
    result = job("import mine\nimport wandb\nseen = mine.data.RANK\n", target=target)
    assert (result.early, result.seen) == (["einops", "tiktoken", "wandb"], ["0", "1"])


def test_an_editable_checkout_or_a_file_with_a_librarys_name_is_the_users(ws, job):
    ws.write("checkout/trl/__init__.py", STAMP + "import einops\n")
    ws.write("wandb.py", STAMP + "import tiktoken\n")
    result = job("import trl, wandb\n", env={"PYTHONPATH": f"{ws.path}/checkout:{ws.env['PYTHONPATH']}"})
    assert result.early == ["einops", "tiktoken"]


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


UNSAFE = {
    "subscript": ("os.environ['RANK']", "RANK"),
    "getenv": ("os.getenv('LOCAL_RANK', 0)", "LOCAL_RANK"),
    "membership": ("'MASTER_PORT' in os.environ", "MASTER_PORT"),
    "bytes": ("os.environb.get(b'RANK')", "RANK"),
    "default": ("os.environ.setdefault('LOCAL_RANK', '0')", "LOCAL_RANK"),
    "caught": ("try: os.environ['RANK']\nexcept BaseException: pass", "RANK"),
    "thread": ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "thread"),
    "users-code": ("import plugin", "plugin.py"),
    "raises": ("if 'RANK' not in list(os.environ): raise OSError", "OSError"),
    "exits": ("if 'RANK' not in list(os.environ): raise SystemExit", "SystemExit"),
    "crashes": ("if 'RANK' not in list(os.environ): os.kill(PID, 9)", "ends the interpreter"),
}


@pytest.mark.parametrize(("body", "why"), UNSAFE.values(), ids=UNSAFE)
def test_only_what_comes_before_an_unsafe_import_is_preloaded(ws, job, body, why):
    ws.write("plugin.py", STAMP)
    library(ws, "tiktoken", f"{body}\nRANK = dict(os.environ).get('RANK')")
    result = job("import einops\nimport tiktoken\nimport wandb\nseen = tiktoken.RANK\n")
    assert (result.early, result.seen) == (["einops"], ["0", "1"])
    assert re.search(rf"warm start: imported einops .*import tiktoken.*train\.py:2.*{why}", result.line)
    assert "Traceback" not in result.stderr


def test_an_unsafe_first_import_makes_a_cold_start_and_restarts_still_work(ws, job):
    library(ws, "einops", "RANK = os.environ['RANK']")
    script = "import os, einops\nseen = einops.RANK\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n"
    result = job(script, "run --max-restarts 1")
    assert (result.early, result.seen) == ([], ["0", "1"])
    assert re.search(r"cold start.*import einops.*RANK", result.line)


def test_a_restart_is_warm_too(ws, job):
    library(ws, "einops", "open('imported', 'x').close()")
    result = job("import os, einops\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n", "run --max-restarts 1")
    assert result.early == ["einops"]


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
    assert job("import einops, wandb\n", env={"RANK": "9"}).early == ["einops", "wandb"]


def test_a_failing_import_is_the_ranks_own_error(ws, stand_ins):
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
    body = """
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
    assert re.search(r"imported torch, einops .*import wandb.*OpenMP", result.line)


@pytest.mark.parametrize(
    ("rest", "preloaded"),
    [
        ("def step(): torch.optim.SGD", True),
        ("def step(): torch.nn.parallel.DistributedDataParallel", True),
        ("os.environ['UNRELATED'] = '1'\ndef step(): torch.optim.SGD", True),
        ("def step(): torch.ones", False),
        ("def step(): os.environ['TORCHDYNAMO_DISABLE'] = '1'; torch.optim.SGD", False),
        ("def step(): os.environ['READ_ON_IMPORT'] = '1'; torch.optim.SGD", False),
        ("def step(name): os.environ[name] = '1'; torch.optim.SGD", False),
    ],
)
def test_dynamo_is_preloaded_only_where_it_is_needed_and_safe(ws, job, rest, preloaded):
    library(ws, "torch/__init__")
    library(ws, "torch/_dynamo", "os.getenv('READ_ON_IMPORT')")
    assert job(f"import os, torch\n{rest}\n").early == ["torch", "torch._dynamo"][: 1 + preloaded]


def test_dynamo_does_not_load_a_library_that_the_script_would_find_elsewhere(ws, job):
    library(ws, "torch/__init__")
    library(ws, "torch/_dynamo", "import einops")
    ws.write("vendored/einops.py", "")
    script = "import sys, torch\nsys.path.insert(0, 'vendored')\nimport einops\ndef step(): torch.optim.SGD\n"
    assert job(f"{script}seen = 'vendored' in einops.__file__\n").seen == [True, True]


@pytest.mark.parametrize("command", ["run", "torchrun", "deepspeed"])
def test_torch_really_starts_warm_and_can_use_its_threads(ws, command):
    """With one rank, no command sets OMP_NUM_THREADS."""
    ws.write(
        "train.py",
        """
        import os, sys
        early = set(sys.modules)
        import numpy, torch
        assert "OMP_NUM_THREADS" not in os.environ and {"numpy", "torch"} <= early
        assert torch.ones(1 << 22).sum() == 1 << 22 and (numpy.ones((512, 512)) @ numpy.ones((512, 512))).min() == 512
        """,
    )
    assert "no more" not in ws.muster(command, "-n", "1", "train.py", timeout=90).stderr


@pytest.mark.parametrize(("command", "first"), [("run", 0), ("torchrun", 1), ("deepspeed", 2)])
def test_trainer_deepspeed_and_peft_really_start_warm(ws, command, first):
    """Each takes its turn at being first, and so at loading torch. Only under deepspeed is OMP_NUM_THREADS unset."""
    imports = ["from transformers import Trainer", "from peft import LoraConfig, get_peft_model", "import deepspeed"]
    rest = """
        import torch
        missing = {"torch", "torch._dynamo", "transformers.trainer", "deepspeed", "peft"} - early
        assert not missing, missing
        torch.distributed.init_process_group("gloo")
        model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(512, 512)), LoraConfig(target_modules=["0"]))
        model(torch.ones(512, 512)).sum().backward()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    lines = ["import sys", "early = set(sys.modules)", *imports[first:], *imports[:first], textwrap.dedent(rest)]
    ws.write("train.py", "\n".join(lines))
    result = ws.muster(command, "-n", "2", "train.py", timeout=150)
    assert "warm start: imported" in result.stderr
    assert "no more" not in result.stderr
