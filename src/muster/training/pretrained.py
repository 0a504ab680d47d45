"""Load tokenizers and models with transformers.

A model is built on the meta device, where its weights take no memory. It can then be adapted and sharded, and only
after that does each rank read its own shard of each weight.
"""

import collections
import contextlib
import copy
import functools
import hashlib
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from muster import formatting
from muster.data import distributed
from muster.errors import UsageError
from muster.training import memory, parallel, stored_weights

_DROPOUTS = (
    *("dropout", "dropout_rate", "attention_dropout", "hidden_dropout", "activation_dropout"),
    *("attn_pdrop", "resid_pdrop", "embd_pdrop"),
)


def load(kind: Any, name: str, **options: Any) -> Any:
    """Call `kind.from_pretrained`, without contacting the Hub if the files are already cached."""
    # Without `trust_remote_code`, each rank would wait for a confirmation on stdin.
    read = functools.partial(kind.from_pretrained, trust_remote_code=False, **options)
    return _from_cache_or_hub(read, name, "tokenizer" if "Tokenizer" in kind.__name__ else "model")


def _from_cache_or_hub(read: Callable[..., Any], name: str, what: str) -> Any:
    transformers.utils.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.WARNING if distributed.is_rank_zero() else logging.ERROR)
    name = os.path.expanduser(name)
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
        hint = "name a model that has the adapter merged in; a recipe writes one to the directory above adapter/"
        raise UsageError(f"{name} holds a LoRA adapter, and no model", hint=hint)
    with contextlib.suppress(Exception):
        if _is_complete(found := read(name, local_files_only=True)):
            return found
    try:
        if _is_complete(found := read(name)):
            return found
        raise ValueError("it has no vocabulary")
    except Exception as error:  # each library raises its own exception for a damaged file
        remote = "check the name, and set HF_TOKEN if the model is gated; or download it, and pass its directory"
        raise UsageError(
            f"cannot load the {what} {name}",
            evidence=str(error).strip().partition("\n")[0][:300],
            hint="check that the directory has all the files, undamaged" if os.path.isdir(name) else remote,
        ) from None


def _is_complete(loaded: Any) -> bool:
    """Return false for a tokenizer of special tokens alone, which transformers may build when files are missing."""
    return not hasattr(loaded, "all_special_ids") or len(loaded) > len(loaded.all_special_ids) + 1


def load_config(name: str, dropout: float | None) -> Any:
    """Load a model's config, with every dropout rate set to `dropout` if that is given."""
    found = load(transformers.AutoConfig, name)
    for config in (found, found.get_text_config()) if dropout is not None else ():
        config.update({setting: dropout for setting in _DROPOUTS if hasattr(config, setting)})
    return found


def freeze_other_modalities(model: Any) -> None:
    """Freeze the parts of a model that text never passes through, such as Gemma 3's vision tower.

    They would get no gradients, for which DDP would wait.
    """
    if model.config.get_text_config() is not model.config:
        used = (model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None))
        model.requires_grad_(False)
        for module in used:
            if module is not None:
                module.requires_grad_()


def recompute_activations(model: Any) -> None:
    """Turn on activation checkpointing, under its new name in transformers 5 or its deprecated one."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def check_output_differs(name: str, output: Path | None) -> None:
    """Reject an output directory that is the model's own, since resuming and LoRA need the original model."""
    if output and os.path.realpath(os.path.expanduser(name)) == os.path.realpath(output):
        raise UsageError(f"the result would overwrite the model in {output}", hint="give another --output_dir")


