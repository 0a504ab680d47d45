"""Muster on many hosts, beside torchrun started on each over ssh, and deepspeed over pdsh.

The hosts are network namespaces on this machine, so they share its cores and its clock. It needs root, iproute2,
openssh-server and pdsh.
"""

import argparse
import collections
import contextlib
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil  # type: ignore[import-untyped,unused-ignore]

from muster.coordinator.state.actions import Record
from muster.coordinator.state.machine import StateMachine
from muster.job.model import Job, Program
from muster.job.plan import Host, Plan
from muster.protocol import codec, commands, events
from muster.protocol.channel import frame
from muster.protocol.stacks import Error, Frame
from muster.protocol.verdict import Verdict

BIN = Path(sys.executable).parent
RIG = Path(__file__).resolve().parent.parent / "tests" / "support" / "rig" / "hosts.sh"
LAUNCHERS = ("muster", "torchrun", "deepspeed")
PATIENCE = 300  # seconds, for one launch

TRAIN = """\
import os, time
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
with open(f"reduced{dist.get_rank()}", "w") as file:
    file.write(str(time.monotonic()))
dist.barrier()
if dist.get_rank() == dist.get_world_size() - 1:
    with open("raised", "w") as file:
        file.write(str(time.monotonic()))
    raise ValueError("bad batch")
dist.all_reduce(torch.ones(1))
"""

# Rank 0 holds the job open, so that the coordinator is still there to be measured.
HOLD = """\
import os, time

os.close(os.open(f"up{os.environ['RANK']}", os.O_CREAT))
while os.environ["RANK"] == "0" and not os.path.exists("go"):
    time.sleep(0.02)
"""


