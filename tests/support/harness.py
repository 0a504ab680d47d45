"""Runs the installed `muster`, and its peers, as a user would."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]

# The outer shell's own settings must not decide what a test sees.
_DROPPED = ("CUDA_", "OMP_", "PET_", "TORCH", "MUSTER_", "PYTEST_", "PYTHONUNBUFFERED", "PYTHONPATH", "PYTHON_EXEC")


def hurried(**constants):
    """The `muster` command with shorter waits, such as `engines__wait_notices__FIRST_NOTICE=0.2`."""
    lines = ["import importlib, sys"]
    for name, value in constants.items():
        module, _, constant = name.replace("__", ".").rpartition(".")
        lines.append(f"module = importlib.import_module('muster.{module}'); module.{constant}")
        lines.append(f"module.{constant} = {value!r}")
    return sys.executable, "-c", "\n".join([*lines, "from muster.cli import main; sys.exit(main())"])


def wait_until(condition, timeout=60, interval=0.02):
    """The first true value of `condition()`. The timeout only bounds a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout}s"
        time.sleep(interval)
    return value


class Workspace:
    def __init__(self, root):
        self.path = root / "work"
        self.path.mkdir()
        self.home = root / "home"
        self.mark = uuid.uuid4().hex
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.env |= {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "MUSTER_HOME": str(self.home),
            "PYTHON_TEST_MARK": self.mark,
        }
        self._started = []

    def write(self, name, text, *, executable=False):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        if executable:
            path.chmod(0o755)
        return path

    def start(self, *argv, env=None, **options):
        """`env` adds variables, or with None removes them."""
        merged = {name: value for name, value in (self.env | (env or {})).items() if value is not None}
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        defaults |= {"cwd": self.path, "text": True, "start_new_session": True}
        if options.get("text", True):
            defaults["errors"] = "surrogateescape"
        process = subprocess.Popen([os.fspath(arg) for arg in argv], env=merged, **(defaults | options))
        self._started.append(process)
        return process

    def run(self, *argv, input=None, timeout=200, **options):
        process = self.start(*argv, **({} if input is None else {"stdin": subprocess.PIPE}), **options)
        stdout, stderr = process.communicate(input, timeout=timeout)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def muster(self, *args, code=0, **options):
        """Runs to the end, and checks the exit code unless `code` is None."""
        result = self.run("muster", *args, **options)
        assert code in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def why(self, *args, **options):
        return json.loads(self.muster("why", "--json", *args, **options).stdout)

    def wait_for(self, *names):
        wait_until(lambda: all((self.path / name).exists() for name in names))

    def processes(self):
        """Every live process that descends from a command started here, known by a variable that it inherited."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("PYTHON_TEST_MARK") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def close(self):
        left = self.processes()
        names = [process.as_dict(["pid", "name", "cmdline"]) for process in left]
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        for process in self._started:
            with process:
                process.kill()
        assert not left, f"left running: {names}"


class Live:
    """A job under way, and what it says."""

    def __init__(self, ws, *argv, name="screen", **options):
        self._ws, self._screen, self._read = ws, ws.path / name, 0
        with self._screen.open("w") as screen:
            self.process = ws.start(*argv, stderr=screen, **options)

    @property
    def said(self):
        return self._screen.read_text()

    def says(self, pattern):
        """Waits for it, after whatever was awaited before."""
        regex = re.compile(pattern)
        try:
            wait_until(lambda: self.process.poll() is not None or regex.search(self.said, self._read))
        finally:
            found = regex.search(self.said, self._read)
            assert found, f"no {pattern!r} in:\n{self.said}"
        self._read = found.end()

    def press_ctrl_c(self):
        """Sends SIGINT to the process group as a terminal does, except to the `nsenter` of `Rig.on`.

        That would die at once, and the job would seem to have ended before it had answered.
        """
        leader = psutil.Process(self.process.pid)
        for process in (leader, *leader.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getpgid(process.pid) == leader.pid and process.name() != "nsenter":
                    process.send_signal(signal.SIGINT)

    def release(self, name):
        (self._ws.path / name).write_text("go")

    def finish(self, code=0):
        stdout, _ = self.process.communicate(timeout=100)
        assert self.process.returncode == code, self.said
        return stdout
