"""Read a pretrained model's weights from its safetensors files, one tensor at a time.

A tensor is a view of a mapped file, so a rank reads only the rows that it copies, and the mapping ends with the tensor.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import transformers
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def find_files(name: str, **options: Any) -> list[str]:
    """Return the paths of a model's safetensors files, downloading them if need be. There are none for a `.bin`."""
    optional = {"_raise_exceptions_for_missing_entries": False, **options}
    if single := transformers.utils.cached_file(name, SINGLE_FILE, **optional):
        return [single]
    if index := transformers.utils.cached_file(name, INDEX, **optional):
        shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        return [transformers.utils.cached_file(name, shard, **options) for shard in shards]
    if any(transformers.utils.cached_file(name, each, **optional) for each in _PICKLED):
        return []
    raise FileNotFoundError(f"it has no {SINGLE_FILE}, {INDEX} or {_PICKLED[0]}")


class StoredWeights(Mapping[str, Any]):
    """The tensors in some files, under the names that they have in `model`.

    The names may differ from those in the files, and a tensor may be made of several, as the experts of a layer are.
    transformers has the rules for both.
    """

    def __init__(self, files: list[str], model: Any) -> None:
        self._model, expected = model, model.state_dict()
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, conversion.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, conversion.WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        file_of: dict[str, str] = {}
        for path in files:
            with safetensors.safe_open(path, "pt") as file:
                file_of |= dict.fromkeys(file.keys(), path)
        # For each name: the file, the key and any converter's pattern of each piece.
        self._pieces: dict[str, list[tuple[str, str, str | None]]] = {}
        for key in sorted(file_of, key=conversion.dot_natural_key):
            name, pattern = conversion.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if name not in expected:
                name, pattern = conversion.rename_source_key(key, [], [], model.base_model_prefix, expected)
            if name in expected:
                self._pieces.setdefault(name, []).append((file_of[key], key, pattern))

    def __getitem__(self, name: str) -> Any:
        path, key, pattern = self._pieces[name][0]
        if pattern is None:
            return _read(path, key)
        converter = copy.deepcopy(self._converters[pattern])
        for path, key, pattern in self._pieces[name]:
            converter.add_tensor(name, key, pattern, _read(path, key))
        converted = converter.convert(name, model=self._model, config=self._model.config)
        tensor = (converted[0] if isinstance(converted, tuple) else converted)[name]  # transformers 5.0 adds its errors
        return tensor[0] if isinstance(tensor, list) else tensor

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)


def _read(path: str, key: str) -> Any:
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(key)
