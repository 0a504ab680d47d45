"""Muster's index builders and GPT dataset beside megatron-core's, on one machine. Run it on an idle one.

    python benchmarks/data_orderings.py [--corpus PREFIX] [--size 100000000] [--runs 3]

PREFIX is a prepared corpus; without one, the tokens are random. The two sides take turns, round after round, and
their results are compared. The table gives medians.
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from muster import data
from muster.data.datasets.megatron import blend, indices

SEQ_LEN = 2048
MANY_WEIGHTS = [(1.0,) * 100, tuple(np.random.default_rng(0).random(100))]
SIZE = 100_000_000
EOD = 50256


class Row(NamedTuple):
    """One row of the table: each side's wall-clock and CPU seconds."""

    title: str
    muster: tuple[float, float]
    peer: tuple[float, float]

    def __str__(self) -> str:
        sides = (f"{wall:.2f} s ({cpu:.2f} s)" for wall, cpu in (self.muster, self.peer))
        ratios = f"{self.peer[0] / self.muster[0]:.2f} ({self.peer[1] / self.muster[1]:.2f})"
        return f"| {self.title} | {' | '.join(sides)} | {ratios} |"


def race(title: str, ours: Callable[[], Any], theirs: Callable[[], Any], runs: int) -> Row:
    """Time two functions in turn, and check that they return equal lists of arrays.

    Only a digest of each result is kept, so that neither side runs while the other's arrays take up memory.
    """
    times: list[list[tuple[float, float]]] = [[], []]
    digests = set()
    for _ in range(runs):
        for side, work in zip(times, (ours, theirs), strict=True):
            wall, cpu = time.perf_counter(), time.process_time()
            arrays = work()
            side.append((time.perf_counter() - wall, time.process_time() - cpu))
            digests.add(tuple(hashlib.sha256(np.ascontiguousarray(array)).digest() for array in arrays))
            del arrays
    if len(digests) > 1:
        raise SystemExit(f"{title}: Muster and megatron-core differ")
    muster, peer = (tuple(map(statistics.median, zip(*side, strict=True))) for side in times)
    return Row(title, muster, peer)


def megatron() -> Any:
    """Import megatron-core's datasets, without its warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it lists the GPU libraries that it lacks
        import megatron.core.datasets.blended_megatron_dataset_builder
        import megatron.core.datasets.gpt_dataset
        import megatron.core.datasets.helpers_cpp
    return megatron.core.datasets


def sample_index(prefix: str, size: int = SIZE, runs: int = 3) -> Row:
    """Time building a sample index of `size` samples."""
    lengths = np.array(data.open(prefix).lengths)
    tokens = int(lengths.sum())
    epochs = -(-(size * SEQ_LEN + 1) // tokens)
    # Shuffling all epochs together would take far longer than what is measured.
    documents = np.tile(np.random.default_rng(0).permutation(len(lengths)).astype(np.int32), epochs)
    count = indices.sample_count(epochs * tokens, SEQ_LEN, 1, True)
    helper = megatron().helpers_cpp
    return race(
        f"sample index, {size / 1e6:g}M samples of {SEQ_LEN} from sequences of {tokens // len(lengths)} tokens",
        lambda: [indices.sample_index(lengths, documents, SEQ_LEN, 1, count, np.int32)],
        lambda: [helper.build_sample_idx_int32(lengths, documents, SEQ_LEN, epochs, tokens, True, 1)],
        runs,
    )


def blend_index(size: int = SIZE, runs: int = 3, shares: tuple[float, ...] = (50, 30, 20)) -> Row:
    """Time blending datasets with these shares over `size` positions."""
    weights = blend.normalized(shares)
    helper = megatron().helpers_cpp

    def filled(fill: Callable[..., Any], *args: Any) -> list[Any]:
        arrays = [np.zeros(size, np.int16), np.zeros(size, np.int64)]
        fill(*arrays, weights, *args)
        return arrays

    return race(
        f"blend, {len(shares)} {'equal' if len(set(shares)) == 1 else 'unequal'} parts, {size / 1e6:g}M positions",
        lambda: filled(blend.fill),
        lambda: filled(helper.build_blending_indices, len(shares), size, False),
        runs,
    )


def items(prefix: str, count: int = 20_000, runs: int = 3) -> Row:
    """Time reading `count` samples."""
    datasets = megatron()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MUSTER_CACHE=folder):
        ours = data.gpt_datasets(prefix, seq_len=SEQ_LEN, seed=1234, num_samples=(count,))[0]
        config = datasets.gpt_dataset.GPTDatasetConfig(
            random_seed=1234,
            sequence_length=SEQ_LEN,
            blend=([prefix], None),
            split="100,0,0",
            path_to_cache=folder,
            tokenizer=types.SimpleNamespace(eod=EOD, vocab_size=EOD + 1, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        builder = datasets.blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder
        theirs = builder(datasets.gpt_dataset.GPTDataset, [count, 0, 0], lambda: True, config).build()[0]

        def read(dataset: Any) -> list[Any]:
            for index in range(count):
                item = dataset[index]
            return list(item.values())

        return race(f"read {count:,} samples of {SEQ_LEN} tokens", lambda: read(ours), lambda: read(theirs), runs)


def random_corpus(folder: str) -> str:
    """Write a corpus of 50,000 random sequences with the lengths of web pages, about 1,000 tokens on average."""
    random, prefix = np.random.default_rng(0), os.path.join(folder, "random")
    lengths = np.ceil(random.lognormal(6.4, 1, 50_000)).astype(int).tolist()
    builder = megatron().indexed_dataset.IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for length in lengths:
        builder.add_document(random.integers(0, EOD, length, np.uint16), [length])
    builder.finalize(f"{prefix}.idx")
    return prefix


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", metavar="PREFIX")
    parser.add_argument("--size", type=int, default=SIZE)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    print("| Work, wall (CPU) | Muster | megatron-core | Peer / Muster |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        prefix = args.corpus or random_corpus(folder)
        print(sample_index(prefix, args.size, args.runs), flush=True)
        print(blend_index(args.size, args.runs), flush=True)
        print(items(prefix, runs=args.runs), flush=True)


if __name__ == "__main__":
    main()
