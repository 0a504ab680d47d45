"""Test whether a model keeps packed documents from attending to each other. Many do not, and none raises an error."""

from collections.abc import Callable
from typing import Any

import torch

from muster.errors import UsageError
from muster.training.losses import IGNORED

Inputs = Callable[[Any, Any], dict[str, Any]]  # a model's arguments, from ids and positions


def by_positions(ids: Any, positions: Any) -> dict[str, Any]:
    """Pass only position ids. Without a mask or a cache, transformers separates documents where they restart."""
    return {"input_ids": ids, "position_ids": positions}


def by_mask(ids: Any, positions: Any) -> dict[str, Any]:
    """Pass position ids and an explicit block-diagonal causal mask."""
    documents = (positions == 0).cumsum(1)
    visible = (documents[:, :, None] == documents[:, None, :]).tril()
    # The mask is additive, because eager attention misreads a boolean one.
    mask = torch.zeros(visible.shape, device=ids.device).masked_fill(~visible, torch.finfo(torch.float16).min)
    return {**by_positions(ids, positions), "attention_mask": mask[:, None]}


def count_tokens(batch: dict[str, Any]) -> int:
    """Count the tokens of a packed batch that are not padding.

    Every document ends with a label, and padding has none.
    """
    labeled = batch["labels"] != IGNORED
    return int((labeled * torch.arange(1, labeled.shape[1] + 1)).amax(1).sum())


def probe(model: Any) -> Inputs:
    """Return the first way of calling a model under which a packed document gets the logits that it gets alone."""
    ids = torch.randint(model.config.vocab_size, (3, 12), generator=torch.Generator().manual_seed(0))
    ids[1:, 7:] = ids[0, 7:]
    positions = torch.cat([torch.arange(7), torch.arange(5)]).expand(3, -1)
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            alone = model(input_ids=ids[:1, 7:], use_cache=False).logits
            for inputs in (by_positions, by_mask):
                if _agrees(model, inputs(ids, positions), alone):
                    return inputs
    finally:
        model.train(was_training)
    raise UsageError(
        f"this {model.config.model_type} model lets packed documents attend to each other",
        hint="train it without --pack",
    )


def _agrees(model: Any, inputs: dict[str, Any], alone: Any) -> bool:
    try:
        packed = model(**inputs, use_cache=False).logits[:, 7:]
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return bool((packed - alone).abs().max() <= 1e-3 * alone.std())
