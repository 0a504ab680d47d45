"""`pack`: full rows, every document once, and none that sees another."""

import csv
import json
from unittest import mock

import numpy as np
import pytest
import torch

from muster import data
from muster.data.datasets import packing
from tests.data import small
from tests.data.small import cache_folder  # noqa: F401


def check(lengths, capacity):
    """How many rows the plan takes."""
    plan = packing.plan(lengths, capacity)
    assert np.array_equal(np.sort(plan["members"]), np.flatnonzero((lengths > 0) & (lengths <= capacity)))
    assert np.diff(np.cumsum([0, *lengths[plan["members"]]])[plan["starts"]]).max(initial=0) <= capacity
    return len(plan["starts"]) - 1


def strings(value):
    """All the text that a model would be trained on."""
    if isinstance(value, dict):
        value = [each for name, each in value.items() if name not in ("rejected", "title")]
    return value if isinstance(value, str) else " ".join(map(strings, value))


@pytest.mark.integration
def test_the_real_samples_fill_their_rows(real):
    tok = small.from_hub("openai-community/gpt2")
    paths = [*real.glob("*.jsonl"), *real.glob("*.csv")]
    assert len(paths) == 6
    for path in paths:
        with path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))
        whole = np.array([len(ids) + 1 for ids in tok(list(map(strings, rows)), verbose=False).input_ids])
        for capacity in (512, 1024, 2048):
            lengths = np.minimum(whole, capacity)
            used, least = check(lengths, capacity), lengths.sum() / capacity
            # The smallest sample makes so few rows that the last one's gap alone can be over 2%.
            assert least / used >= 0.98 or used == np.ceil(least), (path.name, capacity, least / used)


def test_every_document_that_fits_is_in_one_row():
    random = np.random.default_rng(0)
    for _ in range(200):
        capacity = int(random.choice([1, 2, 7, 64, 3000]))
        check(random.integers(0, random.integers(1, capacity + 3), random.integers(0, 300)), capacity)
    assert check(np.ones(6000, int), 2000) == 3


def test_a_million_rows_take_few_searches():
    lengths = np.minimum(np.random.default_rng(0).lognormal(5, 0.8, 1_000_000).astype(np.int32) + 1, 2048)
    with mock.patch.object(packing, "_best_fit", wraps=packing._best_fit) as search:
        assert lengths.sum() / check(lengths, 2048) / 2048 > 0.999
    assert search.call_count < 10_000


def test_a_row():
    padded = {"input_ids": [8, 9, 0], "attention_mask": [1, 1, 0]}
    packed = data.pack([padded, {"input_ids": [5, 6, 7], "labels": [5, -100, 7]}, []], 7)
    assert {name: value.tolist() for name, value in packed[0].items()} == {
        "input_ids": [5, 6, 7, 8, 9, 0, 0],
        "labels": [-100, -100, 7, -100, 9, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 0, 1],
        "cu_seqlens": [0, 3, 5, 7, 7, 7, 7, 7],
    }
    assert (len(packed), packed.fill, packed.dropped) == (1, 5 / 7, {"empty": 1})


def test_what_cannot_be_packed():
    with pytest.raises(data.DataError, match=r"(?s)1 of 2 rows are longer than 2 tokens.*raise seq_len to 3"):
        data.pack([[1, 2, 3], [4]], 2)
    assert data.pack([[1, 2, 3], [4]], 2, drop_long=True).dropped == {"longer than 2 tokens": 1}
    for rows in ([{"tokens": [1]}], [{"input_ids": [1], "labels": [1, 2]}], ["text"], [[0.5]], "a.jsonl", None):
        with pytest.raises(data.DataError, match=r"packing (takes|needs)"):
            data.pack(rows, 8)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_logits_and_loss_equal_unpacked(attention, tmp_path):
    rows, _ = data.prompt_datasets(small.prompt_folder(tmp_path), small.tokenizer(), split="1", answers_only=True)
    model, packed = small.llama().eval(), data.pack(rows, 48)
    model.set_attn_implementation(attention)
    batch = next(iter(data.Loader(packed, len(packed))))
    plain = rows.collate(list(rows))
    with torch.no_grad():
        together, apart = model(**batch, use_cache=False), model(**plain)
    torch.testing.assert_close(together.loss, apart.loss)
    for number, item in enumerate(rows):
        size = len(item["input_ids"])
        windows = batch["input_ids"].unfold(1, size, 1) == torch.from_numpy(item["input_ids"])
        ((row, start),) = windows.all(-1).nonzero().tolist()
        got, want = together.logits[row, start : start + size], apart.logits[number, :size]
        torch.testing.assert_close(got, want, atol=1e-3, rtol=0)
