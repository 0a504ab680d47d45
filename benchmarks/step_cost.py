"""The job with which `faults.py --only cost` measures what reading steps and losses costs a training thread.

Step times vary by more than that cost. So each loop trains a small model, and the thread's CPU time is summed inside
every function that Muster has hooked into it, less the time of the library's function that it wraps. The calls of the
clock are counted too, so the figures are somewhat too high. They go to costs.json.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import deepspeed
import lightning.pytorch as lightning
import torch
import transformers

import muster

STEPS = 500
ROWS = torch.randn(8 * STEPS, 64)
spent = 0.0


def timed(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        global spent
        began = time.thread_time()
        result = function(*args, **options)
        elapsed = time.thread_time() - began
        spent += sign * elapsed
        return result

    return call


def time_musters_code() -> None:
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    hooks.update({key: timed(hook) for key, hook in hooks.items()})
    wrapped = [
        (accelerate.Accelerator, "backward"),
        (transformers.trainer_callback.CallbackHandler, "call_event"),
        (lightning.trainer.call, "_call_callback_hooks"),
        (lightning.loops._TrainingEpochLoop, "on_advance_end"),
        (deepspeed.DeepSpeedEngine, "backward"),
        (deepspeed.DeepSpeedEngine, "step"),
    ]
    for owner, name in wrapped:
        wrapper = getattr(owner, name)
        original = wrapper.__closure__[wrapper.__code__.co_freevars.index("original")]
        original.cell_contents = timed(original.cell_contents, -1)
        setattr(owner, name, timed(wrapper))


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.layer(x).pow(2).mean()}

    def training_step(self, x: torch.Tensor, _: int) -> torch.Tensor:
        loss = self(x)["loss"]
        self.log_dict({"train_loss": loss, "accuracy": 0.5, "lr": 0.001})
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def plain_loop(report: Callable[..., None] = lambda *_, **__: None) -> None:
    optimizer = (model := Model()).configure_optimizers()
    for step, x in enumerate(ROWS.split(8)):
        (loss := model(x)["loss"]).backward()
        optimizer.step()
        report(step, loss=loss, accuracy=0.5, lr=0.001)


def with_deepspeed() -> None:
    deepspeed.init_distributed("gloo")
    optimizer = (model := Model()).configure_optimizers()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 8})
    for x in ROWS.split(8):
        engine.backward(engine(x)["loss"])
        engine.step()


def with_trainer() -> None:
    args = transformers.TrainingArguments("out", use_cpu=True, max_steps=STEPS, logging_steps=1, report_to=[])
    transformers.Trainer(Model(), args, train_dataset=[{"x": x} for x in ROWS]).train()


def with_lightning() -> None:
    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, logger=False, enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(ROWS, batch_size=8))


# Muster ignores a source of steps once a better one has reported, so the best comes last.
LOOPS = {
    "a plain loop": plain_loop,
    "DeepSpeed": with_deepspeed,
    "Trainer, logging at every step": with_trainer,
    "Lightning, logging three metrics": with_lightning,
    "`muster.progress`, with three metrics": lambda: plain_loop(timed(muster.progress)),
}

if __name__ == "__main__":
    transformers.TrainerCallback  # noqa: B018 (transformers imports its modules on first use)
    time_musters_code()
    costs = {}
    for title, loop in LOOPS.items():
        spent = 0.0
        loop()
        costs[title] = spent / STEPS
    Path("costs.json").write_text(json.dumps(costs))
