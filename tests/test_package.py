"""Muster as a stranger installs it: outside the checkout, with nothing else, on the oldest Python."""

import glob
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from muster.cli import COMMANDS
from tests.support.demo import EXAMPLE, losses
from tests.support.harness import ROOT

pytestmark = pytest.mark.integration

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-index", "--no-deps"]


def oldest_python():
    for python in [*glob.glob(os.path.expanduser("~/.pyenv/versions/3.10*/bin/python")), shutil.which("python3.10")]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    return pytest.skip("needs Python 3.10")


def build(source, folder):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--no-build-isolation", "--wheel-dir", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(wheel, python, folder):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run([*PIP, "--python", folder / "bin/python", "install", *OFFLINE, wheel], check=True)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    return install(wheel, oldest_python(), tmp_path_factory.mktemp("bare"))


def test_the_wheel_is_whole_and_requires_no_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode().splitlines()
    sources = (path for path in (ROOT / "src").rglob("*.*") if path.suffix != ".pyc")
    assert {str(path.relative_to(ROOT / "src")) for path in sources} <= names
    required = [line.split()[1] for line in metadata if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert sorted(name.partition(">")[0] for name in required) == ["cloudpickle", "pathspec", "pyyaml", "tomli"]


def test_the_wheel_runs_the_demo_with_the_python_on_path(ws, bare):
    result = ws.run(bare / "muster", "run", "-n", "2", EXAMPLE, "--steps", "12", "--batch", "2")
    assert result.returncode == 0, result.stderr
    assert losses(result.stdout)[-1] < losses(result.stdout)[0]
    assert ws.run(bare / "python", "-m", "muster", "report").returncode == 0


def test_a_git_url_gives_the_same_wheel_which_runs(ws, wheel, tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "src", clone / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm test"
    subprocess.run(commit, shell=True, cwd=clone, check=True)
    from_git = build(f"git+{clone.as_uri()}", tmp_path / "wheel")
    assert zipfile.ZipFile(from_git).namelist() == zipfile.ZipFile(wheel).namelist()
    commands = install(from_git, sys.executable, tmp_path / "env")
    ws.write("train.py", "import muster; print(muster.__file__)")
    assert ws.run(commands / "muster", "run", "--python", commands / "python", "train.py").stdout.startswith(
        str(tmp_path / "env")
    )


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("-m muster data info corpus", "data"),
        ("-c 'from muster import data; data.open(\"corpus\")'", "data"),
        ("-m muster.recipes.sft --help", "train"),
        ("-m muster run -m muster.recipes.pretrain", "train"),
    ],
)
def test_a_missing_extra_names_the_command_that_adds_it(ws, bare, command, extra):
    result = ws.run("/bin/sh", "-c", f"python {command}", env={"PATH": str(bare)})
    assert result.returncode
    assert re.search(rf'pip install .*"\.\[{extra}\]"` in a clone of Muster', result.stderr)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples_and_needs_no_library(ws, bare, command):
    result = ws.run(bare / "python", "-m", "muster", *command.split(), "--help")
    assert result.returncode == 0, result.stderr
    assert f"  muster {command}" in result.stdout.partition("examples:")[2]


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_demo_trains_beside_the_oldest_torch(ws, wheel, tmp_path):
    commands = install(wheel, oldest_python(), tmp_path / "old")
    subprocess.run([*PIP, "--python", commands / "python", "install", "torch==2.0.1", "numpy<2", wheel], check=True)
    result = ws.run(commands / "muster", "run", "-n", "2", EXAMPLE, "--steps", "12", "--batch", "2")
    shutil.rmtree(tmp_path / "old")  # it is several gigabytes
    assert result.returncode == 0, result.stderr
    assert "warm start: imported torch" in result.stderr
    assert losses(result.stdout)[-1] < losses(result.stdout)[0]
