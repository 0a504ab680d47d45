"""The sft and summarize recipes beside TRL's SFTTrainer and transformers' Seq2SeqTrainer under torchrun, on CPU.

    python benchmarks/recipes.py gsm8k_train.jsonl scitldr_train.csv

The first file has the columns question and answer, and the second WikiHow's. TRL must be installed. Useful tokens are
those that are not padding, counted from the end of the first step. Memory is the peak PSS of the whole process tree
while it trains. Both sides start with the model downloaded and nothing tokenized.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
PEERS = Path(__file__).with_name("recipe_peers.py")
CAUSAL, SEQ2SEQ = "distilbert/distilgpt2", "google-t5/t5-small"


def commands(prompts, pairs, steps):
    """Return the command line of each row of the table."""
    muster, torchrun = [BIN / "muster", "run", "-n", 2, "-m"], [BIN / "torchrun", "--standalone", "--nproc-per-node", 2]
    common = ["--max_steps", steps, "--output_dir", "out"]
    sft = [*muster, "muster.recipes.sft", *common, "--model_name_or_path", CAUSAL, "--data_path", prompts]
    sft += ["--columns", "question", "answer", "--data_split", "1,0,0", "--no-eval", "--lora_dim", 16]
    sft += ["--lora_module_name", "transformer.h.", "--only_optimize_lora", "--per_device_train_batch_size"]
    summarize = [*muster, "muster.recipes.summarize", *common, "--model_name", SEQ2SEQ, "--data_path", pairs]
    summarize += ["--no-run_validation", "--batch-size", 4]
    return {
        "sft": [*sft, 4],
        "SFTTrainer": [*torchrun, PEERS, "sft", CAUSAL, prompts, "out", steps, 4],
        "sft --pack": [*sft, 2, "--pack"],
        "SFTTrainer, padded to 512": [*torchrun, PEERS, "padded", CAUSAL, prompts, "out", steps, 2],
        "summarize": summarize,
        "summarize, NO_SHARD": [*summarize, "--sharding_strategy", "NO_SHARD"],
        "Seq2SeqTrainer": [*torchrun, PEERS, "seq2seq", SEQ2SEQ, pairs, "out", steps, 4],
    }


def measure(argv, steps):
    """Run a job, and return the seconds to its first step, its useful tokens per second, and its peak bytes."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        env = os.environ | {"MUSTER_HOME": folder, "MUSTER_CACHE": folder, "HF_DATASETS_CACHE": folder}
        metrics, stamps, peak, sampled = Path(folder, "out/metrics.jsonl"), [], 0, 0.0
        began = time.monotonic()
        job = psutil.Popen(list(map(str, argv)), cwd=folder, env=env, stdout=log, stderr=subprocess.STDOUT)
        while job.poll() is None:
            lines = metrics.read_text().count("\n") if metrics.exists() else 0
            stamps += [time.monotonic() for _ in range(lines - len(stamps))]
            if lines < steps and time.monotonic() > sampled + 0.5:
                sampled = time.monotonic()
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_full_info().pss for each in [job, *job.children(recursive=True)]))
            time.sleep(0.02)
        if len(stamps) < steps:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, argv))}\n{log.read()[-3000:]}")
        tokens = sum(json.loads(line)["tokens"] for line in metrics.read_text().splitlines()[1:])
        return stamps[0] - began, tokens / (stamps[-1] - stamps[0]), peak


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=os.path.abspath)
    parser.add_argument("pairs", type=os.path.abspath)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--only", nargs="+", metavar="ROW")
    options = parser.parse_args()
    print("| Job | First step | Useful tokens/s | Peak memory |\n|---|---|---|---|")
    for name, argv in commands(options.prompts, options.pairs, options.steps).items():
        if name in (options.only or [name]):
            first, rate, peak = measure(argv, options.steps)
            print(f"| {name} | {first:.1f} s | {rate:,.0f} | {peak / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
