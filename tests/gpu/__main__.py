"""Run Muster on a real GPU for under eight minutes, and write one file with all that happened."""

import argparse
import collections
import json
import os
import platform
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

from tests.gpu.cases import CASES
from tests.gpu.harness import STOP_GRACE, OutOfTime, Skip, Trial

FORMAT = 1
# Each phase ends by this share of the time, so that a slow one leaves some for the next.
PHASES = {"versions": 0.25, "connect": 0.35, "together": 0.8, "alone": 1.0}
SECONDS, CASE_SECONDS, SHORTEST_START = 450, 120, 0.02


class Session:
    def __init__(self, options, folder):
        self.machine = SimpleNamespace(is_rehearsal=options.rehearse, sharing=None, packages={}, gpus=[], stock=None)
        self.results = {}
        self._options, self._folder, self._began = options, folder, time.monotonic()
        self._trials, self._saving, self._is_interrupted = [], threading.Lock(), False

    def run_phase(self, phase):
        options = self._options
        end = self._began + PHASES[phase] * options.seconds
        cases = [case for case in CASES if case.phase == phase]
        if options.only and phase in ("together", "alone"):
            cases = [case for case in cases if case.__name__ in options.only]
        waiting = collections.deque(cases)

        def work():
            while waiting:
                try:
                    case = waiting.popleft()
                except IndexError:
                    return
                self._run_case(case, end)

        lanes = [threading.Thread(target=work, daemon=True) for _ in range(options.jobs if phase == "together" else 1)]
        for lane in lanes:
            lane.start()
        for lane in lanes:
            lane.join(max(end + STOP_GRACE + 2 - time.monotonic(), 0))
        for case in cases:
            if case.__name__ not in self.results:
                self._report(case, {"status": "timed out", "why": "the harness itself was stuck"})

    def interrupt(self, *_):
        self._is_interrupted = True
        for trial in self._trials:
            trial.deadline = 0

    def _run_case(self, case, end):
        began = time.monotonic()
        if self._is_interrupted or end - began < SHORTEST_START * self._options.seconds:
            why = "interrupted" if self._is_interrupted else f"no time was left; try GPU_ARGS='--only {case.__name__}'"
            self._report(case, {"status": "not run", "why": why})
            return
        trial = Trial(self._folder / case.__name__, self.machine, min(end, began + self._options.case_seconds))
        self._trials.append(trial)
        try:
            case(trial)
            status, why = "passed", ""
        except Skip as skip:
            status, why = "skipped", str(skip)
        except OutOfTime:
            status, why = "timed out", ""
        except Exception as error:
            status, why = "failed", f"{type(error).__name__}: {error}"
            trial.notes["traceback"] = traceback.format_exc()
        trial.close()
        result = {
            "status": "failed" if trial.problems and status != "timed out" else status,
            "why": "; ".join(filter(None, [*trial.problems, why])),
            "seconds": round(time.monotonic() - began, 1),
        }
        self._report(case, result | {"notes": trial.notes, "commands": trial.commands, "files": trial.files()})

    def _report(self, case, result):
        """Writes the whole file again, so that it is complete however the session ends."""
        with self._saving:
            self.results[case.__name__] = result
            print(
                f"{result['status']:10}{result.get('seconds', 0):5.0f}s  {case.__name__}  {result['why']}", flush=True
            )
            if not (self.machine.gpus or self.machine.is_rehearsal):
                return  # The results of an earlier run on a GPU are worth more than this.
            content = {
                "format": FORMAT,
                "rehearsal": self.machine.is_rehearsal,
                "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
                "seconds": round(time.monotonic() - self._began),
                "python": sys.version,
                "platform": platform.platform(),
                "gpus": self.machine.gpus,
                "packages": self.machine.packages,
                "sharing": self.machine.sharing,
                "summary": {name: each["status"] for name, each in self.results.items()},
                "cases": self.results,
            }
            temporary = Path(f"{self._options.output}.tmp")
            temporary.write_text(json.dumps(content, indent=1))
            temporary.replace(self._options.output)


def parse():
    parser = argparse.ArgumentParser(prog="make gpu GPU_ARGS=", description=__doc__)
    names = [case.__name__ for case in CASES]
    jobs = min(max(len(os.sched_getaffinity(0)) // 3, 1), 4)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU and gloo, to test this harness")
    parser.add_argument("--output", type=Path, help="(default: gpu-results.json, or gpu-rehearsal.json)")
    parser.add_argument("--only", nargs="+", choices=names, metavar="CASE", help=", ".join(names))
    parser.add_argument("--jobs", type=int, choices=range(1, 9), default=jobs, help="cases that run at the same time")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the deadline of the whole run")
    parser.add_argument("--case-seconds", type=float, default=CASE_SECONDS, help="the deadline of one case")
    options = parser.parse_args()
    options.output = options.output or Path("gpu-rehearsal.json" if options.rehearse else "gpu-results.json")
    if not os.access(options.output.absolute().parent, os.W_OK):
        parser.error(f"cannot write {options.output}")
    return options


def main():
    options = parse()
    with tempfile.TemporaryDirectory(prefix="muster-gpu-", ignore_cleanup_errors=True) as folder:
        session = Session(options, Path(folder))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, session.interrupt)
        for phase in PHASES:
            session.run_phase(phase)
            if not (session.machine.gpus or options.rehearse):
                print(f"make gpu: found no GPU that the torch of {sys.executable} can use.", file=sys.stderr)
                print(
                    "Name another Python with PYTHON=..., or run on the CPU with GPU_ARGS=--rehearse.", file=sys.stderr
                )
                return 2
    counts = collections.Counter(result["status"] for result in session.results.values())
    print(", ".join(f"{count} {status}" for status, count in counts.items()), f"- see {options.output}")
    if options.rehearse:
        print("This was a rehearsal on the CPU. It shows nothing about GPUs.")
    return 0 if counts.keys() <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
