"""`data.pair_datasets`: source and target pairs for encoder-decoder models, with defaults for WikiHow's CSV files."""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muster.data.build import builder
from muster.data.build.request import BuildRequest, text_of
from muster.data.cache import checksums, entries
from muster.data.corpus.reader import Corpus
from muster.data.corpus.writer import DocumentBlock
from muster.data.datasets import base
from muster.data.datasets.megatron.indices import SPLITS
from muster.data.errors import DataError, check_integer
from muster.data.sources import locate
from muster.data.sources.locate import Paths
from muster.data.tokenizers import spec
from muster.data.tokenizers.encoders import Encoder, with_affixes

_COLUMN_HINT = "choose the columns with --source_column and --target_column (source=, target= and group= in Python)"
_ONLY_PUNCTUATION = ";, \t\n"  # all that WikiHow has as the text of a step with a heading and no body
_TITLE_LISTS = ("all_train.txt", "all_val.txt", "all_test.txt")


def pair_datasets(
    inputs: Paths,
    tokenizer: Any,
    *,
    source: str | None = None,
    target: str | None = None,
    group: str | None = None,
    split: str | Sequence[float] = "90,5,5",
    titles: Paths | None = None,
    prefix: str = "",
    max_source_len: int = 512,
    max_target_len: int = 150,
    skip_malformed: bool | None = None,
) -> tuple["PairDataset | None", "PairDataset | None", "PairDataset | None"]:
    """Return train, valid and test datasets of source and target pairs, for a model such as T5.

    Call this on every rank: one process tokenizes, and the others map its files. With no columns named, the input must
    have WikiHow's columns `text`, `headline` and `title`, and is cleaned as PyTorch's T5 example cleans it.

    Args:
        inputs: One input or a list of them, as for `prepare`.
        tokenizer: A tokenizer's name, path or object, as for `prepare`.
        source: The column that holds the encoder's input. Name both `source` and `target`, or neither.
        target: The column that holds the text to predict.
        group: A column whose equal values always land in the same split. By default it is WikiHow's title, or else
            the source.
        split: The relative sizes of train, valid and test. A hash of a row's group decides its split, so a row stays
            in its split when other rows are added.
        titles: Lists of titles to split by instead of `split`: three files, for train, valid and test, or a directory
            with WikiHow's `all_train.txt`, `all_val.txt` and `all_test.txt`.
        prefix: Text to put before each source, such as `"summarize: "`.
        max_source_len: Truncate sources to this many tokens, keeping the tokenizer's EOS.
        max_target_len: Truncate targets to this many tokens, keeping the tokenizer's EOS.
        skip_malformed: Whether to skip and count malformed rows instead of raising an error. By default they are
            skipped only for WikiHow's columns, since its files are published with incomplete rows.

    Returns:
        `(train, valid, test)`, with None for a split whose share is 0. Each item is a dict of the unpadded NumPy
        arrays `input_ids` and `labels`. A dataset's `collate` pads them, its `cut_off` counts the truncated targets,
        and its `dropped` counts the rows of the whole input that were left out, by reason.

    Raises:
        DataError: An argument is invalid, a file cannot be read, a column is missing, or a row is malformed.

    Example:
        ```python
        train, valid, test = data.pair_datasets("news.jsonl", "google-t5/t5-small", source="article", target="summary")
        ```
    """
    if (source, target) != (None, None) and not (source and target):
        raise DataError("name both the source and the target column, or neither for WikiHow's layout")
    limits = check_integer("max_source_len", max_source_len, 1), check_integer("max_target_len", max_target_len, 1)
    found = locate.find(inputs)
    fields = (source, target, group or source) if source and target else ("text", "headline", group or "title")
    lists = _title_lists(titles) if titles else ()
    shares = base.parse_shares(split, 1, 'give the shares of train, valid and test: "90,5,5"')
    pairs = Pairs(fields, source is None, prefix, () if lists else shares, lists)
    # WikiHow's files are published with incomplete rows, which its own loader skips.
    skip = pairs.wikihow if skip_malformed is None else skip_malformed
    corpora = builder.open_or_build(BuildRequest(found, spec.find(tokenizer), pairs, skip, _COLUMN_HINT))
    train, valid, test = (
        PairDataset(corpora[2 * n], corpora[2 * n + 1], limits) if lists or pairs.shares[n] else None for n in range(3)
    )
    return train, valid, test


class PairDataset(base.Dataset):
    """One split of `pair_datasets`. Sources and targets are stored whole, and truncated when they are read."""

    def __init__(self, source: Corpus, target: Corpus, limits: tuple[int, int]) -> None:
        self._sides = {"input_ids": (source, limits[0]), "labels": (target, limits[1])}
        self._suffix = base.manifest_value(source, "suffix_length")
        self.pad_id, self.dropped = base.pad_id_of(source), source.dropped
        self.fingerprint = entries.fingerprint_of(["pairs", source.fingerprint, target.fingerprint, limits])

    def __len__(self) -> int:
        return len(self._sides["labels"][0])

    @property
    def cut_off(self) -> int:
        """The number of targets that are longer than `max_target_len`."""
        target, max_length = self._sides["labels"]
        return int((target.lengths > max_length).sum())

    def _item(self, index: int) -> dict[str, NDArray[np.int64]]:
        return {
            name: base.truncate(corpus[index], max_length, self._suffix).astype(np.int64)
            for name, (corpus, max_length) in self._sides.items()
        }


