"""The memory that each rank of `sft --zero_stage 3` takes to load and to export a model of 1B parameters. Linux only.

    muster run -n 4 benchmarks/recipe_memory.py FOLDER

It writes a Llama of random weights into FOLDER, and the export beside it, which takes 7 GB. Each figure is the highest
peak of any rank's resident memory, mapped files included, above what the rank had once its libraries were imported.
The export's figure includes the rank's shard of the weights.
"""

import json
import re
import sys
import time
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

from muster.recipes import sft, tuning
from muster.training.distributed import run


def write_model(folder):
    """Write a model of TinyLlama's shape in bf16, a tensor to a file, so that this never holds all of it either."""
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**shape)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    for name, weight in weights.items():
        rows = torch.randn(weight.shape[-1], dtype=torch.bfloat16).expand(weight.shape).contiguous()
        safetensors.torch.save_file({name: rows}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("abcd")}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="a").save_pretrained(folder)


def resident(field):
    """Return this process's current or peak resident bytes."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main(world):
    """Print the table."""
    folder = Path(sys.argv[1])
    world.join()
    if world.rank == 0 and not (folder / "model").exists():
        write_model(folder / "model")
    world.sum(0)
    sys.argv[1:] = [f"--model_name_or_path={folder}/model", f"--output_dir={folder}/out", "--zero_stage=3"]
    args = sft.parse(world)
    tokenizer = tuning.load_tokenizer(args)
    before = resident("VmRSS")

    def measure(name, work):
        Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
        began, result = time.monotonic(), work()
        peak = max(world.gather(resident("VmHWM") - before))
        rows.append((name, time.monotonic() - began, peak))
        return result

    def load():
        model = tuning.build_model(args, tokenizer, tuning.load_pretrained(args, tokenizer, sft.AutoModelForCausalLM))
        return model, tuning.build_backend(args, model, world)

    rows = []
    model, backend = measure("loading", load)
    measure("exporting", lambda: tuning.save_result(args, model, backend, tokenizer, world))
    whole = 4 * sum(parameter.numel() for parameter in model.module.parameters())
    world.say(f"| Stage | Time | Peak of a rank | Of the model's {whole / 1e9:.1f} GB in fp32 |\n|---|---|---|---|")
    for name, seconds, peak in rows:
        world.say(f"| {name} | {seconds:.0f} s | {peak / 1e6:,.0f} MB | {peak / whole:.0%} |")


if __name__ == "__main__":
    run(main)
