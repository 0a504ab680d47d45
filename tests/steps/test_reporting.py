"""Metrics, losses that are not finite, and the steps of plain loops."""

import json
import re
import sys
import types

import pytest

from muster.agent.monitor.progress_page import ProgressPage as AgentsPage
from muster.diagnosis.not_finite import NotFiniteLoss
from muster.protocol.events import LossNotFinite
from muster.rank.hook import metrics, progress_page
from muster.runs.metrics import read_history, read_latest
from tests.steps.scripts import top
from tests.support import steps
from tests.support.harness import wait_until


@pytest.fixture
def pages():
    """Both sides of one progress page."""
    agents = AgentsPage(0)
    yield progress_page.ProgressPage(agents.path, 1), agents
    agents.close()


def test_every_ranks_last_metrics_are_kept_and_a_nan_on_one_rank_is_told(ws):
    body = """
        for step in range(30):
            muster.progress(step, loss=float("nan") if RANK == 1 and step > 5 else 1 / (step + 1))
        muster.progress(30, eval_acc=0.91 + RANK)
        os._exit(0)
    """
    steps.script(ws, body, imports="import muster")
    said = ws.muster("run", "-n", "2", "train.py").stderr
    (warning,) = ws.why()["warnings"]
    assert re.fullmatch(r"the loss became nan at step 6, first on rank 1 on \S+", warning)
    assert f"muster: {warning}\n" in said and f"warning: {warning}" in said
    (folder,) = ws.home.glob("runs/*")
    assert list(read_history(folder))[-1].metrics == {"loss": "nan", "eval_acc": "0.91"}
    last = [reading.metrics for reading in read_latest(folder).ranks]
    assert last == [{"loss": repr(1 / 30), "eval_acc": "0.91"}, {"loss": "nan", "eval_acc": repr(0.91 + 1)}]


def test_why_tells_of_a_nan_while_the_job_runs(ws):
    steps.script(ws, "muster.progress(4, loss=-float('inf')); ready(); wait('go')", imports="import muster")
    job = steps.start(ws, ranks=1)
    wait_until(lambda: "warning: the loss became -inf at step 4" in ws.muster("why").stdout)
    ws.write("go", "")
    assert job.wait(60) == 0


@pytest.mark.parametrize(
    ("launch", "then"),
    [
        (("run", "--fail-on-nan", "--max-restarts=2", "-n2"), "idle()"),
        (("run", "--fail-on-nan", "-n2"), ""),
        (("exec", "--fail-on-nan", "--", "muster", "run", "-n2"), "idle()"),
    ],
    ids=["running", "finishing", "nested"],
)
def test_fail_on_nan_ends_the_job_for_good(ws, launch, then):
    body = f"muster.progress(7, loss=float('inf') if RANK else 1.0, grad_norm=float('nan')); {then}"
    steps.script(ws, body, imports="import muster")
    ws.muster(*launch, "train.py", code=1)
    verdict = ws.why()
    assert (verdict["status"], verdict["attempts"], verdict["warnings"]) == ("failed", 1, [])
    assert (verdict["cause"]["kind"], verdict["cause"]["ranks"]) == ("not-finite", [1])


def test_fail_on_nan_watches_the_loss_that_ps_shows(ws):
    steps.script(ws, "muster.progress(7, val_loss=1.0, g_loss=float('nan'))", imports="import muster")
    assert "the loss became nan at step 7" in ws.muster("run", "--fail-on-nan", "train.py", code=1).stderr
    assert json.loads(ws.muster("ps", "--json").stdout)[0]["loss"] == "nan"


@pytest.mark.parametrize("is_logged", [False, True], ids=["script", "trainer"])
@pytest.mark.parametrize(
    ("finite", "not_finite", "is_told"),
    [
        ("lr", "train_loss", True),
        ("val_loss", "train/loss", True),
        ("d_loss", "g_loss", True),
        ("policy_loss", "value_loss", True),
        ("aux_loss", "Loss/train", True),
        ("lr", "eval_loss val/loss valLoss Loss/test valid_loss_2 train_eval_loss best_loss loss_scale", False),
        ("loss", "train_loss_of_class_3 aux_loss", False),
        ("train_loss", "wikitext_loss", False),
    ],
)
def test_only_a_training_loss_must_be_finite(pages, finite, not_finite, is_told, is_logged):
    rank, agent = pages
    bad = dict.fromkeys(not_finite.split(), float("nan"))
    for step, values in enumerate([bad | {finite: 1.0}, bad], 1):
        if is_logged:
            rank.set_step(progress_page.FROM_TRAINER, step)
            rank.add_metrics(values, checks_loss=True)
        else:
            rank.report(step, values)
    assert agent.first_not_finite_loss == ((1, "nan") if is_told else None)
    assert agent.metrics.items() >= {finite: "1.0", **dict.fromkeys(bad, "nan")}.items()


