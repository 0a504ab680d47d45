"""What a checkpoint costs training, and how much training gets done through faults.

    python benchmarks/checkpoints.py blocking [--peers FOLDER] [--megabytes 1000] [--rounds 7]
    python benchmarks/checkpoints.py kills [--megabytes 24] [--seconds 130]

`blocking` times the call that holds training up, for one rank's model and AdamW. The sides take turns in one process,
and background work is left to finish between them. FOLDER has DLRover, as from `pip install --target FOLDER dlrover`.

`kills` trains two DDP ranks for a fixed time, with a save each minute and a rank killed every 20 s. A step waits until
0.1 s have passed, as it would for a GPU.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

MUSTER = Path(sys.executable).with_name("muster")
STEP_SECONDS, KILL_SECONDS, SAVE_SECONDS = 0.1, 20, 60


def build(megabytes: int) -> tuple:
    """Return a model of 100 layers and its optimizer, whose state is three copies of the weights."""
    import torch

    width = round((megabytes * 1e6 / 12 / 100) ** 0.5)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(100)))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), width


def time_calls(megabytes: int, rounds: int, has_peers: bool) -> None:
    import torch
    import torch.distributed.checkpoint as dcp

    from muster import checkpoint

    torch.distributed.init_process_group("gloo")
    model, optimizer, width = build(megabytes)
    model(torch.ones(1, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    objects = {"model": model, "optimizer": optimizer}

    def state() -> dict:
        return {name: each.state_dict() for name, each in objects.items()}

    source, target = (torch.ones(megabytes * 10**6, dtype=torch.uint8) for _ in range(2))
    snapshots = checkpoint.Saver("snapshots", objects, snapshot_every=1)
    saves = checkpoint.Saver("saves", objects, snapshot_every=1, save_every=1, keep=1)
    # Each side returns what waits for its background work.
    sides: dict[str, Callable[[int], object]] = {
        "a bare copy of the same bytes": lambda _: target.copy_(source),
        "Muster, a snapshot": snapshots.step,
        "Muster, a save": lambda step: saves.step(step) or (lambda: saves.save(wait=True)),
        "`async_save`": lambda _: dcp.async_save(state(), checkpoint_id="async").result,
        "`torch.save`": lambda _: torch.save(state(), "state.pt"),
    }
    if has_peers:
        from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

        flash = DdpCheckpointer("dlrover")
        sides["DLRover, to memory"] = lambda step: flash.save_checkpoint(step, state(), storage_type=StorageType.MEMORY)
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for step in range(1, rounds + 2):
        for name, call in sides.items():
            began = time.perf_counter()
            finish = call(step)
            seconds[name].append(time.perf_counter() - began)
            if callable(finish):
                finish()
    if has_peers and len(flash.load_checkpoint()["model"]) != 200:
        sys.exit("DLRover did not store the state")
    Path("seconds.json").write_text(json.dumps(seconds))
    for each in (snapshots, saves):
        each.close()


def blocking(args: argparse.Namespace, folder: Path) -> None:
    inside = [__file__, "time-calls", args.megabytes or 1000, args.rounds, int(bool(args.peers))]
    env = os.environ | {"MUSTER_HOME": f"{folder}/home", "PYTHONPATH": args.peers or ""}
    subprocess.run([MUSTER, "run", "--shutdown-timeout=1", *map(str, inside)], cwd=folder, env=env, check=True)
    seconds = json.loads((folder / "seconds.json").read_text())
    bare = statistics.median(next(iter(seconds.values()))[1:])
    print("| Training waits for | Median, ms | Of a bare copy | The first time, ms |\n|---|---|---|---|")
    for name, (first, *later) in seconds.items():
        median = statistics.median(later)
        print(f"| {name} | {median * 1e3:.0f} | {median / bare:.2f} | {first * 1e3:.0f} |")


def train(megabytes: int, snapshot_every: int | None) -> None:
    import torch

    import muster
    from muster import checkpoint

    torch.distributed.init_process_group("gloo")
    model, optimizer, width = build(megabytes)
    model = torch.nn.parallel.DistributedDataParallel(model)
    state, every = {"model": model, "optimizer": optimizer}, round(SAVE_SECONDS / STEP_SECONDS)
    with checkpoint.Saver("out", state, save_every=every, snapshot_every=snapshot_every) as saver:
        step, take = saver.load(), saver._snapshots.take

        def note(what: str) -> None:
            if torch.distributed.get_rank() == 0:
                with open("journal", "a") as journal:
                    print(what, step, muster.attempt(), os.getpid(), file=journal)

        saver._snapshots.take = lambda *args: (take(*args), note("snapshot"))[0]
        note("start")
        while True:
            began = time.monotonic()
            model(torch.ones(1, width)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(max(began + STEP_SECONDS - time.monotonic(), 0))
            step += 1
            note("step")
            if saver.step(step):
                return


def through_kills(args: argparse.Namespace, folder: Path, snapshot_every: str, kills: bool) -> list[list]:
    """Return the journal of the given time, counted from the first step."""
    folder.mkdir()
    (path := folder / "journal").touch()

    def journal() -> list[list]:
        rows = (line.split() for line in path.read_text().splitlines(True) if line.endswith("\n"))
        return [[what, *map(int, numbers)] for what, *numbers in rows]

    command = [MUSTER, "run", "-n", "2", "--max-restarts=99", __file__, "train", args.megabytes or 24, snapshot_every]
    env = os.environ | {"MUSTER_HOME": f"{folder.parent}/home"}
    with open(folder / "screen", "w") as screen:
        job = subprocess.Popen(list(map(str, command)), cwd=folder, env=env, stderr=screen)
    while len(journal()) < 2:
        if job.poll() is not None:
            sys.exit((folder / "screen").read_text())
        time.sleep(0.01)
    began = time.monotonic()
    for at in range(KILL_SECONDS, args.seconds, KILL_SECONDS) if kills else ():
        time.sleep(began + at - time.monotonic())
        os.kill(journal()[-1][3], signal.SIGKILL)
    time.sleep(began + args.seconds - time.monotonic())
    found = journal()
    job.terminate()
    job.wait()
    return found


def kills(args: argparse.Namespace, folder: Path) -> None:
    sides = {"no fault and no snapshot": ("0", False), "kills, with snapshots": ("auto", True)}
    print("| | Steps done | Of the unbroken run | Usual interval | Most steps repeated | Snapshots lost |")
    print("|---|---|---|---|---|---|")
    unbroken = 0
    for index, (name, side) in enumerate(sides.items()):
        journal = through_kills(args, folder / str(index), *side)
        done = journal[-1][1]
        unbroken = unbroken or done
        repeated, gaps, late, last_snapshot, reached = [0], [], 0, 0, 0
        for what, step, *_ in journal:
            if what == "start":
                repeated.append(reached - step)
                late += step < last_snapshot
            elif what == "snapshot":
                gaps.append(step - last_snapshot)
            last_snapshot, reached = last_snapshot if what == "step" else step, step
        usual = f"{statistics.median(gaps):.0f}" if side[0] == "auto" else ""
        print(f"| {name} | {done} | {done / unbroken:.1%} | {usual} | {max(repeated)} | {late} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["blocking", "kills"])
    parser.add_argument("--peers", metavar="FOLDER")
    parser.add_argument("--megabytes", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=130)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (blocking if args.what == "blocking" else kills)(args, Path(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["time-calls"]:
        time_calls(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1")
    elif sys.argv[1:2] == ["train"]:
        train(int(sys.argv[2]), None if sys.argv[3] == "auto" else int(sys.argv[3]))
    else:
        main()
