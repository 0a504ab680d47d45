"""Batch preference pairs, and lay out their chosen and rejected texts for a model."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from muster.data.cache import entries
from muster.data.datasets import base, packing
from muster.training.attention import Documents
from muster.training.config import Batch, Loss


class PairRows(base.Dataset):
    """Rows of preference pairs: one pair in each, or with `pack_to` as many as fit in that many tokens.

    A row's `input_ids` are the chosen and the rejected text of each pair in turn, and `lengths` are theirs. Its
    `loss_mask` has a one for each pair.
    """

    def __init__(self, pairs: Any, pack_to: int | None = None) -> None:
        self._pairs, self.pad_id, self.dropped = pairs, pairs.pad_id, pairs.dropped
        self.fingerprint = entries.fingerprint_of(["pairs", pairs.fingerprint, pack_to])

        def plan() -> dict[str, Any]:
            lengths = np.fromiter((sum(map(len, pair.values())) for pair in pairs), np.int64, len(pairs))
            return packing.plan(lengths, pack_to or 0)

        self._plan = entries.cached_arrays({"packed": self.fingerprint}, plan, "the packing") if pack_to else None

    def __len__(self) -> int:
        return len(self._plan["starts"]) - 1 if self._plan else len(self._pairs)

    def _item(self, index: int) -> dict[str, Any]:
        members = [index]
        if self._plan:
            members = self._plan["members"][slice(*self._plan["starts"][index : index + 2].tolist())].tolist()
        pairs = [self._pairs[member] for member in members]
        texts = [pair[side] for pair in pairs for side in ("chosen_input_ids", "rejected_input_ids")]
        return {
            "input_ids": np.concatenate(texts),
            "lengths": np.array([len(text) for text in texts]),
            "loss_mask": np.ones(len(pairs), np.float32),
        }


class Pair(NamedTuple):
    """The token ids of a prompt with its chosen answer, and with its rejected one."""

    chosen: Any
    rejected: Any

    @property
    def divergence(self) -> int:
        """The number of tokens that both texts start with."""
        shared = min(len(self.chosen), len(self.rejected))
        differing = (self.chosen[:shared] != self.rejected[:shared]).nonzero()
        return int(differing[0]) if len(differing) else shared


def pairs_of(batch: Batch) -> list[Pair]:
    """Return the pairs in a batch of `PairRows`."""
    pairs: list[Pair] = []
    for ids, lengths in zip(batch["input_ids"], batch["lengths"], strict=True):
        texts = ids[: lengths.sum()].split(lengths[lengths > 0].tolist())
        pairs += map(Pair, texts[::2], texts[1::2])
    return pairs


def count_pairs(batch: Batch) -> int:
    """Count the pairs in a batch of `PairRows`."""
    return int(batch["loss_mask"].sum())


def count_tokens(batch: Batch) -> int:
    """Count the tokens of both texts of every pair in a batch of `PairRows`."""
    return int(batch["lengths"].sum())


def loss_of(batch: Batch, summed: Any, rewards: Any) -> Loss:
    """Return a batch's summed loss with the figures to report, from each chosen and rejected text's reward in turn."""
    chosen, rejected = rewards.detach().view(-1, 2).unbind(1)
    figures = {"accuracy": chosen > rejected, "chosen_reward": chosen, "rejected_reward": rejected}
    # A rank that has no pair left to evaluate gets one with a mask of 0, since a sharded model needs every rank.
    weight = 1 if count_pairs(batch) else 0
    return Loss(summed * weight, figures={name: each.sum() * weight for name, each in figures.items()})


def lay_out(
    texts: Sequence[Any],
    *,
    in_one_row: bool,
    unpadded: Sequence[int] | None = None,
    padding_position: int | None = None,
) -> tuple[dict[str, Any], list[int]]:
    """Return a model's arguments for some texts, and the index of each one's start among the flattened positions.

    Args:
        texts: The token ids of each text.
        in_one_row: Whether to join the texts, for a model that `Probe.use_lengths` has accepted. Otherwise each has
            its own row, padded to the longest.
        unpadded: The length of each text without the padding that it already has, if any has some.
        padding_position: The position id of that padding, if it does not continue from the text's.
    """
    lengths = [len(text) for text in texts]
    if not in_one_row:
        ids = pad_sequence(list(texts), batch_first=True)
        mask = (
            {"attention_mask": (torch.arange(ids.shape[1]) < torch.tensor(unpadded)[:, None]).long()}
            if unpadded
            else {}
        )
        return {"input_ids": ids, **mask}, list(range(0, ids.numel(), ids.shape[1]))
    positions, documents = [torch.arange(length) for length in lengths], Documents(lengths, list(unpadded or lengths))
    if padding_position is not None:
        for own, length in zip(positions, documents.unpadded, strict=True):
            own[length:] = padding_position
    inputs = {
        "input_ids": torch.cat(list(texts))[None],
        "position_ids": torch.cat(positions)[None],
        "documents": documents,
    }
    return inputs, [0, *itertools.accumulate(lengths[:-1])]
