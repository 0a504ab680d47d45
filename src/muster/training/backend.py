"""The `Backend` protocol, which turns a loss into new weights, and its implementation with DDP and FSDP2."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from muster.training import parallel
from muster.training.distributed import World
from muster.training.parallel import Layout, local
from muster.training.precision import LossScale, autocast

MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam(NamedTuple):
    """The settings of AdamW, and of gradient clipping."""

    rates: Callable[[str, Any], tuple[float, float]]  # returns a parameter's peak learning rate and weight decay
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    clip: float = 0.0  # the maximum gradient norm, or 0 for no clipping

    def create(self, parameters: dict[str, Any], **options: Any) -> Any:
        """Create the optimizer, with a parameter group for each combination of learning rate and weight decay."""
        groups = collections.defaultdict(list)
        for name, parameter in parameters.items():
            # One fused call cannot take tensors of different meshes.
            groups[self.rates(name, parameter), getattr(parameter, "device_mesh", None)].append(parameter)
        settings = [
            {"params": members, "lr": rate, "peak": rate, "weight_decay": decay}
            for ((rate, decay), _), members in groups.items()
        ]
        return torch.optim.AdamW(settings, betas=self.betas, eps=self.epsilon, **options)


class Backend(Protocol):
    """Runs the backward pass and the optimizer for the training loop. See also `backend_deepspeed.py`."""

    model: Any  # the wrapped model, to call for the forward pass
    precision: str
    description: str  # for the user, as in "FSDP2, bf16"
    needs_warmup_step: bool  # whether one throw-away step must run before a checkpoint is loaded

    def micro_step(self, *, last: bool) -> contextlib.AbstractContextManager[Any]:
        """Return the context for one micro-batch's forward and backward pass. `last` marks a step's last one."""

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass, which applies mixed precision."""

    def backward(self, loss: Any) -> None:
        """Accumulate a loss's gradients. They are summed over micro-batches, and averaged over data-parallel ranks."""

    def step(self, number: int, factor: float) -> float | None:
        """Update the weights, with the peak learning rates multiplied by `factor`.

        Return the gradient norm, or None if the step was skipped because the gradients overflowed.
        """

    def after_evaluation(self) -> None:
        """Clean up after forward passes that no backward pass follows, as in evaluation."""

    def state_tensors(self) -> dict[str, Any]:
        """Return the trainable weights and their Adam moments, to save or to load into."""

    def state_values(self) -> dict[str, Any]:
        """Return the rest of the state, as values that can be written as JSON."""

    def restore(self, tensors: dict[str, Any], values: dict[str, Any]) -> None:
        """Resume from the results of `state_tensors` and `state_values`, once a checkpoint is loaded into them."""

    def full_weight(self, name: str) -> Any:
        """Gather all of one trainable weight. Every rank must call this."""


def trainable(model: Any) -> dict[str, Any]:
    """Return a model's trainable parameters, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class TorchBackend:
    """A `Backend` that uses torch's DDP or FSDP2, or the plain model on a single rank."""

    def __init__(
        self,
        model: Any,
        adam: Adam,
        layout: Layout,
        world: World,
        precision: str,
        initialize: parallel.Initialize,
        scale: LossScale | None = None,
    ) -> None:
        """Wrap the model. `initialize` fills in a model that was built on the meta device, once it is sharded."""
        self._adam, self._layout, self._world, self.precision = adam, layout, world, precision
        self._scale = scale or LossScale(enabled=precision == "fp16", window=100)
        self.model = parallel.parallelize(model, layout, world, precision, initialize)
        self._parameters = trainable(model)
        self._optimizer = adam.create(self._parameters, fused=True)
        self._updates = 0
        # DDP rebuilds its buckets after the first step, which changes the order in which gradients are added.
        self.needs_warmup_step = isinstance(self.model, DistributedDataParallel)
        self.description = precision
        if any(isinstance(each, DTensor) for each in self._parameters.values()):
            self.description = f"FSDP2, {precision}"
        elif isinstance(self.model, DistributedDataParallel):
            self.description = f"DDP, {precision}"

    def micro_step(self, *, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else parallel.no_gradient_sync(self.model)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.precision, self._world)

    def backward(self, loss: Any) -> None:
        (loss * self._scale.value).backward()

    def step(self, number: int, factor: float) -> float | None:
        """Unscale and clip the gradients, and update the weights unless the gradients overflowed."""
        with torch.no_grad():
            gradients = self._gradients()
            norm = self._norm(gradients) / self._scale.value
            shrink = min(self._adam.clip / (norm + 1e-6), 1) if self._adam.clip else 1
            multiplier, finite = shrink / self._scale.value, math.isfinite(norm)
            if finite and multiplier != 1:
                torch._foreach_mul_([local(gradient) for gradient in gradients], multiplier)
        self._scale.update(number, overflowed=not finite)
        if finite:
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak"] * factor
            self._optimizer.step()
            self._updates += 1
        self._optimizer.zero_grad()
        return norm if finite else None

    def after_evaluation(self) -> None:
        """Reshard the FSDP modules that a forward pass left unsharded."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # otherwise its unsharded weights would be stale after the next load

    def _gradients(self) -> list[Any]:
        for parameter in self._parameters.values():
            if parameter.grad is None:  # every parameter must get the same number of updates under any layout
                parameter.grad = torch.zeros_like(parameter)
            elif parallel.holds_experts(parameter):
                # An expert has seen the tokens of several ranks, and FSDP has averaged only over its own copies.
                local(parameter.grad).div_(self._layout.expert)
        return [parameter.grad for parameter in self._parameters.values()]

    def _norm(self, gradients: list[Any]) -> float:
        norms = torch.stack(torch._foreach_norm([local(gradient) for gradient in gradients])).double().cpu()
        if not any(isinstance(gradient, DTensor) for gradient in gradients):
            return float(norms.norm())
        shares = torch.tensor([parallel.shard_count(gradient) / self._world.size for gradient in gradients])
        return math.sqrt(self._world.sum(float((norms.square() * shares).sum()))[0])

    def state_tensors(self) -> dict[str, Any]:
        """Return the live weights and moments, so that loading into them restores the state."""
        found = {}
        for name, parameter in self._parameters.items():
            state = self._optimizer.state[parameter]
            if not state:  # the optimizer creates these at its first step, but loading needs them before
                state["step"] = torch.zeros((), device=local(parameter).device)
                state |= {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            found[f"weight/{name}"] = parameter.detach()
            found |= {f"{moment}/{name}": state[moment] for moment in MOMENTS}
        return found

    def state_values(self) -> dict[str, Any]:
        return {"updates": self._updates, "loss_scale": self._scale.state()}

    def restore(self, tensors: dict[str, Any], values: dict[str, Any]) -> None:
        """Restore the step count and the loss scale. The tensors were loaded in place."""
        self._updates = values["updates"]
        self._scale.restore(values["loss_scale"])
        for state in self._optimizer.state.values():
            state["step"].fill_(self._updates)

    def full_weight(self, name: str) -> Any:
        return parallel.full_tensor(self._parameters[name].detach())
