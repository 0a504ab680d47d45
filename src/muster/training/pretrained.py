"""Models and tokenizers from transformers: loading them, knowing them again, and writing the result."""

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
from muster.data.errors import writing
from muster.errors import UsageError
from muster.training.distributed import World

_DROPOUTS = (
    *("dropout", "dropout_rate", "attention_dropout", "hidden_dropout", "activation_dropout"),
    *("attn_pdrop", "resid_pdrop", "embd_pdrop"),
)


def load(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, without asking the hub about what is already cached."""
    transformers.utils.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.WARNING if distributed.speaks() else logging.ERROR)
    name = os.path.expanduser(name)
    options["trust_remote_code"] = False  # or each rank would wait for an answer from the keyboard
    with contextlib.suppress(Exception):
        if _is_whole(found := kind.from_pretrained(name, local_files_only=True, **options)):
            return found
    try:
        if _is_whole(found := kind.from_pretrained(name, **options)):
            return found
        raise ValueError("it has no vocabulary")
    except Exception as error:  # each library that reads a damaged file has a class of its own
        remote = "check the name, and HF_TOKEN if it is gated; or download it to a folder, and name that"
        raise UsageError(
            f"cannot load the {'tokenizer' if 'Tokenizer' in kind.__name__ else 'model'} {name}",
            evidence=str(error).strip().partition("\n")[0][:300],
            hint="check that the folder holds all of it, undamaged" if os.path.isdir(name) else remote,
        ) from None


def config(name: str, dropout: float | None) -> Any:
    """With `dropout`, if it is given, in place of each of the model's own."""
    found = load(transformers.AutoConfig, name)
    for setting in _DROPOUTS if dropout is not None else ():
        if hasattr(found, setting):
            setattr(found, setting, dropout)
    return found


def recompute_activations(model: Any) -> None:
    """transformers 5 began with the second name, and deprecates it."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def check_apart(name: str, output: Path | None) -> None:
    """Resuming and an adapter both need the model as it was."""
    if output and os.path.realpath(os.path.expanduser(name)) == os.path.realpath(output):
        raise UsageError(f"the result would overwrite the model in {output}", hint="give another --output_dir")


def _is_whole(loaded: Any) -> bool:
    """Where its files are missing, transformers may build a tokenizer of the special tokens alone."""
    return not hasattr(loaded, "all_special_ids") or len(loaded) > len(loaded.all_special_ids) + 1


def identity(model: Any) -> dict[str, Any]:
    """By content, so that a model may move, and one that is replaced under its name is noticed."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        flat = parameter.detach().flatten()
        digest.update(f"{name} {tuple(parameter.shape)}".encode())
        digest.update(flat[:: len(flat) // 64 + 1].float().numpy().tobytes())
    size = sum(parameter.numel() for parameter in model.parameters())
    return {"kind": f"{model.config.model_type} with {size:,} parameters", "weights": digest.hexdigest()[:16]}


def put(model: Any, weights: dict[str, Any]) -> None:
    """Tied weights stay tied, since each parameter keeps its identity."""
    parameters = dict(model.named_parameters())
    for name, tensor in weights.items():
        parameters[name].data = tensor.to(torch.float32)


@contextlib.contextmanager
def exporting(folder: Path, world: World) -> Iterator[Path]:
    """A folder to save into. Its files then move to `folder`, the config last, so that half a model never loads."""
    scratch = files.scratch_name(folder / "export")
    try:
        with writing(folder):
            for stale in folder.glob(".export.*.tmp"):
                shutil.rmtree(stale, ignore_errors=True)
            scratch.mkdir(parents=True)
            try:
                yield scratch
            except Exception as error:
                if type(error).__name__ != "SafetensorError":
                    raise
                raise OSError(str(error)) from None
            for old in (folder / "config.json", *folder.glob("model*.safetensors*")):
                old.unlink(missing_ok=True)
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
                shutil.rmtree(folder / path.name, ignore_errors=True)
                os.replace(path, folder / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    world.say(f"the model is in {folder}")
