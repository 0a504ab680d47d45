"""`data.gpt_datasets`: build Megatron's train, valid and test sets from Megatron's arguments."""

import contextlib
import math
import numbers
import os
import resource
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster import formatting
from muster.data.cache import entries
from muster.data.corpus.reader import Corpus, prefix_of
from muster.data.datasets.megatron import blend as blending
from muster.data.datasets.megatron import indices, streaming, vocabularies, windows
from muster.data.datasets.megatron.dataset import NO_PAD, BlendedDataset, GPTDataset, Masking
from muster.data.datasets.megatron.indices import SPLITS, Order, Span
from muster.data.errors import DataError, check_integer, notice

CorpusOrPrefix = str | os.PathLike[str] | Corpus
Dataset = GPTDataset | BlendedDataset

_SURPLUS = 0.005  # a weighted part is built this much larger than its share, since the blend may draw a little more
_MAPS_PER_CORPUS = 2 + 3 * len(SPLITS)
_BLEND_HINT = 'list prefixes alone, or a weight before each, as in ["30", "a_text_document", "70", "b_text_document"]'


def gpt_datasets(
    blend: CorpusOrPrefix | Sequence[CorpusOrPrefix | float],
    *,
    seq_len: int,
    seed: int = 1234,
    split: str = "100,0,0",
    num_samples: Sequence[int | None] | None = None,
    eod_id: int | None = None,
    pad_id: int | None = None,
    eod_mask_loss: bool = False,
    reset_position_ids: bool = False,
    add_extra_token: bool = True,
    drop_last_valid: bool = True,
    shuffle_window: int | None = None,
    allow_mixed_tokenizers: bool = False,
) -> tuple[Dataset | None, Dataset | None, Dataset | None]:
    """Return train, valid and test datasets that yield Megatron's samples in Megatron's order.

    Call this on every rank: one process builds the indices, and the others map them from the cache. No compiler is
    needed. The datasets are already shuffled, so read them with `Loader(..., shuffle=False)`.

    Args:
        blend: One corpus, its prefix or its URL, or a list as for Megatron's `--data-path`: corpora alone, or a weight
            before each, as in `["30", "a_text_document", "70", "b_text_document"]`.
        seq_len: The number of tokens in a sample.
        seed: The seed for the order of documents and samples.
        split: The relative sizes of train, valid and test, as for Megatron's `--split`.
        num_samples: The minimum lengths of train, valid and test. None, for all or for one of them, means one epoch. A
            blend with weights has no epoch, so it needs a number for each split that has a share.
        eod_id: The id of the end-of-document (EOD) token. By default it is the one that the corpus was prepared with.
        pad_id: The id of a padding token to keep out of the loss. As in Megatron, it is ignored if it equals EOD.
        eod_mask_loss: Whether to set `loss_mask` to 0 at EOD tokens.
        reset_position_ids: Whether `position_ids` restart after each EOD token.
        add_extra_token: Whether a sample reads one more token, as the label of its last position. This is Megatron's
            `add_extra_token_to_sequence`.
        drop_last_valid: Whether to drop the valid set's last sample if it is incomplete, instead of padding it. This
            is Megatron's `drop_last_partial_validation_sequence`.
        shuffle_window: Shuffle about this many tokens of a corpus at a time, taken from all over it, instead of all at
            once. The order is then not Megatron's, but a corpus at a URL can be read quickly through a small cache.
        allow_mixed_tokenizers: Whether to blend corpora whose ids mean different tokens instead of raising an error.

    Returns:
        `(train, valid, test)`, with None for a split whose share is 0. Each item is a dict of the NumPy arrays
        `tokens`, `labels`, `loss_mask` and `position_ids`. The labels are already shifted.

    Raises:
        DataError: An argument is invalid, a corpus cannot be opened, the corpora were prepared with different
            tokenizers, a split has no tokens, or the indices would not fit in memory.

    Example:
        ```python
        blend = ["30", "a_text_document", "70", "b_text_document"]
        train, valid, test = data.gpt_datasets(blend, seq_len=2048, split="98,2,0", num_samples=(10_000, 100, 0))
        loader = data.Loader(train, global_batch=64, shuffle=False)
        ```
    """
    seq_len, seed = check_integer("seq_len", seq_len, 1), check_integer("seed", seed, 0, (1 << 32) - 1)
    if not isinstance(split, str):
        raise DataError(f"split must be a string, not {split!r}", hint='write it as in "98,2,0"')
    spans, requests = indices.split_spans(split), _parse_num_samples(num_samples)
    least = windows.LEAST_WINDOW
    window = 0 if shuffle_window is None else check_integer("shuffle_window", shuffle_window, least, 1 << 53)
    sources, weights = read_blend(blend)
    corpora = _open(sources)
    vocabularies.check_same_tokens(corpora, allow_mixed_tokenizers)
    streaming.warn_if_cache_is_too_small(corpora, window)
    parts = [(corpus, _masking(corpus, eod_id, pad_id, eod_mask_loss, reset_position_ids)) for corpus in corpora]

    def dataset(name: str, span: Span | None, requested: int | None) -> Dataset | None:
        if span is None or (requested == 0 and not all(indices.sequences_in(span, len(each)) for each in corpora)):
            return None
        order = Order(
            first=0,
            stop=0,
            seq_len=seq_len,
            extra=int(bool(add_extra_token)),
            seed=seed,
            requested=None,
            drop_last=bool(name != "valid" or drop_last_valid),
            window=window,
        )
        builder = _SplitBuilder(name, span, order, parts)
        return builder.weighted(weights, requested) if weights else builder.unweighted(requested)

    train, valid, test = map(dataset, SPLITS, spans, requests)
    return train, valid, test


