"""Mistakes that are refused before the ranks meet, and so need no job."""

import importlib
import shutil

import pytest

from muster.errors import UsageError
from muster.training.world import World
from tests.recipes.plain import SFT, SUMMARIZE


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (SFT + "--output_dir opt/", "would overwrite the model"),
        (SUMMARIZE + "--output_dir t5", "would overwrite the model"),
        (SFT + "--columns question", "for chats, write --columns messages"),
        (SFT + "--max-seq-length 8", "did you mean --max_seq_len?"),
        (SFT + "--model_name_or_path cut", "check that the folder holds all of it"),
    ],
    ids=range(5),
)
def test_a_mistake_is_named(lab, ws, monkeypatch, command, expected):
    weights = shutil.copytree("opt", ws.path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    monkeypatch.setattr("sys.argv", command.split())
    monkeypatch.setattr(World, "join", None)
    with pytest.raises(UsageError) as refusal:
        importlib.import_module(f"muster.recipes.{command.split()[0]}").main(World())
    assert expected in refusal.value.render()


def test_the_tasks_of_a_bare_srun_do_not_each_train_alone(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(UsageError, match="one of 4 processes that cannot meet"):
        World().join()