class Hosts:
    def __init__(self, folder: Path, count: int) -> None:
        self.names = [f"n{number}" for number in range(1, count + 1)]
        self.folder = folder
        self.env = os.environ | {
            "RIG_DIR": str(folder / "rig"),
            "MUSTER_HOME": str(folder / "home"),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PDSH_RCMD_TYPE": "ssh",
        }
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def start(self, argv: Sequence[str], script: str) -> tuple[subprocess.Popen[bytes], Path]:
        """On the first host, in a new folder."""
        work = Path(tempfile.mkdtemp(dir=self.folder))
        (work / "train.py").write_text(script)
        with open(work / "log", "wb") as log:
            command = [str(RIG), "on", "n1", *argv]
            job = subprocess.Popen(command, env=self.env, cwd=work, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return job, work


@contextlib.contextmanager
def hosts_up(count: int) -> Iterator[Hosts]:
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder:
        hosts = Hosts(Path(folder), count)
        try:
            subprocess.run([RIG, "up", str(count)], env=hosts.env, check=True)
            yield hosts
        finally:
            subprocess.run([RIG, "down"], env=hosts.env, check=True)


def command(launcher: str, hosts: Hosts, ranks: int, port: int) -> list[str]:
    """The others are told the interface and the address, which Muster has to find."""
    if launcher == "muster":
        return ["muster", "run", "--hosts", ",".join(hosts.names), "-n", str(ranks), "train.py"]
    meeting = ["--master_addr", "10.77.0.1", "--master_port", str(port)]
    if launcher == "deepspeed":
        (hostfile := hosts.folder / "hostfile").write_text("".join(f"{name} slots={ranks}\n" for name in hosts.names))
        # Like the other two, it is to run one thread in each rank.
        (variables := hosts.folder / "variables").write_text("GLOO_SOCKET_IFNAME=eth0\nOMP_NUM_THREADS=1\n")
        return ["env", f"DS_ENV_FILE={variables}", "deepspeed", "--hostfile", str(hostfile), *meeting, "train.py"]
    lines = []
    for index, name in enumerate(hosts.names):
        shape = [f"--nnodes={len(hosts.names)}", f"--node-rank={index}", f"--nproc-per-node={ranks}"]
        remote = shlex.join(["GLOO_SOCKET_IFNAME=eth0", str(BIN / "torchrun"), *shape, *meeting, "train.py"])
        lines.append(f'ssh -n {name} "cd ${{PWD@Q}} &&" {shlex.quote(remote)} &')
    return ["bash", "-c", "\n".join([*lines, "wait"])]


def launch(launcher: str, hosts: Hosts, ranks: int, port: int) -> tuple[float, float]:
    """Seconds until every rank is through its first all_reduce, and from the last rank's exception to the exit."""
    argv = command(launcher, hosts, ranks, port)
    began = time.monotonic()
    job, work = hosts.start(argv, TRAIN)
    while job.poll() is None and time.monotonic() < began + PATIENCE:
        time.sleep(0.005)
    ended = time.monotonic()
    if job.returncode is None or not (work / "raised").exists():
        sys.exit(f"{launcher} did not run to the exception and exit:\n{(work / 'log').read_text()[-4000:]}")
    reduced = max(float(path.read_text()) for path in work.glob("reduced*"))
    return reduced - began, ended - float((work / "raised").read_text())


def compare(counts: Sequence[int], ranks: int, runs: int) -> None:
    rows = []
    for count in counts:
        times = collections.defaultdict(list)
        with hosts_up(count) as hosts:
            for run in range(runs):  # in turn, so that a change in the machine's load falls on all alike
                for index, launcher in enumerate(LAUNCHERS):
                    times[launcher].append(launch(launcher, hosts, ranks, 20000 + run * len(LAUNCHERS) + index))
        for index, what in enumerate(["to the first all_reduce", "from a remote exception to the exit"]):
            ours, *others = (statistics.median(pair[index] for pair in times[launcher]) for launcher in LAUNCHERS)
            cells = [f"{other:.2f} s ({other / ours:.1f}x)" for other in others]
            rows.append([f"{count} x {ranks}", what, f"{ours:.2f} s", *cells])
    table(["Hosts x ranks", f"Median of {runs}", "Muster", "torchrun over ssh", "deepspeed over pdsh"], rows)


def hold(hosts: Hosts, count: int) -> tuple[float, int]:
    """Seconds until a rank runs on each of that many hosts, and the coordinator's peak resident bytes by then."""
    began = time.monotonic()
    job, work = hosts.start(["muster", "run", "--hosts", ",".join(hosts.names[:count]), "-n", "1", "train.py"], HOLD)
    while len(list(work.glob("up*"))) < count:
        if job.poll() is not None or time.monotonic() > began + PATIENCE:
            sys.exit(f"the job did not start:\n{(work / 'log').read_text()[-4000:]}")
        time.sleep(0.02)
    seconds = time.monotonic() - began
    (pid,) = (child.pid for child in psutil.Process(job.pid).children(recursive=True) if child.name() == "muster-coord")
    peak = int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    (work / "go").touch()
    job.wait(PATIENCE)
    return seconds, peak


def simulate(ranks: int, ending: str = "exception", per_host: int = 8) -> tuple[Verdict, int]:
    """Plays every agent of a job to the coordinator's machine. Returns the verdict, and the bytes that it sent.

    `ending` is `success`, `exception` (in the last rank), `everywhere` (in all ranks) or `host-lost` (the last).
    """
    count = ranks // per_host
    plan = Plan(Job(Program("script", "train.py"), "/job"), tuple(Host(f"n{i}", local=False) for i in range(count)))
    machine = StateMachine(plan, "simulated", 0)
    frames = (Frame("/job/train.py", 88, "step", "step(batch)"),)
    cause = Error("ValueError", "bad batch", frames)
    symptom = Error("RuntimeError", "[gloo/transport/tcp/pair.cc:534] Connection closed by peer", frames)
    due: collections.deque[tuple[int, events.Event]] = collections.deque()

    def address(host: int) -> str:
        return f"10.0.{host >> 8}.{host & 255}"

    def answers(host: int, message: codec.Message) -> Iterator[events.Event]:
        own = range(host * per_host, (host + 1) * per_host)
        if isinstance(message, commands.Probe):
            yield events.Probed(
                tuple(events.ProbeResult(to.host, to.addresses[0], address(host)) for to in message.targets)
            )
        elif isinstance(message, commands.OpenStore):
            yield events.StoreOpened(address(0), 29500)
        elif isinstance(message, commands.Stop):
            yield events.Cleared()
        elif isinstance(message, commands.Start) and ending == "host-lost" and host == count - 1:
            yield events.HostLost("its connection closed")
        elif isinstance(message, commands.Start):
            yield events.Started(tuple(own))
            for rank in own:  # the cause is heard last, after every symptom
                if ending != "success":
                    yield events.Raised(rank, cause if ending == "everywhere" or rank == ranks - 1 else symptom)
                yield events.Exited(rank, int(ending != "success"))

    for host in range(count):
        target = commands.ProbeTarget(host, (address(host),), 1, "nonce")
        due.append((host, events.Arrived(f"n{host}", per_host, (), f"machine {host}", target)))
        due.append((host, events.Checked((events.Finding("warning", "little room"),), {"torch": f"2.{host % 2}"})))
    sent = 0
    while due:
        for action in machine.handle(*due.popleft(), 0):
            if not isinstance(action, Record):
                sent += len(frame(action.message))
                due.extend((action.host, answer) for answer in answers(action.host, action.message))
            elif isinstance(action.event, Verdict):
                return action.event, sent
    raise AssertionError(f"no verdict, and the machine is {machine.phase}")


def simulated_peak(ranks: int, ending: str = "exception") -> int:
    tracemalloc.start()
    try:
        simulate(ranks, ending)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def scale(counts: Sequence[int], runs: int) -> None:
    rows = []
    with hosts_up(max(counts)) as hosts:
        for count in counts:
            seconds, peak = map(statistics.median, zip(*(hold(hosts, count) for _ in range(runs)), strict=True))
            rows.append([f"{count} real hosts, until every rank runs", f"{seconds:.2f} s", f"{peak / 2**20:.1f} MiB"])
    for ranks in (1_000, 10_000):
        times = []
        for _ in range(runs):
            began = time.monotonic()
            simulate(ranks)
            times.append(time.monotonic() - began)
        cells = [f"{statistics.median(times):.2f} s", f"{simulated_peak(ranks) / 2**20:.1f} MiB of heap"]
        rows.append([f"{ranks:,} simulated ranks that all fail, until the verdict", *cells])
    table(["Size", f"Time, median of {runs}", "Coordinator's peak memory"], rows)


def table(heading: list[str], rows: list[list[str]]) -> None:
    for row in [heading, ["---"] * len(heading), *rows]:
        print(f"| {' | '.join(row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="take the median of this many (5)")
    parser.add_argument("--ranks", type=int, default=4, metavar="N", help="ranks per host in the comparison (4)")
    parser.add_argument("--hosts", type=int, nargs="+", metavar="N", help="host counts (2 4; with --scale, 25 50 100)")
    parser.add_argument("--scale", action="store_true", help="Muster alone, as the job grows")
    options = parser.parse_args()
    if options.scale:
        scale(options.hosts or [25, 50, 100], options.runs)
    else:
        compare(options.hosts or [2, 4], options.ranks, options.runs)


if __name__ == "__main__":
    main()