class _Pair(NamedTuple):
    """One cleaned row, and the index of its split."""

    split: int
    source: str
    target: str


class Pairs(NamedTuple):
    """The `Converter` for pairs. It builds six corpora: the sources and the targets of each split."""

    fields: tuple[str, str, str]  # source, target, group
    wikihow: bool
    prefix: str
    shares: tuple[float, ...]
    lists: tuple[str, ...]  # the paths of the three lists of titles, which replace `shares`

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return tuple(dict.fromkeys(self.fields)), ()

    @property
    def outputs(self) -> Sequence[str]:
        return [f"{split}_{side}" for split in SPLITS for side in ("source", "target")]

    def settings(self) -> dict[str, Any]:
        """Return the settings for the cache key, with the content of the lists of titles."""
        return {
            "columns": list(self.fields),
            "wikihow": self.wikihow,
            "prefix": self.prefix,
            "split": list(self.shares),
            "titles": checksums.cached_sha256s(self.lists),
        }

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        """Clean a row and choose its split, or return the reason for leaving it out."""
        source_column, target_column, group_column = self.fields
        source = (text_of(row, source_column) or "").replace("\r\n", "\n").strip()
        target = (text_of(row, target_column) or "").replace("\r\n", "\n").strip()
        if self.wikihow and source.strip(_ONLY_PUNCTUATION) and len(target) >= 0.75 * len(source):
            return None, "headline nearly as long as its text"
        if self.wikihow:
            source, target = _tidy(re.sub(r"(?<!\.)\.+\n+,", ".\n", source)), _tidy(target.replace(".,", "."))
        for field, text in ((source_column, source), (target_column, target)):
            if not text.strip(_ONLY_PUNCTUATION if self.wikihow else None):
                return None, f"empty {field}"
        group = row[group_column]
        # Rows without a group are split by their source. Otherwise they would all land in the same split.
        split = self._split_of(_normalize_title("" if group is None else str(group)) or source)
        if split is None:
            return None, "title in none of the lists"
        return _Pair(split, self.prefix + source, target), ""

    def _split_of(self, title: str) -> int | None:
        if self.lists:
            # WikiHow's own lists keep only a title's letters and digits.
            listed = _splits_by_title(self.lists)
            return listed.get(title, listed.get("".join(filter(str.isalnum, title))))
        place = int.from_bytes(hashlib.sha256(title.encode()).digest()[:6], "big") / (1 << 48) * sum(self.shares)
        return next(n for n, end in enumerate(itertools.accumulate(self.shares)) if place < end)

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        """Return the sources and then the targets of each split, in the order of `outputs`."""
        blocks = []
        for split in range(len(SPLITS)):
            pairs = [pair for pair in items if pair and pair.split == split]
            blocks.append(_encode_texts([pair.source for pair in pairs], encoder))
            blocks.append(_encode_texts([pair.target for pair in pairs], encoder))
        return blocks


def _encode_texts(texts: list[str], encoder: Encoder) -> DocumentBlock:
    tokens, lengths = with_affixes(encoder.encode(texts), encoder.affixes)
    return DocumentBlock(tokens, lengths, np.ones(len(texts), np.int64), lengths[:0])


def _tidy(text: str) -> str:
    """Remove the strings that PyTorch's T5 example removes."""
    for clutter in ("Example of text:", "Example of Summary:", "\n", "``", '"'):
        text = text.replace(clutter, "")
    return text


def _normalize_title(text: str) -> str:
    return text.strip().replace(" ", "")


@functools.cache
def _splits_by_title(lists: tuple[str, ...]) -> dict[str, int]:
    """Return the split of each listed title.

    A title that is in two lists goes to the later one, so that nothing held out is trained on.
    """
    return {
        title: n for n, path in enumerate(lists) for title in map(_normalize_title, _text(path).split("\n")) if title
    }


def _text(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"the list of titles {path} is not UTF-8", hint="save it as UTF-8") from None


def _title_lists(titles: Paths) -> tuple[str, ...]:
    paths = [os.path.abspath(os.path.expanduser(each)) for each in locate.as_list(titles)]
    if len(paths) == 1 and os.path.isdir(paths[0]):
        paths = [os.path.join(paths[0], name) for name in _TITLE_LISTS]
    hint = f"give three files, for train, valid and test, or a directory with {', '.join(_TITLE_LISTS)}"
    for path in paths:
        if not os.path.isfile(path):
            raise DataError(f"no such list of titles: {path}", hint=hint)
    if len(paths) != 3:
        raise DataError(f"titles takes three lists, not {len(paths)}", hint=hint)
    return tuple(paths)