def test_the_earliest_step_is_named_in_whatever_order_hosts_report():
    loss = NotFiniteLoss()
    for rank, step, host in [(0, 11, "a"), (5, 10, "b"), (1, 11, "a"), (4, 10, "b")]:
        loss.add(LossNotFinite(rank, step, "nan"), host, 0)
    assert [each.text for each in loss.conclude(ends_job=False)] == [
        "the loss became nan at step 10, first on ranks 4, 5 on b"
    ]
    loss.add(LossNotFinite(2, 11, "nan"), "a", 5)
    assert loss.conclude(ends_job=False) == []


def test_the_script_wins_over_a_trainer_and_a_trainer_over_the_optimizer(pages):
    rank, agent = pages
    rank.set_step(progress_page.FROM_OPTIMIZER, 1)
    assert (agent.step, agent.is_counted) == (1, True)
    rank.set_step(progress_page.FROM_TRAINER, 500, 900)
    rank.set_step(progress_page.FROM_OPTIMIZER, 2)
    assert (agent.step, agent.total, agent.is_counted, agent.reports) == (500, 900, False, 0)
    rank.report(3, {"loss": 0.5, "lr": 1})
    rank.set_step(progress_page.FROM_TRAINER, 501, 900)
    rank.add_metrics({"loss": 9.0, "lr": 9.0, "epoch": 2.0})
    rank.add_raw_loss(9.0, scale=1)
    assert (agent.step, agent.total, agent.metrics) == (3, None, {"loss": "0.5", "lr": "1.0", "epoch": "2.0"})


def test_one_micro_batch_spoils_its_step_whatever_is_logged(pages):
    rank, agent = pages
    for loss in (float("nan"), 1.0):
        rank.add_raw_loss(loss, 4, scale=None)
    rank.add_metrics({"loss": 0.7, "grad_norm": float("inf")})
    assert agent.metrics["loss"] == "nan"
    rank.add_raw_loss(1.0, 5, scale=None)
    assert (agent.metrics["loss"], agent.first_not_finite_loss) == ("0.7", (4, "nan"))


def test_past_the_limits_the_oldest_metrics_go_and_the_loss_stays(pages):
    rank, agent = pages
    rank.report(0, {"loss": 1})
    for step in range(200):
        rank.report(step, {f"{step}{'é' * 500 * (step < 100)}": step})
    assert list(agent.metrics) == ["loss", *map(str, range(137, 200))]


def test_of_a_trainers_thousand_metrics_only_the_first_are_read(pages):
    rank, agent = pages
    rank.add_metrics({f"class{index}": 0.5 for index in range(1000)})
    assert list(agent.metrics) == [f"class{index}" for index in range(64)]


class Gpu:
    """A stand-in for torch on a GPU that is behind. Whatever would wait for it fails the test."""

    def __init__(self):
        self.is_done = self.is_capturing = False
        self.copies, self.waits = 0, 0
        gpu = self

        class Tensor:
            def __init__(self, value, device="cuda"):
                self.value, self.device = value, types.SimpleNamespace(type=device)

            def numel(self):
                return 1

            def detach(self):
                return self

            def to(self, device, *, non_blocking):
                gpu.copies += 1
                gpu.waits += not non_blocking
                return types.SimpleNamespace(item=lambda: self.value if gpu.is_done else -1)

            def item(self):
                gpu.waits += 1
                return self.value

        event = types.SimpleNamespace(query=lambda: gpu.is_done)
        stream = types.SimpleNamespace(record_event=lambda: event)
        self.Tensor = Tensor
        self.cuda = types.SimpleNamespace(
            current_stream=lambda _: stream, is_current_stream_capturing=lambda: gpu.is_capturing
        )


def test_no_device_is_made_to_wait(pages, monkeypatch):
    rank, agent = pages
    at_exit, gpu = [], Gpu()
    monkeypatch.setitem(sys.modules, "torch", gpu)
    monkeypatch.setattr(metrics.atexit, "register", at_exit.append)
    monkeypatch.setattr(metrics, "_INTERVAL", 1e9)
    for step, loss in enumerate([2.0, float("nan"), 1.0], 1):
        rank.report(step, {"loss": gpu.Tensor(loss), "lr": gpu.Tensor(0.1)})
    rank.add_metrics({"on_a_tpu": gpu.Tensor(1.0, "xla")})
    assert (agent.metrics, gpu.copies) == ({}, 4)
    gpu.is_done = gpu.is_capturing = True
    rank.report(4, {"loss": gpu.Tensor(5.0)})
    assert (agent.metrics, gpu.copies) == ({}, 4)
    gpu.is_capturing = False
    rank.report(5, {"loss": gpu.Tensor(0.5)})
    assert (agent.metrics, agent.first_not_finite_loss) == ({"loss": "1.0", "lr": "0.1"}, (2, "nan"))
    at_exit[0]()
    assert (agent.metrics["loss"], gpu.waits) == ("0.5", 0)


