"""What is found before the start. Only a certain failure is refused, and the user's code is never run to find it."""

import hashlib
import re
import sys
import venv

import pytest

from muster.rank.analysis import requirements

RAN = "open('ran', 'w').close()\n"
ADD_VENDOR = "import sys\ndef add():\n    sys.path.append('vendor')\n"


def lines_with(text, *parts):
    return [line for line in text.splitlines() if all(part in line for part in parts)]


def library(folder, name, version="1.0", source=""):
    (folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (folder / f"{name}-{version}.dist-info" / "RECORD").write_text(f"{name}.py,,\n")
    (folder / f"{name}.py").write_text(source)


@pytest.fixture
def pythons(tmp_path):
    """A bare environment for each host: the flags that name them, and the folder of each one's libraries."""
    flags, folders = [], {}
    for host in ("n1", "n2", "n3"):
        venv.create(tmp_path / host, symlinks=True)
        flags += ["--python", f"{host}={tmp_path / host / 'bin' / 'python'}"]
        folders[host] = next((tmp_path / host).glob("lib/*/site-packages"))
    return flags, folders


def test_all_findings_come_at_once_and_nothing_runs(ws):
    ws.write("train.py", RAN + "import sklearn\nimport model.layers\nimport broken\n")
    ws.write("model/__init__.py", RAN)
    ws.write("model/layers.py", "from . import attention\n")
    ws.write("model/attention.py", "import os\nfrom absent_kernel.ops import fused\n")
    ws.write("broken.py", "a = 1\nb = 2\ndef step(:\n")
    for name in ("ast", "hashlib", "pathlib", "packaging"):  # the checker's own imports must not find these
        ws.write(f"{name}.py", RAN)
    ws.write("requirements.txt", "numpy>=1\n")
    stderr = ws.muster("run", "-n", "2", "train.py", code=1).stderr
    assert len(lines_with(stderr, "no module named 'sklearn'", sys.executable)) == 1
    assert "install scikit-learn" in stderr
    assert "'absent_kernel'" in stderr
    assert "model/attention.py:2" in stderr
    assert lines_with(stderr, "broken.py:3", "SyntaxError")
    assert ws.why()["cause"]["kind"] == "check"
    assert not (ws.path / "ran").exists()


@pytest.mark.parametrize(
    "source",
    [
        "from absent import thing",
        "import json, absent.part as part",
        "import argparse, logging, os\nlogging.basicConfig()\nos.environ['A'] = '1'\nimport absent",
        "import helper\nimport absent",
        "def prepare():\n    exec('1')\nimport absent",
        "import sys\nsys.path.append('vendor')\nimport absent",
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self): print()\nimport absent",
    ],
)
def test_a_certain_import_is_refused(ws, source):
    ws.write("helper.py", ADD_VENDOR + "if __name__ == '__main__':\n    add()\n")
    ws.write("train.py", source)
    assert "no module named 'absent'" in ws.muster("check", "train.py", code=1).stderr


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    import absent\nexcept ImportError:\n    pass",
        "import contextlib\nwith contextlib.suppress(ImportError):\n    import absent",
        "import sys\nif sys.platform == 'win32':\n    import absent",
        "def export():\n    import absent",
        "class Model:\n    def export(self):\n        import absent",
        "try:\n    import needs_it\nexcept Exception:\n    pass",
        "import sys\nsys.exit()\nimport absent",
    ],
)
def test_an_uncertain_import_is_only_mentioned_by_check(ws, source):
    ws.write("needs_it.py", "import absent\n")
    ws.write("train.py", source)
    assert lines_with(ws.muster("check", "train.py").stderr, "warning", "'absent'")
    assert "warning" not in ws.muster("run", "train.py").stderr


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("try:\n    import absent\nexcept ImportError:\n    pass\nabsent.init()", "no module named 'absent'"),
        (
            "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\nraise RuntimeError('invalid device ordinal')",
            "train.py:2 sets CUDA_VISIBLE_DEVICES",
        ),
    ],
)
def test_a_doubt_comes_back_in_the_verdict_of_a_job_that_fails_that_way(ws, source, found):
    ws.write("train.py", source)
    before, _, verdict = ws.muster("run", "train.py", code=1).stderr.partition("job failed")
    assert found not in before
    assert lines_with(verdict, "preflight found", found)
    ws.write("train.py", source.replace("absent.init()", "1 / 0").replace("invalid", "other"))
    assert found not in ws.muster("run", "train.py", code=1).stderr


