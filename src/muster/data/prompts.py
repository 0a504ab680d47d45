"""Prompts and answers, chosen and ordered as DeepSpeed-Chat does, and read from mapped files."""

import collections
import itertools
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muster.data import cache, launcher, prompt_sets, rows, sources
from muster.data.building import build
from muster.data.building.task import Converter, Task
from muster.data.corpus import Corpus
from muster.data.documents import Paths, names
from muster.data.errors import DataError, notice, whole
from muster.data.prompt_tokens import STREAMS, Chats, Exchanges
from muster.data.tokens import spec

_EVALUATION = ("eval", "validation", "valid", "val", "dev", "test")
_HELD_OUT = (9.0, 1.0)


class _Part(NamedTuple):
    """One set's contribution to train or to valid."""

    corpora: list[Corpus]
    cuts: list[tuple[tuple[float, ...], int]]  # applied in turn: shares, and which of them to take
    suffix: int
    extra: bool


class _Rules(NamedTuple):
    phase: int
    seed: int
    max_seq_len: int
    answers_only: bool


def prompt_datasets(
    paths: Paths,
    tokenizer: Any,
    *,
    split: str | Sequence[float] = "2,4,4",
    phase: int = 1,
    seed: int = 1234,
    max_seq_len: int = 512,
    sft_only: Paths = (),
    answers_only: bool = False,
    columns: Sequence[str] | None = None,
    end_token: str | None = None,
    skip_malformed: bool = False,
) -> tuple["PromptDataset", "PromptDataset"]:
    """The train and valid rows of one of DeepSpeed-Chat's three phases. Call it on every rank."""
    rules = _Rules(
        whole("phase", phase, 1, 3),
        whole("seed", seed, 0, (1 << 32) - 1),
        whole("max_seq_len", max_seq_len, 1),
        bool(answers_only),
    )
    shares = _shares(split, phase)
    found = spec.find(tokenizer)
    found = found.configured(spelled=True) if found.kind == "sentencepiece" else found
    both: tuple[list[_Part], list[_Part]] = ([], [])
    extras = names(sft_only) if sft_only and phase == 1 else []
    for path, extra in [*((each, False) for each in names(paths)), *((each, True) for each in extras)]:
        named, train, valid = _locate(path)
        converter = _converter(named, train[0], columns, found, phase, end_token)
        for side, inputs in enumerate((train, valid or train)):
            corpora = build.corpora(Task(inputs, found, converter, skip_malformed))
            cuts = [(_HELD_OUT, side)] * (not valid) + [((10.0, 0.0, 0.0), 0) if extra else (shares, phase - 1)]
            suffix = 0 if isinstance(converter, Chats) else rows.fact(corpora[0], "suffix_length")
            both[side].append(_Part(corpora, cuts, suffix, extra))
            if side == 0 or valid:
                build.report_dropped(build.name_of(inputs), corpora[0].dropped)
    datasets = PromptDataset(both[0], rules), PromptDataset(both[1], rules)
    for name, dataset in zip(("train", "valid"), datasets, strict=True):
        dataset.report(name)
    return datasets


