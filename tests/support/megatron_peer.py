"""The installed megatron-core, as the reference for orders and items."""

import functools
import glob
import hashlib
import importlib.util
import os
import types
import warnings
from unittest import mock

import numpy as np

FIELDS = ("tokens", "labels", "loss_mask", "position_ids")


def package_folder():
    return next(iter(importlib.util.find_spec("megatron").submodule_search_locations))


def compiled_file():
    return glob.glob(os.path.join(package_folder(), "core", "datasets", "helpers_cpp*.so"))[0]


@functools.cache
def compiled():
    """The C++ helper alone, without the seconds that importing its package takes."""
    spec = importlib.util.spec_from_file_location("helpers_cpp", compiled_file())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def datasets(blend, cache, *, seq_len, seed, split, num_samples, eod_id, pad_id=None, **options):
    """Megatron's own three sets, for the arguments of `gpt_datasets`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.utils import get_blend_from_list

        pad = eod_id if pad_id is None else pad_id
        config = GPTDatasetConfig(
            random_seed=seed,
            sequence_length=seq_len,
            blend=get_blend_from_list(blend),
            split=split,
            path_to_cache=str(cache),
            tokenizer=types.SimpleNamespace(eod=eod_id, pad=pad, vocab_size=None, unique_identifiers={}),
            reset_position_ids=options.get("reset_position_ids", False),
            eod_mask_loss=options.get("eod_mask_loss", False),
            add_extra_token_to_sequence=options.get("add_extra_token", True),
            drop_last_partial_validation_sequence=options.get("drop_last_valid", True),
            reset_attention_mask=False,
            create_attention_mask=False,
        )
        with mock.patch("torch.distributed.get_rank", lambda: 0):  # its blend asks even without a process group
            return BlendedMegatronDatasetBuilder(GPTDataset, list(num_samples), lambda: True, config).build()


def golden_arguments(case, golden):
    blend = [word if word[0].isdigit() else f"{golden}/{word}_text_document" for word in case["data_path"]]
    return blend, {key: case[key] for key in case.keys() - {"name", "data_path", "tokenizer", "expected"}}


def summary(dataset):
    """A set's length and digests, under the golden cases' keys."""
    items = [dataset[index] for index in range(len(dataset))]
    stacks = {field: np.stack([np.asarray(item[field]) for item in items]) for field in FIELDS}
    return {"len": len(items)} | {f"sha256_{key}": hashlib.sha256(stack).hexdigest() for key, stack in stacks.items()}