@pytest.mark.parametrize(
    "edit",
    [
        "sys.path.append(os.path.abspath(os.path.join(os.path.dirname(__file__), os.path.pardir)))",
        "ROOT = Path(__file__).resolve().parents[1]\nsys.path.insert(0, str(ROOT))",
        "sys.path += ['training']",
    ],
)
def test_a_path_edit_of_constants_is_followed(ws, edit):
    ws.write("training/step1/main.py", f"import os, sys\nfrom pathlib import Path\n{edit}\nfrom utils.data import x\n")
    ws.write("training/utils/data.py", "x = 1\n")
    assert "warning" not in ws.muster("run", "training/step1/main.py").stderr
    ws.write("training/utils/data.py", "import absent\n")
    assert "utils/data.py:1" in ws.muster("check", "training/step1/main.py", code=1).stderr


PROVIDERS = {
    "variable": "import os, sys\nsys.path.append(os.environ['VENDOR'])",
    "assignment": "import sys\nsys.path = ['vendor', *sys.path]",
    "alias": "from sys import path as search\nsearch.append('vendor')",
    "alias extended": "from sys import path\npath += ['vendor']",
    "renamed": "import sys as system\nsystem.path.append('vendor')",
    "site": "from site import addsitedir as add\nadd('vendor')",
    "function": "from paths import add as prepare\nprepare()",
    "star": "from paths import *\nadd()",
    "defined later": "import paths\ndef first():\n    second()\ndef second():\n    paths.add()\nfirst()",
    "constructor": "import paths\nclass A:\n    def __init__(self):\n        paths.add()\nclass B(A): pass\nB()",
    "method": "import paths\nclass A:\n    def go(self):\n        paths.add()\na = A()\na.go()",
    "decorator": "import paths\ndef early(f):\n    paths.add()\n@early\ndef main(): pass",
    "wrapper": "import paths\ndef d(f):\n    def w(): paths.add()\n    return w\n@d\ndef go(): pass\ngo()",
    "table": "import paths\nfor step in [paths.add]:\n    step()",
    "thread": "import paths, threading\nt = threading.Thread(target=paths.add)\nt.start()\nt.join()",
    "inner import": "def prepare():\n    import adds\nprepare()",
    "dynamic import": "import importlib\nimportlib.import_module('ad' + 'ds')",
    "by parameter": "import importlib\ndef get(name):\n    importlib.import_module(name)\nget('json')\nget('adds')",
    "stub": "import sys\nsys.modules['late'] = sys",
    "written": "with open('late.py', 'w') as file:\n    file.write('')",
    "printed": "print('x = 1', file=open('late.py', 'w'), flush=True)",
    "copied": "from shutil import copy\ncopy('vendor/late.py', '.')",
    "library": "import rooter\nrooter.setup_root()",
    "on import": "import on_import",
    "pip": "import subprocess, sys\nsubprocess.run([sys.executable, 'pip.py', 'install', 'late'])",
    "shell": "import os\nos.system('cp vendor/late.py .')",
}


@pytest.mark.parametrize("how", PROVIDERS)
def test_a_script_that_provides_a_module_is_not_refused(ws, how):
    ws.write("vendor/late.py", "")
    ws.write("pip.py", "open('late.py', 'w')\n")
    ws.write("paths.py", ADD_VENDOR)
    ws.write("adds.py", ADD_VENDOR + "add()\n")
    library(ws.path / "libraries", "rooter", source=ADD_VENDOR + "setup_root = add\n")
    library(ws.path / "libraries", "on_import", source=ADD_VENDOR + "add()\n")
    ws.write("train.py", f"{PROVIDERS[how]}\nimport late\n")
    result = ws.muster("run", "train.py", env={"VENDOR": "vendor", "PYTHONPATH": str(ws.path / "libraries")})
    assert "warning" not in result.stderr


