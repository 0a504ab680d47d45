"""The jobs that benchmarks/faults.py runs. Each has three ranks, and in a faulty one rank 1 is at fault."""

import textwrap
from typing import NamedTuple

PRELUDE = """
import concurrent.futures, contextlib, ctypes, datetime, json, multiprocessing, os, signal, subprocess, sys, threading
import time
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
    driver: tuple[dict[str, int], ...] | None = None  # what the stand-in GPU driver shows at the start, if there is one

    @property
    def precedes_the_job(self) -> bool:
        return bool(self.driver)


class Healthy(NamedTuple):
    title: str
    script: str
    flags: tuple[str, ...] = ()
    driver: tuple[dict[str, int], ...] | None = None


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
WORKERS = """
def read_sample(act):
    return act()
class Samples(torch.utils.data.Dataset):
    def __init__(self, act):
        self.act = act
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return read_sample(self.act)
def load(act):
    return list(torch.utils.data.DataLoader(Samples(act), num_workers=1))
def crash(_=None):
    ctypes.string_at(0)
def be_killed(_=None):
    os.kill(os.getpid(), signal.SIGKILL)
"""
CLEAN_UP = """
@contextlib.contextmanager
def in_step():
    try:
        yield
    finally:
        dist.barrier()
def train():
    if strike():
        {}["label"]
    dist.all_reduce(x)
"""
SLOW_SAVE = """
if rank == 0:
    with open("state.json", "w") as file:
        for part in ("[1,", "2,", "3]"):
            print(part, file=file, flush=True)
            time.sleep(0.5)
elif rank == 1:
    time.sleep(0.5)
    strike()
    json.load(open("state.json"))
"""
SKIPPED_CALL = """
for step in range(6):
    dist.all_reduce(x)
    if not (step == 2 and strike()):
        dist.all_reduce(torch.ones(4))
dist.barrier()
"""


def meeting(arguments: str) -> str:
    return PRELUDE + f"strike()\ndist.init_process_group('gloo', {arguments})\n" + END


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
    "finally": Fault(
        "an exception behind a barrier in `finally`",
        job(CLEAN_UP + "try:\n    train()\nfinally:\n    dist.barrier()"),
        "KeyError: 'label'",
        hangs=True,
    ),
    "with": Fault(
        "an exception behind a barrier in `__exit__`",
        job(CLEAN_UP + "with in_step():\n    train()"),
        "KeyError: 'label'",
        hangs=True,
    ),
    "except": Fault(
        "an exception behind a barrier in `except`",
        job(CLEAN_UP + "try:\n    train()\nexcept KeyError:\n    dist.barrier()\n    raise"),
        "KeyError: 'label'",
        hangs=True,
    ),
    "uploader": Fault(
        "an exception whose clean-up waits for a thread *",
        job(CLEAN_UP + "try:\n    train()\nfinally:\n    threading.Event().wait()"),
        "KeyError: 'label'",
        stalls=True,
    ),
    "destroyed": Fault(
        "an exception whose clean-up leaves the group and then hangs",
        job(CLEAN_UP + "try:\n    train()\nfinally:\n    dist.destroy_process_group()\n    rank != 1 or read_shard()"),
        "KeyError: 'label'",
    ),
    "worker-crash": Fault("a DataLoader worker crashes", on_rank_1("load(crash)", setup=WORKERS), r"in crash"),
    "worker-kill": Fault("a DataLoader worker is killed", on_rank_1("load(be_killed)", setup=WORKERS), "KILL|Killed"),
    "worker-hang": Fault(
        "a DataLoader worker hangs *", on_rank_1("load(read_shard)", setup=WORKERS), "in read_shard", stalls=True
    ),
    "pool": Fault(
        "a killed worker leaves `Pool.map` waiting *",
        on_rank_1("multiprocessing.Pool(1).map(be_killed, [0])", setup=WORKERS),
        "SIGKILL",
        stalls=True,
    ),
    "executor": Fault(
        "a worker of ProcessPoolExecutor crashes",
        on_rank_1("concurrent.futures.ProcessPoolExecutor(1).submit(crash).result()", setup=WORKERS),
        "SIGSEGV",
    ),
    "child": Fault(
        "an exception in a child Python",
        on_rank_1("subprocess.run([sys.executable, '-c', '{}[7]'], check=True, capture_output=True)"),
        "KeyError: 7",
    ),
    "program": Fault(
        "another program never returns *",
        on_rank_1("subprocess.run(['sleep', '1000'])"),
        r"sleep \(pid",
        stalls=True,
    ),
    "race": Fault("a load during another rank's save", job(SLOW_SAVE), "Rank 0 was still writing state.json"),
    "skipped": Fault("a call skipped some steps ago", job(SKIPPED_CALL), "diverged at collective #7", hangs=True),
    "port": Fault(
        "a port of one rank's own *",
        meeting("'tcp://127.0.0.1:9' if rank == 1 else 'env://', rank=rank, world_size=3"),
        "port 9, which nobody serves",
        stalls=True,
    ),
    "same-rank": Fault(
        "two ranks claim one number *",
        meeting("rank=0 if rank == 1 else rank, world_size=3"),
        "both claim to be rank 0",
        stalls=True,
    ),
    "world-size": Fault(
        "another world size *",
        meeting("rank=rank, world_size=4 if rank == 1 else 3"),
        "disagree on the world size",
        stalls=True,
    ),
    "lock": Fault(
        "a stale build lock *",
        on_rank_1(
            "open('lock', 'w').close()",
            "__import__('torch.utils.file_baton').utils.file_baton.FileBaton('lock').wait()",
        ),
        r"delete \S*lock",
        stalls=True,
    ),
    "exec": Fault(
        "an exception after `exec`",
        job(
            "if strike():\n    raise ValueError('bad batch')",
            before="if os.environ.setdefault('PID', 'new') == 'new':\n"
            "    os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, 'PID': 'old'})",
        ),
        "ValueError: bad batch",
    ),
    "type": Fault("all_reduce of another type", on_rank_1("x = x.double()"), r"double|size|op\.preamble\.length"),
}

LIMIT = ("--hang-timeout=4",)
FORKED_SLEEP = "os.fork() or (time.sleep(5), os._exit(0)); "
SPAWNS = """
import multiprocessing, time, muster
def work():
    for step in range(70):
        muster.progress(step)
        time.sleep(0.1)
