import pytest

from tests.support.clusters import SHOW, Login
from tests.support.hosts import Rig
from tests.support.steps import script


@pytest.fixture(scope="module")
def cluster(needs_slurm):
    with Rig(3) as rig:
        yield rig.start_slurm()


@pytest.fixture
def login(ws, cluster):
    ws.write("show.py", SHOW)
    script(ws, "ready(); idle()", name="idle.py")
    login = Login(ws, cluster)
    yield login
    login.leave()
