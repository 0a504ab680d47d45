"""Source and target pairs, for models with an encoder and a decoder. WikiHow's CSV files need no options."""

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
from muster.data.build.request import Task, text_of
from muster.data.cache import checksums, entries
from muster.data.corpus.reader import Corpus
from muster.data.corpus.writer import Batch
from muster.data.datasets import base
from muster.data.datasets.megatron.indices import SPLITS
from muster.data.errors import DataError, whole
from muster.data.sources import locate
from muster.data.sources.locate import Paths
from muster.data.tokenizers import spec
from muster.data.tokenizers.encoders import Encoder, with_affixes

_NAMING = "name the two columns with --source_column and --target_column (source=, target=, and group= for a third)"
_ONLY_PUNCTUATION = ";, \t\n"  # the text of a step that has a heading and no body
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
    """Train, valid and test. Rows with the same `group` (WikiHow's title, or else the source) stay in one of them."""
    if (source, target) != (None, None) and not (source and target):
        raise DataError("name both the source and the target column, or neither for WikiHow's layout")
    limits = whole("max_source_len", max_source_len, 1), whole("max_target_len", max_target_len, 1)
    found = locate.find(inputs)
    fields = (source, target, group or source) if source and target else ("text", "headline", group or "title")
    lists = _title_lists(titles) if titles else ()
    shares = base.shares_of(split, 1, 'give the shares of train, valid and test: "90,5,5"')
    pairs = Pairs(fields, source is None, prefix, () if lists else shares, lists)
    # WikiHow's files are published with incomplete rows, and its own loader passes over them.
    skip = pairs.wikihow if skip_malformed is None else skip_malformed
    corpora = builder.corpora(Task(found, spec.find(tokenizer), pairs, skip, _NAMING))
    train, valid, test = (
        PairDataset(corpora[2 * n], corpora[2 * n + 1], limits) if lists or pairs.shares[n] else None for n in range(3)
    )
    return train, valid, test


class PairDataset(base.Dataset):
    def __init__(self, source: Corpus, target: Corpus, limits: tuple[int, int]) -> None:
        self._sides = {"input_ids": (source, limits[0]), "labels": (target, limits[1])}
        self._suffix = base.fact(source, "suffix_length")
        self.pad_id, self.dropped = base.pad_id_of(source), source.dropped
        self.fingerprint = entries.fingerprint_of(["pairs", source.fingerprint, target.fingerprint, limits])

    def __len__(self) -> int:
        return len(self._sides["labels"][0])

    @property
    def cut_off(self) -> int:
        target, most = self._sides["labels"]
        return int((target.lengths > most).sum())

    def _item(self, index: int) -> dict[str, NDArray[np.int64]]:
        return {
            name: base.within(corpus[index], most, self._suffix).astype(np.int64)
            for name, (corpus, most) in self._sides.items()
        }


class Pairs(NamedTuple):
    fields: tuple[str, str, str]  # source, target, group
    wikihow: bool
    prefix: str
    shares: tuple[float, ...]
    lists: tuple[str, ...]

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return tuple(dict.fromkeys(self.fields)), ()

    @property
    def streams(self) -> Sequence[str]:
        return [f"{split}_{side}" for split in SPLITS for side in ("source", "target")]

    def settings(self) -> dict[str, Any]:
        return {
            "columns": list(self.fields),
            "wikihow": self.wikihow,
            "prefix": self.prefix,
            "split": list(self.shares),
            "titles": checksums.of_all(self.lists),
        }

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        source, target = ((text_of(row, field) or "").replace("\r\n", "\n").strip() for field in self.fields[:2])
        if self.wikihow and source.strip(_ONLY_PUNCTUATION) and len(target) >= 0.75 * len(source):
            return None, "headline nearly as long as its text"
        if self.wikihow:
            source, target = _tidy(re.sub(r"(?<!\.)\.+\n+,", ".\n", source)), _tidy(target.replace(".,", "."))
        for field, text in zip(self.fields, (source, target), strict=False):
            if not text.strip(_ONLY_PUNCTUATION if self.wikihow else None):
                return None, f"empty {field}"
        group = row[self.fields[2]]
        # Rows with no title are no group, and would all fall in one split.
        split = self._split_of(_title("" if group is None else str(group)) or source)
        return (None, "title in none of the lists") if split is None else ((split, self.prefix + source, target), "")

    def _split_of(self, title: str) -> int | None:
        if self.lists:
            # WikiHow's own lists keep only a title's letters and digits.
            listed = _listed(self.lists)
            return listed.get(title, listed.get("".join(filter(str.isalnum, title))))
        place = int.from_bytes(hashlib.sha256(title.encode()).digest()[:6], "big") / (1 << 48) * sum(self.shares)
        return next(n for n, end in enumerate(itertools.accumulate(self.shares)) if place < end)

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[Batch]:
        return [
            _batch([item[side] for item in items if item and item[0] == split], encoder)
            for split in range(3)
            for side in (1, 2)
        ]


def _batch(texts: list[str], encoder: Encoder) -> Batch:
    tokens, lengths = with_affixes(encoder.encode(texts), encoder.affixes)
    return Batch(tokens, lengths, np.ones(len(texts), np.int64), lengths[:0])


def _tidy(text: str) -> str:
    """What PyTorch's T5 example deletes."""
    for clutter in ("Example of text:", "Example of Summary:", "\n", "``", '"'):
        text = text.replace(clutter, "")
    return text


def _title(text: str) -> str:
    return text.strip().replace(" ", "")


@functools.cache
def _listed(lists: tuple[str, ...]) -> dict[str, int]:
    """A title that is in two lists goes to the later, so that nothing held out is trained on."""
    return {title: n for n, path in enumerate(lists) for title in map(_title, _text(path).split("\n")) if title}


def _text(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"the list of titles {path} is not UTF-8", hint="save it as UTF-8") from None


def _title_lists(titles: Paths) -> tuple[str, ...]:
    paths = [os.path.abspath(os.path.expanduser(each)) for each in locate.listed(titles)]
    if len(paths) == 1 and os.path.isdir(paths[0]):
        paths = [os.path.join(paths[0], name) for name in _TITLE_LISTS]
    hint = f"give three files, for train, valid and test, or a folder with {', '.join(_TITLE_LISTS)}"
    for path in paths:
        if not os.path.isfile(path):
            raise DataError(f"no such list of titles: {path}", hint=hint)
    if len(paths) != 3:
        raise DataError(f"titles takes three lists, not {len(paths)}", hint=hint)
    return tuple(paths)