class PromptDataset(rows.Dataset):
    def __init__(self, parts: list[_Part], rules: _Rules) -> None:
        self._parts, self._rules = parts, rules
        contents = [([corpus.fingerprint for corpus in part.corpora], *part[1:]) for part in parts]
        self.fingerprint = cache.key_of(["prompts", contents, rules])
        self._order = cache.arrays({"prompts": self.fingerprint}, lambda: _select(parts, rules), "the order of rows")
        self.pad_id = rows.pad_id_of(parts[0].corpora[0])
        lacking, too_long, self.cut_off = self._order["counts"].tolist()
        reason = f"{'prompt longer than' if rules.phase == 3 else 'no answer within'} {rules.max_seq_len} tokens"
        self._left_out = {reason: too_long} if too_long else {}
        self.dropped = ({"a field is missing": lacking} if lacking else {}) | self._left_out

    def __len__(self) -> int:
        return len(self._order["row"])

    @property
    def lengths(self) -> NDArray[Any]:
        return self._order["length"]

    def report(self, name: str) -> None:
        build.report_dropped(name, self._left_out)
        if self.cut_off and launcher.speaks():
            limit = self._rules.max_seq_len
            notice(f"{name}: the answer is cut off at {limit} tokens in {self.cut_off:,} of {len(self):,} rows")

    def _item(self, index: int) -> dict[str, NDArray[np.int64]]:
        part, row = self._parts[self._order["part"].item(index)], self._order["row"].item(index)
        most = self._rules.max_seq_len
        ids = [rows.within(corpus.document(row), most, part.suffix).astype(np.int64) for corpus in part.corpora]
        if self._rules.phase == 3:
            return {"input_ids": ids[0]}
        if self._rules.phase == 2:
            return {"chosen_input_ids": ids[0], "rejected_input_ids": ids[1]}
        labels = ids[0].copy()
        if self._rules.answers_only:
            corpus = part.corpora[0]
            stretches = slice(*corpus.documents[row : row + 2].tolist())
            answer = np.repeat(_modes(corpus)[stretches], corpus.lengths[stretches])
            labels[rows.within(answer, most, part.suffix) == 0] = rows.IGNORED
        return {"input_ids": ids[0], "labels": labels}


def phase_rows(count: int, shares: Sequence[float], which: int, seed: int) -> NDArray[np.uint32]:
    """The first share takes up the rounding. If it is too small to, shares overlap, as they do in DeepSpeed-Chat."""
    total = sum(shares)
    ends = list(itertools.accumulate(round(share / total * count) for share in shares))
    edges = [0, *(end - (ends[-1] - count) for end in ends)]
    return _shuffled(count, seed)[edges[which] : edges[which + 1]]


def _shuffled(count: int, seed: int) -> NDArray[np.uint32]:
    order = np.arange(count, dtype=np.uint32)
    np.random.RandomState(seed).shuffle(order)
    return order


def _select(parts: list[_Part], rules: _Rules) -> dict[str, NDArray[Any]]:
    counts: collections.Counter[str] = collections.Counter()
    tables = [_usable(number, part, rules, counts) for number, part in enumerate(parts)]
    main = [table for table, part in zip(tables, parts, strict=True) if not part.extra]
    table = np.concatenate(main)
    if len(main) > 1:
        table = table[_shuffled(len(table), rules.seed)]
    if extra := tables[len(main) :]:
        table = np.concatenate([table, *extra])
        table = table[_shuffled(len(table), rules.seed)]
    columns = {name: table[:, column].copy() for column, name in enumerate(("part", "row", "length"))}
    return columns | {"counts": np.array([counts["lacking"], counts["too long"], counts["cut off"]], np.int64)}


def _usable(number: int, part: _Part, rules: _Rules, counts: collections.Counter[str]) -> NDArray[np.uint32]:
    """The part's number, the row's and its length, for each row that this phase trains on."""
    chosen = np.arange(len(part.corpora[0].documents) - 1, dtype=np.uint32)
    for shares, which in part.cuts:
        chosen = chosen[phase_rows(len(chosen), shares, which, rules.seed)]
    lengths = np.max([rows.document_lengths(corpus)[chosen] for corpus in part.corpora], axis=0)
    keep = lengths > 0
    counts["lacking"] += int((~keep).sum())
    room = rules.max_seq_len - np.where(lengths > rules.max_seq_len, part.suffix, 0)
    if rules.phase == 3:
        lost = lengths > rules.max_seq_len
    else:
        spans = [_answer_span(corpus, chosen) for corpus in part.corpora]
        # A row with no label at all would make a batch's loss 0/0.
        lost = keep & (spans[0][0] >= room) & (rules.answers_only and rules.phase == 1)
        counts["cut off"] += int((np.any([stop > room for _, stop in spans], axis=0) & keep & ~lost).sum())
    counts["too long"] += int(lost.sum())
    table = np.column_stack([np.full(len(chosen), number), chosen, np.minimum(lengths, rules.max_seq_len)])
    return np.asarray(table[keep & ~lost], np.uint32)


