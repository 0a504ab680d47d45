"""A user at the login node of a real Slurm on the test hosts."""

import json
import os
import re
import sys
import time

import psutil

from tests.support.harness import ROOT, Live, wait_until
from tests.support.hosts import muster_on

# The image is busybox. These make this very Python, with its libraries, the image's.
_PYTHON = ["/usr/bin/python3", os.path.realpath(sys.executable)] if sys.base_prefix == "/usr" else [sys.base_prefix]
_NEEDED = dict.fromkeys(["/lib", "/usr/lib", *_PYTHON, sys.prefix, os.path.dirname(psutil.__path__[0])])
IMAGE = ("--image", "rig", "--python", sys.executable, *(f"--mount={path}:{path}:ro" for path in _NEEDED))
EXAMPLES = ROOT / "examples"
SHOW = """
    import os, socket, sys
    names = "RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES"
    print("is", *map(os.environ.get, names), socket.gethostname(), *sys.argv[1:])
"""
SAVES = """
    print("attempt", muster.attempt())
    if not os.path.exists(f"saved{RANK}"):
        ready()
        while not muster.should_stop():
            time.sleep(0.05)
        mark(f"saved{RANK}")
"""
FOUR = ["0 4 0,1 n1", "1 4 0,1 n1", "2 4 0,1 n2", "3 4 0,1 n2"]


def shown(text):
    return sorted(line.partition("is ")[2] for line in text.splitlines() if line.startswith(("is ", "[rank")))


class Login:
    def __init__(self, ws, rig):
        self.ws, self.rig = ws, rig

    def run(self, *argv, code=0, **options):
        result = self.ws.run(*self.rig.on("n1"), *argv, **options)
        assert code in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def muster(self, *args, **options):
        return muster_on(self.ws, self.rig, *args, **options)

    def why(self, *args):
        return json.loads(self.muster("why", "--json", *args).stdout)

    def batch(self, *lines, header="", **options):
        """Runs a batch script to its end, and returns its log."""
        text = "\n".join(["#!/bin/sh", f"#SBATCH {header}", *lines, ""])
        self.run("sbatch", "--output=out", input=text, **options)
        self.await_empty_queue()
        return (self.ws.path / "out").read_text()

    def wrap(self, program, *lines):
        """Returns the variables under which these lines of shell run before each call of Slurm's program."""
        text = "\n".join(["#!/bin/sh", *lines, f'exec /usr/bin/{program} "$@"', ""])
        self.ws.write(f"bin/{program}", text, executable=True)
        return {"PATH": f"{self.ws.path / 'bin'}:{self.ws.env['PATH']}"}

    def submit(self, *args, **options):
        """Follows it, as a `Live` with the job's id as `number`."""
        live = Live(self.ws, *self.rig.on("n1"), "muster", "run", "--on", "slurm", *args, **options)
        live.says(r"submitted Slurm job \d+")
        live.number = re.search(r"Slurm job (\d+)", live.said)[1]
        return live

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.rig.ask("n1", "scontrol", "show", "job", job))[1]

    def await_empty_queue(self):
        wait_until(lambda: not self.rig.ask("n1", "squeue", "-h"))

    def hurry(self, job):
        """Slurm holds a requeued job back for a while."""
        wait_until(lambda: self.field(job, "Restarts") != "0" and self.field(job, "JobState") != "COMPLETING")
        time.sleep(1 - time.time() % 1)  # slurmd refuses a job within the second in which it was ended
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now", code=None)

    def leave(self):
        self.rig.ask("n1", "scancel", "--user=root")
        self.await_empty_queue()
