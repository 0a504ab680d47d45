"""Steps, losses and checkpoints of the real Trainer, TRL, Lightning and DeepSpeed, with no edit to their scripts."""

import contextlib
import json
import math
import os
import re
import signal

import psutil
import pytest

from tests.steps import scripts
from tests.steps.scripts import DEEPSPEED, LIGHTNING, TRAINER, TRL, digests, top
from tests.support.harness import Live, wait_until

pytestmark = pytest.mark.integration
RUN = ("run", "-n", "2", "train.py")
OLD_NAME = {"PACKAGE": "pytorch_lightning"}


def saved(ws):
    return sorted(path.name for path in (ws.path / "out").glob("*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "env", "names"),
    [
        pytest.param(TRAINER, {}, {"loss", "grad_norm", "learning_rate", "eval_loss"}, id="trainer"),
        pytest.param(TRL, {}, {"loss", "mean_token_accuracy"}, id="trl"),
        pytest.param(LIGHTNING, {}, {"loss", "train_loss", "val_loss"}, id="lightning"),
        pytest.param(LIGHTNING, OLD_NAME, {"loss", "train_loss", "val_loss"}, id="pytorch_lightning"),
        pytest.param(DEEPSPEED, {}, {"loss", "lr"}, id="deepspeed"),
        pytest.param(DEEPSPEED, {"MODE": "pipeline"}, {"loss", "lr"}, id="deepspeed-pipeline"),
    ],
)
def test_steps_and_metrics_are_seen_and_the_weights_are_the_same_without(ws, script, env, names):
    scripts.write(ws, script)
    watched = ws.muster(*RUN, env=env)
    seen = top(ws)
    assert (seen["step"], seen["total"], [rank["step"] for rank in seen["ranks"]]) == (6, 6, [6, 6])
    assert names <= seen["metrics"].keys() and math.isfinite(float(seen["metrics"]["loss"]))
    assert ws.why()["warnings"] == []
    for path in (ws.path / "out").glob("*.ckpt"):
        path.unlink()
    unwatched = ws.muster("run", "--no-auto-progress", *RUN[1:], env=env)
    assert (top(ws)["step"], top(ws)["metrics"]) == (None, {})
    assert len(digests(watched.stdout)) == 2 and digests(watched.stdout) == digests(unwatched.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING, DEEPSPEED], ids=["trainer", "lightning", "deepspeed"])
def test_a_raw_loss_that_is_not_finite_is_seen_on_its_rank(ws, script):
    """Only one rank's value is NaN, and for one step. The gradients are finite, and Trainer's logs hide it."""
    scripts.write(ws, script)
    ws.muster(*RUN, env={"NAN": "3"})
    (warning,) = ws.why()["warnings"]
    assert re.fullmatch(r"the loss became nan at step 3, first on rank 1 on \S+", warning)
    assert math.isfinite(float(top(ws)["metrics"]["loss"]))


def test_a_stop_makes_trainer_save_and_end_the_script(ws):
    scripts.write(ws, TRAINER)
    stdout, stderr = scripts.stop(ws, *RUN, NAN="2")
    step = int(re.search(r"The trainer wrote a checkpoint at step (\d+)\.", stderr)[1])
    assert saved(ws) == [f"checkpoint-{step}"] and not digests(stdout)
    state = json.loads((ws.path / f"out/checkpoint-{step}/trainer_state.json").read_text())
    assert state["global_step"] == step
    assert all(math.isfinite(entry["loss"]) for entry in state["log_history"])
    assert "warning: the loss became nan at step 2, first on rank 1" in stderr
    seen = top(ws)
    assert (ws.why()["status"], seen["step"], seen["total"]) == ("stopped", step, 1000)
    assert float(seen["metrics"]["loss"]) == state["log_history"][-1]["loss"]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        pytest.param(LIGHTNING, "epoch=0-step={}.ckpt", id="lightning"),
        pytest.param(TRAINER, "checkpoint-{}", id="trainer", marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_every_rank_and_loader_worker_makes_the_trainer_save(ws, script, name):
    scripts.write(ws, script)
    job = ws.start("muster", *RUN, env={"STEPS": "1000", "HOLD": "4", "WORKERS": "1"})
    scripts.wait_for_training(ws, job)
    events = next(ws.home.glob("runs/*/events.jsonl")).read_text().splitlines()
    ranks = next(event["pids"] for event in map(json.loads, events) if event["is"] == "Started")
    workers = [worker.pid for pid in ranks for worker in psutil.Process(pid).children()]
    assert len(workers) >= 2
    for pid in (*workers, *ranks):
        with contextlib.suppress(ProcessLookupError):  # Validation's workers come and go.
            os.kill(pid, signal.SIGTERM)
    stdout, stderr = job.communicate(timeout=60)
    assert job.returncode == 143 and not digests(stdout) and "Traceback" not in stderr, stderr
    step = int(re.search(r"The trainer wrote a checkpoint at step (\d+)\.", stderr)[1])
    assert saved(ws) == [name.format(step)] and top(ws)["step"] == step and "loss" in top(ws)["metrics"]


@pytest.mark.slow
def test_a_trainers_loader_worker_still_ends_on_terminate_and_when_no_save_is_possible(ws):
    body = """
    import ctypes, multiprocessing

    class Stuck(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield 0
            if MODE == "stuck":  # in native code, where no handler that is written in Python can run
                lock = ctypes.create_string_buffer(64)
                ctypes.PyDLL(None).pthread_mutex_lock(lock), ctypes.PyDLL(None).pthread_mutex_lock(lock)

    for MODE in ("stuck", "idle"):
        batches = iter(torch.utils.data.DataLoader(Stuck(), num_workers=1, batch_size=None, collate_fn=int))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        (worker,) = multiprocessing.active_children()
        time.sleep(1)
        worker.terminate() if MODE == "stuck" else os.system(f"kill {worker.pid}")
        worker.join()
        print(MODE, worker.exitcode)
    """
    scripts.write(ws, TRAINER + body)
    assert ws.muster("run", "train.py").stdout.endswith("stuck 0\nidle -15\n")


@pytest.mark.slow
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_training_resumes_from_the_checkpoint_of_a_stop(ws, script):
    scripts.write(ws, script)
    scripts.stop(ws, *RUN, STEPS="200")
    resumed = ws.muster(*RUN, env={"STEPS": "200", "MODE": "resume"})
    assert top(ws)["step"] == 200 and len(digests(resumed.stdout)) == 2
    if script is TRAINER:  # Lightning restores neither the place in the epoch nor the random state.
        assert digests(resumed.stdout) == digests(ws.muster(*RUN, env={"STEPS": "200"}).stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "argv", "env"),
    [
        pytest.param(TRAINER, ("exec", "--", "torchrun", "--nproc-per-node=2", "train.py"), {}, id="nested"),
        pytest.param(LIGHTNING, ("python", "train.py"), OLD_NAME, id="own-ranks-of-a-command"),
        pytest.param(TRAINER, ("python", "train.py"), {"ranks": 1}, id="a-command-alone"),
    ],
)
def test_a_stop_reaches_the_trainer_however_it_was_started(ws, script, argv, env):
    scripts.write(ws, script)
    stdout, stderr = scripts.stop(ws, *argv, NAN="2", **env)
    assert "The trainer wrote a checkpoint" in stderr and len(saved(ws)) == 1 and not digests(stdout)
    (warning,) = ws.why()["warnings"]
    assert warning.startswith("the loss became nan at step 2, first on rank")
    assert top(ws)["total"] == 1000


