"""The memory that prompt data adds to a host's ranks: Muster at several sizes, beside DeepSpeed-Chat. Linux only.

    python benchmarks/data_memory.py SAMPLE.jsonl [--rows 4000 50000 500000] [--deepspeed-chat CHECKOUT]

SAMPLE has the fields prompt, chosen and rejected; its rows are repeated, each with its number. CHECKOUT is the folder
applications/DeepSpeed-Chat of DeepSpeedExamples, which runs at the first size only. Both sides are called as step 1
calls them, with all rows in that step and an empty cache. Then the ranks read one epoch between them.

A figure is the PSS of all ranks and their children, less what the ranks held after their imports. "Held" is memory
that the kernel cannot take back. "With files" adds the pages of mapped files, which it can: they are the page cache.
"""

import argparse
import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

RANKS = 4

RANK = """
import importlib, os, sys
import torch, transformers
module, name, length, folder = sys.argv[1:]
answer = os.fdopen(os.dup(1), "w", 1)
os.dup2(2, 1)

def pause():
    print(file=answer)
    input()

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
create = importlib.import_module(module).create_prompt_dataset
pause()
train, valid = create(rank, ["local/jsonfile"], "10,0,0", f"{folder}/out", 1, 1234, tokenizer, int(length))
for index in range(rank, len(train), ranks):
    train[index]
pause()
os._exit(0)
"""


class Memory(NamedTuple):
    """Proportional set sizes, in MB."""

    held: float
    with_files: float


class Row(NamedTuple):
    """One row of the table."""

    title: str
    rows: int
    peak: Memory
    after: Memory

    def __str__(self) -> str:
        figures = " | ".join(f"{held:,.0f} ({total:,.0f})" for held, total in (self.peak, self.after))
        return f"| {self.title} | {self.rows:,} | {figures} |"


def memory(pids: list[int]) -> Memory:
    """Return the memory of some processes, summed."""
    held = total = 0.0
    for pid in pids:
        with contextlib.suppress(OSError):  # it has just ended
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
            sizes = {name: int(size) * 1024 / 1e6 for name, size, _ in map(str.split, lines)}
            held += sizes.get("Pss:", 0) - sizes.get("Pss_File:", 0)
            total += sizes.get("Pss:", 0)
    return Memory(held, total)


def tree(pids: list[int]) -> list[int]:
    """Return processes and their descendants.

    A child that has not called `exec` yet is left out, since it would show its parent's memory again.
    """
    children = []
    for pid in pids:
        with contextlib.suppress(OSError):
            own = Path(f"/proc/{pid}/cmdline").read_bytes()
            listed = [int(n) for file in Path(f"/proc/{pid}/task").glob("*/children") for n in file.read_text().split()]
            children += [child for child in listed if Path(f"/proc/{child}/cmdline").read_bytes() != own]
    return pids + (tree(children) if children else [])


def watch(ranks: list[subprocess.Popen[bytes]], log: Path) -> tuple[Memory, Memory]:
    """Wait until every rank pauses, and return the peak memory until then and the memory at that moment."""
    waiting, pids, seen = [rank.stdout for rank in ranks], [rank.pid for rank in ranks], []
    while waiting:
        for stream in select.select(waiting, [], [], 0.05)[0]:
            if not stream.readline():
                raise SystemExit(f"a rank failed:\n{log.read_text()[-3000:]}")
            waiting.remove(stream)
        seen.append(memory(tree(pids)))
    return Memory(max(each.held for each in seen), max(each.with_files for each in seen)), seen[-1]


def measure(sample: Path, rows: int, tokenizer: str, length: int, checkout: Path | None = None) -> Row:
    """Run the ranks on `rows` rows, with Muster or with a DeepSpeed-Chat `checkout`, and return the added memory."""
    originals = [json.loads(line) for line in sample.read_text("utf-8").splitlines()]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "data").mkdir()
        for split, count in (("train", rows), ("eval", 10)):
            with (folder / "data" / f"{split}.json").open("w") as file:
                for number in range(count):
                    row = originals[number % len(originals)]
                    print(json.dumps(row | {"prompt": f"{number}. {row['prompt']}"}), file=file)
        if checkout:  # it reads the folder `data` beside its package
            shutil.copytree(checkout / "dschat", folder / "dschat")
        module = "dschat.utils.data.data_utils" if checkout else "muster.data"
        env = os.environ | {"MUSTER_CACHE": f"{name}/cache", "HF_DATASETS_CACHE": f"{name}/sets"}
        env |= {"WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        argv = [sys.executable, "-c", RANK, module, tokenizer, str(length), name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        log = stack.enter_context((folder / "log").open("w"))
        ranks = []
        for number in range(RANKS):
            rank = subprocess.Popen(argv, cwd=name, env=env | {"RANK": str(number)}, stderr=log, **pipes)
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        _, before = watch(ranks, folder / "log")
        for rank in ranks:
            rank.stdin.write(b"\n")
        peak, after = [
            Memory(held - before.held, total - before.with_files) for held, total in watch(ranks, folder / "log")
        ]
    return Row("DeepSpeed-Chat" if checkout else "Muster", rows, peak, after)


def main(argv: list[str] | None = None) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[4_000, 50_000, 500_000])
    parser.add_argument("--deepspeed-chat", type=Path, metavar="CHECKOUT")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--max-seq-len", type=int, default=512)
    args = parser.parse_args(argv)
    tokenizer = os.path.abspath(args.tokenizer) if os.path.exists(args.tokenizer) else args.tokenizer
    print(
        f"| Added MB on {RANKS} ranks, held (with files) | Rows | Peak | After reading every row |\n|---|---|---|---|"
    )
    for rows in args.rows:
        print(measure(args.sample, rows, tokenizer, args.max_seq_len), flush=True)
    if args.deepspeed_chat:
        print(measure(args.sample, args.rows[0], tokenizer, args.max_seq_len, args.deepspeed_chat), flush=True)


if __name__ == "__main__":
    main()
