import os
import signal

import hypothesis
import pytest

from tests.support.cgroups import memory_limit
from tests.support.gpus import build_driver
from tests.support.harness import Workspace
from tests.support.hosts import Rig

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
hypothesis.settings.load_profile("seeded")

# A shell starts a background command with these ignored, and every process of every test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

ALLOWED_SKIPS = ("needs a GPU", "needs the model hub", "needs ../shared", "needs other Pythons")


@pytest.fixture
def ws(tmp_path):
    """A folder to run jobs in. The test fails if any process of those jobs outlives it."""
    workspace = Workspace(tmp_path)
    yield workspace
    workspace.close()


@pytest.fixture(scope="session")
def rig():
    """Three hosts, for tests that leave them as they were. One that breaks a host makes its own `Rig`."""
    with Rig(3) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH."""
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def limited():
    with memory_limit() as prefix:
        yield prefix


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    strict = report.skipped and os.environ.get("MUSTER_TESTS_STRICT")
    if strict and not any(reason in str(report.longrepr) for reason in ALLOWED_SKIPS):
        report.outcome = "failed"
        report.longrepr = f"CI allows no such skip: {report.longrepr}"
    return report