class _SplitBuilder:
    """Builds the train, valid or test set. `order` holds the settings that all its corpora have in common."""

    def __init__(self, name: str, span: Span, order: Order, parts: list[tuple[Corpus, Masking]]) -> None:
        self._name, self._span, self._order, self._parts = name, span, order, parts

    def weighted(self, weights: list[float], requested: int | None) -> Dataset:
        """Return a blend of `requested` samples, drawn from the corpora in proportion to their weights."""
        if requested is None:
            raise DataError(
                f"a blend with weights has no epoch, so num_samples must give the length of the {self._name} set",
                hint="pass num_samples=(TRAIN, VALID, TEST), or leave the weights out to read each corpus once",
            )
        shares = blending.normalized(weights)
        sizes = [math.ceil(requested * share) for share in shares]
        self._check_fits_in_memory(10 * sum(sizes))
        datasets = [
            self._dataset(*part, math.ceil(size * (1 + _SURPLUS)))
            for part, size in zip(self._parts, sizes, strict=True)
        ]
        # Megatron normalizes twice. The second time can change a share's last bit, and with it the order.
        return self._blend(datasets, blending.normalized(shares), sum(sizes))

    def unweighted(self, requested: int | None) -> Dataset:
        """Return the samples of a single corpus, or a blend that reads each of several corpora at most once."""
        if len(self._parts) == 1:
            dataset = self._dataset(*self._parts[0], requested)
            if not len(dataset) and requested is None:
                notice(f"the {self._name} set is empty: {self._too_short(dataset)}")
            return dataset
        datasets = [self._dataset(*part, None) for part in self._parts]
        for dataset in datasets:
            if not len(dataset):
                hint = "give that split a larger share, shorten seq_len, or leave that corpus out"
                raise DataError(f"cannot blend the {self._name} set: {self._too_short(dataset)}", hint=hint)
        sizes = list(map(len, datasets))
        if requested is None:
            return self._blend(datasets, None, sum(sizes))
        if requested > sum(sizes):
            notice(
                f"the {self._name} set has {sum(sizes):,} samples, not the {requested:,} requested: "
                "a blend without weights reads each corpus once"
            )
        return self._blend(datasets, blending.normalized(sizes), min(requested, sum(sizes)))

    def _dataset(self, corpus: Corpus, masking: Masking, requested: int | None) -> GPTDataset:
        sequences = indices.sequences_in(self._span, len(corpus))
        order = self._order._replace(first=sequences.start, stop=sequences.stop, requested=requested)
        tokens = _tokens_in(corpus, sequences)
        if not tokens:
            raise DataError(
                f"the {self._name} split of {corpus.prefix} has no tokens",
                evidence=f"the split gets {len(sequences):,} of {len(corpus):,} sequences",
                hint="give it a larger share in `split`, or a share of 0",
            )
        self._check_fits_in_memory(order.bytes_needed(tokens))
        arrays = entries.cached_arrays(
            {"gpt": order.settings(), "corpus": corpus.fingerprint},
            lambda: (windows.build if order.window else indices.build)(order, corpus.lengths, tokens),
            f"the {self._name} order of {corpus.prefix}",
        )
        return GPTDataset(corpus, order, masking, arrays)

    def _blend(self, datasets: list[GPTDataset], shares: list[float] | None, size: int) -> BlendedDataset:
        """Blend datasets in proportion to `shares`, or draw every sample exactly once if there are no shares."""
        sizes = list(map(len, datasets))

        def build() -> dict[str, NDArray[Any]]:
            parts, samples = np.empty(size, np.int16), np.empty(size, np.int64)
            drawn = blending.fill(parts, samples, shares) if shares else blending.fill_exhaustive(parts, samples, sizes)
            return {"dataset_index": parts, "dataset_sample_index": samples, "drawn": drawn}

        description = {"blend": shares, "size": size} if shares else {"exhaustive blend": sizes}
        arrays = entries.cached_arrays(description, build, f"the {self._name} blend")
        for dataset, drawn in zip(datasets, arrays["drawn"].tolist(), strict=True):
            if drawn > len(dataset):
                raise DataError(
                    f"the {self._name} blend draws more samples from {dataset.corpus.prefix} than were indexed",
                    evidence=f"it draws {drawn:,} samples, but the index has {len(dataset):,}",
                    hint="Megatron's rounding fails for these numbers too: change num_samples or a weight a little",
                )
        return BlendedDataset(datasets, entries.fingerprint_of(description), arrays)

    def _too_short(self, dataset: GPTDataset) -> str:
        return f"its share of {dataset.corpus.prefix} is too short for one sample of {self._order.seq_len:,} tokens"

    def _check_fits_in_memory(self, needed: int) -> None:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            raise DataError(
                f"the indices of the {self._name} set would take {formatting.size(needed)}",
                evidence=f"this host has {formatting.size(memory)} of memory",
                hint="check num_samples, which counts samples and not tokens, and seq_len",
            )


