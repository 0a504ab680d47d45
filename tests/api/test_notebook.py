"""`muster.run` in a real Jupyter kernel."""

import signal

import pytest
from jupyter_client import KernelManager

from tests.support.harness import wait_until

pytestmark = pytest.mark.integration

TRAIN = """
import dataclasses, muster, torch, torch.distributed as dist

@dataclasses.dataclass
class Config:
    scale: int

def train(config):
    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1.0]) * config.scale
    dist.all_reduce(total)
    print("rank", dist.get_rank(), "has", total.item())
    dist.destroy_process_group()
    return total, config
"""
SLEEPS = """
import muster, os, time
def train():
    print("sleeping")
    time.sleep(1000)
muster.run(train)
"""


class Notebook:
    def __init__(self, ws):
        self.manager = KernelManager(transport="ipc", ip=str(ws.path.parent / "kernel"))
        self.manager.start_kernel(cwd=ws.path, env=ws.env | {"IPYTHONDIR": str(ws.home / "ipython")})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=60)

    def cell(self, code, on_output=lambda text: None):
        """Returns what the cell shows, by stream, and its error if it has one."""
        shown = {"stdout": "", "stderr": "", "error": None}

        def on_message(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] += content["text"]
                on_output(content["text"])
            elif message["msg_type"] == "error":
                shown["error"] = content

        self.client.execute_interactive(code, output_hook=on_message, timeout=100)
        return shown


@pytest.fixture
def notebook(ws):
    notebook = Notebook(ws)
    yield notebook
    notebook.client.stop_channels()
    notebook.manager.shutdown_kernel(now=True)


def test_cells_train_fail_and_are_interrupted(ws, notebook):
    notebook.cell(TRAIN)
    shown = notebook.cell("results = muster.run(train, args=(Config(2),), n=2)")
    assert sorted(shown["stdout"].splitlines()) == ["rank 0 has 6.0", "rank 1 has 6.0"], shown
    assert "warm start: imported torch" in shown["stderr"]
    assert notebook.cell("print(results[1][0], results[1][1] == Config(2))")["stdout"] == "tensor([6.]) True\n"

    notebook.cell("def broken():\n    return {}['image']")
    error = notebook.cell("muster.run(broken, n=2)")["error"]
    assert error["ename"] == "JobFailed" and "return {}['image']" in error["evalue"]

    shown = notebook.cell(SLEEPS, lambda text: "sleeping" in text and notebook.manager.interrupt_kernel())
    assert shown["error"]["ename"] == "KeyboardInterrupt"
    assert len(ws.processes()) == 1 and ws.why()["status"] == "stopped"
    assert notebook.cell("print(muster.run(lambda: 1))")["stdout"] == "[1]\n"


def test_a_kernel_that_dies_takes_its_job_with_it(ws, notebook):
    notebook.client.execute(SLEEPS)
    wait_until(lambda: any("sleeping" in log.read_text() for log in ws.home.rglob("rank-0.stdout")))
    notebook.manager.provisioner.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not ws.processes())
    assert ws.why()["status"] == "stopped"
