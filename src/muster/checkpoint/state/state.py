"""All of a script's state: what is stored, and how a checkpoint is loaded into it."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from muster import formatting
from muster.checkpoint.errors import CheckpointError
from muster.checkpoint.group import Group
from muster.checkpoint.loading import Reader
from muster.checkpoint.parts import Contents
from muster.checkpoint.state import nested
from muster.checkpoint.state.models import ModuleState, ObjectState, OptimizerState, ZeroRedundancyState
from muster.checkpoint.state.rank_state import RankState
from muster.checkpoint.state.tensors import Divider, StateTensor, local_block
from muster.data.distributed import notice_on_rank_zero

_RANK_STATE = "__rank__"
_OUTLINE = ".__outline__"


class State:
    """The script's objects, by name. Every rank must call each method."""

    def __init__(self, objects: Mapping[str, Any], group: Group) -> None:
        _check_objects(objects)
        self._objects, self._group = objects, group
        modules = [each for each in objects.values() if isinstance(each, torch.nn.Module)]
        ddp_models = [
            inner for each in modules for inner in each.modules() if isinstance(inner, DistributedDataParallel)
        ]
        self._replicated = {id(each) for model in ddp_models for each in _kept_equal(model, group.size)}
        self._rank_state = RankState(ddp_models)
        self._divider = Divider(group.rank, group.size)
        self._captured: dict[str, bytes] = {}  # each object's pickled outline, at the last capture

    def capture(self) -> Contents:
        """Return this rank's part of a checkpoint. Its tensors are the live ones, and not copies."""
        tensors: dict[str, StateTensor] = {}
        outlines: dict[str, StateTensor] = {}  # Their sizes vary, so they come last, where that moves nothing else.
        with torch.no_grad():
            for name, each in self._adapters().items():
                self._captured[name] = pickled = _pickle(name, nested.take_tensors(each.capture(), name, tensors))
                outlines[name + _OUTLINE] = StateTensor(torch.frombuffer(bytearray(pickled), dtype=torch.uint8))
            return self._divider.divide(tensors | outlines)

    def changed_since_capture(self) -> list[str]:
        """Return the objects whose values, other than those in tensors, have changed since the last capture."""
        # A Loader begins its next epoch as a loop ends, and resumes in the same way from either state.
        return [
            name
            for name, each in self._adapters().items()
            if name in self._captured.keys() - {_RANK_STATE} and not _is_a(self._objects[name], "Loader")
            if _pickle(name, nested.take_tensors(each.capture(), name, {})) != self._captured[name]
        ]

    def restore(self, reader: Reader) -> None:
        """Load a checkpoint into the objects. If this raises `Unusable`, only some tensors have been changed."""
        adapters, self._captured = self._adapters(), {}
        pickles = {name + _OUTLINE: self._outline_buffer(reader, name) for name in adapters}
        reader.read_into(pickles)
        destinations = _Destinations()
        with torch.no_grad():
            loaded = {
                name: _prepare(each, pickle.loads(pickles[name + _OUTLINE].numpy().data), reader, destinations)
                for name, each in adapters.items()
            }
            self._check_own_values(reader, [*pickles, *destinations.tensors])
            reader.read_into(destinations.tensors)
        rank_state = loaded.pop(_RANK_STATE)
        if reader.has_same_ranks:
            self._rank_state.restore_buckets(rank_state)
        for name, state in loaded.items():
            adapters[name].restore(state)
        # The generators come last, since loading may draw from them. A new rank keeps those that the script seeded.
        if self._group.rank < reader.ranks:
            self._rank_state.load_state_dict(rank_state)

    def _adapters(self) -> dict[str, ObjectState]:
        """Wrap each object. This is repeated, because a script may add a parameter group or replace an entry."""
        adapters: dict[str, ObjectState] = {}
        names: dict[int, str] = {}
        for name, each in self._objects.items():
            if isinstance(each, torch.nn.Module):
                _reshard(each)
                adapters[name] = module = ModuleState(name, each, self._replicated)
                for inner, parameter in module.parameters.items():
                    names.setdefault(id(parameter), f"{name}.{inner}")
        for name, each in {**self._objects, _RANK_STATE: self._rank_state}.items():
            if _is_a(each, "ZeroRedundancyOptimizer"):
                adapters[name] = ZeroRedundancyState(name, each, names)
            elif isinstance(each, torch.optim.Optimizer):
                adapters[name] = OptimizerState(name, each, names, self._replicated)
            elif name not in adapters:
                adapters[name] = ObjectState(name, each)
        return adapters

    def _outline_buffer(self, reader: Reader, name: str) -> torch.Tensor:
        if not (saved := reader.describe(name + _OUTLINE)):
            held = [key.removesuffix(_OUTLINE) for key in reader.keys if key.endswith(_OUTLINE)]
            raise CheckpointError(
                f"{reader.name} holds no `{name}`",
                evidence=f"it holds {formatting.listing([each for each in held if each != _RANK_STATE])}",
                hint="add that entry to the state after load(), or use another directory to start a new run",
            )
        return torch.empty(saved.shape, dtype=torch.uint8, device="cpu")

    def _check_own_values(self, reader: Reader, keys: list[str]) -> None:
        """On another number of ranks, values that differed between the ranks have no right place."""
        differing = [key for key in keys if key in reader.differing and not key.startswith(_RANK_STATE)]
        change = (
            f"{reader.name} was made by {formatting.count(reader.ranks, 'rank')}, and this job has {self._group.size}"
        )
        if weights := [key for key in differing if (saved := reader.describe(key)) and saved.is_weight]:
            raise CheckpointError(
                f"cannot reshard {weights[0]}: each rank had its own values, and it is not a DTensor",
                evidence=change,
                hint=f"resume on {formatting.count(reader.ranks, 'rank')}",
            )
        if names := [key.removesuffix(_OUTLINE) for key in differing]:
            notice_on_rank_zero(
                f"{change}. Each rank had its own {formatting.listing(names, 3)}; any new rank gets rank 0's"
            )