def _tokens_in(corpus: Corpus, sequences: range) -> int:
    """Count the tokens in a range of sequences.

    The count comes from the offsets, so that a rank which finds its indices cached need not read every length.
    """
    if not sequences:
        return 0
    between = corpus.pointers.item(sequences[-1]) - corpus.pointers.item(sequences[0])
    return int(between // corpus.dtype.itemsize + corpus.lengths.item(sequences[-1]))


def _parse_num_samples(num_samples: Any) -> list[int | None]:
    if num_samples is None:
        num_samples = ()
    if not isinstance(num_samples, list | tuple | np.ndarray) or len(num_samples) > len(SPLITS):
        raise DataError(
            f"num_samples must be (train, valid, test), not {num_samples!r}", hint="write it as in (10_000, 100, 0)"
        )
    counts = [
        None if count is None else check_integer("each of num_samples", count, 0, 1 << 53) for count in num_samples
    ]
    return counts + [None] * (len(SPLITS) - len(counts))


def read_blend(blend: Any) -> tuple[list[CorpusOrPrefix], list[float] | None]:
    """Parse a blend, and return its corpora and their weights. The weights are None if there are none."""
    items = list(blend) if isinstance(blend, list | tuple) else [blend]
    weights = [_number(item) for item in items[::2]] if len(items) % 2 == 0 else []
    weighted = any(weight is not None for weight in weights)
    if weighted:
        for item, weight in zip(items[::2], weights, strict=True):
            if weight is None or not 0 < weight < 1e300:
                raise DataError(f"a weight in the blend must be a number above zero, not {item!r}", hint=_BLEND_HINT)
    sources = items[1::2] if weighted else items
    for source in sources:
        is_path = isinstance(source, str | os.PathLike)
        if not is_path or (_number(source) is not None and not os.path.exists(f"{prefix_of(source)}.idx")):
            raise DataError(f"the blend has {source!r} where a corpus should be", hint=_BLEND_HINT)
    if not 0 < len(sources) <= blending.MAX_PARTS:
        raise DataError(f"a blend has 1 to {blending.MAX_PARTS:,} corpora, not {len(sources):,}", hint=_BLEND_HINT)
    return sources, [weight for weight in weights if weight] or None


def _number(item: object) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(item, str | numbers.Real) and not isinstance(item, bool):
            return float(item)
    return None


def _open(sources: list[CorpusOrPrefix]) -> list[Corpus]:
    _allow_open_files(_MAPS_PER_CORPUS * len(sources))
    corpora = [
        source if isinstance(source, Corpus) else Corpus(source.strip() if isinstance(source, str) else source)
        for source in sources
    ]
    for corpus in corpora:
        if corpus.dtype.kind == "f":
            raise DataError(f"{corpus.prefix} holds {corpus.dtype} values, which are not token ids")
    return corpora


def _allow_open_files(count: int) -> None:
    """Raise the soft limit on open files if `count` more would come close to it.

    Python keeps a descriptor for every mapped file, so a blend of a hundred corpora exceeds the usual limit of 1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft + count if hard < 0 else min(soft + count, hard), hard))


def _masking(corpus: Corpus, eod_id: int | None, pad_id: int | None, mask_loss: bool, reset: bool) -> Masking:
    eod = corpus.eod_id if eod_id is None else check_integer("eod_id", eod_id, 0)
    if eod is None and (mask_loss or reset):
        raise DataError(
            f"{'eod_mask_loss' if mask_loss else 'reset_position_ids'} needs the id that ends a document",
            evidence=f"{corpus.prefix} has no manifest that records that id",
            hint="pass eod_id (GPT-2's is 50256)",
        )
    # As in Megatron, a pad that is also EOD is not used: it would mask the end of every document.
    pad = NO_PAD if pad_id is None or pad_id == eod else check_integer("pad_id", pad_id, NO_PAD)
    return Masking(eod if mask_loss or reset else None, pad, bool(mask_loss), bool(reset))
