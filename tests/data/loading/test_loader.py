"""The `Loader`, and every dataset in the loaders of others."""

import collections
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch

from muster import data
from muster.data.loading import collation
from muster.data.loading.shuffle import permute
from tests.data import small
from tests.data.small import cache_folder  # noqa: F401


class Made:
    """Items from a function of their number."""

    def __init__(self, size, make=lambda index: {"id": index}):
        self.size, self.make, self.reads = size, make, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


def job(size, batch, ranks, **options):
    return [data.Loader(Made(size), batch, rank=rank, world_size=ranks, **options) for rank in range(ranks)]


def steps(loaders, epochs):
    """Global batches, up to the end of that many epochs."""
    while loaders[0].epoch < epochs:
        for shares in zip(*loaders, strict=True):
            yield [index for share in shares for index in share["id"].tolist()]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict(), allow_nan=False))


def python(code, *launcher):
    command = [sys.executable, *launcher, str(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_any_world_size_gives_the_same_global_batches():
    draw = random.Random(0)
    for _ in range(12):
        size, batch = draw.randint(24, 90), draw.choice([6, 12, 24])
        options = {"seed": draw.getrandbits(64), "drop_last": draw.random() < 0.5, "prefetch": draw.choice([0, 2])}
        one, *others = (list(steps(job(size, batch, ranks, **options), 2)) for ranks in (1, 2, 3, 6))
        assert others == [one] * 3
        count = len(job(size, batch, 1, **options)[0])
        first, second = (list(itertools.chain(*epoch)) for epoch in (one[:count], one[count:]))
        assert len(set(first)) == len(first) == (size - size % batch if options["drop_last"] else size)
        assert first != second


def test_megatrons_order(golden):
    cases = [case for case in json.loads((golden / "sampler_cases.json").read_text()) if case["type"] == "single"]
    assert cases
    for case in cases:
        ranks = case["data_parallel_size"]
        loaders = job(case["total_samples"], case["micro_batch_size"] * ranks, ranks, shuffle=False)
        for loader, want in zip(loaders, case["batches_per_rank"], strict=True):
            loader.load_state_dict(saved(loader) | {"position": case["consumed_samples"]})
            assert [batch["id"].tolist() for batch in loader] == want


def test_without_shuffling_each_rank_gets_a_contiguous_slice_from_the_saved_position():
    loaders = job(11, 4, 2, shuffle=False)
    for loader in loaders:
        loader.load_state_dict(saved(loader) | {"position": 2})
    assert [[batch["id"].tolist() for batch in loader] for loader in loaders] == [[[2, 3], [6, 7]], [[4, 5], [8, 9]]]


@pytest.mark.parametrize("drop_last", [True, False])
def test_resume_from_every_position_on_another_world_size(drop_last):
    loaders = job(27, 6, 2, drop_last=drop_last)
    states, stream = [saved(loaders[0])], []
    for batch in steps(loaders, 3):
        stream.append(batch)
        states.append(saved(loaders[0]))
        assert saved(loaders[1]) == states[-1]
    for done, state in enumerate(states):
        resumed = job(27, 6, 3, drop_last=drop_last)
        for loader in resumed:
            loader.load_state_dict(state)
        assert list(steps(resumed, 3)) == stream[done:]


def test_a_pass_that_is_left_goes_on_and_a_stale_one_is_refused():
    (loader,), want = job(12, 4, 1), list(steps(job(12, 4, 1), 2))
    assert [next(iter(loader))["id"].tolist() for _ in range(6)] == want
    stale = iter(loader)
    loader.load_state_dict(saved(loader))
    with pytest.raises(data.DataError, match="no longer valid"):
        next(stale)


def test_resume_deep_in_a_huge_dataset_reads_next_to_nothing():
    size, position = 10**15, 9 * 10**14
    (loader,) = job(size, 8, 1, prefetch=0)
    loader.load_state_dict(saved(loader) | {"epoch": 5, "position": position})
    assert next(iter(loader))["id"].tolist() == permute(np.arange(position, position + 8), size, 0, 5).tolist()
    assert loader.dataset.reads <= 16


def test_the_shuffle_is_pinned_since_saved_states_depend_on_it():
    assert permute(np.arange(10), 10, 0, 0).tolist() == [6, 8, 9, 5, 1, 0, 2, 7, 3, 4]
    assert permute(np.arange(3), 10**12, 1234, 7).tolist() == [887228415159, 521688991648, 893928318387]


def test_the_shuffle_is_a_fair_permutation():
    for size in (1, 2, 63, 64, 65, 257, 100_000):
        order = permute(np.arange(size), size, size, 0)
        assert np.array_equal(np.sort(order), np.arange(size))
    for other in (np.arange(size), np.roll(order, 1), permute(np.arange(size), size, size, 1)):
        cells = np.histogram2d(order, other, 10)[0]
        assert ((cells - 1000) ** 2 / 1000).sum() < 140  # chi-squared, with 81 degrees of freedom
    orders = collections.Counter(tuple(permute(np.arange(3), 3, seed, 0)) for seed in range(420))
    assert len(orders) == 6
    assert sum((count - 70) ** 2 / 70 for count in orders.values()) < 20


def test_a_rank_with_no_sample_gets_a_batch_that_counts_for_nothing():
    def last(make):
        return list(data.Loader(Made(3, make), 2, drop_last=False, rank=1, world_size=2))[-1]

    batch = last(lambda n: {"input_ids": [4, 5], "labels": [4, 5]})
    assert batch["labels"].tolist() == [[-100, -100]]
    assert small.llama()(**batch, num_items_in_batch=1).loss == 0
    assert last(lambda n: {"tokens": [4], "labels": [5], "loss_mask": [1.0]})["loss_mask"].tolist() == [[0]]
    batch = last(lambda n: {"input_ids": [4, 5], "labels": 1, "name": "a"})
    assert (batch["input_ids"].shape, batch["labels"].shape, batch["name"]) == ((0, 2), (0,), [])
    assert [each.shape for each in last(lambda n: (torch.ones(3), n))] == [(0, 3), (0,)]


def resume(before, after):
    data.Loader(Made(50, after), 5).load_state_dict(saved(data.Loader(Made(50, before), 5)))


def noise(seed, *shape):
    return lambda n: torch.from_numpy(np.random.default_rng([seed, n]).normal(size=shape).astype(np.float32))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda n: {"id": n}, lambda n: {"id": 49 - n}),
        (lambda n: n / 2, lambda n: n / 2 + 0.25),
        (lambda n: {"x": [n, 0.5]}, lambda n: {"x": [n, 0.6]}),
        (lambda n: [[n], [1, 2]], lambda n: [[n, 1], [2]]),
        (lambda n: ("a", n), lambda n: ("b", n)),
        (noise(0, 1000), noise(1, 1000)),
        (noise(0, 3, 8, 8), noise(1, 3, 8, 8)),
        (lambda n: torch.randn(4) + n, lambda n: torch.randn(4) - n),
    ],
)
def test_other_data_of_the_same_length_is_refused(before, after):
    resume(before, before)
    with pytest.raises(data.DataError, match=r"(?s)saved with a different dataset.*saved .* now "):
        resume(before, after)


