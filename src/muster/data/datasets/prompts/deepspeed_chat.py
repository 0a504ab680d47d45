"""`data.create_prompt_dataset`: a drop-in replacement for DeepSpeed-Chat's function of that name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.cache import entries
from muster.data.datasets import base
from muster.data.datasets.prompts.dataset import PromptDataset, prompt_datasets
from muster.data.errors import DataError, require
from muster.data.loading import collation


def create_prompt_dataset(
    local_rank: int,
    data_path: Sequence[str],
    data_split: str,
    output_path: str,
    train_phase: int,
    seed: int,
    tokenizer: Any,
    max_seq_len: int,
    end_of_conversation_token: str = "<|endoftext|>",
    sft_only_data_path: Sequence[str] = (),
    reload: bool = False,
    allow_lossy_template: bool = False,
) -> tuple["Padded", "Padded"]:
    """Return DeepSpeed-Chat's train and eval datasets, with the same arguments and items as its own function.

    Rows are tokenized once, shared between the ranks through memory-mapped files, and padded as they are read. In new
    code, use `prompt_datasets`.

    Args:
        local_rank: Ignored. The cache decides which process tokenizes.
        data_path: The datasets' names or paths, as for `--data_path`.
        data_split: The shares of the rows that go to phases 1, 2 and 3, as in `"2,4,4"`.
        output_path: Ignored. Tokens are stored in the cache directory, `$MUSTER_CACHE`.
        train_phase: 1 for supervised fine-tuning, 2 for training a reward model, or 3 for RLHF.
        seed: The seed for splitting and ordering the rows.
        tokenizer: A transformers tokenizer that has a pad token and truncates on the right.
        max_seq_len: Pad or truncate rows to this many tokens. Phase 3 leaves out longer prompts instead.
        end_of_conversation_token: The text to append to each answer.
        sft_only_data_path: More datasets, which are used whole in phase 1 and not at all in the other phases.
        reload: Ignored. The cache notices every change to the data, the tokenizer and the options.
        allow_lossy_template: As for `prompt_datasets`. DeepSpeed-Chat has no such argument.

    Returns:
        `(train, eval)`, whose items are the tensors that DeepSpeed-Chat's collators expect in that phase.

    Raises:
        DataError: The tokenizer has no pad token or truncates on the left, or `prompt_datasets` raises an error.

    Example:
        ```python
        from muster.data import create_prompt_dataset

        train, valid = create_prompt_dataset(0, ["Dahoas/rm-static"], "2,4,4", "", 1, 1234, tokenizer, 512)
        ```
    """
    if getattr(tokenizer, "truncation_side", "right") != "right":
        hint = 'set tokenizer.truncation_side = "right"'
        raise DataError("Muster truncates rows on the right, but this tokenizer's truncation_side is left", hint=hint)
    if getattr(tokenizer, "pad_token_id", 0) is None:
        raise DataError("the tokenizer has no pad token", hint="set tokenizer.pad_token = tokenizer.eos_token")
    train, valid = prompt_datasets(
        data_path,
        tokenizer,
        split=data_split,
        phase=train_phase,
        seed=seed,
        max_seq_len=max_seq_len,
        sft_only=sft_only_data_path or (),
        end_token=end_of_conversation_token,
        allow_lossy_template=allow_lossy_template,
    )
    left = getattr(tokenizer, "padding_side", "right") == "left"
    return Padded(train, train_phase, max_seq_len, left), Padded(valid, train_phase, max_seq_len, left)


class Padded(base.Dataset):
    """A view of a `PromptDataset` that pads each row, and returns it in DeepSpeed-Chat's layout."""

    def __init__(self, dataset: PromptDataset, phase: int, length: int, left: bool) -> None:
        self._dataset, self._phase, self._length, self._left = dataset, phase, length, left
        self.pad_id, self.dropped, self.cut_off = dataset.pad_id, dataset.dropped, dataset.cut_off
        self.fingerprint = entries.fingerprint_of(["padded", dataset.fingerprint, left])

    def __len__(self) -> int:
        return len(self._dataset)

    def _as_released(self) -> "Padded | None":
        released = self._dataset._as_released()
        return None if released is None else Padded(released, self._phase, self._length, self._left)

    def _item(self, index: int) -> Any:
        torch, item = require("torch"), self._dataset[index]
        if self._phase == 3:
            backwards = torch.from_numpy(item["input_ids"][::-1].copy())
            return backwards, torch.ones_like(backwards), self.pad_id
        if self._phase == 2:
            # Each is a batch of one, which DeepSpeed-Chat's collator joins with `cat`.
            sides = item["chosen_input_ids"], item["rejected_input_ids"]
            return tuple(tensor[None] for side in sides for tensor in self._ids_and_mask(side))
        ids, mask = self._ids_and_mask(item["input_ids"])
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, collation.IGNORED)}

    def _ids_and_mask(self, row: NDArray[np.int64]) -> tuple[Any, Any]:
        ids, mask = np.full(self._length, self.pad_id, np.int64), np.zeros(self._length, np.int64)
        used = slice(self._length - len(row), None) if self._left else slice(len(row))
        ids[used], mask[used] = row, 1
        return require("torch").from_numpy(ids), require("torch").from_numpy(mask)
