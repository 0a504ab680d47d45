"""Prompts and answers, chosen and ordered as DeepSpeed-Chat does, and read from mapped files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data import distributed
from muster.data.build import builder
from muster.data.build.request import Task
from muster.data.cache import entries
from muster.data.datasets import base
from muster.data.datasets.prompts import inputs, selection
from muster.data.datasets.prompts.converters import Chats
from muster.data.datasets.prompts.selection import Part, Rules
from muster.data.errors import whole
from muster.data.loading import collation
from muster.data.sources import locate
from muster.data.sources.locate import Paths
from muster.data.tokenizers import spec

_NAMING = 'name the prompt and the answer, as in --columns question answer (columns=("question", "answer"))'
_HELD_OUT = (9.0, 1.0)
_ALL = (10.0, 0.0, 0.0)
# A short row takes many times its size while it is encoded, and the builder shares its host with the ranks.
_PART = 1 << 19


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
    rules = Rules(
        whole("phase", phase, 1, 3),
        whole("seed", seed, 0, (1 << 32) - 1),
        whole("max_seq_len", max_seq_len, 1),
        bool(answers_only),
    )
    shares = base.shares_of(split, phase, 'give each of the three phases its share: "2,4,4"')
    found = spec.find(tokenizer)
    found = found.configured(spelled=True) if found.kind == "sentencepiece" else found

    def parts(path: str, extra: bool) -> tuple[Part, Part]:
        files = inputs.find_files(path)
        converter = inputs.converter(files, columns, found, phase, end_token)

        # An eval file may be empty, and many sets have no rejected answers.
        task = Task(files.train, found, converter, skip_malformed, _NAMING, allow_empty=True, largest_part=_PART)
        train = builder.corpora(task)
        if not (len(train[0]) or files.named):
            raise builder.nothing_found(task, train[0].dropped)
        suffix = 0 if isinstance(converter, Chats) else base.fact(train[0], "suffix_length")
        cut = (_ALL, 0) if extra else (shares, phase - 1)
        if files.valid:
            valid = builder.corpora(task._replace(inputs=files.valid))
            return Part(train, [cut], suffix, extra), Part(valid, [cut], suffix, extra)
        return Part(train, [(_HELD_OUT, 0), cut], suffix, extra), Part(train, [(_HELD_OUT, 1), cut], suffix, extra)

    extras = locate.listed(sft_only) if sft_only and phase == 1 else []
    train, valid = zip(
        *(parts(path, False) for path in locate.listed(paths)), *(parts(path, True) for path in extras), strict=True
    )
    return PromptDataset("train", train, rules), PromptDataset("valid", valid, rules)


class PromptDataset(base.Dataset):
    def __init__(self, name: str, parts: Sequence[Part], rules: Rules) -> None:
        self._parts, self._rules = parts, rules
        contents = [([corpus.fingerprint for corpus in part.corpora], *part[1:]) for part in parts]
        self.fingerprint = entries.fingerprint_of(["prompts", contents, rules])
        self._order = entries.arrays(
            {"prompts": self.fingerprint}, lambda: selection.select(parts, rules), "the order of rows"
        )
        self.pad_id = base.pad_id_of(parts[0].corpora[0])
        lacking, too_long, self.cut_off = self._order["counts"].tolist()
        reason = f"{'prompt longer than' if rules.phase == 3 else 'no answer within'} {rules.max_seq_len} tokens"
        left_out = {reason: too_long} if too_long else {}
        self.dropped = ({"a field is missing": lacking} if lacking else {}) | left_out
        distributed.report_dropped(name, left_out)
        if self.cut_off:
            share = f"{self.cut_off:,} of {len(self):,} rows"
            distributed.announce(f"{name}: the answer is cut off at {rules.max_seq_len} tokens in {share}")

    def __len__(self) -> int:
        return len(self._order["row"])

    @property
    def lengths(self) -> NDArray[Any]:
        return self._order["length"]

    def _item(self, index: int) -> dict[str, NDArray[np.int64]]:
        part, row = self._parts[self._order["part"].item(index)], self._order["row"].item(index)
        most = self._rules.max_seq_len
        ids = [base.within(corpus.document(row), most, part.suffix).astype(np.int64) for corpus in part.corpora]
        if self._rules.phase == 3:
            return {"input_ids": ids[0]}
        if self._rules.phase == 2:
            return {"chosen_input_ids": ids[0], "rejected_input_ids": ids[1]}
        labels = ids[0].copy()
        if self._rules.answers_only:
            corpus = part.corpora[0]
            stretches = slice(*corpus.documents[row : row + 2].tolist())
            answer = np.repeat(selection.modes(corpus)[stretches], corpus.lengths[stretches])
            labels[base.within(answer, most, part.suffix) == 0] = collation.IGNORED
        return {"input_ids": ids[0], "labels": labels}