if __name__ == "__main__":
    workers = [multiprocessing.get_context("spawn").Process(target=work) for _ in range(2)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
"""


def behind(wait: str) -> str:
    """Rank 0 has entered a collective that the others will enter only after a barrier, and first does `wait`."""
    start = "dist.all_reduce(torch.ones(1), group=other, async_op=True)"
    lines = ["other = dist.new_group()", "if rank == 0:", f"    work = {start}", f"    {wait}", "dist.barrier()"]
    return job("\n".join([*lines, f"(work if rank == 0 else {start}).wait()"]))


def probe(catching: str) -> str:
    hasty = "hasty = dist.new_group(timeout=datetime.timedelta(seconds=7))"
    return job(f"{hasty}\nif rank == 0:\n    {catching.format('dist.barrier(group=hasty)')}\ndist.barrier()")


def again(hand_over: str) -> str:
    """The first process hands the training over to another, which makes a collective ten times a second."""
    first = (
        f"import os, subprocess, sys\nif 'AGAIN' not in os.environ:\n    os.environ['AGAIN'] = '1'\n    {hand_over}\n"
    )
    return first + job("for _ in range(70):\n    dist.all_reduce(x)\n    time.sleep(0.1)")


# Each stands still for longer than Muster takes to prove a deadlock.
HEALTHY = {
    "evaluate": Healthy("rank 0 evaluates while the others wait", job("if rank == 0:\n    spin(5)")),
    "save": Healthy("rank 0 waits for a slow disk", job("if rank == 0:\n    time.sleep(5)")),
    "native": Healthy(
        "a native sleep with the GIL, which must not be cut short",
        job("if rank == 0:\n    assert ctypes.PyDLL(None).sleep(5) == 0"),
    ),
    "finish": Healthy(
        "a rank finishes early, and the others go on in a subgroup",
        PRELUDE
        + JOIN
        + "pair = dist.new_group([1, 2])\ndist.barrier()\n"
        + "if rank:\n    time.sleep(5 * (rank == 1))\n    dist.all_reduce(x, group=pair)\n"
        + "dist.destroy_process_group()",
    ),
    "async": Healthy(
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
    "thread": Healthy(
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
    "pipeline": Healthy(
        "a pipeline of sends, with a slow first stage",
        job(
            """
            dist.recv(x, rank - 1) if rank else time.sleep(5)
            if rank < 2:
                dist.send(x, rank + 1)
            """
        ),
    ),
    "again": Healthy(
        "the process group is destroyed and formed again",
        job(
            """
            dist.destroy_process_group()
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=3)
            time.sleep(5 * (rank == 0))
            """
        ),
    ),
    "renumbered": Healthy(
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
    "join": Healthy(
        "DDP with uneven batches, under `join()`",
        job(
            DDP + "with model.join():\n    for n in range(2 + rank):\n        time.sleep(5 * (n == 3))\n"
            "        model(x).backward()\ndel model"
        ),
    ),
    "suspended": Healthy(
        "a rank is stopped, and later continued",
        job("if rank == 1:\n    subprocess.run('kill -STOP $PPID; sleep 5; kill -CONT $PPID', shell=True)"),
    ),
    "os-wait": Healthy(
        "a rank waits for a forked saver, with a collective outstanding", behind(FORKED_SLEEP + "os.wait()")
    ),
    "popen-wait": Healthy("the same, in `Popen.wait()`", behind("subprocess.Popen(['sleep', '5']).wait()")),
    "event-wait": Healthy(
        "the same, on an event that a signal handler sets",
        behind("done = threading.Event(); signal.signal(14, lambda *_: done.set()); signal.alarm(5); done.wait()"),
    ),
    "own-wait": Healthy(
        "the same, in a method that is only named `wait`",
        behind("work2 = type('Work', (), {'wait': __import__('functools').partial(time.sleep, 5)})(); work2.wait()"),
    ),
    "probe": Healthy(
        "a barrier as a probe, whose timeout is caught",
        probe("try:\n        {}\n    except RuntimeError:\n        pass"),
    ),
    "suppress": Healthy(
        "the same, under `contextlib.suppress`", probe("with contextlib.suppress(Exception):\n        {}")
    ),
    "probe-outside": Healthy(
        "the same, caught two calls further out",
        probe(
            "ask = lambda: (lambda: {})()\n    try:\n        ask()\n    except dist.DistError.__mro__[1]:\n        pass"
        ),
    ),
    "handlers": Healthy(
        "a handler for every signal, and native code that holds the GIL",
        job(
            "for number in range(34, 65):\n    signal.signal(number, lambda *_: os._exit(9))\n"
            "ctypes.PyDLL(None).sleep(5)"
        ),
    ),
    "one-handler": Healthy(
        "a handler for Muster's own signal alone",
        job("signal.signal(61, lambda *_: os._exit(9))\nctypes.PyDLL(None).sleep(5)"),
    ),
    "re-exec": Healthy("training after `exec`", again("os.execv(sys.executable, [sys.executable, *sys.argv])"), LIMIT),
    "in-child": Healthy(
        "training in a child Python", again("sys.exit(subprocess.call([sys.executable, *sys.argv]))"), LIMIT
    ),
    "in-shell": Healthy("training behind `os.system`", again("sys.exit(os.system(f'{sys.executable} job.py'))"), LIMIT),
    "in-fork": Healthy("training in a forked child", again("os.fork() and os._exit(os.wait()[1])"), LIMIT),
    "isolated": Healthy(
        "training in a Python that Muster cannot see into",
        again("sys.exit(subprocess.call([sys.executable, '-I', *sys.argv]))"),
        LIMIT,
    ),
    "in-program": Healthy(
        "`exec` of another program", "import muster, os\nmuster.progress(1)\nos.execvp('sleep', ['sleep', '7'])", LIMIT
    ),
    "spawned": Healthy("spawned workers that report progress", SPAWNS, LIMIT),
    "odd-steps": Healthy(
        "`progress` with steps that are no numbers",
        job(
            "import muster\nfor step in (None, 'x', torch.ones(2), float('nan'), 2**80):\n"
            "    muster.progress(step, value=step)"
        ),
    ),
    "in-handler": Healthy(
        "a rank works on in an `except` block",
        job(
            "try:\n    open('no-checkpoint')\nexcept OSError:\n    time.sleep(5 * (rank == 1))\n    dist.all_reduce(x)"
        ),
    ),
    "caught-workers": Healthy(
        "workers that crash and raise, and are replaced",
        job(
            WORKERS + "for act in (crash, be_killed, lambda: 1 / 0):\n"
            "    worker = multiprocessing.Process(target=act); worker.start(); worker.join()\n"
            "time.sleep(5 * (rank == 0))"
        ),
    ),
    "late": Healthy("a rank comes late to the rendezvous", job("", before="time.sleep(5 * (rank == 2))")),
    "building": Healthy(
        "ranks wait for a build lock that is then released",
        job(
            "from torch.utils.file_baton import FileBaton\nbaton = FileBaton('lock')\n"
            "(time.sleep(5), baton.release()) if baton.try_acquire() else baton.wait()"
        ),
    ),
}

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
