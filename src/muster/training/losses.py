"""The cross entropy of a batch, in as little time and memory as an unmodified model allows.

The logits are the largest tensor of a step. So they are computed only for positions that have a label, and their
gradient is written over them.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from muster.data.loading.collation import IGNORED
from muster.training.distributed import World

__all__ = ["IGNORED", "count_labels", "cross_entropy", "next_tokens", "perplexity"]

_ELEMENTS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}


def next_tokens(labels: Any) -> Any:
    """Shift labels in transformers' convention, so that each position holds the token that it should predict."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def perplexity(mean: float) -> float:
    """Return the perplexity for a mean loss."""
    return math.exp(min(mean, 700))  # a larger exponent would overflow


def count_labels(targets: Any) -> int:
    """Count the positions that have a token to predict."""
    return int((targets != IGNORED).sum())


def cross_entropy(model: Any, head: Any, targets: Any, world: World, **inputs: Any) -> Any:
    """Run a model, and return its cross entropy at each labeled position, in order. `head` is its output layer.

    `targets` and `inputs` are on the CPU, where the labeled positions can be found without waiting for the device.
    """
    wanted = targets.flatten() != IGNORED
    # Some position must pass through the head, or a sharded one would wait for this rank in the backward pass.
    places = wanted.nonzero().flatten() if wanted.any() else targets.new_zeros(1)
    places, chosen = world.to_device({"places": places, "chosen": targets.flatten()[places].clamp(min=0)}).values()
    with _only_positions(head, places):
        logits = model(**world.to_device(inputs), use_cache=False).logits.flatten(0, -2)
    logits = logits if len(logits) == len(places) else logits[places]  # some models bypass the head's hook
    return _CrossEntropy.apply(logits, chosen)[: int(wanted.sum())]


@contextlib.contextmanager
def _only_positions(head: Any, places: Any) -> Iterator[None]:
    """Make the head compute logits only for the flattened positions `places`, during the block."""
    handle = head.register_forward_pre_hook(lambda _, args: (args[0].flatten(0, -2)[places][None], *args[1:]))
    try:
        yield
    finally:
        handle.remove()


def _chunks(logits: Any) -> Iterator[slice]:
    rows = max(_ELEMENTS_AT_ONCE.get(logits.device.type, 1 << 24) // logits.shape[1], 1)
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """Cross entropy per position, computed in chunks. The backward pass overwrites the logits."""

    @staticmethod
    def forward(context: Any, logits: Any, targets: Any) -> Any:
        """Return each row's loss, converting one chunk of logits to fp32 at a time."""
        totals = torch.cat([logits[rows].float().logsumexp(1) for rows in _chunks(logits)])
        context.save_for_backward(logits, targets, totals)
        return totals - logits.gather(1, targets[:, None])[:, 0].float()

    @staticmethod
    def backward(context: Any, weights: Any) -> tuple[Any, None]:
        """Write the gradient, softmax minus one-hot, over the logits."""
        logits, targets, totals = context.saved_tensors
        gradient = logits.detach()
        for rows in _chunks(gradient):
            probabilities = gradient[rows].float().sub_(totals[rows, None]).exp_()
            probabilities.scatter_add_(1, targets[rows, None], probabilities.new_full((len(probabilities), 1), -1))
            gradient[rows] = probabilities.mul_(weights[rows, None])
        return gradient, None
