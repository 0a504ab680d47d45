"""`data.prompt_datasets`: prompts and answers, selected and ordered as DeepSpeed-Chat does, read from mapped files."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data import distributed
from muster.data.build import builder
from muster.data.build.request import BuildRequest
from muster.data.cache import entries
from muster.data.datasets import base
from muster.data.datasets.prompts import inputs, reading, released, selection
from muster.data.datasets.prompts.converters import Options
from muster.data.datasets.prompts.selection import Part, Rules
from muster.data.errors import check_integer
from muster.data.loading import collation
from muster.data.sources import locate
from muster.data.sources.locate import Paths
from muster.data.tokenizers import spec

_HELD_OUT = (9.0, 1.0)  # the shares of train and valid, for a dataset with no valid split
_ALL = (10.0, 0.0, 0.0)

_Released = Callable[[], dict[str, list[Part]]]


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
    as_chat: bool | None = None,
    allow_lossy_template: bool = False,
) -> tuple["PromptDataset", "PromptDataset"]:
    """Return train and valid datasets of prompts and answers, or of chats, for fine-tuning.

    Call this on every rank: one process tokenizes, and the others map its files. The rows, their order and their tokens
    are DeepSpeed-Chat's, but unpadded. Changing the seed, the split or the length does not tokenize again.

    The layout is recognized from the columns: `messages`, ShareGPT, Alpaca, `prompt` and `completion`, or preference
    pairs. Chats go through the tokenizer's chat template, and each rendering is checked against its row.

    **The default split gives phase 1 only a fifth of the rows.** Pass `split="1,0,0"` to fine-tune on all of them.

    Args:
        paths: One dataset or a list of them. Each is a directory with `train.json` and `eval.json`, any input that
            `prepare` takes, or one of DeepSpeed-Chat's names, such as `Dahoas/rm-static`. If a dataset has no
            validation split, a tenth of it is held out.
        tokenizer: A tokenizer's name, path or object, as for `prepare`.
        split: The shares of the rows that go to phases 1, 2 and 3, as for DeepSpeed-Chat's `--data_split`.
        phase: 1 for supervised fine-tuning, 2 for training a reward model, or 3 for the prompts of RLHF.
        seed: The seed for splitting and ordering the rows.
        max_seq_len: Truncate rows on the right to this many tokens. Phase 3 leaves out longer prompts instead.
        sft_only: More datasets, which are used whole in phase 1 and not at all in the other phases.
        answers_only: Whether to give prompts the label -100, so that only answers count in the loss. Rows with no
            answer within `max_seq_len` are then left out.
        columns: The columns to use instead of `prompt`, `chosen` and `rejected`, as in `("question", "answer")`. One
            name alone is the column that holds chats.
        end_token: The text to append to each answer. By default it is the tokenizer's EOS token.
        skip_malformed: Whether to skip and count malformed rows instead of raising an error.
        as_chat: Whether plain prompts and answers go through the chat template, as a user's turn and an assistant's.
            By default only instructions such as Alpaca's do, if the tokenizer has a template.
        allow_lossy_template: Whether to keep a row when the chat template drops or garbles a part of it, or an answer
            is empty, instead of raising an error.

    Returns:
        `(train, valid)`. Each item is a dict of unpadded NumPy arrays: `input_ids` and unshifted `labels` in phase 1,
        `chosen_input_ids` and `rejected_input_ids` in phase 2, and `input_ids` in phase 3. A dataset's `collate` pads
        them, its `dropped` counts the rows that were left out, and its `cut_off` counts the truncated answers.

    Raises:
        DataError: An argument is invalid, a file cannot be read, a column is missing, a row is malformed, the rows
            are chats and the tokenizer has no chat template, or the template loses a part of a row.

    Example:
        ```python
        train, valid = data.prompt_datasets("chats/", "openai-community/gpt2", split="1,0,0", answers_only=True)
        loader = data.Loader(train, global_batch=32)
        ```
    """
    rules = Rules(
        check_integer("phase", phase, 1, 3),
        check_integer("seed", seed, 0, (1 << 32) - 1),
        check_integer("max_seq_len", max_seq_len, 1),
        bool(answers_only),
    )
    shares = base.parse_shares(split, phase, 'give the share of each of the three phases, as in "2,4,4"')
    options = Options(phase, reading.as_names(columns), end_token, as_chat, bool(allow_lossy_template))
    found = spec.find(tokenizer)
    extras = locate.as_list(sft_only) if sft_only and phase == 1 else []
    if not shares[phase - 1] and not extras:
        whole = ",".join("1" if each == phase else "0" for each in (1, 2, 3))
        distributed.notice_on_rank_zero(f"warning: the split gives phase {phase} no rows; {whole} gives it all of them")
    datasets = [(inputs.find_files(path), False) for path in locate.as_list(paths)]
    datasets += [(inputs.find_files(path), True) for path in extras]
    build = functools.partial(_build_parts, datasets, found, options, shares, bool(skip_malformed))
    parts, as_released = build(reading.request), functools.partial(build, released.request)
    train, valid = (PromptDataset(name, parts[name], rules, as_released) for name in ("train", "valid"))
    return train, valid


def _build_parts(
    datasets: list[tuple[inputs.Files, bool]],
    tokenizer: spec.Spec,
    options: Options,
    shares: tuple[float, ...],
    skip_malformed: bool,
    request_for: Callable[[inputs.Files, spec.Spec, Options, bool], tuple[BuildRequest, bool]],
) -> dict[str, list[Part]]:
    """Tokenize each dataset, and return their contributions to train and to valid."""
    parts: dict[str, list[Part]] = {"train": [], "valid": []}
    for files, extra in datasets:
        request, chats = request_for(files, tokenizer, options, skip_malformed)
        train = builder.open_or_build(request)
        if not (len(train[0]) or files.named):
            raise builder.no_tokens_error(request, train[0].dropped)
        suffix = 0 if chats else base.manifest_value(train[0], "suffix_length")
        cut = (_ALL, 0) if extra else (shares, options.phase - 1)
        if files.valid:
            valid = builder.open_or_build(request._replace(inputs=files.valid))
            parts["train"].append(Part(train, [cut], suffix, extra))
            parts["valid"].append(Part(valid, [cut], suffix, extra))
        else:
            parts["train"].append(Part(train, [(_HELD_OUT, 0), cut], suffix, extra))
            parts["valid"].append(Part(train, [(_HELD_OUT, 1), cut], suffix, extra))
    return parts


class PromptDataset(base.Dataset):
    """The train or valid rows of `prompt_datasets`, which may come from several datasets."""

    def __init__(self, name: str, parts: Sequence[Part], rules: Rules, released: _Released | None = None) -> None:
        self._name, self._parts, self._rules, self._released = name, parts, rules, released
        contents = [
            ([corpus.fingerprint for corpus in part.corpora], part.cuts, part.suffix, part.extra) for part in parts
        ]
        self.fingerprint = entries.fingerprint_of(["prompts", contents, rules])
        self._order = entries.cached_arrays(
            {"prompts": self.fingerprint}, lambda: selection.select(parts, rules), "the order of rows"
        )
        self.pad_id = base.pad_id_of(parts[0].corpora[0])
        incomplete, too_long, self.cut_off = self._order["counts"].tolist()
        reason = f"{'prompt longer than' if rules.phase == 3 else 'no answer within'} {rules.max_seq_len} tokens"
        left_out = {reason: too_long} if too_long else {}
        self.dropped = ({"a field is missing": incomplete} if incomplete else {}) | left_out
        distributed.report_dropped(name, left_out)
        if self.cut_off:
            share = f"{self.cut_off:,} of {len(self):,} rows"
            distributed.notice_on_rank_zero(f"{name}: the answer is truncated at {rules.max_seq_len} tokens in {share}")

    def __len__(self) -> int:
        return len(self._order["row"])

    @property
    def lengths(self) -> NDArray[Any]:
        """The number of tokens in each row, after truncation."""
        return self._order["length"]

    def _as_released(self) -> "PromptDataset | None":
        if self._released is None:
            return None
        distributed.notice_on_rank_zero("checking whether the saved state is from before the tokens were corrected")
        return PromptDataset(self._name, self._released()[self._name], self._rules)

    def _item(self, index: int) -> dict[str, NDArray[np.int64]]:
        part, row = self._parts[self._order["part"].item(index)], self._order["row"].item(index)
        max_length = self._rules.max_seq_len
        ids = [base.truncate(corpus.document(row), max_length, part.suffix).astype(np.int64) for corpus in part.corpora]
        if self._rules.phase == 3:
            return {"input_ids": ids[0]}
        if self._rules.phase == 2:
            return {"chosen_input_ids": ids[0], "rejected_input_ids": ids[1]}
        labels = ids[0].copy()
        if self._rules.answers_only:
            corpus = part.corpora[0]
            sequences = slice(*corpus.documents[row : row + 2].tolist())
            answer = np.repeat(selection.modes(corpus)[sequences], corpus.lengths[sequences])
            labels[base.truncate(answer, max_length, part.suffix) == 0] = collation.IGNORED
        return {"input_ids": ids[0], "labels": labels}
