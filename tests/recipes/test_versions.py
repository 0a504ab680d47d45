"""A recipe in an environment whose libraries are too old."""

import sys

import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.integration


def import_recipes(ws, **versions):
    for name, version in versions.items():
        ws.write(f"{name}.py", "")
        ws.write(f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    return ws.run(sys.executable, "-c", "import muster.recipes")


def test_each_library_that_is_too_old_is_named(ws):
    result = import_recipes(ws, torch="2.5.1+cu121", transformers="4.57.3")
    assert result.returncode == 1
    assert "need torch 2.8 or newer, and this is 2.5.1+cu121; and transformers 5.0 or newer" in result.stderr


@pytest.mark.parametrize("version", ["2.8.0a0+5228986c39.nv25.06", "2.10.0"])
def test_a_vendors_prerelease_and_a_later_release_pass(ws, version):
    assert import_recipes(ws, torch=version, transformers="5.0.0rc1").returncode == 0


def test_the_extra_asks_for_the_same_versions():
    from muster.recipes.versions import OLDEST

    pyproject = (ROOT / "pyproject.toml").read_text()
    assert all(f'"{name}>={oldest}' in pyproject for name, oldest in OLDEST.items())