@pytest.mark.parametrize(
    ("version", "is_torch_old", "is_watched"),
    [("1.16.0.dev0", False, True), ("2.0.0", False, False), ("main", False, False), ("1.16.0", True, False)],
)
def test_an_unknown_version_is_left_alone(ws, version, is_torch_old, is_watched):
    ws.write("torch.py", "" if is_torch_old else "class compiler: is_dynamo_compiling = bool")
    ws.write("accelerate.py", f"import torch\n__version__ = {version!r}\nclass Accelerator:\n def backward(*_): pass")
    body = "accelerate.Accelerator().backward(0.25); print(hasattr(accelerate.Accelerator.backward, '__wrapped__'))"
    steps.script(ws, body, imports="import accelerate")
    assert ws.muster("run", "train.py").stdout == f"{is_watched}\n"
    assert top(ws)["metrics"] == ({"loss": "0.25"} if is_watched else {})


PLAIN_LOOP = """
    import os, sys, torch
    from _muster_rank.hook import progress_page

    def counted(loop):
        before = progress_page.current.slots[progress_page.STEP]
        for step in range(12):
            loop(step)
        print(loop.__name__, progress_page.current.slots[progress_page.STEP] - before)

    def new():
        model = torch.nn.Linear(2, 1)
        return model, torch.optim.Adam(model.parameters())

    (g, g_optimizer), (d, d_optimizer), (m, optimizer) = new(), new(), new()
    scaler = torch.amp.GradScaler("cpu")

    @counted
    def gan(step):
        for model, its_optimizer in [(d, d_optimizer), (g, g_optimizer)]:
            model(torch.ones(2)).backward()
            its_optimizer.step()

    @counted
    def accumulated(step):
        d(torch.ones(2)).backward()
        if step % 4 == 3:
            d_optimizer.step()

    @counted
    def overflowing(step):
        d_optimizer.zero_grad()
        scaler.scale(d(torch.ones(2)) * (1e38 if step < 2 else 1)).backward()
        scaler.step(d_optimizer)
        scaler.update()
"""


@pytest.mark.integration
def test_a_plain_loops_optimizer_steps_are_counted(ws):
    ws.write("train.py", PLAIN_LOOP)
    assert ws.muster("run", "--fail-on-nan", "train.py").stdout == "gan 12\naccumulated 3\noverflowing 10\n"
    assert top(ws)["step"] == 25


@pytest.mark.slow
def test_a_compiled_step_gets_the_same_graphs_and_the_same_weights(ws):
    script = """
        import accelerate, torch
        from torch._dynamo.utils import counters

        torch.manual_seed(0)
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())

        @torch.compile(backend="eager")
        def step(x):
            accelerator.backward(model(x).sum())
            optimizer.step()

        for _ in range(12):
            step(torch.randn(2))
        print(len(counters["graph_break"]), counters["stats"]["unique_graphs"], model.weight.tolist())
    """
    ws.write("train.py", script)
    watched, unwatched = ws.muster("run", "train.py"), ws.muster("run", "--no-auto-progress", "train.py")
    assert watched.stdout == unwatched.stdout and watched.stderr.count("Warning") == unwatched.stderr.count("Warning")


@pytest.mark.slow
def test_counted_steps_do_not_make_a_long_evaluation_a_stall_or_judge_a_restart(ws):
    script = """
        import time, torch, muster
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters())
        for _ in range(50 if muster.attempt() == 1 else 5):
            optimizer.step()
        began = time.monotonic()
        while time.monotonic() - began < 4:
            pass
        raise SystemExit(muster.attempt() == 1)
    """
    ws.write("train.py", script)
    ws.muster("run", "--hang-timeout=2", "--max-restarts=1", "train.py")
    (failed,) = ws.why()["earlier_attempts"]
    assert (failed["cause"]["kind"], failed["step"], top(ws)["step"]) == ("exit", None, 5)


@pytest.mark.slow
def test_a_commands_single_process_is_followed_from_its_first_step(ws):
    script = """
        import torch
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters())
        for _ in range(9):
            optimizer.step()
    """
    ws.write("train.py", script)
    ws.muster("python", "train.py")
    assert top(ws)["step"] == 9


@pytest.mark.slow
def test_the_last_snapshot_is_not_saved_after_a_raw_loss_that_is_not_finite(ws):
    script = """
        import accelerate, sys, torch
        from muster import checkpoint

        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        with checkpoint.Saver("out", {"model": model}, save_every=1000, snapshot_every=1) as saver:
            for step in range(saver.load() + 1, 5):
                accelerator.backward(model(torch.ones(2)).sum() + (float(sys.argv[1]) if step == 4 else 0))
                optimizer.step()
                saver.step(step)
            raise ValueError("bad batch")
    """
    ws.write("train.py", script)
    assert "is not saved, because the loss was not finite" in ws.muster("run", "train.py", "nan", code=1).stderr
    assert not list(ws.path.glob("out/*/manifest.json"))
    ws.muster("run", "train.py", "0", code=1)
    (manifest,) = ws.path.glob("out/*/manifest.json")
    assert json.loads(manifest.read_text())["is_last_snapshot"]
