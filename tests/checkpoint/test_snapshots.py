"""Snapshots on one host, with real faults."""

import json
import signal

import pytest

from tests.checkpoint.conftest import SCRIPT, outcome, saves
from tests.support.harness import Live

pytestmark = pytest.mark.integration

EVERY_STEP = {"directory": "out", "snapshot_every": 1}


def test_a_fault_costs_one_step_and_a_failed_job_keeps_its_last_snapshot(train, ws):
    faults = [
        [1, 1, 3, "kill"],
        [2, 2, 3, "kill in the snapshot"],
        [3, 0, 5, "kill in the snapshot"],
        [4, 1, 8, "raise"],
    ]
    job = train("muster run -n 3 --max-restarts 3", EVERY_STEP | {"faults": faults, "save_every": 4, "keep": 1}, code=1)
    assert job.starts == [0, 2, 2, 4]
    assert job.said.count("snapshots take") == 1
    assert f"the last snapshot is saved in {ws.path}/out/step-00000007" in job.said
    assert ws.why()["cause"]["kind"] == "exception" and saves(ws.path / "out") == [4, 7]

    resumed, whole = train("muster run -n 3", EVERY_STEP, {"directory": "whole"}).results
    assert (resumed["first"], resumed["digest"]) == (7, whole["digest"])
    assert saves(ws.path / "out") == [4, 8]


def test_a_snapshot_from_after_training_diverged_is_neither_resumed_nor_saved(train, ws):
    faults = [[1, 0, 3, "diverge"], [1, 0, 4, "raise"], [2, 0, 5, "report nan"]]
    job = train("muster run --max-restarts 1", EVERY_STEP | {"kind": "plain", "faults": faults}, code=1)
    assert "skipping the snapshot of step 3: model.last.weight is not finite" in job.said and job.starts == [0, 2]
    assert "the snapshot of step 4 is not saved, because the loss was not finite" in job.said
    assert saves(ws.path / "out") == []


@pytest.mark.slow
def test_the_last_snapshot_is_not_saved_after_a_hardware_fault(train, ws, gpu_driver):
    gpu_driver.set(count=1)
    faults = [[1, 0, 4, gpu_driver.statement(gpu=0, xid=79)]]
    case = EVERY_STEP | {"kind": "plain", "faults": faults, "save_every": 2, "pause": 0.2}
    job = train("muster run -n 1", case, code=1, env=gpu_driver.env)
    assert "the snapshot of step 3 is not saved, because the faulty hardware may have corrupted it" in job.said
    assert saves(ws.path / "out") == [2]


@pytest.mark.slow
def test_weights_that_are_not_finite_are_not_saved_though_no_loss_was_reported(train, ws):
    faults = [[1, 0, 3, "diverge"], [1, 0, 4, "raise"]]
    job = train("muster run", EVERY_STEP | {"kind": "plain", "faults": faults}, code=1)
    assert "the snapshot of step 3 is not saved: model.last.weight is not finite" in job.said
    assert saves(ws.path / "out") == []


def test_without_room_there_are_only_saves_and_a_stop_saves_its_step(ws):
    case = EVERY_STEP | {"kind": "plain", "width": 300, "steps": 10**6, "pause": 0.01}
    # The limit on a file's size also holds for the agent's memory files. The rank lifts it, to write its save.
    ws.write("lift", '#!/bin/bash\nulimit -S -f unlimited; exec python "$@"\n', executable=True)
    limit = "bash", "-c", 'ulimit -S -f 1000; exec "$@"', "-"
    job = Live(ws, *limit, "muster", "run", "--no-python", "./lift", SCRIPT, json.dumps([case]))
    job.says("snapshots need 2 MiB of memory on each host, and too little is free for rank 0")
    job.process.send_signal(signal.SIGTERM)
    (result,) = outcome(job.finish(143), "").results
    assert saves(ws.path / "out") == [result["last"]]


@pytest.mark.slow
def test_under_torchrun_there_are_only_saves(train):
    case = EVERY_STEP | {"kind": "plain", "faults": [[1, 0, 7, "kill"]], "save_every": 4, "pause": 0.1}
    job = train("torchrun --standalone --max-restarts 1", case)
    assert job.starts == [0, 4] and "snapshot" not in job.said
