"""Export a trained model for `from_pretrained`, one file at a time, so that no rank ever holds all of it."""

import contextlib
import copy
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from transformers.core_model_loading import revert_weight_conversion

from muster.data.cache import files
from muster.data.errors import explain_write_errors
from muster.training import lora
from muster.training.backend import Backend, trainable
from muster.training.distributed import World
from muster.training.pretrained import Pretrained, name_without_lora
from muster.training.stored_weights import INDEX, SINGLE_FILE

# A model above the first size is split into this many files, or into more if each would be above the second.
_SINGLE_FILE_BYTES, _FILES, _FILE_BYTES = 10**9, 16, 5 * 10**9


def save(
    model: Any,
    backend: Backend,
    source: Pretrained | None,
    dtype: Any,
    output: Path,
    world: World,
    save_tokenizer: Callable[[Path], object],
) -> None:
    """Write a model in `dtype`. With LoRA, write both the merged model and the adapter. Every rank must call this.

    Only trained weights are gathered. Frozen ones are read again from `source`, at the precision that they have there.
    """
    trained, adapter = trainable(model), {}
    for name in filter(lora.is_adapter, trained):
        weight = backend.full_weight(name)
        if world.rank == 0:
            adapter[name] = weight.cpu()
    shapes = {name: _shape(each) for name, each in model.named_parameters() if not lora.is_adapter(name)}
    gathered: Iterator[tuple[str, Any]] = (
        (name, backend.full_weight(name) if name in trained else None) for name in shapes
    )

    def final_weights() -> Iterator[tuple[str, Any]]:
        for name, weight in gathered:
            weight = source.initial_value(name, shapes[name]) if source and name not in trained else weight.cpu()
            if adapter and source and source.is_new_or_grown(name, shapes[name]):  # the adapter is of no use without it
                adapter[name] = weight
            yield name_without_lora(name), lora.merged(model, name, weight, adapter).to(dtype)
        stored = base.state_dict()
        yield from ((name, buffer.cpu()) for name, buffer in base.named_buffers() if name in stored)

    base = source.model if source else model
    total = sum(shape.numel() for shape in shapes.values()) * dtype.itemsize
    try:
        if world.rank == 0:
            with _publishing(output) as directory:
                _write_weights(base, final_weights(), total, directory)
                _write_configs(base, dtype, directory)
                if adapter:
                    lora.save_adapter(model, adapter, directory / "adapter")
                save_tokenizer(directory)
    finally:
        # The other ranks only take part in gathering. After a write has failed, rank 0 must not leave them waiting.
        for _ in gathered:
            pass


def _shape(parameter: Any) -> Any:
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO 3 empties the parameter itself


def _write_weights(model: Any, weights: Iterable[tuple[str, Any]], total: int, directory: Path) -> None:
    """Write tensors of `total` bytes into as many files as their size calls for, with an index if there are several."""
    limit = total if total <= _SINGLE_FILE_BYTES else min(total // _FILES, _FILE_BYTES)
    written: list[list[str]] = []
    pending: dict[str, Any] = {}

    def write() -> None:
        safetensors.torch.save_file(pending, directory / str(len(written)), {"format": "pt"})
        written.append(list(pending))
        pending.clear()

    # Other tools expect the names and the layout of the original files, which are restored a block at a time.
    for _, block in itertools.groupby(weights, lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
        pending |= {name: each.contiguous() for name, each in revert_weight_conversion(model, dict(block)).items()}
        if total > limit and sum(each.nbytes for each in pending.values()) >= limit:
            write()
    if pending:
        write()

    file_of: dict[str, str] = {}
    for number, names in enumerate(written):
        file = SINGLE_FILE if len(written) == 1 else f"model-{number + 1:05}-of-{len(written):05}.safetensors"
        (directory / str(number)).rename(directory / file)
        file_of |= dict.fromkeys(names, file)
    if len(written) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (directory / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_configs(model: Any, dtype: Any, directory: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(directory)
    if model.can_generate():
        # `save_pretrained` refuses settings that many published models have, such as a temperature without sampling.
        model.generation_config.to_json_file(directory / "generation_config.json")


@contextlib.contextmanager
def _publishing(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory to save a model into, and then move its files to `directory`.

    The config is moved last, so that a half-written model never loads.
    """
    scratch = files.temporary_path(directory / "export")
    try:
        with explain_write_errors(directory):
            for stale in directory.glob(".export.*.tmp"):
                shutil.rmtree(stale, ignore_errors=True)
            scratch.mkdir(parents=True)
            try:
                yield scratch
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from None
            for old in (directory / "config.json", *directory.glob("model*.safetensors*")):
                old.unlink(missing_ok=True)
            for old in directory.glob("adapter/adapter_*"):  # it would pass for this model's
                old.unlink()
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
                shutil.rmtree(directory / path.name, ignore_errors=True)
                os.replace(path, directory / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
