"""Muster beside torchrun, deepspeed and accelerate, on one machine. Run it on an idle one.

    python benchmarks/launch.py [--runs 2] [--only nothing,memory]

Each launcher runs the same script, in turn, round after round. The table gives medians.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

import muster

BIN = Path(sys.executable).parent
PEERS = ("torchrun", "deepspeed", "accelerate")

ALL_REDUCE = """
import os, sys, time
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
"""
MODEL = """
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(ddp.parameters())
def step():
    optimizer.zero_grad()
    ddp(torch.ones(256, 256)).square().mean().backward()
    optimizer.step()
step()
"""
STAMP = """
dist.barrier()
if dist.get_rank() == 0:
    print("STAMP", time.time(), flush=True)
"""
END = "\ndist.destroy_process_group()\n"
END_DDP = "\ndel ddp" + END
HOLD = """
while not os.path.exists("measured"):
    time.sleep(0.1)
"""
RAISE = """
dist.barrier()
if dist.get_rank() == 1:
    print("STAMP", time.time(), flush=True)
    raise ValueError("staged")
dist.barrier()
"""
STEPS = """
for _ in range(20):
    step()
if dist.get_rank() == 0:
    print("STAMP", time.time(), flush=True)
began = time.perf_counter()
for number in range(400):
    step()
    if dist.get_rank() == 0:
        print("step", number)
if dist.get_rank() == 0:
    print("STEP", (time.perf_counter() - began) / 400, flush=True)
"""


class Launch:
    """One job, under way."""

    def __init__(self, launcher: str, ranks: int, script: str, folder: Path) -> None:
        (folder / "job.py").write_text(script)
        (folder / "measured").unlink(missing_ok=True)
        self.folder = folder
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        # deepspeed alone leaves this unset, and would be slower for it.
        env |= {"OMP_NUM_THREADS": "1", "MUSTER_HOME": str(folder)}
        command = {
            "muster": ["muster", "torchrun", f"--nproc-per-node={ranks}"],
            "torchrun": ["torchrun", f"--nproc-per-node={ranks}"],
            "deepspeed": ["deepspeed", f"--num_gpus={ranks}"],
            "accelerate": ["accelerate", "launch", "--multi_gpu", f"--num_processes={ranks}"],
        }[launcher]
        self.began = time.time()
        self.process = subprocess.Popen(
            [BIN / command[0], *command[1:], "job.py"],
            cwd=folder,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )

    def read(self, word: str) -> float:
        """The number that a rank prints after `word`."""
        assert self.process.stdout
        for line in self.process.stdout:
            if word in line:
                return float(line.partition(word)[2].split()[0])
        raise SystemExit(f"{self.process.args!r} ended without printing {word}")

    def finish(self, *, fails: bool = False) -> float:
        (self.folder / "measured").touch()
        self.process.communicate(timeout=300)
        if bool(self.process.returncode) != fails:
            raise SystemExit(f"{self.process.args!r} exited with {self.process.returncode}")
        return time.time()

    def tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [process for process in (root, *root.children(recursive=True)) if process.status() != "zombie"]


def to_exit(launch: Launch) -> list[float]:
    return [launch.finish() - launch.began]


def to_stamp(launch: Launch) -> list[float]:
    seconds = launch.read("STAMP") - launch.began
    launch.finish()
    return [seconds]


def memory(launch: Launch) -> list[float]:
    launch.read("STAMP")
    total = sum(process.memory_full_info().pss for process in launch.tree())
    launch.finish()
    return [total / 1e6]


def from_exception(launch: Launch) -> list[float]:
    raised = launch.read("STAMP")
    return [launch.finish(fails=True) - raised]


def steps(launch: Launch) -> list[float]:
    """The time of a step, and the share of one core that everything but the ranks takes meanwhile."""

    def cpu_seconds(process: psutil.Process) -> float:
        tasks = Path(f"/proc/{process.pid}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    launch.read("STAMP")
    tree = launch.tree()
    threads = {
        process: [path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")] for process in tree
    }
    own = [process for process in tree if not any("gloo" in name for name in threads[process])]
    began, before = time.time(), sum(map(cpu_seconds, own))
    step = launch.read("STEP")
    share = (sum(map(cpu_seconds, own)) - before) / (time.time() - began)
    launch.finish()
    return [step * 1000, share * 100]


class Work(NamedTuple):
    rows: list[tuple[str, str]]  # a title and a format for each figure that `measure` gives
    ranks: int
    script: str
    measure: Callable[[Launch], list[float]]


WORKS = {
    "nothing": Work([("4 ranks that do nothing", "{:.2f} s")], 4, "", to_exit),
    "all_reduce": Work([("8 ranks, to the first all_reduce", "{:.1f} s")], 8, ALL_REDUCE + STAMP + END, to_stamp),
    "ddp": Work(
        [("8 ranks, to the first DDP and AdamW step", "{:.1f} s")], 8, ALL_REDUCE + MODEL + STAMP + END_DDP, to_stamp
    ),
    "trainer": Work(
        [("8 ranks, to the first all_reduce, importing `transformers.Trainer`", "{:.1f} s")],
        8,
        "from transformers import Trainer" + ALL_REDUCE + STAMP + END,
        to_stamp,
    ),
    "memory": Work(
        [("memory (PSS) of 8 ranks at the first all_reduce, with the launcher", "{:,.0f} MB")],
        8,
        ALL_REDUCE + STAMP + HOLD + END,
        memory,
    ),
    "exception": Work(
        [("4 ranks, from an exception to the launcher's exit", "{:.2f} s")], 4, ALL_REDUCE + RAISE, from_exception
    ),
    "step": Work(
        [("2 ranks, one training step", "{:.1f} ms"), ("the launcher's share of a core meanwhile", "{:.2f}%")],
        2,
        ALL_REDUCE + MODEL + STEPS + HOLD + END_DDP,
        steps,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--only", default=",".join(WORKS), help="of: %(default)s")
    parser.add_argument("--peers", default=",".join(PEERS), help="of: %(default)s")
    args = parser.parse_args()
    launchers = ["muster", *filter(None, args.peers.split(","))]
    compileall.compile_dir(Path(muster.__file__).parent, quiet=1)  # as pip does for the peers

    print(f"| Work | {' | '.join(launchers)} | Best peer / Muster |\n|{'---|' * (len(launchers) + 2)}")
    with tempfile.TemporaryDirectory() as folder:
        for work in (WORKS[name] for name in args.only.split(",")):
            rounds = [
                [work.measure(Launch(launcher, work.ranks, work.script, Path(folder))) for launcher in launchers]
                for _ in range(args.runs)
            ]
            for row, (title, form) in enumerate(work.rows):
                medians = [statistics.median(one[column][row] for one in rounds) for column in range(len(launchers))]
                ratio = f"{min(medians[1:]) / medians[0]:.2f}" if medians[1:] else ""
                print(f"| {title} | {' | '.join(map(form.format, medians))} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
