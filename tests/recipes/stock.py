"""Tiny models with one tokenizer, and some rows for each recipe. `make gpu` uses them too, without pytest."""

import csv
import json
import os
import random
from unittest import mock

WORDS = "one two three four five six seven eight nine ten red green blue cat dog runs sits near far from".split()  # noqa: SIM905


def make_stock(folder):
    import tokenizers
    import torch
    import transformers

    from muster import data

    chance = random.Random(0)
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")
    torch.manual_seed(0)
    opt = transformers.OPTConfig(vocab_size=24, hidden_size=16, ffn_dim=32, num_hidden_layers=2, num_attention_heads=2)
    t5 = transformers.T5Config(vocab_size=24, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    t5.decoder_start_token_id = 0
    for name, model in {
        "opt": transformers.OPTForCausalLM(opt),
        "t5": transformers.T5ForConditionalGeneration(t5),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    def sentence(least, most):
        start = chance.randrange(len(WORDS))
        return " ".join(WORDS[(start + n) % len(WORDS)] for n in range(chance.randint(least, most)))

    (folder / "chats").mkdir()
    for name, count in (("train", 96), ("eval", 7)):
        rows = [{"prompt": sentence(2, 12), "chosen": sentence(1, 14)} for _ in range(count)]
        (folder / "chats" / f"{name}.json").write_text(json.dumps(rows))
    with open(folder / "wikihowAll.csv", "w", newline="") as file:
        rows = [(sentence(1, 5), f"title {n}", sentence(12, 30)) for n in range(120)]
        csv.writer(file).writerows([("headline", "title", "text"), *rows])
    with mock.patch.dict(os.environ, MUSTER_CACHE=str(folder / "cache")):
        for name in "ab":
            (folder / f"{name}.txt").write_text("\n".join(sentence(5, 40) for _ in range(150)))
            data.prepare(folder / f"{name}.txt", folder / "opt", output_prefix=folder / name)

    (folder / "pairs").mkdir()
    for name, count in (("train", 48), ("eval", 7)):
        rows = [
            {"prompt": sentence(2, 10), "chosen": f"red {sentence(1, 9)}", "rejected": f"blue {sentence(1, 9)}"}
            for _ in range(count)
        ]
        (folder / "pairs" / f"{name}.json").write_text(json.dumps(rows))
