"""The pretrain recipe, through seeded faults, against an unbroken run. It needs root, iproute2 and openssh-server.

    python benchmarks/soak.py [--seed 0] [--scale 1] [--only kill,stop] [--keep FOLDER]

There are three hosts in network namespaces. Two train, with two ranks each and dropout on, and the third is a spare.
A fault lands a few steps after training has passed its furthest step so far. When one ends the job, the hosts are
started afresh and the same command is run again. There is a snapshot at every step, and a save at every third.
The exit code is 1 unless all of these hold:

- each attempt's cause names the fault that was staged, with its rank or host, and a passing fault ends nothing
- after the death of a rank, training goes back at most to the step before its last
- no rank of an attempt makes a step once the next attempt has begun
- Muster's processes gain no children, descriptors or memory from restarts, and none outlives its job
- the steps that were kept used the unbroken run's samples, each once, and the final weights have the same bytes
"""

import argparse
import collections
import contextlib
import errno
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import tokenizers

from muster import data

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.support.hosts import Rig

T = TypeVar("T")
BIN = Path(sys.executable).parent
HOSTS = ("n1", "n2", "n3")  # the command is given on the first
RANKS = 4
PATIENCE = 240.0
MOST_SLOTS = 7  # for each rank
MOST_GROWTH = 1 << 20  # bytes, for one process over one job

COUNTS = {
    "kill": 40, "crash": 20, "save": 30, "snapshot": 20,
    "restart": 15, "stop": 10, "pause": 10, "blip": 10, "disk": 10,
    "disk-kill": 10, "agent": 10, "host": 10, "partition": 10, "shutdown": 10, "coordinator": 10,
}  # fmt: skip
GRAVE = ("agent", "host", "partition", "shutdown", "coordinator")  # each costs the spare, or else the job

LAUNCH = f"""
    run --hosts {",".join(HOSTS)} -n 2 --spares 1 --max-restarts 1000 --host-timeout 6 --hang-timeout 10 job.py
    --data-path corpus_text_document --split 100,0,0 --num-layers 1 --hidden-size 16 --num-attention-heads 2
    --seq-length 16 --micro-batch-size 2 --lr 1e-3 --attention-dropout 0.1 --hidden-dropout 0.1 --eval-iters 0
    --train-iters 10000
""".split()

# The recipe as it is, but each rank notes in a journal that it has started, and the samples of each step.
JOB = """
import hashlib, os, socket
import muster
from muster.checkpoint.snapshots.slot import Slot
from muster.recipes import pretrain
from muster.training import distributed, loop

def note(*words):
    with open("journal", "a") as journal:
        journal.write(" ".join(map(str, [muster.attempt(), os.environ["RANK"], *words])) + "\\n")

def train_on(self, batch, *rest, original=loop.Training._train_on):
    stop = original(self, batch, *rest)
    note("step", self.step, *(hashlib.sha256(row.numpy()).hexdigest()[:16] for row in batch["tokens"]))
    return stop

def seal(self, label, original=Slot.seal):
    if os.path.exists(request := "die-in-snapshot-" + os.environ["RANK"]):
        os.unlink(request)
        os.kill(os.getpid(), 9)
    original(self, label)

loop.Training._train_on, Slot.seal = train_on, seal
note("start", socket.gethostname(), os.getpid())
distributed.run(pretrain.main)
"""


class Broken(Exception):
    """The soak cannot go on."""


class Blame(NamedTuple):
    """What a cause must say."""

    kind: str
    words: str
    ranks: list[int]
    hosts: list[str]

    def fits(self, cause: dict) -> bool:
        named = cause["kind"], cause["ranks"], cause["hosts"]
        return named == (self.kind, self.ranks, self.hosts) and self.words in cause["summary"]


