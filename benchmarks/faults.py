"""Faults staged under Muster, torchrun and deepspeed, and awkward jobs that Muster must leave alone.

    python benchmarks/faults.py [--only exception,sleep,healthy,gpus,cost] [--launchers muster,torchrun]

Each job has three ranks on gloo, and rank 1 is at fault. Every launcher is judged by the same rules:

- rank: the launcher's own closing words blame rank 1, and it alone
- cause: the last 30 lines of output say what happened
- exit: the code, which must not be 0
- seconds: from the fault to the launcher's exit. A job is cut off 15 s after its fault.
- left: processes of the job that are alive a second after the launcher's exit

A rank that only stalls might be healthy, so in the rows marked * Muster is given `--hang-timeout 5`. The others have no
such flag.

For the GPU faults, a stand-in for NVIDIA's driver shows the fault on GPU 1, and the rank fails with the text that CUDA
has for it. If the fault precedes the job, the job must fail with no rank blamed.

The exit code is 1 if a cell of Muster's is wrong.
"""

import argparse
import compileall
import concurrent.futures
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from fault_table import FAULTS, HEALTHY, TRAINING, Fault, Healthy
from gpu_fault_table import GPU_FAULTS, HEALTHY_GPUS

import muster

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support.gpus import ScriptedDriver, build_driver

BIN = Path(sys.executable).parent
RANKS = 3
SCREEN = 30
CUT_OFF = 15.0
SHORT_STEP = 0.05  # in seconds; what is done once in each step is measured against this
PATIENCE = 180.0  # for a job to reach its fault, or to finish

# Where each launcher's closing words name a rank.
BLAME = {
    "muster": r"muster: job failed .*?\branks? (\d[-, \d]*) (?:on|with it)\b",
    "torchrun": r"Root Cause.*\n(?:.*\n)*?\s+rank\s+: (\d+)",
    "deepspeed": r"--local_rank=(\d+)'\] exits with return code",
}


