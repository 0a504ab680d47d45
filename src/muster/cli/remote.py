"""A live run answers only on its own machine. Under Slurm, a command that needs it can be run there."""

import os
import subprocess
import sys

from muster.runs.reader import Run


def run_there(run: Run, argv: list[str]) -> int | None:
    """The command's exit code, or None if it is to run here."""
    if run.is_here or not (run.opened and run.opened.node and run.queued and run.queued.engine == "slurm"):
        return None
    if os.environ.get("SLURMD_NODENAME") == run.opened.node:  # it is in a network namespace that we cannot reach
        return None
    from muster.engines import slurm

    srun, env = slurm.step(run.queued.id, run.opened.node, ["--quiet", "--gres=none", "--chdir=/"])
    try:
        return subprocess.call([*srun, sys.executable, "-m", "muster", *argv, run.folder], env=env)
    except FileNotFoundError:
        return None
