"""DeepSpeed-Chat's `create_prompt_dataset`, with its arguments and its items."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.data.cache import entries
from muster.data.datasets import base
from muster.data.datasets.prompts.dataset import PromptDataset, prompt_datasets
from muster.data.errors import DataError, need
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
) -> tuple["Padded", "Padded"]:
    """`local_rank`, `output_path` and `reload` have no effect: the cache picks a builder, and notices every change."""
    if getattr(tokenizer, "truncation_side", "right") != "right":
        hint = 'set tokenizer.truncation_side = "right"'
        raise DataError("rows are cut on the right, and this tokenizer's truncation_side is left", hint=hint)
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
    )
    left = getattr(tokenizer, "padding_side", "right") == "left"
    return Padded(train, train_phase, max_seq_len, left), Padded(valid, train_phase, max_seq_len, left)


class Padded(base.Dataset):
    def __init__(self, dataset: PromptDataset, phase: int, length: int, left: bool) -> None:
        self._dataset, self._phase, self._length, self._left = dataset, phase, length, left
        self.pad_id, self.dropped, self.cut_off = dataset.pad_id, dataset.dropped, dataset.cut_off
        self.fingerprint = entries.fingerprint_of(["padded", dataset.fingerprint, left])

    def __len__(self) -> int:
        return len(self._dataset)

    def _item(self, index: int) -> Any:
        torch, item = need("torch"), self._dataset[index]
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
        return need("torch").from_numpy(ids), need("torch").from_numpy(mask)