class Launch:
    """One job, under way. Its processes are known by a variable that they inherit."""

    def __init__(
        self, launcher: str, script: str, flags: Sequence[str] = (), driver: Sequence[dict[str, int]] | None = None
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        self.folder, self._mark = Path(self._temporary.name), uuid.uuid4().hex
        (self.folder / "job.py").write_text(script)
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        env |= {"OMP_NUM_THREADS": "1", "MUSTER_HOME": str(self.folder), "PYTHON_BENCHMARK_MARK": self._mark}
        if driver is not None:
            stand_in = ScriptedDriver(build_driver(self.folder), self.folder / "driver")
            stand_in.write("dev/kmsg")
            stand_in.write("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE")
            for settings in driver:
                stand_in.set(**settings)
            env |= stand_in.env
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        command = {
            "muster": ["muster", "torchrun", f"--nproc-per-node={RANKS}"],
            "torchrun": ["torchrun", f"--nproc-per-node={RANKS}", f"--master-port={port}"],
            "deepspeed": ["deepspeed", f"--num_gpus={RANKS}", f"--master_port={port}"],
        }[launcher]
        with (self.folder / "screen").open("ab") as screen:
            self.process = subprocess.Popen(
                [BIN / command[0], *command[1:], *flags, "job.py"],
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=screen,
                stderr=screen,
                start_new_session=True,
            )

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, *_: object) -> None:
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.05)
        self.process.wait()
        self._temporary.cleanup()

    def output(self) -> str:
        return (self.folder / "screen").read_text(errors="replace")

    def struck_at(self) -> float:
        deadline, struck = time.monotonic() + PATIENCE, self.folder / "struck"
        while not struck.exists() and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if not struck.exists():
            raise SystemExit(f"{self.process.args!r} never reached its fault:\n{self.output()}")
        return struck.stat().st_mtime

    def exit_code(self, patience: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(patience)
        return None

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("PYTHON_BENCHMARK_MARK") == self._mark and process.status() != "zombie":
                    found.append(process)
        return found


class Result(NamedTuple):
    rank: bool
    cause: bool
    code: int | None  # none if it was cut off
    seconds: float
    left: int

    @property
    def is_right(self) -> bool:
        return self.rank and self.cause and bool(self.code) and not self.left

    def cells(self) -> list[str]:
        ending = ["none", f"over {CUT_OFF:g}", "-"]
        if self.code is not None:
            ending = [str(self.code), f"{self.seconds:.1f}", str(self.left)]
        return [yes(self.rank), yes(self.cause), *ending]


def yes(right: bool) -> str:
    return "yes" if right else "NO"


def stage(fault: Fault, launcher: str) -> Result:
    flags = ["--hang-timeout=5"] if fault.stalls and launcher == "muster" else []
    with Launch(launcher, fault.script, flags, fault.driver) as launch:
        struck = time.time() if fault.precedes_the_job else launch.struck_at()
        code = launch.exit_code(CUT_OFF)
        seconds = time.time() - struck
        if code is not None and launch.processes():
            time.sleep(1)
        output = launch.output()
        screen = "\n".join(output.splitlines()[-SCREEN:])
        named = re.findall(BLAME[launcher], output)[-1:] == ([] if fault.precedes_the_job else ["1"])
        result = Result(named, bool(re.search(fault.cause, screen)), code, seconds, len(launch.processes()))
        if launcher == "muster" and not result.is_right:
            print(screen, file=sys.stderr)
        return result


def faults(chosen: list[Fault], launchers: list[str]) -> bool:
    print("| Fault | Launcher | Rank | Cause | Exit | Seconds | Left |\n|---|---|---|---|---|---|---|")
    right = dict.fromkeys(launchers, 0)
    for fault in chosen:
        results = {"muster": stage(fault, "muster")} if "muster" in launchers else {}
        with concurrent.futures.ThreadPoolExecutor(2 if fault.hangs or fault.stalls else 1) as pool:
            peers = {name: pool.submit(stage, fault, name) for name in launchers if name != "muster"}
        results |= {name: future.result() for name, future in peers.items()}
        for row, (launcher, result) in enumerate(results.items()):
            print(f"| {'' if row else fault.title} | {launcher} | {' | '.join(result.cells())} |", flush=True)
            right[launcher] += result.is_right
    print(f"\nEvery cell right, of {len(chosen)}: {', '.join(f'{name} {count}' for name, count in right.items())}\n")
    return right.get("muster", len(chosen)) == len(chosen)


def healthy(chosen: list[Healthy]) -> bool:
    print("| Healthy job, with `--hang-warn 1` | Left alone |\n|---|---|")

    def is_left_alone(job: Healthy) -> bool:
        with Launch("muster", job.script, ["--hang-warn=1", *job.flags], job.driver) as launch:
            alarm = "cannot match|warning:" if job.driver is None else "cannot match"  # A GPU's trouble may be told.
            alone = launch.exit_code(PATIENCE) == 0 and not re.search(alarm, launch.output())
            if not alone:
                print(launch.output(), file=sys.stderr)
        print(f"| {job.title} | {yes(alone)} |", flush=True)
        return alone

    with concurrent.futures.ThreadPoolExecutor(3) as pool:  # they mostly sleep
        right = sum(pool.map(is_left_alone, chosen))
    print(f"\nLeft alone: {right} of {len(chosen)}\n")
    return right == len(chosen)


def step_costs() -> dict[str, float]:
    """Return the CPU seconds that each kind of loop spends in Muster's code in one step, in its own thread."""
    script = Path(__file__).with_name("step_cost.py").read_text()
    with Launch("muster", script, ["--nproc-per-node=1"]) as launch:
        if launch.exit_code(PATIENCE) != 0:
            raise SystemExit(launch.output())
        return dict(json.loads((launch.folder / "costs.json").read_text()))


def cost(seconds: float = 10) -> bool:
    """Step times vary by more than watching costs. CPU time does not, and a step can lose no more than that."""

    def is_hook(task: Path) -> bool:  # the only thread that blocks every ordinary signal
        return bool(re.search(r"SigBlk:\s+[ef]{8}", (task / "status").read_text()))

    def spent(tasks: list[Path]) -> float:
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    with Launch("muster", TRAINING) as launch:
        launch.struck_at()
        time.sleep(2)
        ranks = {int(path.stem) for path in launch.folder.glob("*.rank")}
        tasks = {process.pid: list(Path(f"/proc/{process.pid}/task").iterdir()) for process in launch.processes()}
        hooks = [task for pid in ranks for task in tasks[pid] if is_hook(task)]
        others = [task for pid in tasks.keys() - ranks for task in tasks[pid]]
        if len(hooks) != RANKS:
            raise SystemExit(f"found {len(hooks)} hook threads in {RANKS} ranks")
        before = spent(hooks), spent(others)
        time.sleep(seconds)
        hook, rest = (spent(hooks) - before[0]) / seconds / RANKS, (spent(others) - before[1]) / seconds
    print("| Watching a DDP job | Share of a core |\n|---|---|")
    print(f"| the hook's thread, in each rank | {hook:.2%} |\n| all of Muster's own processes | {rest:.2%} |")
    print(f"| in all, for each rank | {hook + rest / RANKS:.2%} |")
    costs = step_costs()
    print(f"\n| Reading steps and losses | In each step | Of a step of {SHORT_STEP * 1000:g} ms |\n|---|---|---|")
    for name, spent_in_step in costs.items():
        print(f"| {name} | {spent_in_step * 1e6:.0f} µs | {spent_in_step / SHORT_STEP:.2%} |")
    total = hook + rest / RANKS + max(costs.values()) / SHORT_STEP
    print(f"| all watching, with the dearest of these | | {total:.2%} |")
    return total < 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["faults", "healthy", "gpus", "cost", *FAULTS, *HEALTHY, *GPU_FAULTS, *HEALTHY_GPUS]
    parser.add_argument("--only", default="faults,healthy,gpus,cost", help=f"of: {', '.join(names)}")
    parser.add_argument("--launchers", default=",".join(BLAME), help="of: %(default)s")
    args = parser.parse_args()
    only, launchers = set(args.only.split(",")), args.launchers.split(",")
    if unknown := only.difference(names) | set(launchers).difference(BLAME):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    compileall.compile_dir(Path(muster.__file__).parent, quiet=1)  # as pip does for the peers

    right = True
    for group, table in (("faults", FAULTS), ("gpus", GPU_FAULTS)):
        if chosen := [fault for name, fault in table.items() if only & {name, group}]:
            right &= faults(chosen, launchers)
    for group, jobs in (("healthy", HEALTHY), ("gpus", HEALTHY_GPUS)):
        if "muster" in launchers and (left := [job for name, job in jobs.items() if only & {name, group}]):
            right &= healthy(left)
    if "muster" in launchers and "cost" in only:
        right &= cost()
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