class Journal:
    def __init__(self, path: Path) -> None:
        path.write_text("")
        self._path, self._offset = path, 0
        self.kept: list[list[list[str]]] = [[] for _ in range(RANKS)]  # each rank's samples, by step
        self.furthest = 0
        self.problems: list[str] = []
        self.begin_job()

    def begin_job(self) -> None:
        self.attempt = self._reached = 0
        self.repeated: dict[int, int] = {}  # how many steps each attempt did again
        self.places: dict[int, tuple[str, int]] = {}  # each rank's host, and its pid there
        self.steps: dict[int, int] = {}

    def read(self) -> "Journal":
        with self._path.open() as file:
            file.seek(self._offset)
            for line in itertools.takewhile(lambda line: line.endswith("\n"), file):
                self._offset += len(line)
                attempt, rank, kind, *rest = line.split()
                self._add(int(attempt), int(rank), kind, rest)
        return self

    def _add(self, attempt: int, rank: int, kind: str, rest: list[str]) -> None:
        if attempt > self.attempt:
            self._reached = max(self.steps.values(), default=self._reached)
            self.attempt, self.places, self.steps = attempt, {}, {}
        if attempt < self.attempt:
            self.problems.append(f"rank {rank} of attempt {attempt} was at work during attempt {self.attempt}")
        elif kind == "start":
            self.places[rank] = rest[0], int(rest[1])
        else:
            step = self.steps[rank] = int(rest[0])
            self.repeated.setdefault(attempt, self._reached + 1 - step)
            self.furthest = max(self.furthest, step)
            if step > len(self.kept[rank]) + 1:
                self.problems.append(f"rank {rank} went from step {len(self.kept[rank])} to {step}")
            self.kept[rank][step - 1 :] = [rest[1:]]


class Usage(NamedTuple):
    descriptors: int
    memory: int


class Job:
    """One run of the command, on hosts of its own."""

    def __init__(self, folder: Path, rig: Rig, journal: Journal, number: int, flags: list[str]) -> None:
        self.folder, self.rig, self.journal = folder, rig, journal
        self.screen = folder / f"screen-{number}"
        self.blames: list[Blame] = []
        self.alive = list(HOSTS)
        self.usage: dict[tuple[str, int, bool], list[Usage]] = collections.defaultdict(list)
        self._env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self._env |= {"OMP_NUM_THREADS": "1", "MUSTER_HOME": f"{folder}/disk/home", "MUSTER_CACHE": f"{folder}/cache"}
        journal.begin_job()
        with self.screen.open("w") as screen:
            command = [*rig.on(HOSTS[0]), BIN / "muster", *LAUNCH, *flags]
            self.process = subprocess.Popen(
                command, cwd=folder, env=self._env, stdin=subprocess.DEVNULL, stdout=screen, stderr=screen
            )

    def wait(self, what: str, condition: Callable[[], T], interval: float = 0.03) -> T:
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Broken(f"waited in vain for {what}:\n{self.screen.read_text()[-3000:]}")
            time.sleep(interval)
        return value

    def train(self, steps: int) -> None:
        """Until every rank of the attempt that is due has gone so much further than any before."""
        goal, due = self.journal.read().furthest + steps, len(self.blames) + 1

        def is_there() -> bool:
            journal = self.journal.read()
            if journal.attempt > due:
                raise Broken(f"attempt {due} ended, though nothing was done to it:\n{self.screen.read_text()[-3000:]}")
            return journal.attempt == due and sum(step >= goal for step in journal.steps.values()) == RANKS

        self.wait(f"step {goal}", is_there)

    @property
    def has_spare(self) -> bool:
        return all(host != HOSTS[-1] for host, _ in self.journal.places.values())

    def host_of(self, rank: int) -> str:
        return self.journal.places[rank][0]

    def ranks_on(self, host: str) -> list[int]:
        return [rank for rank in range(RANKS) if self.host_of(rank) == host]

    def rank(self, rank: int) -> psutil.Process:
        host, pid = self.journal.places[rank]
        return next(each for each in self.rig.processes(host) if inner_pid(each) == pid)

    def named(self, host: str, name: str) -> psutil.Process:
        (found,) = (each for each in self.rig.processes(host) if each.name() == name)
        return found

    def measure(self) -> int:
        """Notes what the processes that outlast an attempt use, and gives the number of all processes."""
        everything = self.rig.processes(*self.alive)
        for process in everything:
            with contextlib.suppress(psutil.Error):
                # The least of several, since a file may be open for a moment.
                descriptors = min(count_descriptors(process) for _ in range(5) if not time.sleep(0.001))
                memory = process.memory_info()
                key = process.name(), process.pid, self.has_spare
                self.usage[key].append(Usage(descriptors, memory.rss - memory.shared))
        return len(everything)

    def finish(self) -> dict:
        """The verdict."""
        try:
            code = self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise Broken(f"the job did not end:\n{self.screen.read_text()[-3000:]}") from None
        why = subprocess.run([BIN / "muster", "why", "--json"], env=self._env, capture_output=True, check=True)
        verdict = json.loads(why.stdout)
        if verdict["exit_code"] != code:
            raise Broken(f"the command exited with {code}, and its verdict is {verdict}")
        return verdict

    def leftovers(self) -> list[str]:
        deadline = time.monotonic() + 20  # a host that was cut off has yet to notice, and then gives its ranks a grace
        while (left := self.rig.processes(*self.alive)) and time.monotonic() < deadline:
            time.sleep(0.2)
        return [process.name() for process in left]


