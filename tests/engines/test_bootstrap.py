"""The shell script that finds a Python for the agent."""

import subprocess
import sys

import pytest

from muster.engines.bootstrap import SHELL_SCRIPT


@pytest.mark.parametrize("new", ["launchers", "python3.12"])
def test_the_agent_needs_neither_the_ranks_python_nor_python3_to_be_new(tmp_path, new):
    (tmp_path / "python3").symlink_to("/bin/false")  # It fails the test of its version.
    (tmp_path / new).symlink_to(sys.executable)
    lines = f"{tmp_path}/python3\n{tmp_path}/launchers\nprint('started')\n"
    said = subprocess.check_output(["/bin/sh", "-c", SHELL_SCRIPT], input=lines, env={"PATH": str(tmp_path)}, text=True)
    assert said.endswith("started\n")
