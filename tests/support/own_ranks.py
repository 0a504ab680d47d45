"""Scripts that start their own ranks, with a stand-in for torch.distributed."""

import socket
import textwrap

# Importing torch takes seconds in each process. This has the names through which Muster sees a group being joined.
STAND_IN = """
    class Group:
        def __init__(self, rank, size):
            self.rank, self.size = lambda: rank, lambda: size

    def rendezvous(url, rank, world_size): ...
    def _update_default_pg(group): ...

    def init_process_group(backend, init_method, rank, world_size):
        rendezvous(init_method, rank, world_size)
        _update_default_pg(Group(rank, world_size))
"""


HEAD = """\
import multiprocessing, os, signal, subprocess, sys, time
import torch.distributed as dist

def join(rank, size=2, port=PORT):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    open(f"joined{rank}", "w").close()

def wait(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)

def start(work, method="fork"):
    "Fails as mp.spawn does: the first failure ends the other rank."
    ranks = [multiprocessing.get_context(method).Process(target=work, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    while any(rank.exitcode is None for rank in ranks) and not any(rank.exitcode for rank in ranks):
        time.sleep(0.01)
    failed = any(rank.exitcode for rank in ranks)
    for rank in ranks:
        rank.terminate()
        rank.join()
    return int(failed)
"""


def write(ws, body):
    """Writes train.py, and returns the place of the line that ends in `# here`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        text = HEAD.replace("PORT", str(probe.getsockname()[1])) + textwrap.dedent(body)
    ws.write("train.py", text)
    return next((f"train.py:{n}" for n, line in enumerate(text.splitlines(), 1) if line.endswith("# here")), None)


def write_stand_in(ws):
    ws.write("torch/__init__.py", "")
    ws.write("torch/distributed/__init__.py", "from .distributed_c10d import init_process_group\n")
    ws.write("torch/distributed/distributed_c10d.py", STAND_IN)


TASKS = """
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
    join(rank)
    wait("joined0", "joined1")
    if rank == 1:
        raise ValueError("bad batch")  # here
    time.sleep(600)
"""
