"""The markers `root`, `slurm` and `docker`, for tests that cannot run on every machine.

A test that makes hosts itself carries the marker. A fixture that does so asks for the fixture `needs_root`,
`needs_slurm` or `needs_docker`, and each test that uses it is then marked.
"""

import os
import shutil

import pytest

PROGRAMS = {"root": ("ip", "sshd"), "slurm": ("slurmctld",), "docker": ("dockerd",)}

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
        missing = [program for program in PROGRAMS[name] if not shutil.which(program, path="/usr/sbin:/usr/bin:/sbin")]
        if os.geteuid() != 0 or missing:
            pytest.skip(f"needs {', '.join(missing) or 'root'}")


def require_marker(name):
    """Fails a test that uses what the marker stands for without having it, so that `make quick` stays true."""
    assert all(item.get_closest_marker(name) for item in _running), f"this test needs `@pytest.mark.{name}`"
