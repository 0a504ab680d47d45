"""Run real training repositories with their own commands, without and with `muster` in front.

    python benchmarks/repositories.py FOLDER_OF_CLONES [--only nanoGPT,trl] [--phases plain,muster]

Run it on an idle machine with no GPU. `--list` names the repositories and their commits. Clone each into
FOLDER_OF_CLONES/NAME, and make FOLDER_OF_CLONES/NAME/.venv a virtual environment, or a link to one, that has the
repository's requirements and Muster. Missing clones are skipped. The clones are not changed: each is copied to a
scratch folder, where it trains a tiny model for a few steps on 2 gloo ranks. Everything runs in a network namespace
that has only loopback, so nothing is downloaded and no telemetry leaves.

The phases:
  warm-up   runs the command once, unmeasured, to compile bytecode and fill the libraries' own caches
  plain     runs the command without Muster
  muster    runs it twice with `muster` in front, starting from empty Muster folders
  fault     plants an exception on rank 1, and checks the rank and the line in Muster's verdict
  torchrun  repeats `plain` and `muster` with the job started directly by torchrun, where the table has that command
  start     for a repository that cannot train on a CPU, runs its command without and with Muster until it fails

Times run from the start of the command until the first step's output appears. CPU seconds are summed over all of the
command's processes, including those that have already exited.

The exit code is 1 if a check fails or Muster warns. DeepSpeed compiles an extension during its warm-up, which takes
over a minute; set TORCH_EXTENSIONS_DIR to keep it for the next run.
"""

import argparse
import contextlib
import ctypes
import fcntl
import itertools
import json
import os
import re
import shlex
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from repository_table import REPOSITORIES, Edit, Repository, Training

PHASES = ("warm-up", "plain", "muster", "fault", "torchrun", "start")
RANKS = 2
PLANTED = 'if __import__("torch").distributed.get_rank() == 1: raise RuntimeError("planted by the benchmark")'
INHERITED_VARIABLES = ("LANG", "LC_ALL", "LD_LIBRARY_PATH", "USER", "TORCH_EXTENSIONS_DIR")
FIXED_VARIABLES = {
    "PYTHONUNBUFFERED": "1",  # so that the first step is seen when it happens
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
}
IN_NAMESPACE = "BENCHMARK_IN_NAMESPACE"
PR_SET_CHILD_SUBREAPER = 36
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Failure(Exception):
    """A repository could not be set up."""


@dataclass
class Launch:
    """One run of a command."""

    exit_code: int | None  # None if it timed out
    screen: str
    losses: list[str]
    cpu_seconds: float | None  # None if it did not reach a step
    wall_seconds: float | None
    verdict: dict[str, Any] = field(default_factory=dict)  # from `muster why --json`
    runs: list[dict[str, Any]] = field(default_factory=list)  # the new ones in `muster ps --json`

    @property
    def trained(self) -> bool:
        return self.exit_code == 0 and self.cpu_seconds is not None

    @property
    def cause(self) -> dict[str, Any]:
        return self.verdict.get("cause") or {}

    def muster_lines(self) -> list[str]:
        return re.findall(r"\bmuster: [^\r\n]*", self.screen)


@dataclass
class Comparison:
    """Launches of one command: without Muster, Muster's first, and Muster's later ones."""

    old: list[Launch] = field(default_factory=list)
    first: list[Launch] = field(default_factory=list)
    second: list[Launch] = field(default_factory=list)

    @property
    def with_muster(self) -> list[Launch]:
        return self.first + self.second


@dataclass
class Result:
    repository: Repository
    documented: Comparison = field(default_factory=Comparison)
    torchrun: Comparison = field(default_factory=Comparison)
    failing: Launch | None = None  # the launch of the `fault` or `start` phase
    old_exit_code: int | None = None  # of the `start` phase without Muster
    planted_at: str = ""  # FILE:LINE
    error: str = ""


# Running commands


