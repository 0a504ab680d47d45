import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.recipes.stock import make_stock

DRIVER = Path(__file__).with_name("driver.py")


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """Tiny models with one tokenizer, and some rows for each recipe."""
    folder = tmp_path_factory.mktemp("stock")
    make_stock(folder)
    return folder


@pytest.fixture
def deepspeed_chat():
    """The folder of DeepSpeed-Chat's own source, for slow tests."""
    if not os.environ.get("DEEPSPEED_CHAT"):
        pytest.skip("needs $DEEPSPEED_CHAT, the folder applications/DeepSpeed-Chat in a clone of DeepSpeedExamples")
    return Path(os.environ["DEEPSPEED_CHAT"])


@pytest.fixture
def lab(ws, stock, monkeypatch):
    """A workspace that holds the stock."""
    for path in stock.iterdir():
        (ws.path / path.name).symlink_to(path)
    ws.env["MUSTER_CACHE"] = str(stock / "cache")
    monkeypatch.setenv("MUSTER_CACHE", str(stock / "cache"))
    monkeypatch.chdir(ws.path)

    def run(ranks, **cases):
        """Each case is a recipe's name and flags, and perhaps the checkpoint of an earlier case to start with."""
        listed = {}
        for name, case in cases.items():
            command, start = case if isinstance(case, tuple) else (case, None)
            recipe, *argv = command.split()
            copy = start and [f"{start[0]}/checkpoints/step-{start[1]:08}", f"{name}/checkpoints/step-{start[1]:08}"]
            listed[name] = [recipe, ["--save" if recipe == "pretrain" else "--output_dir", name, *argv], copy]
        ws.write("cases.json", json.dumps(listed))
        ws.write("driver.py", DRIVER.read_text())
        ws.muster("run", "-n", str(ranks), "driver.py", "cases.json", timeout=280)
        results = json.loads((ws.path / "results.json").read_text())
        return SimpleNamespace(**{name: SimpleNamespace(**result) for name, result in results.items()})

    def metrics(name, key="loss", file="metrics"):
        return [json.loads(line).get(key) for line in (ws.path / name / f"{file}.jsonl").read_text().splitlines()]

    return SimpleNamespace(
        run=run, metrics=metrics, weights=lambda name: (ws.path / name / "model.safetensors").read_bytes()
    )


@pytest.fixture
def run(lab, monkeypatch):
    """Return a function that runs a recipe in this process."""
    import torch.distributed as dist

    from muster.training.distributed import World

    def run(recipe, flags):
        monkeypatch.setattr("sys.argv", ["recipe", *flags.split()])
        monkeypatch.setattr("muster.training.loop.Training._handle_signals", lambda self: None)
        recipe.main(World())

    yield run
    if dist.is_initialized():
        dist.destroy_process_group()
