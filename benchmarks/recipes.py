"""The sft, dpo and summarize recipes beside TRL's and transformers' trainers under torchrun.

    python benchmarks/recipes.py gsm8k_train.jsonl gsm8k_preferences.jsonl scitldr_train.csv

The first file has the columns question and answer, the second prompt, chosen and rejected, and the third WikiHow's.
TRL must be installed. Without --causal and --seq2seq, it trains small models with random weights and a tokenizer made
from those files, so that a CPU gets through all rounds in a quarter of an hour.

Useful tokens are those that are not padding, counted from the end of the first step. CPU seconds are those of the whole
process tree. Memory is its peak PSS while it trains. Each figure is the median of the rounds, which take turns.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
PEERS = Path(__file__).with_name("recipe_peers.py")


def make_small_models(folder, texts):
    """Write a Llama and a T5 of about 3M parameters, whose output layers have about the share that they have at 1B."""
    import tokenizers
    import transformers

    core = tokenizers.ByteLevelBPETokenizer()
    core.train(texts, vocab_size=4096, special_tokens=["<pad>", "</s>"], show_progress=False)
    core = tokenizers.Tokenizer.from_str(core.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")
    ids = {"vocab_size": 4096, "pad_token_id": 0, "eos_token_id": 1}
    llama = transformers.LlamaConfig(
        **ids, hidden_size=192, intermediate_size=768, num_hidden_layers=4, num_attention_heads=3, num_key_value_heads=1
    )
    t5 = transformers.T5Config(**ids, d_model=192, d_ff=768, num_layers=2, num_heads=3, decoder_start_token_id=0)
    for name, model in {
        "llama": transformers.LlamaForCausalLM(llama),
        "t5": transformers.T5ForConditionalGeneration(t5),
    }.items():
        model.save_pretrained(f"{folder}/{name}")
        tokenizer.save_pretrained(f"{folder}/{name}")


def commands(options):
    """Return the command line of each row of the table."""
    muster = [BIN / "muster", "run", "-n", options.ranks, "-m"]
    common = ["--max_steps", options.steps, "--output_dir", "out"]
    lora = [*common, "--model_name_or_path", options.causal, "--no-eval", "--lora_dim", 16, "--lora_module_name", "."]
    lora += ["--only_optimize_lora", "--per_device_train_batch_size"]
    sft = [*muster, "muster.recipes.sft", *lora, 1, "--data_path", options.prompts, "--columns", "question", "answer"]
    summarize = [*muster, "muster.recipes.summarize", *common, "--model_name", options.seq2seq, "--no-run_validation"]
    summarize += ["--data_path", options.summaries, "--batch-size", 4]

    def peer(kind, model, path, *more):
        torchrun = [BIN / "torchrun", "--standalone", "--nproc-per-node", options.ranks]
        return [*torchrun, PEERS, kind, model, path, "out", options.steps, *more]

    return {
        "sft": [*sft, "--data_split", "1,0,0", "--pack"],
        "SFTTrainer": peer("sft", options.causal, options.prompts, 1),
        "dpo": [
            *muster,
            "muster.recipes.dpo",
            *lora,
            1,
            "--data_path",
            options.preferences,
            "--data_split",
            "0,1,0",
            "--pack",
        ],
        "DPOTrainer": peer("dpo", options.causal, options.preferences, 2),
        "DPOTrainer, one pair": peer("dpo", options.causal, options.preferences, 1),
        "summarize": summarize,
        "summarize, DDP": [*summarize, "--sharding_strategy", "NO_SHARD"],
        "Seq2SeqTrainer": peer("seq2seq", options.seq2seq, options.summaries, 4),
        "Seq2SeqTrainer, grouped by length": peer("seq2seq", options.seq2seq, options.summaries, 4, "by_length"),
    }


def measure(argv, steps):
    """Run a job. Return the seconds to its first step, useful tokens per second and per CPU second, and bytes."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        env = os.environ | {"MUSTER_HOME": folder, "MUSTER_CACHE": folder, "HF_DATASETS_CACHE": folder}
        metrics, stamps, peak = Path(folder, "out/metrics.jsonl"), {}, 0
        began = time.monotonic()
        job = psutil.Popen(list(map(str, argv)), cwd=folder, env=env, stdout=log, stderr=subprocess.STDOUT)
        while job.poll() is None:
            done = metrics.read_text().count("\n") if metrics.exists() else 0
            # A job that has made its last step may be gone before it is measured, so it makes one to spare.
            if 0 < done < steps and done not in stamps:
                with contextlib.suppress(psutil.Error):
                    tree = [job, *job.children(recursive=True)]
                    stamps[done] = time.monotonic(), sum(sum(each.cpu_times()[:2]) for each in tree)
                    if done % 10 == 5:
                        peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.02)
        # The exit code is not used, because the peers' ranks sometimes abort in gloo's threads as they exit.
        if len(stamps) < 2 or metrics.read_text().count("\n") < steps:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, argv))}\n{log.read()[-3000:]}")
        first, last = min(stamps), max(stamps)
        tokens = sum(json.loads(line)["tokens"] for line in metrics.read_text().splitlines()[first:last])
        seconds, cpu_seconds = (after - before for before, after in zip(stamps[first], stamps[last], strict=True))
        return stamps[first][0] - began, tokens / seconds, tokens / cpu_seconds, peak


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("prompts", "preferences", "summaries"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--causal", metavar="MODEL")
    parser.add_argument("--seq2seq", metavar="MODEL")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=52, help="the first and the last are not measured")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="ROW")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not (options.causal and options.seq2seq):
            make_small_models(folder, [options.prompts, options.summaries])
        options.causal, options.seq2seq = options.causal or f"{folder}/llama", options.seq2seq or f"{folder}/t5"
        jobs = {name: argv for name, argv in commands(options).items() if name in (options.only or [name])}
        results = {name: [] for name in jobs}
        for _ in range(options.rounds):
            for name, argv in jobs.items():
                results[name].append(measure(argv, options.steps))
                print(name, *(f"{each:.1f}" for each in results[name][-1]), file=sys.stderr, flush=True)
    print("| Job | First step | Useful tokens/s | Per CPU second | Peak memory |\n|---|---|---|---|---|")
    for name, rounds in results.items():
        first, rate, per_cpu, peak = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {first:.1f} s | {rate:,.0f} | {per_cpu:,.0f} | {peak / 1e6:,.0f} MB |")


if __name__ == "__main__":
    main()
