"""Load models and tokenizers with transformers, identify a model by its content, and export the trained model."""

import contextlib
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from muster.data import distributed
from muster.data.cache import files
from muster.data.errors import explain_write_errors
from muster.errors import UsageError
from muster.training.distributed import World

_DROPOUTS = (
    *("dropout", "dropout_rate", "attention_dropout", "hidden_dropout", "activation_dropout"),
    *("attn_pdrop", "resid_pdrop", "embd_pdrop"),
)


def load(kind: Any, name: str, **options: Any) -> Any:
    """Call `kind.from_pretrained`, without contacting the Hub if the files are already cached."""
    transformers.utils.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.WARNING if distributed.is_rank_zero() else logging.ERROR)
    name = os.path.expanduser(name)
    options["trust_remote_code"] = False  # otherwise each rank would wait for a confirmation on stdin
    with contextlib.suppress(Exception):
        if _is_complete(found := kind.from_pretrained(name, local_files_only=True, **options)):
            return found
    try:
        if _is_complete(found := kind.from_pretrained(name, **options)):
            return found
        raise ValueError("it has no vocabulary")
    except Exception as error:  # each library raises its own exception for a damaged file
        remote = "check the name, and set HF_TOKEN if the model is gated; or download it, and pass its directory"
        raise UsageError(
            f"cannot load the {'tokenizer' if 'Tokenizer' in kind.__name__ else 'model'} {name}",
            evidence=str(error).strip().partition("\n")[0][:300],
            hint="check that the directory has all the files, undamaged" if os.path.isdir(name) else remote,
        ) from None


def load_config(name: str, dropout: float | None) -> Any:
    """Load a model's config, with every dropout rate set to `dropout` if that is given."""
    found = load(transformers.AutoConfig, name)
    for setting in _DROPOUTS if dropout is not None else ():
        if hasattr(found, setting):
            setattr(found, setting, dropout)
    return found


def recompute_activations(model: Any) -> None:
    """Turn on activation checkpointing, under its new name in transformers 5 or its deprecated one."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def check_output_differs(name: str, output: Path | None) -> None:
    """Reject an output directory that is the model's own, since resuming and LoRA need the original model."""
    if output and os.path.realpath(os.path.expanduser(name)) == os.path.realpath(output):
        raise UsageError(f"the result would overwrite the model in {output}", hint="give another --output_dir")


def _is_complete(loaded: Any) -> bool:
    """Return false for a tokenizer of special tokens alone, which transformers may build when files are missing."""
    return not hasattr(loaded, "all_special_ids") or len(loaded) > len(loaded.all_special_ids) + 1


def identity(model: Any) -> dict[str, Any]:
    """Describe a model by its content, so that it may be moved, but a different model of the same name is noticed."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        flat = parameter.detach().flatten()
        digest.update(f"{name} {tuple(parameter.shape)}".encode())
        digest.update(flat[:: len(flat) // 64 + 1].float().numpy().tobytes())
    size = sum(parameter.numel() for parameter in model.parameters())
    return {"kind": f"{model.config.model_type} with {size:,} parameters", "weights": digest.hexdigest()[:16]}


def set_weights(model: Any, weights: dict[str, Any]) -> None:
    """Replace a model's weights. Tied weights stay tied, since each `Parameter` object is kept."""
    parameters = dict(model.named_parameters())
    for name, tensor in weights.items():
        parameters[name].data = tensor.to(torch.float32)


@contextlib.contextmanager
def exporting(directory: Path, world: World) -> Iterator[Path]:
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
            except Exception as error:
                if type(error).__name__ != "SafetensorError":
                    raise
                raise OSError(str(error)) from None
            for old in (directory / "config.json", *directory.glob("model*.safetensors*")):
                old.unlink(missing_ok=True)
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
                shutil.rmtree(directory / path.name, ignore_errors=True)
                os.replace(path, directory / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    world.say(f"saved the model to {directory}")
