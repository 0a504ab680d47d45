import os
import shutil
import signal

import hypothesis
import pytest

from tests.support.cgroups import memory_limit
from tests.support.gpus import ScriptedDriver, build_driver
from tests.support.harness import Workspace
from tests.support.hosts import Rig
from tests.support.needs import pytest_collection_modifyitems, pytest_runtest_setup  # noqa: F401

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
hypothesis.settings.load_profile("seeded")

# nohup, and a shell that starts a background command, leave signals ignored, and every process of every test would
# inherit that. A handler is not inherited, and this one still keeps the signal from ending the tests.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

ALLOWED_SKIPS = ("needs the model hub", "needs ../shared", "needs other Pythons")


@pytest.fixture
def ws(tmp_path):
    """A folder to run jobs in. The test fails if any process of those jobs outlives it."""
    workspace = Workspace(tmp_path)
    yield workspace
    workspace.close()


@pytest.fixture(scope="session")
def needs_root():
    """Marks each test that uses it. `support/needs.py` explains these four."""


@pytest.fixture(scope="session")
def needs_slurm(needs_root):
    pass


@pytest.fixture(scope="session")
def needs_docker(needs_root):
    pass


@pytest.fixture(scope="session")
def needs_kubernetes(needs_root):
    pass


@pytest.fixture(scope="session")
def rig(needs_root):
    """Three hosts, for tests that leave them as they were. One that breaks a host makes its own `Rig`."""
    with Rig(3) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH, with the driver of four healthy GPUs."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc, to build a stand-in for the GPU driver")
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu_driver(driver, tmp_path):
    """The same driver, with a script of faults of this test's own."""
    return ScriptedDriver(driver, tmp_path / "driver")


@pytest.fixture
def limited(needs_root):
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
