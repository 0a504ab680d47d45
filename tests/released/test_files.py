"""Files that the released version wrote must open whole. README.md says how they were made."""

import json
import shutil
import typing
from pathlib import Path

import pytest

from muster import data
from muster.protocol import codec, events

HERE = Path(__file__).parent
PRETRAIN = """
    --data-path words_text_document --split 1,0,0 --num-layers 1 --hidden-size 8 --ffn-hidden-size 8
    --num-attention-heads 2 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --attention-dropout 0 --make-vocab-size-divisible-by 1 --seq-length 8 --micro-batch-size 2 --global-batch-size 4
    --train-iters 5 --lr 1e-2 --eval-iters 0 --save-interval 2 --keep-checkpoints 5 --save out
"""


def read_json(name):
    return json.loads((HERE / name).read_text())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def without_new_keys(current, released):
    """Return `current` without the keys that `released` does not have, at every depth."""
    if isinstance(current, dict) and isinstance(released, dict):
        return {key: without_new_keys(value, released[key]) for key, value in current.items() if key in released}
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return [without_new_keys(*pair) for pair in zip(current, released, strict=True)]
    return current


def test_every_message_type_has_exactly_one_tag():
    types = set(typing.get_args(codec.Message)) - {events.Entry}
    assert set(codec.TYPES_BY_TAG.values()) == types, "each message type needs a line in codec.TYPES_BY_TAG"
    assert len(codec.TYPES_BY_TAG) == len(types)


@pytest.mark.parametrize(
    "log",
    [HERE / "every_event.jsonl", *sorted(HERE.glob("runs/*/events.jsonl"))],
    ids=lambda log: str(log.relative_to(HERE)),
)
def test_every_released_event_keeps_its_tag_and_all_its_fields(log):
    lines = log.read_bytes().splitlines()
    assert lines
    for line in lines:
        written = json.loads(line)
        assert without_new_keys(json.loads(codec.encode(codec.decode(line))), written) == written


@pytest.mark.parametrize(
    ("name", "cause", "last_output"),
    [("restarted", "restarted.py:9", "attempt 2 rank 1 step 6"), ("stalled", "stalled.py:8", "rank 1 step 2")],
)
def test_a_released_run_gives_its_verdict_logs_and_report(released, name, cause, last_output):
    verdict = read_json(f"printed/{name}.why.json")
    assert without_new_keys(released.why(name), verdict) == verdict
    assert cause in released.muster("why", name).stdout

    logs = json_lines((HERE / f"printed/{name}.logs.jsonl").read_text())
    assert without_new_keys(json_lines(released.muster("logs", name, "--json").stdout), logs) == logs
    assert last_output in released.muster("logs", name, "--rank", "1").stdout

    page = released.muster("report", name, "--output", "-").stdout
    assert cause in page and last_output in page and "loss" in page


def test_ps_lists_the_released_runs(released):
    listed = sorted(json.loads(released.muster("ps", "--json").stdout), key=lambda row: row["run"])
    expected = sorted(read_json("printed/ps.json"), key=lambda row: row["run"])
    assert without_new_keys(listed, expected) == expected


def test_the_released_corpus_verifies_and_holds_the_tokens_of_its_text(released):
    vocabulary = read_json("corpus/tokenizer.json")["model"]["vocab"]
    texts = [row["text"] for row in json_lines((HERE / "corpus/words.jsonl").read_text())]
    expected = [[vocabulary[word] for word in f"{text} <|endoftext|>".split()] for text in texts]
    assert [tokens.tolist() for tokens in data.open(released.path / "words_text_document")] == expected

    released.muster("data", "verify", "words_text_document")
    facts = read_json("printed/info.json") | {"prefix": str(released.path / "words_text_document")}
    printed = json.loads(released.muster("data", "info", facts["prefix"], "--json").stdout)
    assert without_new_keys(printed, facts) == facts


def test_a_released_loader_state_resumes_with_the_same_batches(released):
    blend = [str(released.path / "words_text_document")]
    train, _, _ = data.gpt_datasets(blend, seq_len=8, seed=1234, split="1,0,0", num_samples=(24, 0, 0), eod_id=0)
    loader = data.Loader(train, global_batch=4, seed=7, rank=0, world_size=1)
    loader.load_state_dict(read_json("loader/state.json"))
    assert [batch["tokens"].tolist() for batch in loader] == read_json("loader/remaining.json")


@pytest.mark.integration
def test_a_released_checkpoint_resumes_with_the_losses_of_an_unbroken_run(released):
    shutil.copytree(HERE / "pretrain/checkpoints", released.path / "out/checkpoints")
    released.muster("run", "-n", "2", "-m", "muster.recipes.pretrain", *PRETRAIN.split())
    resumed = json_lines((released.path / "out/metrics.jsonl").read_text())
    unbroken = json_lines((HERE / "pretrain/unbroken.jsonl").read_text())
    assert [row["step"] for row in resumed] == [3, 4, 5]
    # Another CPU or torch may round differently. Losing the optimizer's state changes the losses by far more.
    assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in unbroken[2:]], abs=1e-4)
