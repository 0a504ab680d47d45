"""Whether a model keeps packed documents apart. Many do not, and none of those raises an error."""

from collections.abc import Callable
from typing import Any

import torch

from muster.errors import UsageError
from muster.training.losses import IGNORED

Inputs = Callable[[Any, Any], dict[str, Any]]  # a model's arguments, from ids and positions


def by_positions(ids: Any, positions: Any) -> dict[str, Any]:
    """With no mask and no cache, transformers finds the documents where positions start again."""
    return {"input_ids": ids, "position_ids": positions}


def by_mask(ids: Any, positions: Any) -> dict[str, Any]:
    documents = (positions == 0).cumsum(1)
    visible = (documents[:, :, None] == documents[:, None, :]).tril()
    # Added to the scores: a boolean mask is misread by eager attention.
    mask = torch.zeros(visible.shape, device=ids.device).masked_fill(~visible, torch.finfo(torch.float16).min)
    return {**by_positions(ids, positions), "attention_mask": mask[:, None]}


def used(batch: dict[str, Any]) -> int:
    """How many tokens are not padding. Every document ends with a label, and padding has none."""
    labelled = batch["labels"] != IGNORED
    return int((labelled * torch.arange(1, labelled.shape[1] + 1)).amax(1).sum())


def probe(model: Any) -> Inputs:
    """The first way of calling it under which a document's logits do not depend on its neighbour, or on its place."""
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
        f"this {model.config.model_type} model lets packed documents see each other", hint="train it without --pack"
    )


def _agrees(model: Any, inputs: dict[str, Any], alone: Any) -> bool:
    try:
        packed = model(**inputs, use_cache=False).logits[:, 7:]
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return bool((packed - alone).abs().max() <= 1e-3 * alone.std())
