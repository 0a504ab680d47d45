"""Finding local files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from muster.data.errors import DataError
from muster.data.formats.base import Source
from muster.data.formats.registry import chunks, open_reader
from muster.data.sources.locate import find, find_splits

ROW = '{"text": "a"}\n'


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(ROW)


def names(*inputs, **options):
    return [source.name for source in find(inputs, **options)]


def test_a_file(tmp_path):
    make("web/a.json")
    assert find(["web/a.json"]) == [Source("web/a.json", str(tmp_path / "web/a.json"), "jsonl", "", len(ROW))]
    assert find(["web/a.json"], format="text")[0].format == "text"
    assert names(Path("web/a.json"), f"file://{tmp_path}/web/a.json") == ["web/a.json", f"{tmp_path}/web/a.json"]


def test_arguments_keep_their_order_and_matches_are_sorted():
    make("z.jsonl", "web/b.jsonl", "web/a.jsonl", "web/deep/c.jsonl", "x[1].jsonl", "x1.jsonl", "odd:name")
    web = ["web/a.jsonl", "web/b.jsonl", "web/deep/c.jsonl"]
    assert names("z.jsonl", "web/*.jsonl") == ["z.jsonl", *web[:2]]
    assert names("web/**/*.jsonl") == names("web/**") == names("web/*") == names("web") == names("web/") == web
    assert names("x[1].jsonl", "odd:name", format="jsonl") == ["x[1].jsonl", "odd:name"]


def test_a_folder_gives_only_its_data(capsys):
    side = ["README.md", "LICENSE.txt", ".hidden.jsonl", ".git/a.json", "c.manifest.json", "c.bin", "dataset_info.json"]
    make("set/a.jsonl", "set/b.jsonl.bz2", *(f"set/{name}" for name in side))
    os.symlink("..", "set/.up")
    os.symlink(".", "set/loop")
    assert names("set") == ["set/a.jsonl"]
    assert "skipping 1 file of unknown format, such as b.jsonl.bz2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "layout",
    [
        {"train": ["train.json"], "eval": ["eval.json"]},
        {"train": ["gsm8k_train.jsonl", "latest.jsonl"], "test": ["gsm8k_TEST.jsonl"]},
        {"train": ["train/a.jsonl", "train/unit_test.jsonl"], "dev": ["dev/a.jsonl"]},
        {"train": ["data/train-00000-of-00001-ab12.json"], "test_sft": ["data/test_sft-00000-of-00001.json"]},
        {"train": ["train-00000-of-00001.json"], "unsupervised": ["unsupervised-00000-of-00001.json"]},
        {"train": ["part-00000-of-00002.json", "part-00001-of-00002.json"]},
        {"train": ["c4-train.00000-of-01024.json"], "validation": ["c4-validation.00000-of-00008.json"]},
    ],
)
def test_splits(layout):
    make(*(f"test/{path}" for paths in layout.values() for path in paths))
    expected = {split: [f"test/{path}" for path in paths] for split, paths in layout.items()}
    assert {split: [source.name for source in found] for split, found in find_splits("test").items()} == expected
    assert names("test") == expected["train"]
    assert {split: names(f"test:{split}") for split in layout} == expected


def test_the_choice_of_split_is_said(capsys):
    make("set/train.json", "set/eval.json")
    find(["set"])
    assert capsys.readouterr().err == (
        "muster: set: reading the train split and not eval; pass set:eval for that split, or 'set/**' for all files\n"
    )
    assert names("set/**") == ["set/eval.json", "set/train.json"]
    assert list(find_splits("set/eval.json")) == ["train"]
    with pytest.raises(DataError, match="set has no split 'test'\n  its splits: eval, train"):
        find(["set:test"])


def test_a_set_saved_by_datasets():
    datasets = pytest.importorskip("datasets")
    parts = {"train": ["a", "b", "c"], "Held": ["d", "e"]}
    saved = datasets.DatasetDict({split: datasets.Dataset.from_dict({"text": texts}) for split, texts in parts.items()})
    saved.save_to_disk("set", num_shards={"train": 2, "Held": 1})
    datasets.load_from_disk("set").map(lambda row: {"text": "leftover"})

    def texts(location):
        return [
            row["text"] for s in find([location]) for chunk in chunks(s, 99) for _, row in open_reader(chunk, ["text"])
        ]

    assert texts("set") == parts["train"]
    assert texts("set:held") == texts("set/Held") == parts["Held"]
    os.remove("set/train/data-00001-of-00002.arrow")
    with pytest.raises(DataError, match="has 1 shard, but should have 2"):
        find(["set"])


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("absent/a.jsonl", "there is no file or directory absent/a.jsonl"),
        ("empty/absent", "there is no file or directory empty/absent"),
        ("*.csv", r"no file matches \*.csv"),
        ("empty", "there is no data file in empty"),
        ("a.xlsx", "cannot tell the format of a.xlsx"),
        ("pipe.jsonl", "is a pipe or a device"),
        ("/dev/stdin", "is a pipe or a device"),
        ("-", "is a pipe or a device"),
        ("broken.jsonl", "cannot read broken.jsonl: No such file"),
        ("pointer.parquet", "is a Git LFS pointer"),
        ("", "is not the name of an input"),
    ],
)
def test_refusals(typed, message):
    make("a.xlsx", "empty/README.md")
    os.mkfifo("pipe.jsonl")
    os.symlink("nowhere", "broken.jsonl")
    Path("pointer.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match=message):
        find([typed])


def test_local_input_imports_no_heavy_library():
    make("set/a.jsonl")
    program = """
import json, sys
from muster.data.formats.registry import chunks, open_reader
from muster.data.sources.locate import find
list(open_reader(chunks(find(["set"])[0], 99)[0], ["text"]))
print(json.dumps(list(sys.modules)))
"""
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert not {"pyarrow", "fsspec", "huggingface_hub", "datasets", "pandas", "numpy", "socket"} & set(loaded)
