"""A scheduler is one object in `SCHEDULERS`. This one is made up, and no other code knows of it."""

import json
import sys

import pytest

from muster.protocol import events
from muster.runs import status, writer
from muster.runs.reader import Run
from muster.schedulers import runs

TOY = """
    import json, os, sys
    from muster.cli import main
    from muster.coordinator.scheduler_hooks import SchedulerHooks
    from muster.protocol.events import Submitted
    from muster.schedulers import SCHEDULERS
    from muster.schedulers.base import Allocation, Flag

    class Hooks(SchedulerHooks):
        def submission(self, plan):
            return Submitted("toy", os.environ["TOY_JOB"], plan.job.program.target)

        def conclude(self, verdict):
            return verdict._replace(warnings=("the toy was told",))

    class Toy:
        title, reads_task_files, has_own_disk = "Toy", False, False
        flags = (Flag("--toy-queue", "the queue", "NAME"), Flag("--time", "the time limit", "LIMIT"))

        def submit(self, submission):
            options = submission.options
            again = options.arguments(without=("on", "toy_queue"))
            print(json.dumps([options.scheduler_flags["toy_queue"], submission.max_hosts, again]))
            return 0

        def detect(self, detection):
            return Allocation("toy", ranks_per_host=3, hooks=Hooks()) if "TOY_JOB" in os.environ else None

    SCHEDULERS["toy"] = Toy()
    sys.exit(main())
"""


@pytest.fixture
def toy(ws):
    ws.write("toy.py", TOY)
    ws.write("train.py", "import os; print(os.environ['WORLD_SIZE'])")
    return lambda *args, **options: ws.run(sys.executable, "toy.py", *args, **options)


def test_a_new_scheduler_gets_its_flags_and_the_submission(toy):
    submitted = toy("run", "--on", "toy", "--toy-queue", "fast", "--nnodes", "2", "train.py", "--lr", "1")
    assert json.loads(submitted.stdout) == ["fast", 2, ["run", "--nnodes=2", "train.py", "--lr", "1"]]
    assert "--toy-queue needs --on toy" in toy("run", "--toy-queue", "fast", "train.py").stderr
    assert "Toy (--on toy)" in toy("run", "--help").stdout


def test_two_schedulers_may_have_the_same_flag(toy):
    assert "#SBATCH --time=5" in toy("run", "--on", "slurm", "--time", "5", "--dry-run", "train.py").stdout
    assert toy("run", "--on", "toy", "--time", "5", "train.py").returncode == 0
    assert "--time needs --on toy or slurm" in toy("run", "--time", "5", "train.py").stderr


def test_a_job_in_a_new_schedulers_allocation_uses_its_hooks(ws, toy):
    assert toy("run", "train.py", env={"TOY_JOB": "7"}).stdout == "3\n3\n3\n"
    # This Muster does not know the scheduler, and reads the run all the same.
    assert ws.why()["warnings"] == ["the toy was told"]


def test_reading_a_run_asks_its_scheduler_only_when_told_to(ws, monkeypatch):
    asked = ws.path / "asked"
    ws.write("bin/scontrol", f"#!/bin/sh\n: >{asked}\nexit 1\n", executable=True)
    monkeypatch.setenv("PATH", str(ws.path / "bin"))
    monkeypatch.setenv("MUSTER_HOME", str(ws.home))
    folder = writer.new_folder("train")
    writer.note_submitted(folder, events.Submitted("slurm", "7", "train.py"))

    status.current_verdict(Run(folder))
    assert not asked.exists()
    assert runs.current_verdict(Run(folder)).waiting == "Slurm cannot be asked about job 7 from here"
    assert asked.exists()
