"""Random gloo programs that are healthy by construction, and the same programs with one planted fault."""

import textwrap
from typing import NamedTuple

PRELUDE = """
import contextlib, ctypes, datetime, multiprocessing, os, signal, subprocess, sys, threading, time
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
x = torch.ones(4)
dist.init_process_group("gloo")
other = dist.new_group()
def fail():
    {}["label"]
def crash():
    ctypes.string_at(0)
"""
LONG_PAUSE = 5.5  # longer than Muster takes to prove a deadlock

# Ways to let some seconds pass.
PAUSES = (
    "time.sleep({0})",
    "os.fork() or (time.sleep({0}), os._exit(0))\nos.wait()",
    "child = subprocess.Popen(['sleep', '{0}'])\nchild.wait()",
    "thread = threading.Thread(target=time.sleep, args=[{0}])\nthread.start()\nthread.join()",
    "done = threading.Event()\nthreading.Timer({0}, done.set).start()\ndone.wait()",
    "worker = multiprocessing.Process(target=time.sleep, args=[{0}])\nworker.start()\nworker.join()",
    "ctypes.PyDLL(None).usleep(int({0} * 1e6))",
    "try:\n    fail()\nexcept KeyError:\n    time.sleep({0})",
    "worker = multiprocessing.Process(target=crash)\nworker.start()\nworker.join()\ntime.sleep({0})",
)
COLLECTIVES = (
    "dist.all_reduce(x, group={0}{1})",
    "dist.barrier(group={0}{1})",
    "dist.broadcast(x, {2}, group={0}{1})",
    "dist.reduce(x, {2}, group={0}{1})",
    "dist.all_gather([x.clone() for _ in range(dist.get_world_size({0}))], x.clone(), group={0}{1})",
)
# What the culprit does, the kind of the verdict, and whether only --hang-timeout can end the job.
FAULTS = (
    ("fail()", "exception", False),
    ("os._exit(3)", "exit", False),
    ("crash()", "signal", False),
    ("os.kill(os.getpid(), signal.SIGKILL)", "signal", False),
    ("os._exit(0)", "early-exit", False),
    ("dist.barrier()", "mismatch", False),
    ("dist.all_reduce(x, group=other)", "mismatch", False),
    ("try:\n    fail()\nfinally:\n    dist.barrier()", "exception", False),
    ("try:\n    fail()\nfinally:\n    time.sleep(1000)", "exception", True),
    ("subprocess.run([sys.executable, '-c', '1 / 0'], check=True)", "exception", False),
    ("time.sleep(1000)", "hang", True),
    ("os.kill(os.getpid(), signal.SIGSTOP)", "hang", True),
    ("multiprocessing.Pool(1).apply(crash)", "hang", True),
)


class Program(NamedTuple):
    ranks: int
    text: str
    culprit: int | None = None
    kind: str | None = None
    flags: tuple[str, ...] = ()


def _on(rank, code):
    return f"if rank == {rank}:\n{textwrap.indent(code, '    ')}\n"


def _part(chance, ranks, seconds):
    """Return code in which one rank holds up the others for that long."""
    slow, peer = chance.sample(range(ranks), 2)
    pause = _on(slow, chance.choice(PAUSES).format(seconds))

    def call(group, *, is_async=False):
        return template.format(group, ", async_op=True" * is_async, slow)

    template = chance.choice(COLLECTIVES)
    match chance.randrange(6):
        case 0:
            return f"{pause}{call(chance.choice(['None', 'other']))}\n"
        case 1:
            members = sorted([slow, peer])
            return f"pair = dist.new_group({members})\n{pause}if rank in {members}:\n    {call('pair')}\n"
        case 2:  # the slow rank has entered a collective that the others come to only after it has joined them
            start = f"work = {call('other', is_async=True)}"
            return f"{_on(slow, start)}{pause}dist.barrier()\nif rank != {slow}:\n    {start}\nwork.wait()\n"
        case 3:  # a thread makes the slow rank's call
            late = f"late = threading.Timer({seconds}, lambda: {call('other')})\nlate.start()"
            return f"{_on(slow, late)}else:\n    {call('other')}\ndist.barrier()\n{_on(slow, 'late.join()')}"
        case 4:
            catching = chance.choice(
                ["try:\n    {}\nexcept RuntimeError:\n    pass", "with contextlib.suppress(Exception):\n    {}"]
            )
            limit = f"dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds={seconds + 0.1}), hasty)"
            hasty = f"hasty = dist.new_group()\ndist.barrier()\n{limit}\n"
            return f"{hasty}{_on(slow, catching.format('dist.barrier(group=hasty)'))}dist.barrier()\n"
        case _:
            return f"{pause}{_on(slow, f'dist.send(x, {peer})')}{_on(peer, f'dist.irecv(x, {slow}).wait()')}"


def draw(chance, *, with_fault):
    """The same seed gives the same program, with the fault or without."""
    ranks, count = chance.choice([3, 3, 4]), chance.randint(2, 4)
    longest = chance.randrange(count)
    parts = [
        _part(chance, ranks, LONG_PAUSE if at == longest else round(chance.random() / 4, 2)) for at in range(count)
    ]
    parts = [f"{part}dist.all_reduce(torch.ones(4))\n" for part in parts]
    program = Program(ranks, "")
    if with_fault:
        (code, kind, stalls), culprit, at = chance.choice(FAULTS), chance.randrange(ranks), chance.randrange(count)
        limit = 4 + LONG_PAUSE * (at > longest)
        parts.insert(at, f"dist.barrier()\n{_on(culprit, code)}dist.all_reduce(torch.ones(4))\n")
        program = program._replace(culprit=culprit, kind=kind, flags=(f"--hang-timeout={limit}",) * stalls)
    return program._replace(text=PRELUDE + "".join(parts) + "dist.destroy_process_group()\n")
