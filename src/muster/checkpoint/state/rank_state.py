"""The state that belongs to a rank and to none of the script's objects: random generators, and DDP's buckets."""

import functools
import random
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel


class RankState:
    """The global generators of Python, NumPy and torch, and the bucket order of each DDP model."""

    def __init__(self, ddp_models: list[DistributedDataParallel]) -> None:
        self._orders = [BucketOrder(model) for model in ddp_models]

    def state_dict(self) -> dict[str, Any]:
        """Return the state, without starting CUDA if the script has not."""
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            "gradient_orders": [order.finish() for order in self._orders],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the generators."""
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])

    def restore_buckets(self, state: dict[str, Any]) -> None:
        """Give each DDP model the buckets that it had. Every rank must call this."""
        for order, indexes in zip(self._orders, state["gradient_orders"], strict=False):
            order.replay(indexes)


class BucketOrder:
    """Records the order in which a DDP model's gradients become ready, and shows it to a new model.

    DDP rebuilds its buckets in that order after its first backward pass. With three or more ranks, a value's place in
    its bucket decides the order in which it is summed. So without this, the first step after resuming would round
    differently from the same step of an unbroken run.
    """

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model, self._order = model, list[int]()
        rebuilds = not (model.find_unused_parameters or model.static_graph) and model.process_group.size() > 2
        self._parameters = [each for each in model.parameters() if each.requires_grad] if rebuilds else []
        self._hooks = [
            each.register_post_accumulate_grad_hook(functools.partial(self._note, index))
            for index, each in enumerate(self._parameters)
        ]

    def _note(self, index: int, _: torch.Tensor) -> None:
        if len(self._order) < len(self._parameters):
            self._order.append(index)

    def finish(self) -> list[int]:
        """Return the order, or an empty list if there has been no backward pass yet."""
        if self._order:
            while self._hooks:
                self._hooks.pop().remove()
        return self._order

    def replay(self, order: list[int]) -> None:
        """Run a backward pass in which zero gradients become ready in this order."""
        if self._order or not order or sorted(order) != list(range(len(self._parameters))):
            return
        self._model.reducer.prepare_for_forward()
        self._model.reducer.prepare_for_backward([])
        with torch.enable_grad():  # Autograd starts with what was computed last.
            terms = [self._parameters[index].sum().float() for index in reversed(order)]
            torch.autograd.backward(terms, [torch.zeros_like(term) for term in terms])
        for parameter in self._parameters:
            parameter.grad = None
