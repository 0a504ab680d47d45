"""Take the tensors out of a nested state dict, and put them back.

What remains is the *outline*: the same dicts and lists, with a reference in place of each tensor. It is pickled, so its
values keep their types.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from muster.checkpoint.state.tensors import StateTensor

Path = tuple[Any, ...]
_REFERENCE = "__muster_tensor__"
_DENSE_TYPES = (torch.Tensor, torch.nn.Parameter, DTensor)


def is_dense(value: Any) -> bool:
    """Return whether a value is a tensor that can be copied as bytes. Any other kind is pickled with the outline."""
    return type(value) in _DENSE_TYPES and value.layout == torch.strided and not value.is_quantized


def take_tensors(state: Any, name: str, tensors: dict[str, StateTensor]) -> Any:
    """Add a state dict's tensors to `tensors`, under keys such as `name.layer.weight`, and return its outline."""

    def take(value: Any, path: Path) -> Any:
        if not isinstance(value, StateTensor) and not is_dense(value):
            return value
        key = ".".join(map(str, (name, *path)))
        while key in tensors:  # as with {"a.b": x, "a": {"b": y}}
            key += "'"
        tensors[key] = value if isinstance(value, StateTensor) else StateTensor(value)
        return _REFERENCE, key

    return _map(state, (), take)


def put_tensors(outline: Any, tensor_for: Callable[[str, Path], torch.Tensor]) -> Any:
    """Return the state dict of an outline. `tensor_for` gets each tensor's key, and its path in the state dict."""
    return _map(outline, (), lambda value, path: tensor_for(value[1], path) if _is_reference(value) else value)


def tensor_at(state: Any, path: Path) -> torch.Tensor | None:
    """Return the tensor at a path in a state dict, if there is one."""
    try:
        for step in path:
            state = state[step]
    except (LookupError, TypeError):
        return None
    found: torch.Tensor | None = state.tensor if isinstance(state, StateTensor) else state if is_dense(state) else None
    return found


def _is_reference(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _REFERENCE


def _map(value: Any, path: Path, change: Callable[[Any, Path], Any]) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)  # This keeps a subclass, such as the Counter of MultiStepLR.
        for key, item in value.items():
            changed[key] = _map(item, (*path, key), change)
        return changed
    # A list of numbers may be as long as a data set, and is left whole.
    if type(value) in (list, tuple) and value and not _is_reference(value) and not _are_numbers(value):
        return type(value)(_map(item, (*path, index), change) for index, item in enumerate(value))
    return change(value, path)


def _are_numbers(values: list[Any] | tuple[Any, ...]) -> bool:
    return set(map(type, values)) <= {int, float}
