"""One rank of a `Trainer` script, to its first step: plain Python beside `muster run --keep-warm`.

    python benchmarks/keep_warm.py [--runs 5]

Run it on an idle machine. Before each launch the script is edited, and it gets another argument. Muster's first launch,
which imports the libraries, is given apart. With one rank, no gain comes from ranks that would queue for cores.
"""

import argparse
import compileall
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import muster

MUSTER = str(Path(sys.executable).with_name("muster"))
SCRIPT = """
import sys, time
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

class Stamp(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        print("STAMP", time.time(), flush=True)

torch.manual_seed({seed})
config = GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=256, n_positions=32, bos_token_id=0, eos_token_id=0)
rows = [dict(input_ids=torch.arange(32), labels=torch.arange(32))] * 16
arguments = TrainingArguments(
    "out", max_steps=1, learning_rate=float(sys.argv[1]), use_cpu=True, report_to=[], save_strategy="no"
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Stamp()])
print("LOSS", trainer.train().training_loss)
"""


def first_step(command: list[str], folder: str, number: int) -> tuple[float, str]:
    """Return the seconds from the start of the command to the end of its first step, and the loss."""
    Path(folder, "train.py").write_text(SCRIPT.format(seed=number))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    argv = [*command, "train.py", f"{number + 1}e-4"]
    began = time.time()
    result = subprocess.run(argv, cwd=folder, env=env | {"MUSTER_HOME": folder}, capture_output=True, text=True)
    found = re.search(r"STAMP (\S+).*LOSS (\S+)", result.stdout, re.DOTALL)
    if result.returncode or not found:
        raise SystemExit(f"{argv} failed:\n{result.stderr}")
    return float(found[1]) - began, found[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    compileall.compile_dir(Path(muster.__file__).parent, quiet=1)  # as pip does for the libraries
    commands = [sys.executable], [MUSTER, "run", "-n", "1", "--keep-warm", "10m"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            rounds = [[first_step(command, folder, number) for command in commands] for number in range(runs + 1)]
        finally:
            subprocess.run([MUSTER, "clean"], env=os.environ | {"MUSTER_HOME": folder}, capture_output=True)
    plain, kept = (statistics.median(each[side][0] for each in rounds[1:]) for side in range(2))
    same_losses = all(ours[1] == theirs[1] for theirs, ours in rounds)
    print("| Launch | Seconds to the first step |\n|---|---|")
    print(f"| plain `python` | {plain:.2f} |\n| Muster's first | {rounds[0][1][0]:.2f} |")
    print(f"| Muster's later ones | {kept:.2f} |\n\n{plain / kept:.1f} times sooner; same losses: {same_losses}")
    return 0 if same_losses else 1


if __name__ == "__main__":
    sys.exit(main())