def test_the_same_data_is_never_refused():
    resume(noise(0, 100), lambda n: noise(0, 100)(n).double() * (1 + 1e-6))
    resume(lambda n: {"a": [n, 1], "b": "/old/x.png"}, lambda n: {"b": "/new/x.png", "a": np.array([n, 1], np.int32)})
    resume(lambda n: (object(), float("nan"), torch.ones(2).bfloat16()), lambda n: (object(), np.nan, torch.ones(2)))
    resume(lambda n: 1 // n, lambda n: n and 1 // n)
    own = random.Random(0)
    for _ in range(20):
        resume(*[lambda n: n + (own.random() < 0.1)] * 2)


def test_other_states_are_refused():
    state = saved(data.Loader(Made(50), 5))
    for loader, given, message in [
        (data.Loader(Made(51), 5), state, "size: saved 50, now 51"),
        (data.Loader(Made(50), 5, shuffle=False), state, "saved seed 0, now no shuffle"),
        (data.Loader(Made(50), 5), state | {"position": 51}, "the saved position"),
        (data.Loader(Made(50), 5), {"version": 2}, "upgrade"),
        (data.Loader(Made(50), 5), {"step": 4}, "not the state of a Loader"),
    ]:
        with pytest.raises(data.DataError, match=message):
            loader.load_state_dict(given)


def test_bad_arguments():
    with pytest.raises(data.DataError, match="not divisible by the world size, 3"):
        job(50, 8, 3)
    with pytest.raises(data.DataError, match="too few for one batch"):
        job(5, 8, 1)
    with pytest.raises(data.DataError, match="not NoneType"):
        data.Loader(None, 8)


def test_random_draws_are_those_of_a_plain_loop():
    torch.manual_seed(1)
    want = [torch.rand(1).item() for _ in range(8)]
    torch.manual_seed(1)
    loader = data.Loader(Made(4, lambda n: torch.rand(1)), 1)
    assert [each.item() for batch in loader for each in (batch, torch.rand(1))] == want


def test_the_next_batch_is_read_ahead_and_not_counted():
    read = threading.Event()
    loader = data.Loader(Made(99, lambda n: (n == 2 and read.set()) or n), 1, shuffle=False)
    running = iter(loader)
    next(running)
    assert read.wait(30)
    assert saved(loader)["position"] == 1
    running.close()
    assert "muster loader" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("options", [{"prefetch": 0}, {}, {"workers": 2}])
def test_an_error_of_the_dataset_comes_in_its_turn(options):
    loader, seen = data.Loader(Made(8, lambda n: n + 0 // (n - 5)), 2, shuffle=False, **options), []
    with pytest.raises(ZeroDivisionError):
        for batch in loader:
            seen += batch.tolist()
    assert (seen, saved(loader)["position"]) == ([0, 1, 2, 3], 4)
    assert not multiprocessing.active_children()


def test_collating():
    items = [
        {"input_ids": np.array([1, 2], np.uint16), "labels": [], "x": torch.ones(2).bfloat16(), "in": {"n": 1}, "s": 1},
        {
            "input_ids": np.array([3], np.uint16),
            "labels": [3],
            "x": torch.ones(1).bfloat16(),
            "in": {"n": 2},
            "s": None,
        },
    ]
    batch = collation.collate(items, 9)
    assert (batch.pop("s"), batch.pop("in")["n"].tolist()) == ([1, None], [1, 2])
    assert {name: (value.tolist(), value.dtype) for name, value in batch.items()} == {
        "input_ids": ([[1, 2], [3, 9]], torch.int64),
        "attention_mask": ([[1, 1], [1, 0]], torch.int64),
        "labels": ([[-100], [3]], torch.int64),
        "x": ([[1, 1], [1, 0]], torch.bfloat16),
    }
    with pytest.raises(data.DataError, match="the shapes differ"):
        collation.collate([[1], [1, 2]])


REAL_RANKS = """
import json, sys, time, torch, torch.distributed as dist
from muster import data

class Stuck(list):
    def __getitem__(self, index):
        time.sleep(600 * (index == 2))
        return index

dist.init_process_group("gloo")
shares = [batch.tolist() for batch in data.Loader(list(range(9)), 4, drop_last=False)]
both = [None, None]
dist.all_gather_object(both, shares)
if dist.get_rank() == 0:
    print(json.dumps([a + b for a, b in zip(*both)]))
left = iter(data.Loader(Stuck(range(99)), 1, shuffle=False, world_size=1, workers=dist.get_rank()))
next(left)
dist.destroy_process_group()
"""


@pytest.mark.integration
def test_real_ranks_share_the_batches_and_exit_with_a_read_stuck(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_HOME", str(tmp_path))
    (tmp_path / "train.py").write_text(REAL_RANKS)
    result = python(tmp_path / "train.py", "-m", "muster", "run", "-n", "2")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == list(steps(job(9, 4, 1, drop_last=False), 1))


EVERY_KIND = """
from muster import data

corpus = data.prepare(f"{root}/train.json", f"{root}/tok", key="prompt")
prompts = data.prompt_datasets(root + "/", f"{root}/tok", split="1")[0]
kinds = {
    "corpus": corpus,
    "gpt": data.gpt_datasets(corpus, seq_len=8)[0],
    "blend": data.gpt_datasets([1, corpus, 2, corpus], seq_len=8, num_samples=(12,))[0],
    "prompts": prompts,
    "packed": data.pack(prompts, 32),
    "pairs": data.pair_datasets(f"{root}/train.json", f"{root}/tok", source="prompt", target="chosen")[0],
}
"""


@pytest.fixture
def root(tmp_path):
    small.tokenizer().save_pretrained(small.prompt_folder(tmp_path) / "tok")
    return str(tmp_path)


@pytest.fixture
def kinds(root):
    exec(EVERY_KIND, names := {"root": root})
    padded = data.create_prompt_dataset(0, [root], "1,0,0", "", 1, 0, f"{root}/tok", 16, small.END)[0]
    return names["kinds"] | {"drop-in": padded}


@pytest.mark.integration
def test_only_the_loader_needs_torch(root, tmp_path):
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    start = f"import os, sys; root = {root!r}; os.environ['MUSTER_CACHE'] = root + '/new'; "
    start += "sys.path.insert(0, root + '/blocked')"
    result = python(
        f"{start}{EVERY_KIND}print(all(len(each[0]) for each in kinds.values())); data.Loader(corpus, 1)", "-c"
    )
    assert result.stdout == "True\n", result.stderr
    assert "pip install torch" in result.stderr


def test_each_kind_has_its_own_state(kinds):
    for dataset in kinds.values():
        loader = data.Loader(dataset, 2)
        assert all(isinstance(value, torch.Tensor) and len(value) == 2 for value in next(iter(loader)).values())
        data.Loader(torch.utils.data.ConcatDataset([dataset]), 2).load_state_dict(saved(loader))
        with pytest.raises(data.DataError, match="a different dataset"):
            loader.load_state_dict(saved(loader) | {"data": "0" * 32})


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_plain_dataloader_with_workers(start, kinds):
    every = torch.utils.data.ConcatDataset(kinds.values())
    found = torch.utils.data.DataLoader(every, num_workers=1, multiprocessing_context=start)
    torch.testing.assert_close(list(found), list(torch.utils.data.DataLoader(every)))


def as_causal(items):
    tokens = torch.utils.data.default_collate(items)["tokens"]
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["prompts", "packed", "drop-in", "pairs", "blend"])
@mock.patch.dict(os.environ)  # accelerate writes to it
def test_trainer(kind, kinds, tmp_path):
    import transformers

    shape = {"vocab_size": 400, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5Config(**shape, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(t5) if kind == "pairs" else small.llama()
    options = {"max_steps": 2, "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, remove_unused_columns=kind != "blend", **options)
    collate = as_causal if kind == "blend" else kinds[kind].collate
    trainer = transformers.Trainer(model, arguments, collate, kinds[kind])
    assert 0 < trainer.train().training_loss < 100
    if kind == "packed":  # with a cache, packed documents would see each other
        assert not model.config.use_cache
