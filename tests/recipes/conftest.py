import csv
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

DRIVER = Path(__file__).with_name("driver.py")
WORDS = "one two three four five six seven eight nine ten red green blue cat dog runs sits near far from".split()  # noqa: SIM905


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """Tiny models with one tokenizer, and some rows for each recipe."""
    import tokenizers
    import torch
    import transformers

    from muster import data

    folder, chance = tmp_path_factory.mktemp("stock"), random.Random(0)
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
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUSTER_CACHE", str(folder / "cache"))
        for name in "ab":
            (folder / f"{name}.txt").write_text("\n".join(sentence(5, 40) for _ in range(150)))
            data.prepare(folder / f"{name}.txt", folder / "opt", output_prefix=folder / name)
    return folder


@pytest.fixture
def lab(ws, stock, monkeypatch):
    """A workspace that holds the stock."""
    for path in stock.iterdir():
        (ws.path / path.name).symlink_to(path)
    ws.env["MUSTER_CACHE"] = str(stock / "cache")
    monkeypatch.setenv("MUSTER_CACHE", str(stock / "cache"))
    monkeypatch.chdir(ws.path)

    def run(ranks, **cases):
        """Each case is a recipe's name and flags, and perhaps the checkpoint of an earlier case to start with."""
        listed = {}
        for name, case in cases.items():
            command, start = case if isinstance(case, tuple) else (case, None)
            recipe, *argv = command.split()
            copy = start and [f"{start[0]}/checkpoints/step-{start[1]:08}", f"{name}/checkpoints/step-{start[1]:08}"]
            listed[name] = [recipe, ["--save" if recipe == "pretrain" else "--output_dir", name, *argv], copy]
        ws.write("cases.json", json.dumps(listed))
        ws.write("driver.py", DRIVER.read_text())
        ws.muster("run", "-n", str(ranks), "driver.py", "cases.json", timeout=280)
        results = json.loads((ws.path / "results.json").read_text())
        return SimpleNamespace(**{name: SimpleNamespace(**result) for name, result in results.items()})

    def metrics(name, key="loss", file="metrics"):
        return [json.loads(line).get(key) for line in (ws.path / name / f"{file}.jsonl").read_text().splitlines()]

    return SimpleNamespace(
        run=run, metrics=metrics, weights=lambda name: (ws.path / name / "model.safetensors").read_bytes()
    )
