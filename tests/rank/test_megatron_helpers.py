"""`--megatron-helpers`, on hosts that have no make, no compiler and no compiled helper."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import megatron_peer as peer
from tests.support.harness import BIN, ROOT
from tests.support.hosts import muster_on

pytestmark = pytest.mark.integration

FLAG = "--megatron-helpers"
GOLDEN = ROOT.parent / "shared" / "data" / "golden"

# A checkout in outline, for tests of how the flag travels: importing the real one takes seconds.
COMPILE = """
    import subprocess, sys

    def {name}():
        if subprocess.run(["make"]).returncode:
            sys.exit("Failed to compile the C++ dataset helper functions")
"""
TRAIN = """
    import numpy
    from megatron.core.datasets.utils import compile_helpers
    compile_helpers()
    from megatron.core.datasets import helpers
    print(helpers.build_sample_idx_int32(numpy.int32([5, 4]), numpy.int32([1, 0]), 3, 1, 9, True, 1).tolist())
"""
INDEX = "[[0, 0], [0, 3], [1, 2]]\n"


def outline(ws, folder=".", package="megatron/core/datasets", utils="utils", name="compile_helpers"):
    ws.write(f"{folder}/megatron/__init__.py", "")
    ws.write(f"{folder}/{package}/{utils}.py", COMPILE.format(name=name))


@pytest.fixture
def bare(ws):
    """A workspace whose PATH has bash and the Python environment alone."""
    (ws.path / "bin").mkdir()
    (ws.path / "bin" / "bash").symlink_to(shutil.which("bash"))
    ws.env["PATH"] = f"{BIN}{os.pathsep}{ws.path / 'bin'}"
    assert not any(shutil.which(tool, path=ws.env["PATH"]) for tool in ("make", "g++"))
    return ws


@pytest.fixture
def checkout(bare):
    outline(bare)
    bare.write("megatron/core/datasets/helpers.py", "from megatron.core.datasets.helpers_cpp import *\n")
    bare.write("train.py", TRAIN)
    return bare


def test_megatrons_own_datasets_give_the_golden_items(bare):
    if not GOLDEN.is_dir():
        pytest.skip("needs ../shared")
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(peer.package_folder(), bare.path / "megatron", ignore=ignored, copy_function=os.symlink)
    (bare.path / "megatron" / "__init__.py").touch()  # or the installed package would fill in what this one lacks
    shutil.copy(peer.__file__, bare.path / "peer.py")
    cases = [case for kind in ("gpt", "blend") for case in json.loads((GOLDEN / f"{kind}_cases.json").read_text())]
    bare.write("cases.json", json.dumps(cases))
    bare.write(
        "train.py",
        """
        import json, os, sys
        from megatron.core.datasets.utils import compile_helpers
        compile_helpers()
        import peer

        found = []
        for case in json.load(open("cases.json")):
            blend, options = peer.golden_arguments(case, sys.argv[1])
            found.append([each and peer.summary(each) for each in peer.datasets(blend, "cache", **options)])
        assert sys.modules["megatron.core.datasets.helpers"].__file__.startswith(os.getcwd())
        assert "helpers_cpp" not in open("/proc/self/maps").read()
        json.dump(found, open("found.json", "w"))
        """,
    )
    bare.muster("torchrun", FLAG, "train.py", GOLDEN)
    for case, splits in zip(cases, json.loads((bare.path / "found.json").read_text()), strict=True):
        for found, expected in zip(splits, case["expected"].values(), strict=True):
            assert found.items() <= expected.items() if expected else found is None, case["name"]


@pytest.mark.parametrize("command", ["run", "run --cold", "torchrun", "deepspeed --no_local_rank"])
def test_every_launch_command(checkout, command):
    assert checkout.muster(*command.split(), FLAG, "-n2", "train.py").stdout == INDEX * 2


def test_behind_a_wrapper_script(checkout):
    checkout.write("go.sh", "#!/bin/sh\npython train.py && python train.py\n", executable=True)
    assert checkout.muster("run", FLAG, "-n1", "--no-python", "./go.sh").stdout == INDEX * 2


def test_in_a_task_with_and_without_a_launcher(checkout):
    checkout.write("task.yaml", "run: |\n  python train.py\n  torchrun --standalone train.py\n")
    checkout.env["PATH"] += os.pathsep + os.defpath  # for the task's own tools
    assert checkout.muster("run", FLAG, "task.yaml").stdout == INDEX * 2


def test_when_the_warm_parent_has_imported_megatron(bare):
    outline(bare, "site-packages")
    bare.write("site-packages/megatron/core/datasets/helpers.py", "from .helpers_cpp import *\n")
    library = "import os\nimport megatron.core.datasets.helpers\nfrom megatron.core.datasets.utils import *\n"
    bare.write("site-packages/einops.py", library + "importer = os.getpid()\n")
    bare.write("train.py", "    import einops, os\n    assert einops.importer != os.getpid()" + TRAIN)
    assert bare.muster("run", FLAG, "-n1", "train.py", env={"PYTHONPATH": "site-packages"}).stdout == INDEX


def test_on_other_hosts_whose_python_has_only_numpy(ws, rig, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    for name in ("numpy", "numpy.libs"):
        (packages / name).symlink_to(os.path.join(os.path.dirname(np.__path__[0]), name))
    outline(ws)
    ws.write("train.py", TRAIN)
    python = tmp_path / "env" / "bin" / "python"
    assert muster_on(ws, rig, "run", FLAG, "--hosts", "n2,n3", "--python", python, "train.py").stdout == INDEX * 2


@pytest.mark.parametrize(
    ("package", "utils", "name"),
    [("megatron.core.datasets", "utils", "compile_helpers"), ("megatron.data", "dataset_utils", "compile_helper")],
)
def test_older_releases(bare, package, utils, name):
    outline(bare, ".", package.replace(".", "/"), utils, name)
    bare.write(
        "train.py",
        f"""
        import numpy
        from {package}.{utils} import {name}
        {name}()
        from {package} import helpers
        print(helpers.build_sample_idx(numpy.int32([5, 4]), numpy.int32([1, 0]), 3, 1, 9).tolist())
        parts, samples = numpy.zeros(4, numpy.uint8), numpy.zeros(4, numpy.int64)
        helpers.build_blending_indices(parts, samples, numpy.array([0.3, 0.7]), 2, 4, False)
        print(parts, samples)
        """,
    )
    assert bare.muster("run", FLAG, "-n1", "train.py").stdout == f"{INDEX}[1 0 1 1] [0 0 1 2]\n"


def test_berts_mapping_needs_the_compiled_helper(checkout):
    arguments = (np.int64([0, 3, 6]), np.int32([4, 5, 6, 7, 8, 9]), 2, 100, 12, 0.1, 1, False, 2)
    call = f"helpers.build_mapping(*map(numpy.array, ([0, 3, 6], numpy.int32(range(4, 10)))), *{arguments[2:]})"
    again = "import megatron.core.datasets.helpers_cpp as again; print(again.__spec__.origin)"
    checkout.write("bert.py", f"{TRAIN}    print({call}.tolist())\n    {again}\n")
    checkout.muster("run", FLAG, "-n1", "bert.py", code=1)
    assert "not build_mapping, which BERT" in checkout.why()["cause"]["summary"]
    shutil.copy(peer.compiled_file(), checkout.path / "megatron" / "core" / "datasets")
    expected = f"{INDEX}{peer.compiled().build_mapping(*arguments).tolist()}\nmuster {FLAG}\n"
    assert checkout.muster("run", FLAG, "-n1", "bert.py").stdout == expected


def test_preflight_knows_what_the_flag_supplies(checkout):
    checkout.write("direct.py", "import megatron.core.datasets.helpers_cpp\n")
    assert FLAG in checkout.muster("check", "direct.py", code=1).stderr
    assert "helpers_cpp" not in checkout.muster("check", FLAG, "direct.py").stderr


@pytest.mark.parametrize("make", [None, "exit 2", "exit 0"], ids=["missing", "fails", "builds nothing"])
def test_without_the_flag_the_verdict_names_it(checkout, make):
    if make:
        checkout.write("bin/make", f"#!/bin/sh\n{make}\n", executable=True)
    checkout.muster("run", "-n1", "train.py", code=1)
    assert FLAG in checkout.why()["cause"]["hint"]


def test_a_missing_make_elsewhere_is_not_megatrons(bare):
    bare.write("train.py", "import subprocess\nsubprocess.run(['make'])\n")
    assert FLAG not in bare.muster("run", "-n1", "train.py", code=1).stderr