class _Destinations:
    """The tensors that a checkpoint is to be read into, by key. Those of modules are added first."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._addresses: set[int] = set()

    def add(self, key: str, tensor: torch.Tensor, *, may_be_tied: bool) -> torch.Tensor:
        """Add a tensor and return it, or a new one like it if another key is already being read into its memory.

        An average of the weights, for example, may start as the weights themselves, and differ only after a step.
        """
        address = local_block(tensor)[0].data_ptr()
        if address in self._addresses and not may_be_tied:
            tensor = torch.empty_like(tensor)
        self._addresses.add(address)
        self.tensors[key] = tensor
        return tensor


def _prepare(adapter: ObjectState, outline: Any, reader: Reader, destinations: _Destinations) -> Any:
    """Return the state dict that an object is to get. Its tensors, yet to be filled, are added to `destinations`."""
    adapter.check(outline)
    live = adapter.capture()

    def tensor_for(key: str, path: nested.Path) -> torch.Tensor:
        saved = reader.describe(key)
        assert saved, f"the checkpoint refers to {key}, and lacks it"
        tensor = adapter.destination(nested.tensor_at(live, path), saved, path)
        return destinations.add(key, tensor, may_be_tied=isinstance(adapter, ModuleState))

    return nested.put_tensors(outline, tensor_for)


def _pickle(name: str, outline: Any) -> bytes:
    try:
        return pickle.dumps(outline, 4)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        hint = "let its state_dict() return only tensors and values that pickle can store"
        raise CheckpointError(f"cannot save `{name}`: {error}", hint=hint) from None


def _check_objects(objects: Mapping[str, Any]) -> None:
    hint = 'pass a dict of the objects themselves, as in {"model": model, "optimizer": optimizer}'
    if not isinstance(objects, Mapping) or not objects:
        raise CheckpointError("the state must be a dict with at least one entry", hint=hint)
    for name, each in objects.items():
        if not isinstance(name, str) or not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            if isinstance(each, torch.utils.data.DataLoader):
                hint = "use muster.data.Loader, which can resume in the middle of an epoch, or leave it out"
            elif not (isinstance(each, dict) and name in ("model", "optimizer")):
                hint = 'keep it in an object that has those two methods, as under "Your own values" in the manual'
            lack = f"the type {type(each).__name__} has no state_dict and load_state_dict"
            raise CheckpointError(f"cannot save {name!r}: {lack}", hint=hint)
        if _is_a(each, "DeepSpeedEngine"):
            raise CheckpointError(
                f"cannot save {name!r}: the state_dict of a DeepSpeed engine leaves out its optimizer",
                hint="use the engine's own save_checkpoint and load_checkpoint",
            )


def _is_a(value: Any, class_name: str) -> bool:
    """Test for a class without importing it."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _kept_equal(model: DistributedDataParallel, ranks: int) -> list[torch.nn.Parameter]:
    """Return the parameters that DDP keeps equal on all ranks. With a hook, as for local SGD, they may differ."""
    if model.process_group.size() < ranks or model._comm_hooks:
        return []
    return [each for name, each in model.module.named_parameters() if name not in model.parameters_to_ignore]


def _reshard(module: torch.nn.Module) -> None:
    """After a forward pass with no backward pass, an FSDP2 module lists other parameters than its optimizer has."""
    for each in module.modules():
        if isinstance(each, FSDPModule):
            each.reshard()
