"""The blend, beside Megatron's compiled loop."""

import hashlib
import json
import tracemalloc

import numpy as np
import pytest

from muster.data.datasets.megatron import blend
from tests.support.megatron_peer import compiled

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "one": [1],
    "round": [50, 30, 20],
    "ties": [1] * 7,
    "near ties": [1, 1 + 1e-15, 1 - 1e-15, 1 + 1e-7],
    "tiny": [1e-6, 0.3, 0.2, 0.1],
    "never drawn": [1e-300, 1],
    "many tiny": [1] + [1e-5] * 20,
    "all sizes": 10 ** RANDOM.uniform(-7, 0, 12),
    "thirty": 10 ** RANDOM.uniform(-6, 0, 30),
    "a hundred ties": [1] * 100,
    "a hundred whole": RANDOM.integers(1, 20, 100),
}


def outputs(size):
    return np.full(size, -1, np.int16), np.full(size, -1, np.int64)


def check(weights, size):
    ours, theirs = outputs(size), outputs(size)
    drawn = blend.fill(*ours, weights)
    compiled().build_blending_indices(*theirs, weights, len(weights), size, False)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(drawn, np.bincount(theirs[0], minlength=len(weights)))


def test_the_golden_blends(golden):
    for case in json.loads((golden / "blend_large.json").read_text()):
        parts, samples = outputs(case["size"])
        assert blend.fill(parts, samples, case["weights"]).tolist() == case["counts"]
        assert hashlib.sha256(parts).hexdigest() == case["sha256_dataset_index"]
        assert hashlib.sha256(samples).hexdigest() == case["sha256_dataset_sample_index"]


@pytest.mark.parametrize("name", WEIGHTS)
def test_hard_weights_over_several_windows(name, monkeypatch):
    monkeypatch.setattr(blend, "_MOST_LANES", 150)
    check(blend.normalized(WEIGHTS[name]), 400_001)


@pytest.mark.parametrize("size", [0, 1, 2, 12_671, 12_672, 12_673])
def test_sizes_around_the_first_window(size):
    check([0.5, 0.3, 0.2], size)


@pytest.mark.parametrize("seed", range(20))
def test_random_whole_weights(seed):
    random = np.random.default_rng(seed)
    check(blend.normalized(random.integers(1, 100, random.integers(2, 10))), int(random.integers(20_000, 100_000)))


@pytest.mark.parametrize(("parts", "size"), [(255, 160_000), (256, 5_000), (1000, 30_000)])
def test_many_parts(parts, size):
    check(blend.normalized(np.random.default_rng(parts).lognormal(0, 1, parts)), size)


@pytest.mark.parametrize("rounds", [0, 1, 10])
def test_bad_guesses_change_nothing(rounds, monkeypatch):
    monkeypatch.setattr(blend, "_ROUNDS", rounds)
    monkeypatch.setattr(blend._Window, "_first_guess", lambda self, lead: np.zeros((12, len(self._parts))))
    check(blend.normalized(WEIGHTS["all sizes"]), 50_000)


def test_weights_that_do_not_add_up_to_one():
    check([3.0, 0.5, 2.0], 30_000)
    check([0.1, 0.2, 0.0], 30_000)


@pytest.mark.parametrize("name", WEIGHTS)
def test_hard_weights_are_not_left_to_the_slow_walk(name, monkeypatch):
    walked, walk = [], blend._walk
    monkeypatch.setattr(blend, "_walk", lambda parts, *rest: walked.append(len(parts)) or walk(parts, *rest))
    blend.fill(*outputs(1_000_000), blend.normalized(WEIGHTS[name]))
    assert sum(walked) < 100_000


@pytest.mark.integration
def test_temporary_memory_is_bounded():
    arrays = outputs(15_000_000)
    tracemalloc.start()
    blend.fill(*arrays, [0.5, 0.3, 0.2])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20


@pytest.mark.parametrize(
    "sizes", [[1], [1, 1], [75, 46, 18], [1, 200_000], [30_000] * 3, [7, 90_001, 1, 50_000, 333, 2], [*range(1, 300)]]
)
def test_exhaustive_blends(sizes):
    ours, theirs = outputs(sum(sizes)), outputs(sum(sizes))
    assert blend.fill_exhaustive(*ours, sizes).tolist() == sizes
    compiled().build_exhaustive_blending_indices(*theirs, sizes, len(sizes))
    np.testing.assert_array_equal(ours, theirs)