def name_without_lora(name: str) -> str:
    """Return the name that a weight had before peft wrapped its model."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


class Pretrained:
    """A pretrained model with its parameters on the meta device, and the source of their values.

    Args:
        kind: The class to build the model with, such as `AutoModelForCausalLM`.
        name: The model's name on the Hub, or its directory.
        config: Its config.
        seed: The seed of the weights that it does not come with.
        new: The name of a weight that it may lack, which is that of a new head.
    """

    def __init__(self, kind: Any, name: str, config: Any, seed: int, new: str = "") -> None:
        self._seed = seed
        # Files in fp32 may be mapped instead of copied, and quantized weights stay small.
        is_widened = config.dtype in (torch.float16, torch.bfloat16) and not hasattr(config, "quantization_config")
        self.model = _empty_model(kind, name, config)
        self._files: Mapping[str, Any] = _from_cache_or_hub(self._open_files, name, "model")
        self._load_whole = functools.cache(functools.partial(_load_whole, kind, name, copy.deepcopy(config), seed))
        self._needs_whole = False
        self._keys = self._match_tied_weights()
        missing = dict(self.model.named_parameters()).keys() - self._keys.keys() - {new}
        if missing or hasattr(config, "quantization_config"):
            if is_widened:
                _check_room_for_whole(self.model, name)
            distributed.notice_on_rank_zero(
                f"each rank loads all of {name}, since its weights cannot be read one by one from safetensors files"
            )
            self._needs_whole = True
            self._keys = self._match_tied_weights()
        for key, buffer in self.model.named_buffers():
            if key in self._stored:
                buffer.copy_(self._stored[key])
        self._shapes = {key: each.shape for key, each in self.model.named_parameters() if key != new}
        self.identity, self.dtype = self._examine(name)

    @property
    def _stored(self) -> Mapping[str, Any]:
        return self._load_whole() if self._needs_whole else self._files

    def _open_files(self, name: str, **options: Any) -> Mapping[str, Any]:
        files = stored_weights.find_files(name, **options)
        with contextlib.suppress(OSError):  # many models have no such file
            self.model.generation_config = transformers.GenerationConfig.from_pretrained(name, **options)
        return stored_weights.StoredWeights(files, self.model)

    def _match_tied_weights(self) -> dict[str, str]:
        """Return the stored name of each parameter. Tied weights may be stored under any of their names.

        As in `from_pretrained`, those that are stored with different values, like Flan-T5's, are no longer tied.
        """
        names_of = collections.defaultdict(list)
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names_of[parameter].append(name)
        keys = {}
        for parameter, names in names_of.items():
            if present := [name for name in names if name in self._stored]:
                keys[names[0]] = present[0]
            for name in present[1:]:
                if not torch.equal(self._stored[name], self._stored[present[0]]):
                    module, _, attribute = name.rpartition(".")
                    setattr(self.model.get_submodule(module), attribute, torch.nn.Parameter(parameter.clone()))
                    keys[name] = name
        return keys

    def _examine(self, model_name: str) -> tuple[dict[str, Any], Any]:
        """Check the stored shapes. Return a description of the model, and the type that most of it is stored in.

        The description is by content, so that a model may be moved, but another of the same name is noticed.
        """
        digest, sizes = hashlib.sha256(), collections.Counter[Any]()
        for name, parameter in self.model.named_parameters():
            if name not in self._keys:
                continue
            tensor = self._stored[self._keys[name]]
            if tensor.shape != parameter.shape:
                raise UsageError(
                    f"cannot load the model {model_name}: its weights do not fit its config",
                    evidence=f"{name} has the shape {list(tensor.shape)}, and should have {list(parameter.shape)}",
                    hint="check that config.json and the weights belong together, and that the model suits this recipe",
                )
            digest.update(f"{name} {tuple(tensor.shape)}".encode())
            digest.update(tensor.flatten()[:: tensor.numel() // 64 + 1].float().numpy().tobytes())
            sizes[tensor.dtype] += tensor.numel()
        kind = f"{self.model.config.model_type} with {sizes.total():,} parameters"
        return {"kind": kind, "weights": digest.hexdigest()[:16]}, sizes.most_common(1)[0][0]

    def is_new_or_grown(self, name: str, shape: Any) -> bool:
        """Return whether the stored model lacks a weight, or some of its rows."""
        return bool(self._shapes.get(name_without_lora(name)) != shape)

    def initial_value(self, name: str, shape: Any) -> Any:
        """Return all of a weight as it is before training, which is the same on every rank."""
        if key := self._keys.get(name_without_lora(name)):
            stored = self._stored[key]
            if added := shape[0] - len(stored):  # new tokens start at the mean of the others
                mean = stored.mean(0, keepdim=True, dtype=torch.float32)
                return torch.cat([stored, mean.expand(added, *shape[1:])])
            return stored
        if ".lora_B." in name:
            return torch.zeros(shape)
        # This is how `Linear` and peft initialize a matrix.
        seed = int.from_bytes(hashlib.sha256(f"{self._seed} {name}".encode()).digest()[:7], "little")
        bound = 1 / math.sqrt(shape[-1])
        return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))

    def fill(self, model: Any, device: Any) -> None:
        """Allocate this rank's shard of each parameter on `device`, and read it. `model` may have LoRA adapters."""
        parallel.allocate(model, device)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                whole = self.initial_value(name, parameter.shape)
                if parallel.local(parameter).numel():
                    parallel.local(parameter).copy_(whole[parallel.own_slices(parameter)])
        self._load_whole.cache_clear()  # only the export may need it again


def _check_room_for_whole(model: Any, name: str) -> None:
    """Refuse to load a whole model in fp32 on every rank if the host would run out of memory."""
    needed, room = 4 * sum(parameter.numel() for parameter in model.parameters()), memory.share_of_host()
    if needed > room:
        raise UsageError(
            f"each rank would have to load all of {name}, and the host has too little memory",
            evidence=f"it takes {formatting.size(needed)} in fp32, and each rank has {formatting.size(room)}",
            hint="use safetensors files that have every weight, as `save_pretrained` writes them, or fewer ranks",
        )


def _load_whole(kind: Any, name: str, config: Any, seed: int) -> Mapping[str, Any]:
    torch.manual_seed(seed)  # for the weights that the files lack
    return dict(load(kind, name, config=config, dtype=torch.float32).state_dict())


def _empty_model(kind: Any, name: str, config: Any) -> Any:
    """Build a model whose parameters are on the meta device. Its buffers, such as a rotary table, have their values."""

    def to_meta(_: Any, __: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
            model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except ValueError as error:
        evidence = str(error).strip().partition("\n")[0][:300]
        raise UsageError(f"cannot load the model {name}", evidence=evidence, hint="it must suit this recipe") from None
    model.tie_weights()
    return model.eval()
