"""What a restart costs under Muster and under `torchrun --max-restarts`. Run it on an idle machine.

    python benchmarks/restarts.py [--only restart,steps] [--launchers muster,torchrun] [--kills 5] [--periods 3]

Four ranks train with DDP and AdamW, and save a checkpoint each second. Rank 1 is killed from outside, with SIGKILL.

- restart: from the kill until rank 0 has finished the next attempt's first optimizer step, checkpoint loaded
- steps: those gained in periods of 20 s with a kill in the middle, against periods without. The two alternate in one
  job, since a machine's speed drifts by as much as the kills cost.
"""

import argparse
import compileall
import os
import signal
import statistics
import time
from pathlib import Path

from faults import PATIENCE, Launch

import muster

RANKS = 4
PERIOD = 20.0
LAUNCHERS = ("muster", "torchrun")

# torchrun keeps one store for all attempts, and gloo may then dial the last attempt's ports. Hence the prefix.
SCRIPT = """
import os, time
import torch
import torch.distributed as dist

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(ddp.parameters())
step = 0
if os.path.exists("checkpoint"):
    step, weights, state = torch.load("checkpoint")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
if rank == 1:
    with open(f"victim{attempt}", "w") as file:
        file.write(str(os.getpid()))
log, saved = open(f"steps{attempt}", "a", buffering=1), time.time()
while True:
    optimizer.zero_grad()
    ddp(torch.ones(256, 256)).square().mean().backward()
    optimizer.step()
    step += 1
    if rank == 0:
        print(step, time.time(), file=log)
        if time.time() - saved >= 1:
            saved = time.time()
            torch.save((step, model.state_dict(), optimizer.state_dict()), "partial")
            os.replace("partial", "checkpoint")
"""


class Training(Launch):
    def __init__(self, launcher: str) -> None:
        super().__init__(launcher, SCRIPT, ["--max-restarts=1000", f"--nproc-per-node={RANKS}"])
        self._attempt = 0

    def steps(self) -> list[tuple[int, float]]:
        """Those of this attempt, each with when it ended. Waits for the first."""
        log, deadline = self.folder / f"steps{self._attempt}", time.monotonic() + PATIENCE
        while not (log.exists() and (lines := log.read_text().split("\n")[:-1])):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{self.process.args!r} made no step:\n{self.output()}")
            time.sleep(0.05)
        return [(int(step), float(at)) for step, at in map(str.split, lines)]

    def kill(self) -> float:
        """Gives the seconds until the next step."""
        victim, killed_at = int((self.folder / f"victim{self._attempt}").read_text()), time.time()
        os.kill(victim, signal.SIGKILL)
        self._attempt += 1
        return self.steps()[0][1] - killed_at


def sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.time(), 0))


def restart_times(launcher: str, kills: int) -> list[float]:
    with Training(launcher) as training:
        times = []
        for _ in range(kills):
            sleep_until(training.steps()[0][1] + 1.5)
            times.append(training.kill())
        return times


def steps_gained(launcher: str, periods: int) -> tuple[int, int]:
    """In so many periods without a kill, and in as many with one."""
    with Training(launcher) as training:
        began, gained, reached = training.steps()[0][1], [0, 0], 1
        for period in range(2 * periods):
            if period % 2:
                sleep_until(began + (period + 0.5) * PERIOD)
                training.kill()
            sleep_until(end := began + (period + 1) * PERIOD)
            steps = training.steps()
            step = max((step for step, at in steps if at <= end), default=steps[0][0] - 1)
            gained[period % 2] += step - reached
            reached = step
        return gained[0], gained[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="restart,steps", help="of: %(default)s")
    parser.add_argument("--launchers", default=",".join(LAUNCHERS), help="of: %(default)s")
    parser.add_argument("--kills", type=int, default=5, help="for the time of a restart")
    parser.add_argument("--periods", type=int, default=3, help=f"of {PERIOD:g} s and of each kind, for the steps")
    args = parser.parse_args()
    only, launchers = args.only.split(","), args.launchers.split(",")
    if unknown := set(only) - {"restart", "steps"} | set(launchers).difference(LAUNCHERS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    compileall.compile_dir(Path(muster.__file__).parent, quiet=1)  # as pip does for torchrun

    if "restart" in only:
        print("| Launcher | From a kill to the next step: median | Least | Most |\n|---|---|---|---|")
        for launcher in launchers:
            times = restart_times(launcher, args.kills)
            cells = (f"{figure(times):.2f} s" for figure in (statistics.median, min, max))
            print(f"| {launcher} | {' | '.join(cells)} |", flush=True)
        print()
    if "steps" in only:
        print("| Launcher | Steps gained, unbroken | With kills | Share |\n|---|---|---|---|")
        for launcher in launchers:
            unbroken, broken = steps_gained(launcher, args.periods)
            print(f"| {launcher} | {unbroken} | {broken} | {broken / unbroken:.1%} |", flush=True)


if __name__ == "__main__":
    main()
