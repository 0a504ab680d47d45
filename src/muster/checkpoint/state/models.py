"""Name the tensors of modules and optimizers in the same way, whether a model is plain, compiled, DDP or FSDP2."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from muster import formatting
from muster.checkpoint.errors import CheckpointError
from muster.checkpoint.parts import Chunk
from muster.checkpoint.state import nested
from muster.checkpoint.state.tensors import StateTensor

_PARAMETER_TYPES, _OTHER_PARAMETERS, _RANKS = "__parameter_types__", "__parameters__", "__ranks__"


class ObjectState:
    """Any object with `state_dict` and `load_state_dict`."""

    _owns_its_tensors = False

    def __init__(self, name: str, target: Any) -> None:
        self._name, self._target = name, target

    def capture(self) -> Any:
        """Return the state dict to store."""
        return self._target.state_dict()

    def check(self, outline: Any) -> None:
        """Raise if a stored state dict cannot belong to this object."""

    def destination(self, live: torch.Tensor | None, saved: Chunk, path: nested.Path) -> torch.Tensor:
        """Return the tensor to load a stored one into. `live` is what the object now has in its place."""
        if live is None or (tuple(live.shape), live.dtype) != (saved.shape, saved.dtype):
            return torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
        # A tensor that the object only refers to, such as a slice of the data set, must not be overwritten.
        return live if self._owns_its_tensors or (live.is_leaf and live.requires_grad) else torch.empty_like(live)

    def restore(self, loaded: Any) -> None:
        """Give the object the state dict that has been loaded."""
        self._target.load_state_dict(loaded)

    def _weight(self, live: torch.Tensor, saved: Chunk, name: str) -> torch.Tensor:
        """Return a live weight, having checked that a stored one can be loaded into it."""
        if tuple(live.shape) != saved.shape:
            raise self._misfit(f"{name} has the shape {list(saved.shape)} there, and {list(live.shape)} here")
        if live.is_meta:
            raise CheckpointError(f"{saved.key} is on the meta device", hint="call to_empty() before you load")
        return live

    def _misfit(self, evidence: str, remedy: str = "restore the earlier settings") -> CheckpointError:
        hint = f"{remedy}, or use another directory to start a new run"
        return CheckpointError(f"the checkpoint does not fit `{self._name}`", evidence=evidence, hint=hint)


class ModuleState(ObjectState):
    """A module. `replicated` holds the ids of the parameters that DDP keeps equal on all ranks."""

    _owns_its_tensors = True

    def __init__(self, name: str, module: torch.nn.Module, replicated: set[int]) -> None:
        while isinstance(module, DistributedDataParallel) or "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod" if "_orig_mod" in module._modules else "module")
        super().__init__(name, module)
        self._replicated = replicated
        # By the names that they have in the checkpoint. A tied one has several.
        self.parameters = {_plain_name(name): each for name, each in module.named_parameters(remove_duplicate=False)}

    def capture(self) -> dict[str, Any]:
        state = {_plain_name(name): value for name, value in self._target.state_dict().items()}
        for name, parameter in self.parameters.items():
            if nested.is_dense(state.get(name)):
                state[name] = StateTensor(state[name], is_weight=True, is_replicated=id(parameter) in self._replicated)
        return state

    def check(self, outline: Any) -> None:
        own, saved = self.capture().keys(), outline.keys()
        differences = {"the checkpoint lacks": own - saved, "only the checkpoint has": saved - own}
        if lines := [f"{what} {formatting.listing(sorted(names), 3)}" for what, names in differences.items() if names]:
            raise self._misfit("\n".join(lines))

    def destination(self, live: torch.Tensor | None, saved: Chunk, path: nested.Path) -> torch.Tensor:
        if live is None or not saved.is_weight:  # `load_state_dict` judges buffers, since some change their shape.
            return super().destination(live, saved, path)
        return self._weight(live, saved, path[0])

    def restore(self, loaded: Any) -> None:
        state = self._target.state_dict()  # It has the module's own names, and the versions of its layers.
        for name in state:
            state[name] = loaded[_plain_name(name)]
        self._target.load_state_dict(state)


class OptimizerState(ObjectState):
    """An optimizer. Its state is stored by the names of parameters, since their order can depend on the wrapper.

    It also stores the parameters that it trains and that no module of the state has, such as CLIP's temperature.
    """

    _owns_its_tensors = True

    def __init__(self, name: str, optimizer: Any, names: dict[int, str], replicated: set[int]) -> None:
        super().__init__(name, optimizer)
        # Other optimizers may divide their state between the ranks of DDP, as the distributed Muon does.
        self._replicated = replicated if type(optimizer).__module__.startswith("torch.optim.") else set()
        self._parameters = _by_name(optimizer, names)
        self._others = _in_no_module(self._parameters, names)

    def capture(self) -> dict[str, Any]:
        state, names = self._target.state_dict(), list(self._parameters)
        # Some optimizers, such as MADGRAD, also keep values there that belong to no parameter.
        by_name = {names[key] if isinstance(key, int) else key: values for key, values in state["state"].items()}
        return {
            **state,
            _PARAMETER_TYPES: [str(each.dtype) for each in self._parameters.values()],
            _OTHER_PARAMETERS: {name: StateTensor(each, is_weight=True) for name, each in self._others.items()},
            "state": {name: self._marked(name, values) for name, values in by_name.items()},
            "param_groups": [
                {**group, "params": [names[index] for index in group["params"]]} for group in state["param_groups"]
            ],
        }

    def _marked(self, name: str, values: Any) -> Any:
        if id(self._parameters.get(name)) not in self._replicated:
            return values
        return {
            key: StateTensor(value, is_replicated=True) if nested.is_dense(value) else value
            for key, value in values.items()
        }

    def check(self, outline: Any) -> None:
        saved, own = ([set(group["params"]) for group in each["param_groups"]] for each in (outline, self.capture()))
        if saved != own:
            counts = [formatting.listing([str(len(group)) for group in groups]) for groups in (saved, own)]
            evidence = f"its groups hold other parameters: {counts[0]} there, and {counts[1]} here"
            raise self._misfit(evidence, "give it the same groups before load(), also those that were added later")

    def destination(self, live: torch.Tensor | None, saved: Chunk, path: nested.Path) -> torch.Tensor:
        if live is not None and path[0] == _OTHER_PARAMETERS:
            return self._weight(live, saved, f"its parameter {path[1]}")
        # A new optimizer has no state yet. What has a parameter's shape is sharded and placed as that parameter is.
        parameter = self._parameters.get(path[1]) if live is None and path[0] == "state" else None
        if (
            parameter is not None
            and not is_lazy(parameter)
            and tuple(parameter.shape) == saved.shape
            and path[-1] != "step"
        ):
            return torch.empty_like(parameter, dtype=saved.dtype)
        return super().destination(live, saved, path)

    def restore(self, loaded: Any) -> None:
        indexes = {name: index for index, name in enumerate(self._parameters)}
        own_groups = self._target.state_dict()["param_groups"]
        groups = [
            {**saved, "params": own["params"]} for saved, own in zip(loaded["param_groups"], own_groups, strict=True)
        ]
        state = {indexes.get(name, name): values for name, values in loaded["state"].items()}
        types = loaded.pop(_PARAMETER_TYPES, [])
        loaded.pop(_OTHER_PARAMETERS, None)  # They were loaded in place.
        self._target.load_state_dict({**loaded, "state": state, "param_groups": groups})
        if sorted(types) == sorted(str(each.dtype) for each in self._parameters.values()):
            self._undo_casts(loaded["state"])

    def _undo_casts(self, saved: dict[str, Any]) -> None:
        """torch casts a parameter's state to that parameter's type, which rounds the fp32 moments of bf16 weights."""
        for name, parameter in self._parameters.items():
            own = self._target.state.get(parameter, {})
            for key, value in saved.get(name, {}).items():
                if key != "step" and nested.is_dense(value) and nested.is_dense(cast := own.get(key)):
                    own[key] = cast if cast.dtype == value.dtype else value.to(cast.device)


class ZeroRedundancyState(OptimizerState):
    """A `ZeroRedundancyOptimizer`. Each rank stores its own inner optimizer, so nothing has to be consolidated."""

    def __init__(self, name: str, optimizer: Any, names: dict[int, str]) -> None:
        super().__init__(name, optimizer.optim, names, set())
        self._outer, self._others = optimizer, _in_no_module(_by_name(optimizer, names), names)

    def capture(self) -> dict[str, Any]:
        _copy_settings(self._outer, self._target)  # A scheduler changes only the outer groups.
        return {**super().capture(), _RANKS: self._outer.world_size}

    def check(self, outline: Any) -> None:
        if (ranks := outline.get(_RANKS, self._outer.world_size)) != self._outer.world_size:
            evidence = "a ZeroRedundancyOptimizer cannot be resharded"
            raise self._misfit(evidence, f"resume on {formatting.count(ranks, 'rank')}")
        super().check(outline)

    def restore(self, loaded: Any) -> None:
        super().restore(loaded)
        _copy_settings(self._target, self._outer)


def _copy_settings(source: Any, target: Any) -> None:
    for given, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update({key: value for key, value in given.items() if key not in ("params", "param_names")})


def _by_name(optimizer: Any, names: dict[int, str]) -> dict[str, Any]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {names.get(id(each), str(index)): each for index, each in enumerate(parameters)}


def _in_no_module(parameters: dict[str, Any], names: dict[int, str]) -> dict[str, Any]:
    return {name: each for name, each in parameters.items() if id(each) not in names and nested.is_dense(each)}


def _plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
