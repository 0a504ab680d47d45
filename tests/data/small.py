"""Small tokenizers, files and models for the tests of datasets."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from muster.data import DataError
from muster.data.tokenizers import spec

END = "<|end|>"
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """One cache for all the tests that import this, since each build starts a process."""
    folder = tmp_path_factory.getbasetemp() / "shared-cache"
    monkeypatch.setenv("MUSTER_CACHE", str(folder))
    return folder


@functools.cache
def _trained():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", END, "<|start|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" question number good answer bad user assistant word"], trainer)
    return backend.to_str()


def tokenizer(*, wraps=False, template=None):
    """A new object each time. With `wraps` it adds BOS and EOS."""
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer.from_str(_trained())
    if wraps:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"<s> $A {END}", special_tokens=[("<s>", 0), (END, 1)]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=END, chat_template=template)


@functools.cache
def _downloaded(name):
    from transformers import AutoTokenizer

    try:
        folder = Path(spec.find(name).paths[0]).parent
    except DataError:
        return None
    return AutoTokenizer.from_pretrained(folder)


def from_hub(name):
    if _downloaded(name) is None:
        pytest.skip("needs the model hub")
    return _downloaded(name)


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def preferences(count=30):
    return [
        {"prompt": f"question {n}" + " word" * (n % 7), "chosen": "good" + " answer" * (n % 5), "rejected": f"bad {n}"}
        for n in range(count)
    ]


def prompt_folder(folder, train=None, valid=None):
    write(folder / "train.json", preferences() if train is None else train)
    write(folder / "eval.json", preferences() if valid is None else valid)
    return folder


def texts(tok, dataset, field="input_ids"):
    return [tok.decode([n for n in np.asarray(item[field]).tolist() if n >= 0]) for item in dataset]


def llama():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=400, initializer_range=0.5, **shape))
