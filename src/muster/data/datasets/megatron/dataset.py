"""The datasets that `gpt_datasets` returns, which read Megatron's items through precomputed indices."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from muster.data.cache import entries
from muster.data.corpus.reader import Corpus
from muster.data.datasets.megatron import streaming
from muster.data.datasets.megatron.indices import Order

Item = dict[str, NDArray[Any]]

NO_PAD = -1


class Masking(NamedTuple):
    """How an item's loss mask and position ids are made. The fields are part of the fingerprint, in this order."""

    eod_id: int | None  # None unless an option below uses it
    pad_id: int
    eod_mask_loss: bool
    reset_position_ids: bool


class GPTDataset:
    """The samples of one split of one corpus. It is pickled as paths and settings."""

    def __init__(self, corpus: Corpus, order: Order, masking: Masking, indices: entries.Arrays) -> None:
        self.corpus, self.order = corpus, order
        self._masking, self._indices = masking, indices
        self.document_index = indices["document_index"]
        self.sample_index = indices["sample_index"]
        self.shuffle_index = indices["shuffle_index"]
        self._is_remote = streaming.remote_tokens(corpus) is not None
        self._may_hold_pad = masking.pad_id >= 0 or corpus.dtype.kind != "u"
        self._ones = np.ones(order.seq_len if len(self) else 0, np.float32)

    @property
    def fingerprint(self) -> str:
        """A hash of the content and the settings, which does not depend on where the files are."""
        return entries.fingerprint_of(
            ["gpt", self.corpus.fingerprint, list(self.order.settings().values()), self._masking]
        )

    @property
    def samples_ahead(self) -> int:
        """How many samples a loader should pass to `request` before it reads them. It is 0 for a local corpus."""
        return streaming.samples_ahead(self)

    def request(self, indices: Sequence[int] | NDArray[Any], *, is_ahead: bool = False) -> None:
        """Fetch these samples' tokens, if they are at a URL. With `is_ahead`, do so in the background."""
        streaming.request(self, np.asarray(indices, np.int64), is_ahead=is_ahead)

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Read a batch. A `DataLoader` calls this too, and so does not wait for one request after another."""
        if self._is_remote:
            self.request([_position(index, len(self)) for index in indices])
        return [self[index] for index in indices]

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def __reduce__(self) -> tuple[Any, ...]:
        return GPTDataset, (self.corpus, self.order, self._masking, self._indices)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self.order.seq_len:,} tokens from {self.corpus.prefix}>"

    def __getitem__(self, index: SupportsIndex) -> Item:
        text = np.empty(self.order.seq_len + 1, np.int64)
        filled = self._read(index, text)
        tokens, labels = text[:-1], text[1:].copy()
        loss_mask, position_ids = self._ones.copy(), np.arange(len(tokens), dtype=np.int64)
        item: Item = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask, "position_ids": position_ids}
        if self._needs_masking(filled):
            self._mask(item, text, filled)
        return item

    def stacked(self, indices: Sequence[int]) -> Item:
        """Return these items, with each field stacked into one array. This is quicker than reading them one by one."""
        return _stacked([(self, index) for index in indices], self.order.seq_len)

    def _read(self, index: SupportsIndex, text: NDArray[np.int64]) -> int:
        """Fill `text` with a sample's `seq_len + 1` tokens, and return how many of them come before the padding."""
        corpus, wanted = self.corpus, self.order.seq_len + self.order.extra
        sample = self.shuffle_index.item(_position(index, len(self)))
        (first, offset), (last, _) = self.sample_index[sample : sample + 2].tolist()
        tokens, pointer, length = corpus.tokens, corpus.pointers.item, corpus.lengths.item
        filled, offset = 0, max(offset, 0)  # -1 marks the end of a stream whose last sequence is empty
        for sequence in self.document_index[first : last + 1].tolist():
            start = pointer(sequence) // tokens.itemsize + offset
            count = min(length(sequence) - offset, wanted - filled)
            text[filled : filled + count] = tokens[start : start + count]
            filled, offset = filled + count, 0
        if filled < len(text):
            text[filled:] = self._masking.pad_id
        return filled

    def _needs_masking(self, filled: int) -> bool:
        return self._masking.eod_id is not None or self._may_hold_pad or filled <= self.order.seq_len

    def _mask(self, item: Item, text: NDArray[np.int64], filled: int) -> None:
        """Change an item in place, for the ends of documents and the padding in its text."""
        seq_len, masking = self.order.seq_len, self._masking
        tokens, labels, loss_mask = item["tokens"], item["labels"], item["loss_mask"]
        if masking.eod_id is not None:
            ends = np.flatnonzero(tokens == masking.eod_id)
            if masking.eod_mask_loss:
                loss_mask[ends] = 0
            if masking.reset_position_ids:
                starts = np.concatenate([[0], ends + 1, [seq_len]])
                item["position_ids"] -= np.repeat(starts[:-1], starts[1:] - starts[:-1])
        if self._may_hold_pad and (text[:filled] == masking.pad_id).any():
            padding = text == masking.pad_id
            tokens[padding[:-1]] = labels[padding[1:]] = loss_mask[padding[1:]] = 0
        elif filled <= seq_len:
            last = max(filled - 1, 0)
            tokens[filled:] = labels[last:] = loss_mask[last:] = 0


