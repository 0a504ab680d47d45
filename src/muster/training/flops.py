"""Count a model's floating-point operations and look up a GPU's peak, for model FLOPs utilization (MFU)."""

import re
from typing import Any

import torch

# Dense bf16 or fp16 TFLOPS, from the makers' data sheets. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "MI300X": 1307,
}


def peak(gpu: str, precision: str) -> float | None:
    """Return the operations per second of the GPU with that name, or None if they are not known."""
    if precision == "fp32" or "MIG" in gpu:
        return None
    return next((tflops * 1e12 for name, tflops in _PEAKS.items() if re.search(rf"\b{name}\b", gpu)), None)


def per_token(model: Any, *, forward_passes: int = 1) -> float:
    """Count the operations of the matrix products with a model's weights, in training on one token.

    A weight costs 2 in a forward pass, 2 for the gradient of its input, and 2 more if it is trained. Attention's scores
    and recomputed activations are not counted.
    """
    config, total = model.config, 0.0
    for module in model.modules():
        for parameter in () if isinstance(module, torch.nn.Embedding) else module.parameters(recurse=False):
            if parameter.ndim < 2:
                continue
            used = parameter.numel()
            if parameter.ndim == 3 and (chosen := getattr(config, "num_experts_per_tok", None)):
                used = used / len(parameter) * chosen
            total += used * (2 * forward_passes + (4 if parameter.requires_grad else 2))
    return total / 2 if config.is_encoder_decoder else total  # a token passes through only one of the two halves