def isolate() -> None:
    """Go on in a network namespace that has only loopback, as the parent of every orphaned process of a launch."""
    if not os.environ.get(IN_NAMESPACE):
        unshare = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {IN_NAMESPACE: "1"})
    socket.sethostname("localhost")  # torchrun connects to the host's name, which must resolve in here
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot become a subreaper")


def cpu_seconds_of_descendants() -> float:
    """A process that has exited counts in its parent's times, or as a zombie until `end_descendants` reaps it."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def end_descendants() -> None:
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=1)


class Sandbox:
    """A scratch copy of one clone, with its own home folder and caches."""

    def __init__(self, repository: Repository, clone: Path, scratch: Path, timeout: float) -> None:
        self.repository, self.scratch, self.timeout = repository, scratch, timeout
        self.copy = scratch / "clone"
        self.folder = self.copy / repository.folder
        programs = (clone / ".venv").resolve() / "bin"
        if not (programs / "muster").exists():
            raise Failure(f"{clone / '.venv'} is not a virtual environment that has Muster")
        shutil.copytree(clone, self.copy, symlinks=True, ignore=shutil.ignore_patterns(".git", ".venv"))
        for name in ("home", "tmp", "screens"):
            (scratch / name).mkdir()

        self.env = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        self.env |= FIXED_VARIABLES | repository.variables
        self.env |= {"PATH": f"{programs}:{os.defpath}", "HOME": str(scratch / "home"), "TMPDIR": str(scratch / "tmp")}
        # These default to folders under XDG_CACHE_HOME, and must stay filled when that changes.
        for name in ("HF_HOME", "TORCH_EXTENSIONS_DIR", "MPLCONFIGDIR"):
            self.env.setdefault(name, str(scratch / "home" / name.lower()))
        if repository.import_path:
            self.env["PYTHONPATH"] = str((self.copy / repository.import_path).resolve())
        self.use_muster_folders("documented")

    def use_muster_folders(self, label: str) -> None:
        """Switch to the folders with this label, which are empty until Muster has run with them."""
        for name in ("MUSTER_HOME", "MUSTER_CACHE", "XDG_CACHE_HOME"):
            self.env[name] = str(self.scratch / label / name.lower())

    def apply(self, edit: Edit) -> None:
        path = self.copy / edit.file
        text, count = re.subn(edit.pattern, edit.replacement, path.read_text())
        if not count:
            raise Failure(f"{edit.pattern!r} is not in {edit.file}; use {self.repository.source}")
        path.write_text(text)

    def write_inputs(self, function: str) -> None:
        written = self._capture("python", str(Path(__file__).resolve().with_name("repository_inputs.py")), function)
        if written.returncode:
            raise Failure(f"cannot write its model and data:\n{written.stderr[-2000:]}")

    def plant_exception(self, training: Training) -> str:
        """Make rank 1 raise an exception, and return the place as FILE:LINE."""
        path = self.copy / training.fault_file
        text = path.read_text()
        found = re.search(rf"(?m)^( *){re.escape(training.fault_before)}", text)
        if not found:
            raise Failure(f"no line of {training.fault_file} starts with {training.fault_before!r}")
        before, after = text[: found.start()], text[found.start() :]
        path.write_text(f"{before}{found[1]}{PLANTED}\n{after}")
        line = before.count("\n") + 1
        return f"{path}:{line}"

    def launch(self, label: str, command: str, *, muster: bool) -> Launch:
        if muster:
            earlier = {run["run"] for run in self._ask_muster("ps", "--all") or []}
            launch = self._measure(label, ["muster", *shlex.split(command)])
            launch.runs = [run for run in self._ask_muster("ps", "--all") or [] if run["run"] not in earlier]
            if launch.runs:
                launch.verdict = self._ask_muster("why") or {}
        else:
            launch = self._measure(label, shlex.split(command))
        report_progress(self.repository, label, launch)
        return launch

    def _measure(self, label: str, argv: list[str]) -> Launch:
        training = self.repository.training
        first_step = training and (training.first_step or training.loss)
        shutil.rmtree(self.folder / self.repository.output, ignore_errors=True)
        screen = self.scratch / "screens" / f"{label}.txt"
        files = [screen, self.folder / self.repository.log] if self.repository.log else [screen]

        def output() -> str:
            return "".join(file.read_text(errors="replace") for file in files if file.exists())

        cpu_seconds = wall_seconds = None
        started = time.monotonic()
        with screen.open("ab") as sink:
            streams = {"stdin": subprocess.DEVNULL, "stdout": sink, "stderr": sink}
            process = subprocess.Popen(argv, cwd=self.folder, env=self.env, start_new_session=True, **streams)
        try:
            while process.poll() is None and time.monotonic() < started + self.timeout:
                if first_step and wall_seconds is None and re.search(first_step, output()):
                    wall_seconds, cpu_seconds = time.monotonic() - started, cpu_seconds_of_descendants()
                time.sleep(0.02)
            exit_code = process.poll()
        finally:
            end_descendants()
        text = output()
        screen.write_text(text)
        # A progress bar prints the same loss each time that it is drawn.
        losses = [loss for loss, _ in itertools.groupby(re.findall(training.loss, text))] if training else []
        return Launch(exit_code, text, losses, cpu_seconds, wall_seconds)

    def _capture(self, *argv: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(argv, cwd=self.folder, env=self.env, capture_output=True, text=True, check=False)

    def _ask_muster(self, *arguments: str) -> Any:
        answer = self._capture("muster", *arguments, "--json")
        return json.loads(answer.stdout) if answer.returncode == 0 else None


def compare(sandbox: Sandbox, label: str, command: str, phases: Iterable[str], rounds: int) -> Comparison:
    comparison = Comparison()
    sandbox.use_muster_folders(label)
    if "muster" in phases:
        comparison.first.append(sandbox.launch(f"{label}-first", command, muster=True))
    for number in range(1, rounds + 1):
        if "plain" in phases:
            comparison.old.append(sandbox.launch(f"{label}-old-{number}", command, muster=False))
        if "muster" in phases:
            comparison.second.append(sandbox.launch(f"{label}-second-{number}", command, muster=True))
    return comparison


def run_phases(result: Result, sandbox: Sandbox, phases: list[str], rounds: int) -> None:
    repository, training = result.repository, result.repository.training
    for edit in repository.edits:
        sandbox.apply(edit)
    if training is None:
        result.old_exit_code = sandbox.launch("start-old", repository.command, muster=False).exit_code
        result.failing = sandbox.launch("start", repository.command, muster=True)
        return
    if training.inputs:
        sandbox.write_inputs(training.inputs)
    if "warm-up" in phases:
        sandbox.launch("warm-up", repository.command, muster=False)
    result.documented = compare(sandbox, "documented", repository.command, phases, rounds)
    if "torchrun" in phases and training.torchrun:
        if training.torchrun == repository.command and result.documented.old and result.documented.second:
            result.torchrun = result.documented
        else:
            result.torchrun = compare(sandbox, "torchrun", training.torchrun, ("plain", "muster"), rounds)
    if "fault" in phases:
        sandbox.use_muster_folders("documented")  # with what the `muster` phase learned
        result.planted_at = sandbox.plant_exception(training)
        result.failing = sandbox.launch("fault", repository.command, muster=True)


def has_work(repository: Repository, phases: list[str]) -> bool:
    if repository.training is None:
        return "start" in phases
    if "torchrun" in phases and repository.training.torchrun:
        return True
    return any(phase in phases for phase in ("plain", "muster", "fault"))


# Judging the launches


def supervision(launches: list[Launch]) -> str:
    """Say whether Muster started the ranks itself, or only knew them as ranks."""
    if not launches:
        return "-"
    counted = any(run["ranks"] == RANKS for launch in launches for run in launch.runs)
    announced = any(re.search(rf"muster: (run \S+: )?\S+ on {RANKS} ranks", launch.screen) for launch in launches)
    # Preflight reads the script of a launch that was taken over, and may refuse it before any rank starts.
    refused = any(launch.cause.get("kind") == "check" and launch.cause["where"] for launch in launches)
    if (counted and announced) or refused:
        return "taken over"
    # A command that Muster sees as one process could only ever be rank 0.
    if counted or any(rank > 0 for launch in launches for rank in launch.cause.get("ranks", ())):
        return "watched"
    return "NEITHER"


def same_losses(comparison: Comparison) -> str:
    launches = comparison.old + comparison.with_muster
    if not all(launch.trained for launch in launches):
        return "FAILED"
    if not comparison.old or not comparison.with_muster:
        return "-"
    return "same" if all(launch.losses == launches[0].losses for launch in launches) else "DIFFERENT"


def warnings(comparison: Comparison) -> list[str]:
    lines = [line for launch in comparison.with_muster for line in launch.muster_lines()]
    return list(dict.fromkeys(line for line in lines if re.search("warning|has no effect", line)))


def fault_verdict(result: Result) -> str:
    if not result.failing or not result.planted_at:
        return "-"
    cause = result.failing.cause
    if result.failing.exit_code in (0, None) or "planted by the benchmark" not in cause.get("summary", ""):
        return "WRONG CAUSE"
    if cause["ranks"] != [1]:
        return "WRONG RANK"
    where = (cause["where"] or "").lstrip("./")  # it is relative to the job's folder, or absolute
    return "right" if where and result.planted_at.endswith(f"/{where}") else "WRONG LINE"


def median_times(launches: list[Launch]) -> tuple[float, float] | None:
    """Return the CPU and wall seconds to the first step, if every launch trained."""
    if not launches or not all(launch.trained for launch in launches):
        return None
    cpu = statistics.median(launch.cpu_seconds or 0 for launch in launches)
    return cpu, statistics.median(launch.wall_seconds or 0 for launch in launches)


# Printing


def describe_cause(launch: Launch) -> str:
    cause = launch.cause
    if not cause:
        return "timed out" if launch.exit_code is None else f"exit {launch.exit_code}"
    return f"{cause['kind']} on ranks {cause['ranks']} at {cause['where']}: {cause['summary'][:100]}"


def report_progress(repository: Repository, label: str, launch: Launch) -> None:
    if launch.trained:
        outcome = f"{launch.cpu_seconds:.1f} s CPU, {launch.wall_seconds:.1f} s wall, losses {', '.join(launch.losses)}"
    else:
        outcome = describe_cause(launch)
    lines = [f"{repository.name} {label}: {outcome}"]
    lines += [f"    {line}" for line in launch.muster_lines() if re.search("warm|cold|error:", line)]
    print("\n".join(lines), file=sys.stderr, flush=True)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    if rows:
        print(f"\n{title}\n")
        for cells in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(cells)} |")


def print_times(title: str, comparisons: dict[str, Comparison]) -> None:
    def row(name: str, losses: str, times: list[tuple[float, float] | None]) -> list[str]:
        old, _, second = times
        ratio = f"{second[0] / old[0]:.2f}" if old and second else "-"
        return [name, losses, *(f"{each[0]:.1f} / {each[1]:.1f}" if each else "-" for each in times), ratio]

    rows, complete = [], []
    for name, comparison in comparisons.items():
        if comparison.old or comparison.with_muster:
            times = [median_times(launches) for launches in (comparison.old, comparison.first, comparison.second)]
            rows.append(row(name, same_losses(comparison), times))
            if all(times):
                complete.append(times)
    if len(complete) > 1:
        columns = zip(*complete, strict=True)
        sums = [(sum(cpu for cpu, _ in column), sum(wall for _, wall in column)) for column in columns]
        rows.append(row(f"sum of {len(complete)}", "", sums))
    header = ["Repository", "Losses", "Old launcher", "Muster, first", "Muster, second", "CPU, second / old"]
    print_table(f"{title}: CPU seconds / wall seconds to the first step", header, rows)


def print_results(results: list[Result]) -> bool:
    """Print the tables, and return whether every check passed."""
    trained, started, notes = [], [], []
    passed = True
    for result in results:
        name, style = result.repository.name, result.repository.style
        if result.error:
            notes.append(f"{name}: {result.error}")
            continue
        launches = result.documented.with_muster + ([result.failing] if result.failing else [])
        seen, losses, fault = supervision(launches), same_losses(result.documented), fault_verdict(result)
        warned = list(dict.fromkeys(warnings(result.documented) + warnings(result.torchrun)))
        notes += [f"{name}: {line}" for line in warned]
        if result.repository.training:
            trained.append([name, style, seen, losses, str(len(warned)), fault])
        elif result.failing:
            exit_codes = f"{result.old_exit_code} / {result.failing.exit_code}"
            started.append([name, style, seen, exit_codes, describe_cause(result.failing)])
        # Each way to fail is written in capitals.
        if any(word.isupper() for word in (seen, losses, fault, same_losses(result.torchrun))):
            passed = False

    header = ["Repository", "Style", "Ranks", "Losses", "Warnings", "Planted exception"]
    print_table("Trained on a CPU", header, trained)
    header = ["Repository", "Style", "Ranks", "Exit code, old / Muster", "Verdict"]
    print_table("Run as far as they go without a GPU", header, started)
    print_times("Documented commands", {result.repository.name: result.documented for result in results})
    print_times("Started directly by torchrun", {result.repository.name: result.torchrun for result in results})
    if notes:
        print("", *notes, sep="\n")
    return passed and not notes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [repository.name for repository in REPOSITORIES]
    parser.add_argument("clones", nargs="?", type=Path, metavar="FOLDER_OF_CLONES")
    parser.add_argument("--only", default=",".join(names), metavar="NAME,...", help="the repositories to run (all)")
    parser.add_argument("--phases", default=",".join(PHASES), metavar="PHASE,...", help="the phases to run (all)")
    parser.add_argument("--rounds", type=int, default=1, help="repeat the old and second launches, and give medians")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each launch (300)")
    parser.add_argument("--keep", action="store_true", help="keep the scratch folder, with each launch's output")
    parser.add_argument("--list", action="store_true", help="list the repositories, and exit")
    options = parser.parse_args()
    options.only, options.phases = options.only.split(","), options.phases.split(",")
    for given, known in ((options.only, names), (options.phases, PHASES)):
        if unknown := [each for each in given if each not in known]:
            parser.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    if not options.list and not (options.clones and any((options.clones / name).is_dir() for name in options.only)):
        parser.error("name a folder that holds clones of the repositories that --list prints")
    return options


def main() -> int:
    options = parse_arguments()
    if options.list:
        rows = [[each.name, each.source, each.style] for each in REPOSITORIES]
        print_table("Repositories", ["Name", "Source and commit", "Style"], rows)
        return 0
    isolate()
    scratch = Path(tempfile.mkdtemp(prefix="repos-")).resolve()
    if options.keep:
        print(f"each launch's output is kept in {scratch}/NAME/screens", file=sys.stderr)
    results = []
    try:
        for repository in REPOSITORIES:
            clone = options.clones / repository.name
            if repository.name not in options.only or not has_work(repository, options.phases):
                continue
            if not clone.is_dir():
                print(f"{repository.name}: skipped, since {clone} does not exist", file=sys.stderr)
                continue
            result = Result(repository)
            results.append(result)
            try:
                sandbox = Sandbox(repository, clone, scratch / repository.name, options.timeout)
                run_phases(result, sandbox, options.phases, options.rounds)
            except (Failure, OSError) as error:
                result.error = str(error)
    finally:
        if not options.keep:
            shutil.rmtree(scratch)
    return 0 if print_results(results) else 1


if __name__ == "__main__":
    sys.exit(main())
