"""Faults staged under Muster, torchrun and deepspeed, and awkward jobs that Muster must leave alone.

    python benchmarks/faults.py [--only exception,sleep,healthy,cost] [--launchers muster,torchrun]

Each job has three ranks on gloo, and rank 1 is at fault. Every launcher is judged by the same rules:

- rank: the launcher's own closing words blame rank 1, and it alone
- cause: the last 30 lines of output say what happened
- exit: the code, which must not be 0
- seconds: from the fault to the launcher's exit. A job is cut off 15 s after its fault.
- left: processes of the job that are alive a second after the launcher's exit

A rank that only stalls might be healthy, so in the rows marked * Muster is given `--hang-timeout 5`. The others have no
such flag. The exit code is 1 if a cell of Muster's is wrong.
"""

import argparse
import compileall
import concurrent.futures
import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

import muster

BIN = Path(sys.executable).parent
RANKS = 3
SCREEN = 30
CUT_OFF = 15.0
PATIENCE = 180.0  # for a job to reach its fault, or to finish

# Where each launcher's closing words name a rank.
BLAME = {
    "muster": r"muster: job failed .*?\branks? (\d[-, \d]*) on ",
    "torchrun": r"Root Cause.*\n(?:.*\n)*?\s+rank\s+: (\d+)",
    "deepspeed": r"--local_rank=(\d+)'\] exits with return code",
}

PRELUDE = """
import ctypes, datetime, os, signal, subprocess, sys, threading, time
import torch
import torch.distributed as dist
rank = int(os.environ["RANK"])
x = torch.ones(4)
def strike():
    if rank == 1:
        open("struck", "w").close()
    return rank == 1
def read_shard():
    time.sleep(1000)
def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
"""
JOIN = """
dist.init_process_group("gloo")
dist.barrier()
"""
END = """
dist.all_reduce(x)
dist.destroy_process_group()
"""
DDP = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
"""


class Fault(NamedTuple):
    title: str
    script: str
    cause: str  # a pattern
    stalls: bool = False  # nothing proves that it cannot go on
    hangs: bool = False  # the peers are expected to sit idle, and so may run side by side


def job(body: str, before: str = "") -> str:
    return PRELUDE + textwrap.dedent(before) + JOIN + textwrap.dedent(body) + END


def on_rank_1(*lines: str, setup: str = "") -> str:
    return job(setup + "\nif strike():\n" + "".join(f"    {line}\n" for line in lines))


LOADER = """
class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return {}["label"]
"""
CHATTER = """
if strike():
    time.sleep(0.1)
    raise ValueError("bad batch")
while True:
    print("step", flush=True)
    time.sleep(0.0005)
