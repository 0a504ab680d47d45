"""LoRA through peft, on the layers that DeepSpeed-Chat's `--lora_module_name` picks."""

import contextlib
import copy
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from muster import formatting
from muster.data.distributed import notice_on_rank_zero
from muster.errors import UsageError

_HEAD = "score"  # the last layer of a reward model, which is new and so is always trained


def adapt(model: Any, part: str, rank: int, alpha: float, *, only_adapters: bool) -> Any:
    """Freeze each linear layer whose name contains `part`, and give it a LoRA adapter.

    With `only_adapters`, the rest of the model is frozen too. What is frozen already stays so, with no adapter.
    """
    import peft  # only the recipes that use LoRA pay for this import

    scores = getattr(model, _HEAD, None)
    head = scores or model.get_output_embeddings()
    frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head  # the head may be tied to the embedding
        if module.weight not in frozen
    }
    chosen = [name for name in layers if part in name]
    if not chosen:
        stems = dict.fromkeys(re.sub(r"\d+\..*", "", name) for name in layers)
        kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
        raise UsageError(
            f"--lora_module_name {part!r} matches no layer of this model",
            evidence=(
                f"to adapt every layer: {formatting.listing(list(stems))}\nto adapt one kind: "
                f"{formatting.listing(list(kinds), 12)}"
            ),
            hint=f"write --lora_module_name {next(iter(stems), '')}",
        )
    if any(".experts." in name and each.ndim == 3 for name, each in model.named_parameters()):
        fate = "stay frozen" if only_adapters else "are trained whole"
        notice_on_rank_zero(f"the experts of this model are not linear layers, so they get no adapters and {fate}")
    transposed = isinstance(layers[chosen[0]], Conv1D)
    # For a classifier, peft would train a copy of the head beside the original, so it is not told of that task.
    task = None if scores else "CAUSAL_LM"
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=chosen, fan_in_fan_out=transposed, task_type=task)
    warnings.filterwarnings("ignore", module=r"peft\.")
    adapted = peft.get_peft_model(model, config)
    if not only_adapters:
        for name, parameter in adapted.named_parameters():
            parameter.requires_grad = parameter not in frozen and not name.endswith("base_layer.weight")
    if scores:
        scores.requires_grad_()
    return adapted


def is_adapter(name: str) -> bool:
    """Return whether a parameter's name is that of an adapter's matrix."""
    return ".lora_" in name


@contextlib.contextmanager
def switched_off(model: Any) -> Iterator[None]:
    """Make the adapters add nothing, during the block. peft's own switch freezes them, which FSDP would remember."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def merged(model: Any, name: str, weight: Any, adapter: dict[str, Any]) -> Any:
    """Return the weight of that name with its adapter added, if it has one among the tensors of `adapter`."""
    if not name.endswith(".base_layer.weight"):
        return weight
    path = name.removesuffix(".base_layer.weight")
    layer = model.get_submodule(path)
    change = adapter[f"{path}.lora_B.default.weight"] @ adapter[f"{path}.lora_A.default.weight"]
    return weight.float().add(change.T if layer.fan_in_fan_out else change, alpha=layer.scaling["default"])


def save_adapter(model: Any, tensors: dict[str, Any], directory: Path) -> None:
    """Write adapters, and any whole weights that belong with them, for `PeftModel.from_pretrained`."""
    config = copy.deepcopy(model.peft_config["default"])
    config.inference_mode = True
    if hasattr(model, _HEAD):
        config.task_type, config.modules_to_save = "SEQ_CLS", [_HEAD]
    config.save_pretrained(directory)
    named = {name.replace(".default.", "."): tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(named, directory / "adapter_model.safetensors", {"format": "pt"})
