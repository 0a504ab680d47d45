"""Replacing a host that has a hardware fault, on test hosts whose GPUs are those of the stand-in driver."""

import pytest

from tests.support import gpus
from tests.support.harness import Live, hurried
from tests.support.hosts import muster_on
from tests.support.steps import script

pytestmark = pytest.mark.integration


def strikes(ws, *statements, host="n2"):
    """In the first attempt the rank on `host` runs the statements and fails. Later attempts say where they ran."""
    body = "".join(f"    {line}\n" for line in ("time.sleep(0.3)", *statements, "raise RuntimeError('CUDA error')"))
    later = "if muster.attempt() > 1:\n    sys.exit(print(RANK, socket.gethostname()))\n"
    script(ws, f"{later}if socket.gethostname() == {host!r}:\n{body}idle()", imports="import muster, socket")


@pytest.fixture
def run(ws, rig, gpu_driver):
    def run(*flags, code=0):
        return muster_on(ws, rig, "run", "--hosts", "n1,n2,n3", *flags, "train.py", env=gpu_driver.env, code=code)

    gpu_driver.set(count=1)
    ws.write("train.py", "import os, socket\nprint(os.environ['RANK'], socket.gethostname())")
    return run


def test_a_spare_replaces_a_host_at_its_first_fault(ws, run, gpu_driver):
    strikes(ws, gpu_driver.statement(host="n2", gpu=0, xid=79))
    result = run("--spares", "1")
    assert sorted(result.stdout.splitlines()) == ["0 n1", "1 n3"]
    assert "GPU 0 on n2 fell off the bus (Xid 79), and rank 1 with it" in result.stderr
    assert "n3 replaces n2, which is at fault" in result.stderr


def test_a_spare_replaces_a_host_that_is_faulty_from_the_start(ws, run, gpu_driver):
    gpu_driver.set(host="n1", error=gpus.GPU_IS_LOST)
    result = run("--spares", "1")
    assert sorted(result.stdout.splitlines()) == ["0 n2", "1 n3"]
    assert "GPU 0 on n1 is lost" in result.stderr


def test_a_fault_on_a_spare_retires_only_the_spare(ws, run, gpu_driver):
    strikes(ws, gpu_driver.statement(host="n3", error=gpus.GPU_IS_LOST))
    result = run("--spares", "1")
    assert sorted(result.stdout.splitlines()) == ["0 n1", "1 n2"]
    assert "the spare n3 is retired: GPU 0 on n3 is lost" in result.stderr
    assert [each["cause"]["kind"] for each in ws.why()["earlier_attempts"]] == ["exception"]


def test_a_host_with_fewer_gpus_than_the_others_is_named(run, gpu_driver):
    gpu_driver.set(count=2)
    gpu_driver.set(host="n2", count=1)
    (line,) = (line for line in run().stderr.splitlines() if "number of GPUs" in line)
    assert "warning" in line
    assert "1 on n2" in line


def test_a_host_whose_memory_is_not_freed_in_time_is_blamed_and_replaced(ws, rig, gpu_driver):
    gpu_driver.set(count=1)
    strikes(ws, gpu_driver.statement(host="n2", used=70_000))
    muster = hurried(coordinator__state__machine__UNKILLABLE_WAIT=0.5)
    flags = "--hosts", "n1,n2,n3", "--spares", "1"
    job = Live(ws, *rig.on("n1"), *muster, "run", *flags, "train.py", env=gpu_driver.env)
    assert sorted(job.finish().splitlines()) == ["0 n1", "1 n3"]
    assert "gave up waiting: on n2, GPU 0 still holds" in job.said


def test_a_joined_host_with_a_fault_exits_and_the_others_go_on(ws, rig, gpu_driver):
    gpu_driver.set(count=1)
    strikes(ws, gpu_driver.statement(host="n2", gpu=0, xid=79))
    flags = "--nnodes=1:2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=n1:29417"
    homes = {host: {"MUSTER_HOME": str(ws.home / host)} for host in ("n1", "n2")}
    first, second = (
        Live(ws, *rig.on(host), "muster", "torchrun", *flags, "train.py", name=host, env=gpu_driver.env | home)
        for host, home in homes.items()
    )
    second.finish(1)
    assert first.finish() == "0 n1\n"
    assert ws.why(env=homes["n2"])["cause"]["kind"] == "hardware"
