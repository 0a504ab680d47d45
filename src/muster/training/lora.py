"""LoRA through peft, on the layers that DeepSpeed-Chat's `--lora_module_name` picks."""

import re
import warnings
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from muster import formatting
from muster.errors import UsageError


def adapt(model: Any, part: str, rank: int, alpha: float, *, only_adapters: bool) -> Any:
    """Freeze each linear layer whose name contains `part`, and give it a LoRA adapter.

    With `only_adapters`, the rest of the model is frozen too.
    """
    head = model.get_output_embeddings()
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head  # the head may be tied to the embedding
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
    transposed = isinstance(layers[chosen[0]], Conv1D)
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=chosen, fan_in_fan_out=transposed, task_type="CAUSAL_LM"
    )
    warnings.filterwarnings("ignore", module=r"peft\.")
    adapted = peft.get_peft_model(model, config)
    if not only_adapters:
        for name, parameter in adapted.named_parameters():
            parameter.requires_grad = not name.endswith("base_layer.weight")
    return adapted
