"""What turns a loss into new weights: torch here, or DeepSpeed in `deepspeed_engine.py`."""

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
from muster.training.precision import TYPES, LossScale

MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam(NamedTuple):
    rates: Callable[[str, Any], tuple[float, float]]  # a parameter's peak learning rate, and its weight decay
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    clip: float = 0.0  # the most that the gradients' norm may be; 0 for no limit

    def over(self, parameters: dict[str, Any], **options: Any) -> Any:
        groups = collections.defaultdict(list)
        for name, parameter in parameters.items():
            # One fused call cannot take tensors of different meshes.
            groups[self.rates(name, parameter), getattr(parameter, "device_mesh", None)].append(parameter)
        settings = [
            {"params": members, "lr": rate, "peak": rate, "weight_decay": decay}
            for ((rate, decay), _), members in groups.items()
        ]
        return torch.optim.AdamW(settings, betas=self.betas, eps=self.epsilon, **options)


class Engine(Protocol):
    model: Any  # to call
    description: str
    needs_rehearsal: bool  # a resumed run must make one throw-away step before it is as the saved one was

    def micro_step(self, *, last: bool) -> contextlib.AbstractContextManager[Any]: ...

    def computing(self) -> contextlib.AbstractContextManager[Any]: ...

    def backward(self, loss: Any) -> None:
        """The gradients of the mean, over the ranks that have different batches, of the sum of these losses."""

    def step(self, number: int, factor: float) -> float | None:
        """With the learning rates at this share of their peaks. Gives the gradients' norm, or None for a skip."""

    def settle(self) -> None:
        """After forward passes that no backward pass follows."""

    def tensors(self) -> dict[str, Any]:
        """The trainable weights and their moments, to save or to load into."""

    def values(self) -> dict[str, Any]: ...

    def restore(self, tensors: dict[str, Any], values: dict[str, Any]) -> None: ...

    def whole_weights(self) -> dict[str, Any]:
        """The trainable ones, on the first rank's CPU."""


def trainable(model: Any) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class TorchEngine:
    def __init__(
        self,
        model: Any,
        adam: Adam,
        layout: Layout,
        world: World,
        precision: str,
        *,
        scale: LossScale | None = None,
        initialise: Callable[[Any], None] | None = None,
    ) -> None:
        """`initialise` fills in a model that was built on the meta device, once it has been spread."""
        self._adam, self._layout, self._world, self._precision = adam, layout, world, precision
        self._scale = scale or LossScale(enabled=precision == "fp16", window=100)
        self.model = parallel.spread(model, layout, world, precision)
        if initialise:
            initialise(model)
        self._parameters = trainable(model)
        self._optimizer = adam.over(self._parameters, fused=True)
        self._updates = 0
        # DDP sorts its buckets anew after the first step, and that changes the order in which gradients are added.
        self.needs_rehearsal = isinstance(self.model, DistributedDataParallel)
        sharded = any(isinstance(each, DTensor) for each in self._parameters.values())
        self.description = f"{'FSDP2' if sharded else 'DDP' if self.needs_rehearsal else 'one rank'}, {precision}"

    def micro_step(self, *, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else parallel.unsynchronised(self.model)

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        mixed = self._precision != "fp32"
        return torch.autocast(self._world.device.type, TYPES[self._precision]) if mixed else contextlib.nullcontext()

    def backward(self, loss: Any) -> None:
        (loss * self._scale.value).backward()

    def step(self, number: int, factor: float) -> float | None:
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

    def settle(self) -> None:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # whole weights that it kept would be stale after the next load

    def _gradients(self) -> list[Any]:
        for parameter in self._parameters.values():
            if parameter.grad is None:  # so that every parameter has had as many updates, whatever the layout
                parameter.grad = torch.zeros_like(parameter)
            elif parallel.holds_experts(parameter):
                # An expert has seen the tokens of several ranks, and FSDP has averaged only over its own copies.
                local(parameter.grad).div_(self._layout.expert)
        return [parameter.grad for parameter in self._parameters.values()]

    def _norm(self, gradients: list[Any]) -> float:
        norms = torch.stack(torch._foreach_norm([local(gradient) for gradient in gradients])).double().cpu()
        if not any(isinstance(gradient, DTensor) for gradient in gradients):
            return float(norms.norm())
        shares = torch.tensor([parallel.parts_of(gradient) / self._world.size for gradient in gradients])
        return math.sqrt(self._world.sum(float((norms.square() * shares).sum()))[0])

    def tensors(self) -> dict[str, Any]:
        found = {}
        for name, parameter in self._parameters.items():
            state = self._optimizer.state[parameter]
            if not state:  # an optimizer makes these at its first step, and an empty template would load nothing
                state["step"] = torch.zeros((), device=local(parameter).device)
                state |= {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            found[f"weight/{name}"] = parameter.detach()
            found |= {f"{moment}/{name}": state[moment] for moment in MOMENTS}
        return found

    def values(self) -> dict[str, Any]:
        return {"updates": self._updates, "loss_scale": self._scale.state()}

    def restore(self, tensors: dict[str, Any], values: dict[str, Any]) -> None:
        self._updates = values["updates"]
        self._scale.restore(values["loss_scale"])
        for state in self._optimizer.state.values():
            state["step"].fill_(self._updates)

    def whole_weights(self) -> dict[str, Any]:
        weights = {}
        for name, parameter in self._parameters.items():
            tensor = parallel.whole(parameter.detach())
            if self._world.rank == 0:
                weights[name] = tensor.cpu()
        return weights
