"""One case's folder, its commands and its deadline."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]
SCENARIOS = str(Path(__file__).with_name("scenarios.py"))
MUSTER = (sys.executable, "-m", "muster")
STOP_GRACE = 6
_MOST_CHARACTERS = 400_000  # Of one output or file.
_KEPT_FILES = ("record-*", "home/runs/*/events.jsonl", "home/runs/*/attempt-*/*.stderr", "*/metrics.jsonl")


class Skip(Exception):
    pass


class OutOfTime(Exception):
    pass


def read(path):
    """The file's text. Of a long one, the start and the end."""
    text, half = Path(path).read_text(errors="replace"), _MOST_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[cut]\n{text[-half:]}"


class Trial:
    """`machine` holds what the first cases have found out, for the later ones."""

    def __init__(self, folder, machine, deadline):
        self.folder, self.machine, self.deadline = folder, machine, deadline
        self.on_gpu = not machine.is_rehearsal
        self.commands, self.notes, self.problems = [], {}, []
        self._processes = []
        folder.mkdir()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MUSTER_", "SLURM_"))}
        self.env = inherited | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
            "PYTHON_EXEC": sys.executable,
            "MUSTER_HOME": str(folder / "home"),
            "MUSTER_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_DEBUG": "WARN",
            "SCENARIO_DEVICE": "cuda" if self.on_gpu else "cpu",
            "SCENARIO_SHARING": machine.sharing or "",
        }
        if machine.is_rehearsal:
            self.env["CUDA_VISIBLE_DEVICES"] = ""

    def expect(self, condition, text):
        """Notes a failure and goes on, since a run on a GPU should show all that it can."""
        if not condition:
            self.problems.append(f"expected {text}")

    def needs(self, *packages):
        if missing := [name for name in packages if not self.machine.packages.get(name)]:
            raise Skip(f"needs {', '.join(missing)}")

    def start(self, *argv, env=None):
        # Output goes to files, because a process that is stuck in the driver would keep a pipe open.
        stem = self.folder / f"command-{len(self._processes)}"
        with open(f"{stem}.out", "w") as stdout, open(f"{stem}.err", "w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            process = subprocess.Popen(
                argv, cwd=self.folder, env=self.env | (env or {}), start_new_session=True, **streams
            )
        process.stem, process.began, process.settings, process.result = stem, time.monotonic(), env, None
        self._processes.append(process)
        return process

    def finish(self, process):
        self.wait_until(lambda: process.poll() is not None)
        return self._record(process)

    def wait_until(self, condition):
        while not condition():
            if time.monotonic() > self.deadline:
                raise OutOfTime
            time.sleep(0.05)

    def run(self, *argv, env=None):
        return self.finish(self.start(*argv, env=env))

    def muster(self, *args, env=None):
        return self.run(*MUSTER, *args, env=env)

    def start_scenario(self, name, *flags, ranks=2, env=None):
        if ranks > 1 and not self.machine.sharing and "SCENARIO_SHARING" not in (env or {}):
            raise Skip("needs two ranks in one NCCL group, which did not work here")
        return self.start(*MUSTER, "run", "-n", str(ranks), "--shutdown-timeout=2", *flags, SCENARIOS, name, env=env)

    def finish_job(self, process):
        """The command's result, with its `verdict`, and that verdict's `cause` or {}."""
        result = self.finish(process)
        result.verdict = json.loads(self.muster("why", "--json").stdout)
        result.cause = result.verdict["cause"] or {}
        return result

    def scenario(self, name, *flags, **options):
        return self.finish_job(self.start_scenario(name, *flags, **options))

    def has_record(self, name, rank=0):
        return (self.folder / f"record-{name}-{rank}.json").exists()

    def record(self, name, rank=0):
        """What a scenario has written with `record`."""
        return json.loads((self.folder / f"record-{name}-{rank}.json").read_text())

    def close(self):
        """Ends what still runs. When its command is killed, Muster stops the job and its processes."""
        for number, grace in ((signal.SIGTERM, STOP_GRACE - 1), (signal.SIGKILL, 1)):
            running, end = [each for each in self._processes if each.poll() is None], time.monotonic() + grace
            for process in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            for process in running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(end - time.monotonic(), 0))
        for process in self._processes:
            self._record(process)

    def files(self):
        paths = sorted(path for pattern in _KEPT_FILES for path in self.folder.glob(pattern))
        return {str(path.relative_to(self.folder)): read(path) for path in paths}

    def _record(self, process):
        if process.result is None:
            fields = {
                "argv": process.args,
                "env": process.settings,
                "code": process.returncode,
                "seconds": round(time.monotonic() - process.began, 2),
                "stdout": read(f"{process.stem}.out"),
                "stderr": read(f"{process.stem}.err"),
            }
            self.commands.append(fields)
            process.result = SimpleNamespace(**fields)
        return process.result
