"""`muster profile`, on real jobs."""

import gzip
import json
import re

import pytest

from tests.support import steps
from tests.support.harness import wait_until

ODD_RANK = """
    def augment():
        began = time.monotonic()
        while time.monotonic() - began < 0.003: pass

    def get_batch():
        time.sleep(0.003)

    def save_checkpoint():
        time.sleep(0.003)

    interval = sys.getswitchinterval()
    ready()
    while not os.path.exists("go"):
        if RANK == 2:
            augment()
            save_checkpoint()
        else:
            get_batch()
    assert sys.getswitchinterval() == interval
"""

DDP = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.05 * RANK)
                yield torch.ones(8)

    for batch in torch.utils.data.DataLoader(Rows()):
        model(batch).sum().backward()
        optimizer.step()
        ready()
        dist.all_reduce(done := torch.tensor([float(os.path.exists("go"))]))
        if done:
            break
"""


def profile(ws, *flags):
    return json.loads(ws.muster("profile", "--json", *flags).stdout)


@pytest.mark.integration
def test_ranks_are_grouped_with_the_odd_one_first_and_flame_graphs_are_written(ws):
    steps.script(ws, ODD_RANK)
    job = steps.start(ws, ranks=3)
    odd, rest = profile(ws, "--seconds=1.5", "--output=flame.json")["groups"]
    assert (odd["ranks"], rest["ranks"]) == ([2], [0, 1]) and rest["activities"]["data"] > 0.7
    # Python that runs for less than the GIL's switch interval must be seen as well as the sleep after it.
    assert {"augment", "save_checkpoint"} <= {line["function"] for line in odd["lines"] if line["share"] > 0.1}
    flame = json.loads((ws.path / "flame.json").read_text())
    names = [frame["name"] for frame in flame["shared"]["frames"]]
    assert [each["name"] for each in flame["profiles"]] == ["rank 0", "rank 1", "rank 2"]
    assert any(names[stack[-1]].startswith("augment (train.py:") for stack in flame["profiles"][2]["samples"])

    text = ws.muster("profile", "--seconds=0.3", "--output=flame.txt").stdout
    assert re.search(r"%  waiting for data\n(.*\n)+.*%  train.py:\d+ in get_batch\n +time.sleep\(0.003\)", text)
    folded = (ws.path / "flame.txt").read_text()
    assert re.search(r"(?m)^rank 0;<module> \(train.py:\d+\);get_batch \(train.py:\d+\) \d+$", folded)
    assert "it has reported no step" in ws.muster("profile", "--torch", code=1).stderr
    assert "has no rank 3" in ws.muster("profile", "--torch", "--rank=3", code=2).stderr
    assert "cannot write" in ws.muster("profile", "--output=absent/flame.json", code=2).stderr
    ws.write("go", "")
    assert job.wait(60) == 0
    assert "is not running" in ws.muster("profile", code=1).stderr


@pytest.mark.parametrize(
    ("flag", "text"),
    [("--seconds=0", "from 0.1 to 600"), ("--rank=1", "add --torch"), ("--output=a.svg", "does not draw it")],
)
def test_wrong_flags_are_refused(ws, flag, text):
    assert text in ws.muster("profile", flag, code=2).stderr


@pytest.mark.integration
def test_a_commands_job_is_profiled_and_one_that_ends_gives_what_was_sampled(ws):
    body = """
        ready()
        interval = sys.getswitchinterval()
        while sys.getswitchinterval() == interval:  # until the profile begins
            time.sleep(0.01)
        time.sleep(0.5)
    """
    steps.script(ws, body)
    job = steps.start(ws, before=("muster", "exec", "--"))
    wait_until(lambda: ws.muster("stacks", code=None).returncode == 0)
    (group,) = profile(ws, "--seconds=600")["groups"]
    assert group["ranks"] == [0, 1] and group["lines"][0]["source"] == "time.sleep(0.5)"
    assert job.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize("own_ranks", [False, True])
def test_a_ddp_job_shows_who_waits_for_whom_and_gives_a_torch_trace(ws, own_ranks):
    steps.script(ws, DDP)
    if own_ranks:
        env = "MASTER_ADDR=127.0.0.1 MASTER_PORT=$PORT WORLD_SIZE=2"
        free = "python -c 'import socket; print(socket.create_server((\"127.0.0.1\", 0)).getsockname()[1])'"
        shell = f"PORT=$({free}); export {env}; RANK=0 python train.py & RANK=1 python train.py; wait"
        job = ws.start("muster", "bash", "-c", shell)
        ws.wait_for("ready0", "ready1")
    else:
        job = steps.start(ws)
    slow, waiting = profile(ws, "--seconds=2")["groups"]
    assert slow["ranks"] == [1] and slow["activities"]["data"] > 0.6 and waiting["activities"]["collectives"] > 0.6
    path = profile(ws, "--torch", "--rank=1", "--steps=4")["trace"]
    with gzip.open(path) as file:
        names = [event.get("name", "") for event in json.load(file)["traceEvents"]]
    assert sum(name.startswith("enumerate(DataLoader)") for name in names) == 4 and "aten::addmm" in names
    ws.muster("profile", "--torch", "--output=plain.json")
    assert json.loads((ws.path / "plain.json").read_text())["traceEvents"]
    ws.write("go", "")
    assert job.wait(60) == 0
