"""Which processes outlive a SIGTERM in order to save, and which must still die of it."""

import os
import signal

import psutil
import pytest

from tests.steps import scripts
from tests.support import steps
from tests.support.harness import Live

pytestmark = pytest.mark.integration


def test_the_loader_workers_of_a_script_that_calls_should_stop_outlive_a_signal_to_every_process(ws):
    body = """
        for _ in torch.utils.data.DataLoader(range(10**6), num_workers=1):
            if muster.should_stop():
                break
            ready()
            wait("go")
        mark("saved")
    """
    steps.script(ws, body, imports="import muster, torch")
    job = Live(ws, "muster", "run", "train.py")
    ws.wait_for("ready0")
    rank = psutil.Process(steps.pid_in(ws, "ready0"))
    (worker,) = rank.children()
    for process in (worker, rank):
        os.kill(process.pid, signal.SIGTERM)
    job.says("asking all ranks to save")
    assert not psutil.wait_procs([worker], timeout=0.2)[0]
    job.release("go")
    job.finish(143)
    assert (ws.path / "saved").exists() and "Rank 0 stopped through should_stop()" in job.said


@pytest.mark.parametrize("how", ["trial.terminate()", "os.system(f'kill {trial.pid}')"])
def test_ending_a_trial_of_a_sweep_does_not_stop_the_job(ws, how):
    body = f"""
        import multiprocessing

        def train(name):
            while saving.after_step(progress_page.current, can_save=True) == saving.GO_ON:
                mark(name)
                time.sleep(0.01)

        trials = [multiprocessing.Process(target=train, args=[name]) for name in "ab"]
        for name, trial in zip("ab", trials):
            trial.start()
            wait(name)
        for trial in trials:
            {how}
            trial.join()
            print(trial.exitcode)
    """
    imports = "from _muster_rank.hook import progress_page; from _muster_rank.steps import saving"
    steps.script(ws, body, imports=imports)
    assert ws.muster("run", "train.py").stdout == "-15\n-15\n"


@pytest.mark.slow
def test_lightning_saves_on_sigusr1_after_a_trainer_on_one_rank_and_still_keeps_its_best(ws):
    """Each epoch is one step, and better than the last. So a request to save always meets a new best checkpoint."""
    body = """
    import lightning.pytorch as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, x, _):
            self.log("epochs", float(self.current_epoch))
            if self.global_step == 9 and rank() == 0:
                os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.02)
            return self.net(x).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "limit_train_batches": 1}
    if os.environ["RANK"] == "0":
        L.Trainer(devices=1, max_epochs=3, **quiet).fit(Model(), torch.utils.data.DataLoader(X))
    keep_all = L.callbacks.ModelCheckpoint("out", "{epoch}", monitor="epochs", mode="max", save_top_k=-1)
    trainer = L.Trainer(devices=2, strategy="ddp", max_epochs=40, callbacks=[keep_all], **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(X))
    """
    scripts.write(ws, body)
    ws.muster("run", "-n", "2", "train.py")
    saved = {path.stem for path in (ws.path / "out").iterdir()}
    assert saved == {"last", *(f"epoch={epoch}" for epoch in range(40))}