def test_imports_for_type_checkers_are_passed_over(ws):
    ws.write("train.py", "import typing\nif typing.TYPE_CHECKING:\n    import absent\n")
    assert "absent" not in ws.muster("check", "train.py").stderr


def test_a_module_is_checked_through_its_packages(ws):
    ws.write("space/project/__init__.py", "import absent\n")
    ws.write("space/project/__main__.py", "import space.missing\n")
    stderr = ws.muster("check", "-m", "space.project", code=1).stderr
    assert "'absent'" in stderr
    assert "'space.missing'" in stderr
    assert "'nowhere'" in ws.muster("check", "-m", "nowhere.train", code=1).stderr


def test_no_check_lets_the_script_meet_its_own_error(ws):
    ws.write("train.py", RAN + "import absent\n")
    ws.muster("run", "--no-check", "train.py", code=1)
    assert (ws.path / "ran").exists()
    assert ws.why()["cause"]["kind"] == "exception"


def test_check_prints_the_plan_and_starts_nothing(ws):
    ws.write("train.py", RAN)
    result = ws.muster("check", "-n", "2", "--env", "KEY=private", "train.py", "--lr", "3 e")
    shown = result.stdout + result.stderr
    for fact in ("train.py --lr '3 e'", str(ws.path), "ranks 0, 1", "KEY", sys.executable):
        assert fact in shown
    assert "private" not in shown
    assert not (ws.path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "met"),
    [
        ("Some_Lib", True),
        ("some.lib[extra] >= 1.2, <2  # why", True),
        ("some-lib==1.5.0", True),
        ("some-lib~=1.4 \\\n    --hash=sha256:00ff", True),
        ("some-lib @ https://example.invalid/some.zip", True),
        ("absent; sys_platform == 'win32'", True),
        ("--extra-index-url https://example.invalid\n-e .\n./wheels/a-1-py3-none-any.whl\n# absent", True),
        ("git+https://example.invalid/a.git#egg=a", True),
        ("-r requirements.txt\n-r missing.txt\nsome-lib===what is this", True),
        ("some-lib>=2\r", False),
        ("some-lib==1.4 --hash=sha256:00ff", False),
        ("\ufeffabsent", False),
        ("absent>=1; python_version >= '3'", False),
        ("-r more/base.txt", False),
    ],
)
def test_requirements_as_people_write_them(ws, line, met):
    ws.write("more/base.txt", "absent\n")
    path = ws.write("requirements.txt", line.encode())
    assert (not list(requirements.unmet(str(path), {"some-lib": "1.5.0+cu121"}))) == met


def test_unmet_requirements_only_warn(ws):
    ws.write("requirements.txt", "pytest<1\nabsent\npsutil\n")
    ws.write("train.py", "")
    (line,) = lines_with(ws.muster("check", "train.py").stderr, "warning", "requirements.txt")
    assert f"pytest<1 (has {pytest.__version__})" in line
    assert "absent" in line
    assert "psutil" not in line


def test_only_a_busy_gpu_that_the_job_takes_is_named(ws, gpu_driver):
    gpu_driver.set(gpu=1, used=70_000)
    ws.write("train.py", "")
    env = gpu_driver.env
    (line,) = lines_with(ws.muster("run", "train.py", env=env).stderr, "busy")
    assert "GPU 1" in line
    assert "busy" not in ws.muster("run", "train.py", env=env | {"CUDA_VISIBLE_DEVICES": "0,2"}).stderr
    assert lines_with(ws.muster("run", "-n", "5", "train.py", env=env).stderr, "warning", "4 visible")


def test_small_shared_memory_and_a_full_disk_warn(ws, rig):
    mounts = "mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o size=1m none /mnt/local && cd /mnt/local"
    command = f"{mounts} && muster run {ws.write('train.py', '')}"
    result = ws.run(*rig.on("n1"), "unshare", "--mount", "sh", "-c", command)
    assert result.returncode == 0, result.stderr
    assert lines_with(result.stderr, "warning", "/dev/shm", "64")
    assert lines_with(result.stderr, "warning", "/mnt/local", "free")