def count_descriptors(process: psutil.Process) -> int:
    """A rank's slots for snapshots vary in number with how slow saves are, so only those past their limit count."""
    slots = 0
    with contextlib.suppress(OSError):
        slots = sum("muster-snapshot" in os.readlink(each) for each in Path(f"/proc/{process.pid}/fd").iterdir())
    return process.num_fds() - min(slots, 2 * MOST_SLOTS)


def inner_pid(process: psutil.Process) -> int | None:
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.partition("NSpid:")[2].partition("\n")[0].split()[-1])
    return None


class Faults:
    """A method for each kind. It notes what the verdict must say, and a grave one tells whether the job is to end."""

    def __init__(self, job: Job, chance: random.Random) -> None:
        self._job, self._chance = job, chance

    def kill(self) -> None:
        rank = self._victim()
        self._signal(rank, self._job.rank(rank), signal.SIGKILL)

    def crash(self) -> None:
        rank = self._victim()
        self._signal(rank, self._job.rank(rank), self._chance.choice([signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS]))

    def save(self) -> None:
        """The rank is frozen first, to make sure that the save is still unfinished when it dies."""
        job, rank = self._job, self._victim()
        process, folder = job.rank(rank), job.folder / "disk/out/checkpoints"
        while True:
            job.wait("a save", lambda: unfinished_saves(folder), 0.002)
            time.sleep(self._chance.random() ** 2 / 10)
            process.suspend()
            if unfinished_saves(folder):
                return self._signal(rank, process, signal.SIGKILL)
            process.resume()

    def snapshot(self) -> None:
        """The rank dies when it has filled a slot, with its own part or another host's, and has yet to label it."""
        job, rank = self._job, self._victim()
        job.blames.append(Blame("signal", "SIGKILL", [rank], [job.host_of(rank)]))
        (request := job.folder / f"die-in-snapshot-{rank}").touch()
        job.wait("a snapshot", lambda: not request.exists())

    def restart(self) -> None:
        """A kill, and another while the ranks meet or load their checkpoint."""
        self.kill()
        journal, due = self._job.journal, len(self._job.blames) + 1
        self._job.wait("the restart", lambda: journal.read().attempt == due and len(journal.places) == RANKS, 0.005)
        time.sleep(self._chance.random() / 2)
        self.kill()

    def stop(self) -> None:
        rank = self._victim()
        self._job.rank(rank).suspend()
        self._job.blames.append(Blame("hang", "is stopped", [rank], [self._job.host_of(rank)]))

    def pause(self) -> None:
        (process := self._job.rank(self._chance.randrange(RANKS))).suspend()
        time.sleep(self._chance.uniform(1, 4))
        process.resume()

    def blip(self) -> None:
        self._job.rig.do("cut", host := self._host())
        time.sleep(self._chance.uniform(0.3, 1))
        self._job.rig.do("mend", host)

    def disk(self) -> None:
        with self._full_disk():
            self._job.train(2)

    def disk_kill(self) -> None:
        with self._full_disk():
            self.kill()
            self._job.train(1)

    def agent(self) -> bool:
        self._job.named(host := self._host(), "muster-agent").kill()
        return self._lose(host, "host-lost", "lost")

    def host(self) -> bool:
        self._job.rig.do("off", host := self._host(remote=True))
        self._job.alive.remove(host)
        return self._lose(host, "host-lost", "did not respond")

    def partition(self) -> bool:
        self._job.rig.do("cut", host := self._host(remote=True))
        return self._lose(host, "host-lost", "did not respond")

    def shutdown(self) -> bool:
        self._job.named(host := self._host(), "muster-agent").terminate()
        return self._lose(host, "preempted", "received SIGTERM")

    def coordinator(self) -> bool:
        self._job.named(HOSTS[0], "muster-coord").kill()
        self._job.blames.append(Blame("unknown", "coordinator was killed by SIGKILL", [], []))
        return True

    def _victim(self) -> int:
        """Seldom on one host twice in a row, which would use up the spare."""
        job = self._job
        last = job.blames[-1].hosts if job.blames and self._chance.random() < 0.98 else []
        return self._chance.choice([rank for rank in range(RANKS) if job.host_of(rank) not in last])

    def _host(self, *, remote: bool = False) -> str:
        return self._chance.choice([host for host in HOSTS[remote:] if self._job.ranks_on(host)])

    def _signal(self, rank: int, process: psutil.Process, number: signal.Signals) -> None:
        process.send_signal(number)
        self._job.blames.append(Blame("signal", number.name, [rank], [self._job.host_of(rank)]))

    def _lose(self, host: str, kind: str, words: str) -> bool:
        self._job.blames.append(Blame(kind, words, self._job.ranks_on(host), [host]))
        return not self._job.has_spare

    @contextlib.contextmanager
    def _full_disk(self) -> Iterator[None]:
        """The checkpoints' and the run's, from before a save until that has failed."""
        job, filler = self._job, self._job.folder / "disk/filler"
        failures = job.screen.read_text().count("cannot save the checkpoint")

        def has_failed() -> bool:
            with filler.open("ab", buffering=0) as file:  # again and again, since an old checkpoint may be deleted
                try:
                    while file.write(bytes(1 << 20)):
                        pass
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
            return job.screen.read_text().count("cannot save the checkpoint") > failures

        job.wait("a save to fail", has_failed)
        yield
        filler.unlink()


