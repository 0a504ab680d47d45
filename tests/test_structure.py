"""Rules about the source that import-linter cannot state."""

import ast
import sys

import pytest

from tests.support.harness import ROOT

PACKAGE = ROOT / "src" / "muster"
# A host needs only Python, and a plain launch imports nothing else. These files serve the features that need more.
NEED_A_LIBRARY = {
    "cli/defaults.py": {"tomli"},  # On Python 3.10, which has no tomllib.
    "api/pickles.py": {"cloudpickle"},
    "hardware_check/measure.py": {"torch"},
    "hardware_check/ranks.py": {"torch"},
    "rank/store_server.py": {"torch"},
    "schedulers/kubernetes/manifests.py": {"yaml"},
    "schedulers/kubernetes/template.py": {"yaml"},
    "schedulers/sky/cluster.py": {"sky"},
    "schedulers/sky/task.py": {"yaml"},
    "sync/listing.py": {"pathspec"},
    "tasks/parse.py": {"yaml"},
}
NOT_THE_LAUNCHER = ("data/", "checkpoint/", "training/", "recipes/", "cli/data/")


@pytest.fixture(scope="module")
def trees():
    return {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_launcher_imports_only_the_standard_library(trees):
    own = {*sys.stdlib_module_names, "muster", "_muster_rank", "_typeshed"}
    libraries = {
        name: set(imported(tree)) - own for name, tree in trees.items() if not name.startswith(NOT_THE_LAUNCHER)
    }
    assert {name: found for name, found in libraries.items() if found} == NEED_A_LIBRARY


@pytest.mark.parametrize(
    ("record", "home"),
    [
        ("Job", "launch/build.py"),
        ("Plan", "launch/plan.py"),
        ("Assignment", "job/plan.py"),
        ("Verdict", "diagnosis/verdict.py"),
    ],
)
def test_a_record_is_built_in_one_place(trees, record, home):
    def builds(tree):
        return any(
            isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == record for node in ast.walk(tree)
        )

    assert [name for name, tree in trees.items() if not name.startswith(NOT_THE_LAUNCHER) and builds(tree)] == [home]