class BlendedDataset:
    """One split of several corpora. Item i comes from `datasets[dataset_index[i]]`."""

    def __init__(self, datasets: Sequence[GPTDataset], blend_key: str, indices: entries.Arrays) -> None:
        self.datasets = tuple(datasets)
        self._blend_key, self._indices = blend_key, indices
        self._is_remote = any(streaming.remote_tokens(each.corpus) is not None for each in datasets)
        self.dataset_index = indices["dataset_index"]
        self.dataset_sample_index = indices["dataset_sample_index"]

    @property
    def fingerprint(self) -> str:
        """A hash of the blend and of the datasets in it."""
        return entries.fingerprint_of([self._blend_key, [dataset.fingerprint for dataset in self.datasets]])

    @property
    def samples_ahead(self) -> int:
        """As for `GPTDataset`."""
        return min(filter(None, (dataset.samples_ahead for dataset in self.datasets)), default=0)

    def request(self, indices: Sequence[int] | NDArray[Any], *, is_ahead: bool = False) -> None:
        """Do as `GPTDataset.request` does."""
        positions = np.asarray(indices, np.int64)
        parts, samples = self.dataset_index[positions], self.dataset_sample_index[positions]
        for part in np.unique(parts).tolist():
            self.datasets[part].request(samples[parts == part], is_ahead=is_ahead)

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Read a batch, as `GPTDataset` does."""
        if self._is_remote:
            self.request([_position(index, len(self)) for index in indices])
        return [self[index] for index in indices]

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlendedDataset, (self.datasets, self._blend_key, self._indices)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples, blended from {len(self.datasets):,} corpora>"

    def __getitem__(self, index: SupportsIndex) -> Item:
        dataset, position = self._locate(index)
        return dataset[position]

    def stacked(self, indices: Sequence[int]) -> Item:
        """Do as `GPTDataset.stacked` does."""
        return _stacked([self._locate(index) for index in indices], self.datasets[0].order.seq_len)

    def _locate(self, index: SupportsIndex) -> tuple[GPTDataset, int]:
        position = _position(index, len(self))
        return self.datasets[self.dataset_index.item(position)], self.dataset_sample_index.item(position)


def _stacked(samples: Sequence[tuple[GPTDataset, int]], seq_len: int) -> Item:
    texts = np.empty((len(samples), seq_len + 1), np.int64)
    counts = [dataset._read(index, text) for (dataset, index), text in zip(samples, texts, strict=True)]
    batch: Item = {
        "tokens": texts[:, :-1].copy(),
        "labels": texts[:, 1:].copy(),
        "loss_mask": np.ones((len(samples), seq_len), np.float32),
        "position_ids": np.tile(np.arange(seq_len, dtype=np.int64), (len(samples), 1)),
    }
    for row, ((dataset, _), filled) in enumerate(zip(samples, counts, strict=True)):
        if dataset._needs_masking(filled):
            dataset._mask({name: field[row] for name, field in batch.items()}, texts[row], filled)
    return batch


def _position(index: SupportsIndex, size: int) -> int:
    position = operator.index(index)
    if not -size <= position < size:
        raise IndexError(f"no sample {position}: the dataset has {size:,}")
    return position
