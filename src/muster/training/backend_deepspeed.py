"""A `Backend` that uses DeepSpeed, configured so that nothing is compiled. Its checkpoints are the same as torch's."""

import contextlib
import importlib
import math
import os
import warnings
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from muster.training import parallel
from muster.training.backend import MOMENTS, Adam, trainable
from muster.training.distributed import World
from muster.training.precision import LossScale


class DeepSpeedBackend:
    """A `Backend` that uses the DeepSpeed engine, with ZeRO and torch's AdamW."""

    needs_warmup_step = True  # ZeRO has no moments to load into until it has made a step

    def __init__(self, model: Any, adam: Adam, stage: int, offload: bool, world: World, precision: str) -> None:
        os.environ.setdefault("LOCAL_RANK", "0")
        deepspeed = importlib.import_module("deepspeed")
        # On CPU, DeepSpeed would compile this op, though gloo does the same work. The attribute is private.
        getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
        # Only DeepSpeed can act on these, and every rank would print them.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        self._utils = deepspeed.utils
        self._world, self._parameters = world, trainable(model)
        # Half precision needs at least ZeRO 1: without it, DeepSpeed gives no access to the fp32 master weights.
        self._stage = stage or int(precision != "fp32" or offload)
        zero: dict[str, Any] = {"stage": self._stage, "reduce_bucket_size": 50_000_000}
        if offload:
            zero["offload_optimizer"] = {"device": "cpu"}
            zero |= {"offload_param": {"device": "cpu"}} if self._stage == 3 else {}
        config = {
            "train_micro_batch_size_per_gpu": 1,  # unused: the training loop makes the micro-batches itself
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "gradient_clipping": adam.clip,
            "fp16": {"enabled": precision == "fp16", "loss_scale_window": 100, "hysteresis": 1},
            "bf16": {"enabled": precision == "bf16"},
        }
        self._adam = adam.create(self._parameters)
        self.model, *_ = deepspeed.initialize(model=model, optimizer=self._adam, config=config)
        self._scale = LossScale(enabled=precision == "fp16")
        self._mesh = init_device_mesh("cpu", (world.size,))
        self._updates, self._linked = 0, False
        self.precision, self.description = precision, f"DeepSpeed ZeRO {self._stage}, {precision}"

    def micro_step(self, *, last: bool) -> contextlib.AbstractContextManager[Any]:
        self.model.set_gradient_accumulation_boundary(last)
        return contextlib.nullcontext()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def backward(self, loss: Any) -> None:
        self.model.backward(loss)
        if not self.model.is_gradient_accumulation_boundary():
            self.model.step()  # before the boundary, this only counts the micro-batch

    def step(self, number: int, factor: float) -> float | None:
        """Update the weights, and return the gradient norm, or None if DeepSpeed skipped the step."""
        for group in self.model.optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        norm = None if self._stage else self._plain_norm()
        self.model.step()
        norm = float(self.model.get_global_grad_norm() or 0) if norm is None else norm
        skipped = bool(getattr(self.model.optimizer, "overflow", False))
        # ZeRO gives -1 for a norm that is not finite.
        if skipped or not math.isfinite(norm) or norm < 0:
            self._scale.update(number, overflowed=True)  # this raises, unless a lower loss scale may help
            return None
        self._scale.value = float(getattr(self.model.optimizer, "loss_scale", 1))
        self._updates += 1
        if not self._linked:
            self._link_moments()
        return norm

    def _link_moments(self) -> None:
        """Make ZeRO 1 and 2 link every parameter to its Adam moments.

        DeepSpeed links them after the first parameter group's first step, when the other groups have no moments yet.
        """
        self._linked, zero = True, self.model.optimizer
        if hasattr(zero, "_hp_optimizer_states_linked"):
            zero._hp_optimizer_states_linked = False
            zero._lazy_init_hp_params_optimizer_state()

    def after_evaluation(self) -> None:
        pass

    def _plain_norm(self) -> float:
        return float(torch.nn.utils.get_total_norm([p.grad for p in self._parameters.values() if p.grad is not None]))

    def state_tensors(self) -> dict[str, Any]:
        """Return this rank's shard of a copy of each weight and moment, in the layout that FSDP2 saves."""
        return {
            f"{kind}/{name}": self._local_shard(self._full_tensor(parameter, kind))
            for name, parameter in self._parameters.items()
            for kind in ("weight", *MOMENTS)
        }

    def state_values(self) -> dict[str, Any]:
        """Return the number of updates, and DeepSpeed's loss scale in the layout of `LossScale.state`."""
        scaler = getattr(self.model.optimizer, "loss_scaler", None)
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1 if self._scale.enabled and scaler else 0
        value = scaler.cur_scale if self._scale.enabled and scaler else 1.0
        return {"updates": self._updates, "loss_scale": [self._scale.enabled, value, good_steps]}

    def restore(self, tensors: dict[str, Any], values: dict[str, Any]) -> None:
        """Copy loaded weights, moments and the loss scale into DeepSpeed."""
        for name, parameter in self._parameters.items():
            for kind in ("weight", *MOMENTS):
                self._set_full_tensor(
                    parameter, kind, parallel.full_tensor(tensors.pop(f"{kind}/{name}")).to(self._world.device)
                )
        self._updates = values["updates"]
        for state in self._adam.state.values():
            state["step"].fill_(self._updates)
        enabled, value, good_steps = values["loss_scale"]
        if enabled and self._scale.enabled:
            scaler = self.model.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = value, good_steps, -1

    def full_weight(self, name: str) -> Any:
        return self._full_tensor(self._parameters[name], "weight")

    def _full_tensor(self, parameter: Any, kind: str) -> Any:
        if not self._stage:
            return (
                parameter.detach()
                if kind == "weight"
                else self._adam.state[parameter].get(kind, parameter.detach() * 0)
            )
        if kind == "weight":
            return self._utils.safe_get_full_fp32_param(parameter).detach()
        if not self._linked:  # every step so far has been skipped
            return self._full_tensor(parameter, "weight") * 0
        return self._utils.safe_get_full_optimizer_state(parameter, kind)

    def _set_full_tensor(self, parameter: Any, kind: str, tensor: Any) -> None:
        if kind != "weight":
            if self._stage:
                self._utils.safe_set_full_optimizer_state(parameter, tensor, kind)
            else:
                self._adam.state[parameter][kind].copy_(tensor)
            return
        if self._stage:
            self._utils.safe_set_full_fp32_param(parameter, tensor)
        # The low-precision copy that the forward pass uses would otherwise be refreshed only by the next step.
        with importlib.import_module("deepspeed").zero.GatheredParameters([parameter], 0, enabled=self._stage == 3):
            parameter.data.copy_(tensor)

    def _local_shard(self, tensor: Any) -> Any:
        return distribute_tensor(tensor.cpu().clone(), self._mesh, [Shard(0)], src_data_rank=None)