def _answer_span(corpus: Corpus, chosen: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each row's first answer starts and its last one stops, in tokens."""
    edges = np.concatenate([[0], np.cumsum(corpus.lengths, dtype=np.int64)])
    answers = np.concatenate([[-1], np.flatnonzero(_modes(corpus)), [len(corpus)]])
    first, stop = corpus.documents[:-1][chosen], corpus.documents[1:][chosen]
    start = np.minimum(answers[np.searchsorted(answers, first)], stop)
    end = np.maximum(answers[np.searchsorted(answers, stop) - 1] + 1, first)
    return edges[start] - edges[first], edges[end] - edges[first]


def _modes(corpus: Corpus) -> NDArray[np.int8]:
    return np.zeros(0, np.int8) if corpus.modes is None else corpus.modes


def _shares(split: str | Sequence[float], phase: int) -> tuple[float, ...]:
    try:
        shares = tuple(map(float, split.split(",") if isinstance(split, str) else split))
    except (TypeError, ValueError):
        shares = ()
    if len(shares) < phase or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise DataError(f"cannot read the split {split!r}", hint='give each of the three phases its share: "2,4,4"')
    return shares


def _locate(path: str) -> tuple[str, list[sources.Source], list[sources.Source]]:
    """Which named set this is, if any, and its train and valid files."""
    named = next((name for name in prompt_sets.NAMED if name in path), "")
    local = os.path.exists(os.path.expanduser(path))
    if named and not local and path == named:
        path = f"hf://datasets/{prompt_sets.NAMED[named].hub or named}"
    elif "local/jsonfile" in path and not local:
        path = _application_data()
    splits = sources.find_splits(path)
    wanted = [prompt_sets.NAMED[named].evaluation] if named else _EVALUATION
    valid = next((splits[name] for name in wanted if name in splits), [])
    if "train" not in splits and len(splits) == 1 and not os.path.isdir(path):
        return named, next(iter(splits.values())), []
    if "train" not in splits or (named and wanted[0] and not valid):
        missing = wanted[0] if "train" in splits else "train"
        raise DataError(f"{path} has no {missing} split", evidence=f"it has: {', '.join(splits) or 'none'}")
    return named, splits["train"], valid


def _application_data() -> str:
    """`local/jsonfile` is the folder `data` of DeepSpeed-Chat's checkout, which the script lies somewhere in."""
    package = [Path(each).parent for each in getattr(sys.modules.get("dschat"), "__path__", ())]
    for folder in (*package, Path.cwd(), *Path(sys.argv[0]).absolute().parents[:3]):
        if (folder / "data" / "train.json").is_file():
            return str(folder / "data")
    raise DataError(
        "local/jsonfile means data/train.json and data/eval.json, and they are neither here nor above the script",
        hint="name the folder that holds them instead",
    )


def _converter(
    named: str, first: sources.Source, columns: Sequence[str] | None, found: spec.Spec, phase: int, end: str | None
) -> Converter:
    if named:
        return Exchanges(named, prompt_sets.NAMED[named].columns, phase, end)
    present = {name.strip().lower() for name in sources.columns(first)}
    if columns is None and "messages" in present and "chosen" not in present:
        if phase == 2:
            raise DataError(f"{first.name} has messages, and phase 2 needs the columns prompt, chosen and rejected")
        if not found.chat_template:
            hint = "use the model's instruction-tuned tokenizer, or pass a tokenizer whose chat_template is set"
            raise DataError(f"{first.name} has messages, and {found.name} has no chat template", hint=hint)
        return Chats(found, phase)
    count = 1 + len(STREAMS[phase]) * (phase < 3)
    fields = tuple(columns or prompt_sets.PREFERENCES)[:count]
    if isinstance(columns, str) or len(fields) < count:
        raise DataError(f"phase {phase} needs {count} columns, in this order: {', '.join(prompt_sets.PREFERENCES)}")
    # A row of JSON may leave out a field that is null, so the first row speaks only for the prompt.
    absent = [field for field in (fields[:1] if "json" in first.format else fields) if field.lower() not in present]
    if absent:
        raise DataError(
            f"{first.name} has no column {absent[0]!r}",
            evidence=f"its columns are: {', '.join(sources.columns(first))}",
            hint='name the prompt and the answer, as in columns=("question", "answer")',
        )
    return Exchanges("", fields, phase, end)