@pytest.mark.slow
def test_lightning_keeps_its_best_checkpoint_on_a_stop(ws):
    import torch

    scripts.write(ws, LIGHTNING)
    _, stderr = scripts.stop(ws, "run", "train.py", ranks=1, DEVICES="1", MODE="best")
    step = int(re.search(r"checkpoint at step (\d+)", stderr)[1])
    assert saved(ws) == ["best.ckpt", "last.ckpt"] and not (ws.path / "out/last.ckpt").is_symlink()
    best, last = (torch.load(ws.path / "out" / name) for name in saved(ws))
    assert last["global_step"] == step
    assert best["global_step"] % 2 == 0  # It was saved after a validation.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "mode"),
    [(TRAINER, "never-saves"), (TRAINER, "handler-on-rank-0"), (TRAINER, "jit"), (LIGHTNING, "handler")],
    ids=["never-saves", "handler-on-rank-0", "jit", "lightning-handler"],
)
def test_a_job_that_never_saves_or_has_its_own_handler_gets_sigterm(ws, script, mode):
    scripts.write(ws, script)
    ranks = 2 if mode == "handler-on-rank-0" else 1
    stdout, stderr = scripts.stop(ws, "run", f"-n={ranks}", "train.py", ranks=ranks, MODE=mode, DEVICES="1")
    assert "stopping on SIGTERM" in stderr and "asking the trainer" not in stderr
    assert ("own handler" in stdout) == ("handler" in mode)
    assert bool(saved(ws)) == (mode == "jit")


@pytest.mark.slow
def test_a_stop_after_training_is_not_held_up(ws):
    scripts.write(ws, TRAINER)
    _, stderr = scripts.stop(ws, "run", "--shutdown-timeout=3600", "train.py", ranks=1, STEPS="2", MODE="lingers")
    assert "stopping on SIGTERM" in stderr


@pytest.mark.slow
def test_a_stop_that_comes_after_the_last_step_ends_the_code_after_training(ws):
    scripts.write(ws, TRAINER)
    job = Live(ws, "muster", "run", "--shutdown-timeout=3600", "train.py", env={"MODE": "lingers-late"})
    ws.wait_for("saving")
    job.process.terminate()
    job.says("asking the trainer")
    job.release("go")
    job.finish(143)
    assert "training has ended" in job.said and "wrote a checkpoint" not in job.said


@pytest.mark.slow
def test_sigusr1_makes_trainer_save_and_go_on_to_the_same_weights(ws):
    scripts.write(ws, TRAINER)
    job = ws.start("muster", *RUN, env={"STEPS": "300", "HOLD": "4"})
    scripts.wait_for_training(ws, job)
    job.send_signal(signal.SIGUSR1)
    wait_until(lambda: saved(ws))
    ws.write("go", "")
    stdout, stderr = job.communicate(timeout=60)
    assert job.returncode == 0 and len(saved(ws)) == 2, stderr
    assert digests(stdout) == digests(ws.muster(*RUN, env={"STEPS": "300"}).stdout)
