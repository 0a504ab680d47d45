"""What Slurm's versions and sites say, where the rig has only one of each."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.errors import UsageError
from muster.schedulers.slurm import client, diagnose, parse

RECORD = """\
JobId=7 JobName=train
   JobState=RUNNING Reason=None Dependency=(null)
     Nodes=n[1-2] CPU_IDs=0-31 Mem=4096 GRES=gpu:a100:4(IDX:0-3),nic:1(IDX:0)
   SubmitLine=sbatch --comment TresPerNode=gres/gpu:9 job.sh
   StdErr=
   StdOut=/logs/out
   {}
"""
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "n1"}
PARTITIONS = "cpu*|64|(null)\ngpu|96|gpu:h100:8(S:0-1)\n"


@pytest.mark.parametrize(
    ("request_", "asked"),
    [
        ("TresPerNode=gres:gpu:4", 4),  # up to 23.02
        ("TresPerNode=gres/gpu:a100:4,gres/nic:1", 4),
        ("TresPerTask=cpu=8,gres/gpu=1", 0),
        ("TresPerJob=gres/gpu:8", 0),
    ],
)
def test_a_record_gives_the_gpus_that_were_asked_for_and_those_that_were_given(request_, asked):
    record = parse.read_record(RECORD.format(request_))
    assert (record.asked_gpus_per_node, record.gpus, record.log) == (asked, {"n1": 4, "n2": 4}, "/logs/out")


def test_the_message_of_slurm_25_for_a_signal_is_a_cancellation():
    log = "error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated"
    assert diagnose.ending("7", None, log, 0).cause.kind == "interrupted"


@pytest.mark.parametrize(
    ("env", "is_refused"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, True),  # up to 23.02
        ({"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1", "SLURM_TRES_BIND": "gres/gpu:per_task:1"}, True),
        ({"SLURM_TRES_PER_TASK": "gres/gpu=1", "SLURM_TRES_BIND": "gres/gpu:none"}, False),
        ({"SLURM_TRES_PER_TASK": "cpu=4"}, False),
    ],
)
def test_gpus_that_are_bound_to_tasks_are_seen_in_each_version(ws, env, is_refused):
    ws.write("train.py", "")
    result = ws.muster("check", "train.py", env=STEP | {"SLURM_STEP_TASKS_PER_NODE": "2"} | env, code=None)
    assert ("hid each task's GPUs" in result.stderr, result.returncode) == (is_refused, 2 * is_refused)


@pytest.mark.parametrize(
    ("partitions", "flags", "has_gpus"),
    [
        (PARTITIONS, ["--sbatch=--partition=gpu"], True),
        (PARTITIONS, ["--sbatch=-p gpu"], True),
        (PARTITIONS, ["--sbatch=--constraint=h100"], True),
        (PARTITIONS, ["--gpus=8"], True),
        (PARTITIONS.replace("*", ""), [], True),
        (PARTITIONS, [], False),
    ],
)
def test_ranks_get_gpus_and_cores_wherever_the_partition_may_have_them(ws, partitions, flags, has_gpus):
    ws.write("train.py", "")
    ws.write("bin/sinfo", f"#!/bin/sh\nprintf {partitions!r}\n", executable=True)
    env = {"PATH": f"{ws.path / 'bin'}:{ws.env['PATH']}"}
    result = ws.muster("run", "--on", "slurm", "--dry-run", "-n", "8", *flags, "train.py", env=env)
    assert ("--gpus-per-node=8\n#SBATCH --cpus-per-task=32\n" in result.stdout) == has_gpus
    assert ("asks for no GPU" in result.stderr) != has_gpus


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpus=2 --sbatch=--gres=nvme:100", "--gpus-per-node=2\n#SBATCH --cpus-per-task=8\n"),
        ("--sbatch=--gres=nvme:1,gpu:a100:2", "--ntasks-per-node=1\n#SBATCH --cpus-per-task=8\n"),
        ("--gpus=2 --sbatch=--ntasks-per-node=2", "--cpus-per-task=4\n"),
        ("--gpus=2 --nnodes=2 --sbatch=--ntasks=4", "--cpus-per-task=4\n"),
        ("--sbatch=--chdir=/", "--chdir has no effect"),
        ("--env HOME --sbatch=--export=NONE", "as in --sbatch=--export=HOME"),
        ("--env HOME --sbatch=--export=HOME", "#SBATCH --export=HOME\n"),
    ],
)
def test_the_users_own_options_and_musters_fit_together(ws, flags, expected):
    ws.write("train.py", "")
    ws.write("bin/sinfo", f"#!/bin/sh\nprintf {PARTITIONS!r}\n", executable=True)
    env = {"PATH": f"{ws.path / 'bin'}:{ws.env['PATH']}"}
    result = ws.muster("run", "--on", "slurm", "--dry-run", *flags.split(), "train.py", env=env, code=None)
    assert expected in result.stdout + result.stderr


def test_a_command_outlasts_the_sigterm_of_a_requeue(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert client.call(sys.executable, "-c", "import os; os.kill(os.getpid(), 15); print(1)").stdout == "1\n"


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 9), st.sampled_from(["", "%2"]))
def test_an_array_expands_as_written(first, more, step, limit):
    text = f"500,{first}-{first + more}:{step}{limit}"
    assert parse.array_indexes(text) == [*range(first, first + more + 1, step), 500]


@pytest.mark.parametrize("text", ["", "3-1", "0-9:0", "a", "0-999999999"])
def test_an_array_that_is_wrong_or_too_large_is_refused(text):
    with pytest.raises(UsageError):
        parse.array_indexes(text)