class Soak:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self._journal = Journal(folder / "journal")
        self._jobs = self._causes = self._longest = 0
        self._growth: dict[str, Usage] = {}
        self._repeated: dict[str, int] = {}
        self._landed: collections.Counter[str] = collections.Counter()
        self._problems = self._journal.problems

    def run(self, kinds: list[str]) -> bool:
        began, waiting = time.monotonic(), collections.deque(kinds)
        flags = ["--save", "disk/out", "--save-interval", "3", "--snapshot-interval", "1"]
        while waiting:
            with self._job(flags) as job:
                self._torment(job, waiting)
        last = ["--exit-interval", str(self._journal.read().furthest + 5)]
        with self._job([*flags, *last]):
            pass
        kept, self._journal = self._journal, Journal(self._folder / "journal")
        with self._job(["--save", "disk/unbroken", "--save-interval", "10000", *last]):
            pass
        self._report(kept, time.monotonic() - began)
        return not self._problems

    @contextlib.contextmanager
    def _job(self, flags: list[str]) -> Iterator[Job]:
        self._jobs += 1
        with Rig(len(HOSTS)) as rig:
            job = Job(self._folder, rig, self._journal, self._jobs, flags)
            yield job
            self._judge(job, job.finish())
            if left := job.leftovers():
                self._complain(f"left running: {', '.join(left)}")
            self._journal.read()

    def _torment(self, job: Job, waiting: collections.deque[str]) -> None:
        counts = {}
        while waiting:
            number, kind = self._landed.total() + 1, waiting.popleft()
            chance = random.Random(f"{self._seed} {number}")
            job.train(chance.randint(1, 4))
            if counts.setdefault(job.has_spare, count := job.measure()) < count:
                self._complain(f"the hosts had {counts[job.has_spare]} processes, and now have {count}")
            print(f"fault {number}: {kind}, in job {self._jobs} at step {job.journal.furthest}", file=sys.stderr)
            self._landed[kind] += 1
            if getattr(Faults(job, chance), kind.replace("-", "_"))():
                return
        job.train(1)
        psutil.Process(job.process.pid).children()[0].terminate()
        job.blames.append(Blame("preempted", "received SIGTERM", [], []))

    def _judge(self, job: Job, verdict: dict) -> None:
        causes = [each["cause"] for each in (*verdict["earlier_attempts"], verdict) if each["cause"]]
        if len(causes) != len(job.blames):
            self._complain(f"{len(job.blames)} attempts were ended, and the verdict has {len(causes)} causes")
        for blame, cause in zip(reversed(job.blames), reversed(causes), strict=False):
            self._causes += 1
            if not blame.fits(cause):
                self._complain(f"expected {blame}, and got {cause}")
        for attempt, blame in enumerate(job.blames, 2):
            if (steps := job.journal.read().repeated.get(attempt)) is not None:
                self._repeated[blame.kind] = max(self._repeated.get(blame.kind, 0), steps)
                if blame.kind == "signal" and steps > 1:
                    self._complain(f"attempt {attempt} repeated {steps} steps")
        for (name, *_), usage in job.usage.items():
            if len(usage) < 4 or len(job.blames) < 4:
                continue
            # The first restart imports and allocates what all later ones use, and a log is opened at its first line.
            settled = map(max, *usage[: len(usage) // 4 + 2])
            grown = Usage(*(last - early for early, last in zip(settled, usage[-1], strict=True)))
            self._growth[name] = Usage(*map(max, grown, self._growth.get(name, Usage(0, 0))))
            if grown.descriptors > 0 or grown.memory > MOST_GROWTH:
                self._complain(f"{name} grew by {grown}: {usage}")
        self._longest = max(self._longest, verdict["attempts"])

    def _complain(self, text: str) -> None:
        self._problems.append(f"job {self._jobs}: {text}")
        print(self._problems[-1], file=sys.stderr)

    def _report(self, broken: Journal, seconds: float) -> None:
        out, unbroken = self._folder / "disk/out", self._folder / "disk/unbroken"
        samples = [sample for steps in broken.kept for step in steps for sample in step]
        losses, expected = (read_losses(folder) for folder in (out, unbroken))
        checks = {
            "the final weights are the unbroken run's": weights(out) == weights(unbroken),
            "the kept steps had the unbroken run's samples": broken.kept == self._journal.kept,
            "no sample was used twice": len(set(samples)) == len(samples) > 0,
            "the logged losses are the unbroken run's": losses == sorted(set(losses) & set(expected)),
            "no unfinished file is left": not list(out.rglob(".*.tmp")) and not unfinished_saves(out / "checkpoints"),
        }
        self._problems += [f"it is false that {text}" for text, holds in checks.items() if not holds]
        print("| Fault | Times |\n|---|---|")
        print(*(f"| {kind} | {self._landed[kind]} |" for kind in COUNTS if kind in self._landed), sep="\n")
        print(f"\n{self._landed.total()} faults in {seconds / 60:.0f} minutes, with {self._causes} causes judged")
        print(f"{self._jobs - 1} runs of the command, the longest of {self._longest} attempts")
        print("most steps repeated:", ", ".join(f"{steps} after {kind}" for kind, steps in self._repeated.items()))
        print(f"{len(broken.kept[0])} steps kept, with {len(samples)} samples and {len(losses)} logged losses\n")
        print("| Process | Most descriptors gained | Most memory gained |\n|---|---|---|")
        for name, grown in sorted(self._growth.items()):
            print(f"| {name} | {grown.descriptors} | {grown.memory >> 10} KiB |")
        print("", *(f"{'yes' if holds else 'NO'}: {text}" for text, holds in checks.items()), sep="\n")
        print("", f"Problems: {len(self._problems)}", *self._problems, sep="\n")


def unfinished_saves(folder: Path) -> list[Path]:
    return [each for each in folder.glob("step-*") if not (each / "manifest.json").exists()]


def weights(folder: Path) -> bytes:
    return (folder / "model.safetensors").read_bytes()


def read_losses(folder: Path) -> list[tuple[int, float]]:
    return [(row["step"], row["loss"]) for row in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]


def schedule(counts: dict[str, int], chance: random.Random) -> list[str]:
    """The first job meets only light faults for a long time, so that a leak can show."""
    light, grave = ([kind for kind, n in counts.items() for _ in range(n) if (kind in GRAVE) == g] for g in (0, 1))
    chance.shuffle(light)
    opening, rest = light[: len(light) // 3], light[len(light) // 3 :] + grave
    chance.shuffle(rest)
    return opening + rest


def furnish(folder: Path) -> None:
    """Random words, enough for one epoch to outlast the soak."""
    words, chance = [f"w{number}" for number in range(63)], random.Random(0)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate([*words, "</s>"])}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    (folder / "corpus.txt").write_text("\n".join(" ".join(chance.choices(words, k=500)) for _ in range(3000)))
    os.environ["MUSTER_CACHE"] = str(folder / "cache")
    data.prepare(folder / "corpus.txt", folder / "tokenizer", output_prefix=folder / "corpus")
    (folder / "job.py").write_text(JOB)


@contextlib.contextmanager
def small_disk(path: Path) -> Iterator[None]:
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help=f"of the {sum(COUNTS.values())} faults")
    parser.add_argument("--only", default=",".join(COUNTS), help="of: %(default)s")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the screens and runs there at the end")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")).difference(COUNTS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if os.geteuid() != 0 or not shutil.which("ip") or not os.path.exists("/usr/sbin/sshd"):
        parser.error("this needs root, iproute2 and openssh-server")
    counts = {kind: max(round(COUNTS[kind] * args.scale), 1) for kind in args.only.split(",")}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the hosts are taken down

    with tempfile.TemporaryDirectory(prefix="muster-soak-") as name, small_disk((folder := Path(name)) / "disk"):
        furnish(folder)
        try:
            return 0 if Soak(folder, args.seed).run(schedule(counts, random.Random(args.seed))) else 1
        except Broken as error:
            print(error, file=sys.stderr)
            return 1
        finally:
            if args.keep:
                shutil.copytree(folder, args.keep, dirs_exist_ok=True, ignore=shutil.ignore_patterns("filler"))


if __name__ == "__main__":
    sys.exit(main())