"""
DETACH = "subprocess.Popen(['sleep', '1000'], start_new_session=True)"
FAULTS = {
    "exception": Fault("an exception", on_rank_1("raise ValueError('bad batch')"), "ValueError: bad batch"),
    "before-init": Fault(
        "an exception before init_process_group",
        job("", before="if strike():\n    open('no-config.json')"),
        "FileNotFoundError",
    ),
    "buried": Fault("an exception while the others print", job(CHATTER), "ValueError: bad batch"),
    "import": Fault("a module that one rank lacks", on_rank_1("__import__('flash_' + 'atn')"), "No module named"),
    "worker": Fault(
        "an exception in a DataLoader worker",
        on_rank_1("list(torch.utils.data.DataLoader(Broken(), num_workers=1))", setup=LOADER),
        "KeyError: 'label'",
    ),
    "memory": Fault("an allocation that fails", on_rank_1("torch.empty(1 << 50)"), "allocate memory|out of memory"),
    "disk": Fault("a full disk", on_rank_1("os.write(os.open('/dev/full', os.O_WRONLY), b'x')"), "No space left"),
    "exit": Fault("an exit with code 3", on_rank_1("os._exit(3)"), r"code\W+3\b"),
    "segfault": Fault("a segmentation fault", on_rank_1("ctypes.string_at(0)"), "SIGSEGV|Segmentation|= -11"),
    "abort": Fault("an abort in native code", on_rank_1("os.abort()"), "SIGABRT|Aborted|= -6"),
    "kill": Fault("SIGKILL from outside", on_rank_1("os.kill(os.getpid(), 9)"), "SIGKILL|= -9"),
    "orphan": Fault(
        "an exception that leaves a detached child", on_rank_1(DETACH, "raise ValueError('bad batch')"), "bad batch"
    ),
    "early-exit": Fault("an exit with code 0, too early", on_rank_1("os._exit(0)"), "exited with code 0"),
    "size": Fault("all_reduce of another size", on_rank_1("x = torch.ones(400)"), r"size|op\.preamble\.length"),
    "timeout": Fault(
        "a stall until torch's timeout",
        on_rank_1("read_shard()", setup="dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))"),
        "read_shard",
    ),
    "kind": Fault("broadcast against all_reduce", on_rank_1("dist.broadcast(x, 0)"), "broadcast", hangs=True),
    "order": Fault(
        "two groups' collectives in another order",
        on_rank_1("dist.all_reduce(x, group=other)", setup="other = dist.new_group()"),
        "different order",
        hangs=True,
    ),
    "uneven": Fault(
        "DDP with a batch fewer",
        job(DDP + "for _ in range(3 if rank == 1 else 4):\n    model(x).backward()\nstrike()\ndist.barrier()"),
        "barrier",
        hangs=True,
    ),
    "sleep": Fault("a rank asleep *", on_rank_1("read_shard()"), "read_shard", stalls=True),
    "gil": Fault("native code that holds the GIL *", on_rank_1("ctypes.PyDLL(None).pause()"), "GIL", stalls=True),
    "stopped": Fault("SIGSTOP *", on_rank_1("os.kill(os.getpid(), signal.SIGSTOP)"), "is stopped", stalls=True),
    "init": Fault(
        "a rank that never reaches init_process_group *",
        job("", before="if strike():\n    read_shard()"),
        "read_shard",
        stalls=True,
    ),
}

# Each stands still for longer than Muster takes to prove a deadlock.
HEALTHY = {
    "evaluate": ("rank 0 evaluates while the others wait", job("if rank == 0:\n    spin(5)")),
    "save": ("rank 0 waits for a slow disk", job("if rank == 0:\n    time.sleep(5)")),
    "native": (
        "a native sleep with the GIL, which must not be cut short",
        job("if rank == 0:\n    assert ctypes.PyDLL(None).sleep(5) == 0"),
    ),
    "finish": (
        "a rank finishes early, and the others go on in a subgroup",
        PRELUDE
        + JOIN
        + "pair = dist.new_group([1, 2])\ndist.barrier()\n"
        + "if rank:\n    time.sleep(5 * (rank == 1))\n    dist.all_reduce(x, group=pair)\n"
        + "dist.destroy_process_group()",
    ),
    "async": (
        "an asynchronous collective that the others enter much later",
        job(
            """
            other = dist.new_group()
            if rank == 0:
                work = dist.all_reduce(torch.ones(1), group=other, async_op=True)
                time.sleep(5)
            dist.barrier()
            (work if rank == 0 else dist.all_reduce(torch.ones(1), group=other, async_op=True)).wait()
            """
        ),
    ),
    "thread": (
        "a background thread makes the missing call",
        job(
            """
            other = dist.new_group()
            late = threading.Timer(5 * (rank == 0), dist.all_reduce, [torch.ones(1)], {"group": other})
            late.start() if rank == 0 else late.run()
            dist.barrier()
            if rank == 0:
                late.join()
            """
        ),
    ),
    "pipeline": (
        "a pipeline of sends, with a slow first stage",
        job(
            """
            dist.recv(x, rank - 1) if rank else time.sleep(5)
            if rank < 2:
                dist.send(x, rank + 1)
            """
        ),
    ),
    "again": (
        "the process group is destroyed and formed again",
        job(
            """
            dist.destroy_process_group()
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
            time.sleep(5 * (rank == 0))
            """
        ),
    ),
    "renumbered": (
        "the script numbers its ranks itself, and one finishes early",
        PRELUDE
        + textwrap.dedent(
            """
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=[0, 2, 1][rank], world_size=3)
            pair = dist.new_group([0, 1])
            dist.barrier()
            if rank != 1:
                time.sleep(5 * (rank == 2))
                dist.all_reduce(x, group=pair)
            dist.destroy_process_group()
            """
        ),
    ),
    "join": (
        "DDP with uneven batches, under `join()`",
        job(DDP + "with model.join():\n    for n in range(2 + rank):\n        time.sleep(5 * (n == 3))\n"
            "        model(x).backward()\ndel model"),
    ),
    "suspended": (
        "a rank is stopped, and later continued",
        job("if rank == 1:\n    subprocess.run('kill -STOP $PPID; sleep 5; kill -CONT $PPID', shell=True)"),
    ),
}  # fmt: skip

TRAINING = job(
    """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    for _ in range(2000):  # fills the flight recorder
        dist.all_reduce(torch.ones(1))
    open(f"{os.getpid()}.rank", "w").close()
    strike()
    while True:
        model(torch.ones(2048, 256)).sum().backward()
    """
)


class Launch:
    """One job, under way. Its processes are known by a variable that they inherit."""

    def __init__(self, launcher: str, script: str, flags: Sequence[str] = (), ranks: int = RANKS) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        self.folder, self._mark = Path(self._temporary.name), uuid.uuid4().hex
        (self.folder / "job.py").write_text(script)
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        env |= {"OMP_NUM_THREADS": "1", "MUSTER_HOME": str(self.folder), "PYTHON_BENCHMARK_MARK": self._mark}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        command = {
            "muster": ["muster", "torchrun", f"--nproc-per-node={ranks}"],
            "torchrun": ["torchrun", f"--nproc-per-node={ranks}", f"--master-port={port}"],
            "deepspeed": ["deepspeed", f"--num_gpus={ranks}", f"--master_port={port}"],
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
    with Launch(launcher, fault.script, ["--hang-timeout=5"] * (fault.stalls and launcher == "muster")) as launch:
        struck = launch.struck_at()
        code = launch.exit_code(CUT_OFF)
        seconds = time.time() - struck
        if code is not None and launch.processes():
            time.sleep(1)
        output = launch.output()
        screen = "\n".join(output.splitlines()[-SCREEN:])
        named = re.findall(BLAME[launcher], output)[-1:] == ["1"]
        return Result(named, bool(re.search(fault.cause, screen)), code, seconds, len(launch.processes()))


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


def healthy(chosen: list[tuple[str, str]]) -> bool:
    print("| Healthy job, with `--hang-warn 1` | Left alone |\n|---|---|")
    right = True
    for title, script in chosen:
        with Launch("muster", script, ["--hang-warn=1"]) as launch:
            alone = launch.exit_code(PATIENCE) == 0 and "cannot match" not in launch.output()
            print(f"| {title} | {yes(alone)} |", flush=True)
            if not alone:
                print(launch.output(), file=sys.stderr)
        right &= alone
    print()
    return right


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
    return hook + rest / RANKS < 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["faults", "healthy", "cost", *FAULTS, *HEALTHY]
    parser.add_argument("--only", default="faults,healthy,cost", help=f"of: {', '.join(names)}")
    parser.add_argument("--launchers", default=",".join(BLAME), help="of: %(default)s")
    args = parser.parse_args()
    only, launchers = set(args.only.split(",")), args.launchers.split(",")
    if unknown := only.difference(names) | set(launchers).difference(BLAME):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    compileall.compile_dir(Path(muster.__file__).parent, quiet=1)  # as pip does for the peers

    right = True
    if chosen := [fault for name, fault in FAULTS.items() if only & {name, "faults"}]:
        right &= faults(chosen, launchers)
    if "muster" in launchers and (jobs := [each for name, each in HEALTHY.items() if only & {name, "healthy"}]):
        right &= healthy(jobs)
    if "muster" in launchers and "cost" in only:
        right &= cost()
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
