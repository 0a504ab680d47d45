"""Mistakes that are refused before the ranks meet, and so need no job."""

import importlib
import shutil

import pytest

from muster.errors import UsageError
from muster.training.distributed import World
from tests.recipes.plain import SFT, SUMMARIZE


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (SFT + "--output_dir opt/", "would overwrite the model"),
        (SUMMARIZE + "--output_dir t5", "would overwrite the model"),
        (SFT + "--columns question", "has no chats in a column"),
        (SFT + "--max-seq-length 8", "did you mean --max_seq_len?"),
        (SFT + "--model_name_or_path cut", "check that the directory has all the files"),
        (SFT + "--output_dir s3://bucket/run", "--output_dir is a URL"),
        (SFT + "--tensorboard_path gs://bucket/run", "--tensorboard_path is a URL"),
        (SUMMARIZE + "--output_dir s3://bucket/run", "--output_dir is a URL"),
        (SUMMARIZE + "--tensorboard_path az://bucket/run", "--tensorboard_path is a URL"),
        ("pretrain --save s3://bucket/run", "--save is a URL"),
        ("pretrain --load s3://bucket/run", "--load is a URL"),
        ("pretrain --tensorboard-dir s3://bucket/run", "--tensorboard-dir is a URL"),
    ],
    ids=range(12),
)
def test_a_mistake_is_named(lab, ws, monkeypatch, command, expected):
    weights = shutil.copytree("opt", ws.path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    monkeypatch.setattr("sys.argv", command.split())
    monkeypatch.setattr(World, "join", None)
    with pytest.raises(UsageError) as refusal:
        importlib.import_module(f"muster.recipes.{command.split()[0]}").main(World())
    assert expected in refusal.value.render()