def test_findings_are_grouped_by_host(ws, rig):
    library(rig.local("n1") / "grouped", "only_on_n1")
    ws.write("train.py", RAN + "import only_on_n1\nimport absent\n")
    argv = ["muster", "run", "--hosts", "n1,n2,n3", "train.py"]
    result = ws.run(*rig.on("n1"), *argv, env={"PYTHONPATH": "/mnt/local/grouped"})
    assert result.returncode == 1
    (some,) = lines_with(result.stderr, "no module named 'only_on_n1'")
    assert some.strip().startswith("n2, n3:")
    assert len(lines_with(result.stderr, "no module named 'absent'")) == 1
    assert (ws.why()["cause"]["kind"], ws.why()["cause"]["hosts"]) == ("check", ["n1", "n2", "n3"])
    assert not (ws.path / "ran").exists()


def test_a_missing_script_interpreter_and_host_are_told_together(ws, rig):
    flags = ["--hosts", "n1,n2,n3,10.77.0.9", "--python", "n3=/mnt/local/no/python"]
    (rig.local("n1") / "lone.py").write_text("")
    result = ws.run(*rig.on("n1"), "muster", "check", *flags, "/mnt/local/lone.py")
    assert result.returncode in (1, 2)
    assert lines_with(result.stderr, "n2", "lone.py")
    assert lines_with(result.stderr, "n3", "/mnt/local/no/python")
    assert lines_with(result.stderr, "10.77.0.9", "not reached")


def test_differences_between_hosts_warn(ws, rig, pythons):
    flags, folders = pythons
    for host, folder in folders.items():
        library(folder, "used", "2.0" if host == "n3" else "1.0")
        library(folder, "unused", host[1])
        (rig.local(host) / "settings.py").write_text(f"RATE = {host == 'n2'}\n")
    ws.write("train.py", "import sys\nsys.path.append('/mnt/local')\nimport used, settings\n")
    result = ws.run(*rig.on("n1"), "muster", "run", "--hosts", "n1,n2,n3", *flags, "train.py")
    assert result.returncode == 0, result.stderr
    assert len(lines_with(result.stderr, "differs")) == 2
    assert lines_with(result.stderr, "used differs", "2.0 on n3")
    assert lines_with(result.stderr, "settings.py differs", "on n2")


def test_a_foretold_failure_names_every_warned_host(ws, rig, pythons):
    flags, folders = pythons
    library(folders["n1"], "metrics")
    source = "import os, time\nif os.environ['RANK'] == '2':\n    import metrics\ntime.sleep(600)\n"
    ws.write("train.py", source)
    assert ws.run(*rig.on("n1"), "muster", "run", "--hosts", "n1,n2,n3", *flags, "train.py").returncode == 1
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"], cause["hosts"]) == ("exception", [2], ["n2", "n3"])


def test_a_variable_that_the_script_reads_never_differs_silently(ws, rig):
    ws.write("train.py", "import os\nprint(os.environ.get('LR'), os.getenv('UNSET'), os.environ['HOME'])\n")

    def warnings(*flags, hosts="n1,n2,n3"):
        result = ws.run(*rig.on("n1"), "muster", "run", "--hosts", hosts, *flags, "train.py", env={"LR": "0.000017"})
        assert result.returncode == 0, result.stderr
        return lines_with(result.stderr, "warning")

    for hosts in ("n1,n2,n3", "n2,n3"):
        (line,) = warnings(hosts=hosts)
        assert "n2, n3: the script reads LR, which is set in the launching shell but not on this host" in line
    assert warnings("--env", "LR") == []
    digest = hashlib.sha256(b"0.000017").hexdigest()[:8]
    assert not [path for path in ws.home.rglob("events.jsonl") if re.search(f"0.000017|{digest}", path.read_text())]


def test_hosts_that_join_compare_the_variables_that_the_script_reads(ws, rig):
    ws.write("train.py", "import os\nos.getenv('SEED')\n")
    argv = ["muster", "torchrun", "--nnodes=2", "--master-addr=10.77.0.1", "--master-port=29877"]
    hosts = [
        ws.start(*rig.on(f"n{rank + 1}"), *argv, f"--node-rank={rank}", "train.py", env={"SEED": f"s{rank}"})
        for rank in range(2)
    ]
    for said in [host.communicate(timeout=100)[1] for host in hosts]:
        assert lines_with(said, "warning", "the script reads SEED, which differs between hosts")
