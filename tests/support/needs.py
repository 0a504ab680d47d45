"""The markers `root`, `slurm`, `docker` and `kubernetes`, for tests that cannot run on every machine.

A test that makes hosts itself carries the marker. A fixture that does so asks for the fixture `needs_root`,
`needs_slurm` and so on, and each test that uses it is then marked.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

PROGRAMS = {
    "root": ("ip", "sshd"),
    "slurm": ("slurmctld",),
    "docker": ("dockerd",),
    "kubernetes": ("kubelet", "containerd"),
}
KUBERNETES_BIN = Path(sys.prefix, "kubernetes", "bin")  # The Makefile installs these programs there.
_PATH = f"/usr/sbin:/usr/bin:/sbin:{KUBERNETES_BIN}"

_running = []


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for name in PROGRAMS:
            if f"needs_{name}" in item.fixturenames:
                item.add_marker(name)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _running[:] = [item]
    for name in filter(item.get_closest_marker, PROGRAMS):
        missing = [program for program in PROGRAMS[name] if not shutil.which(program, path=_PATH)]
        if os.geteuid() != 0 or missing:
            pytest.skip(f"needs {', '.join(missing) or 'root'}")


def require_marker(name):
    """Fails a test that uses what the marker stands for without having it, so that `make quick` stays true."""
    assert all(item.get_closest_marker(name) for item in _running), f"this test needs `@pytest.mark.{name}`"
