"""The training loop.

A step's result depends only on the weights, its global batch and its number. The loss is summed over every labeled
token of that batch and divided by their count, however ranks and micro-batches divide the batch. The random generator
is seeded again for each step and rank, so a checkpoint has no generator state to restore.
"""

import contextlib
import hashlib
import itertools
import math
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import muster
from muster import data, formatting
from muster.checkpoint.errors import CheckpointError, Unusable
from muster.errors import MusterError, UsageError
from muster.training import resume
from muster.training.backend import Backend
from muster.training.config import Batch, CheckpointConfig, Objective, TrainConfig
from muster.training.distributed import Preempted, World
from muster.training.losses import IGNORED
from muster.training.metrics import Reporter
from muster.training.resume import Start


class Training:
    """One training run. Creating it resumes from a checkpoint if there is one, and iterating over `steps` trains."""

    def __init__(
        self, backend: Backend, objective: Objective, config: TrainConfig, checkpointing: CheckpointConfig, world: World
    ) -> None:
        self.backend, self._world = backend, world
        self._objective, self._config, self._checkpointing = objective, config, checkpointing
        self.step = self._signal = 0
        self.reporter = Reporter(world, checkpointing.directory, checkpointing.tensorboard, checkpointing.log_interval)
        self._data_parallel: dict[str, Any] = {
            "rank": world.rank // config.tensor_parallel_size,
            "world_size": world.size // config.tensor_parallel_size,
        }
        self._loader = self._new_loader(config.global_batch)
        self._needs_warmup_step = backend.needs_warmup_step
        self._saver = resume.start(self, checkpointing, world)
        self._evaluated = world.gather(self.reporter.begin(self.step))[0]
        self.total = self._count_steps()

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return int(self._loader.epoch + self._has_no_batch_left())

    @property
    def between_epochs(self) -> bool:
        """Whether training is at its start, at its end, or at the end of an epoch."""
        return self.step in (0, self.total) or self._has_no_batch_left()

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Train up to the step `until`, yielding before the first step and after each, so that the recipe can evaluate.

        A step is saved before it is yielded, so that a failed evaluation loses no training. After resuming it is
        yielded again, unless it has been evaluated. If the job is asked to stop, this saves a checkpoint and raises
        `Preempted`.
        """
        world, loader = self._world, self._loader
        if not self._evaluated:
            yield self.step
        if self.step >= self.total:
            self._finish()
            world.say(f"step {self.step} has been reached, so there is nothing left to train")
            return
        self._handle_signals()
        size = formatting.count(world.size, "rank")
        amount = f"{formatting.count(self.total, 'step')} of {formatting.count(loader.global_batch, 'sample')}"
        world.say(f"training on {size} ({self.backend.description}): {amount}")
        batches = (batch for _ in itertools.count() for batch in loader)
        last = min(until or self.total, self.total)
        while self.step < last:
            began, factor = time.monotonic(), self._config.schedule(self)
            signalled = self._train_on(next(batches), factor, began)
            is_asked = self._saver.step(self.step) if self._saver else muster.should_stop()
            if self._saver and (signalled or self.step == last):
                self._saver.save()
            if signalled or is_asked:
                self._finish()
                if self._saver:
                    world.say(f"stopped at step {self.step}, saved a checkpoint; run the same command to resume")
                else:
                    world.say(f"stopped at step {self.step}, without saving a checkpoint")
                # Under Muster the verdict says that the job was stopped. Another launcher needs an exit code.
                raise Preempted(signalled)
            yield self.step
        self._finish()
        if self.step < self.total:
            world.say(f"stopped at step {self.step} of {self.total}, as --exit-interval asks")

    def evaluate(self, dataset: Any, micro_batch: int, *, start: int = 0, samples: int | None = None) -> float:
        """Return the mean loss per token over `samples` items from `start`, with no sample counted twice."""
        places = range(start, start + (len(dataset) if samples is None else samples))
        subset = torch.utils.data.Subset(dataset, [place % len(dataset) for place in places])
        options = {
            "shuffle": False,
            "drop_last": False,
            "collate": getattr(dataset, "collate", None),
            **self._data_parallel,
        }
        total = count = 0.0
        self.backend.model.eval()
        with torch.no_grad(), self.backend.autocast():
            for batch in data.Loader(subset, micro_batch * self._data_parallel["world_size"], **options):
                batch = self._on_device(batch)
                targets = self._objective.targets(batch)
                total += self._objective.loss(self.backend.model, batch, targets)[0].item()
                count += (targets != IGNORED).sum().item()
                muster.progress(self.step)
        self.backend.after_evaluation()
        total, count = self._world.sum(total, count)
        return total / max(count, 1)

    def _train_on(self, batch: Batch, factor: float, began: float) -> int:
        """Run one step. Return the exit code for a signal that any rank has received, or else 0."""
        config, world, number = self._config, self._world, self.step + 1
        own = int((self._objective.targets(batch) != IGNORED).sum())
        labeled, tokens = (each / config.tensor_parallel_size for each in world.sum(own, self._objective.tokens(batch)))
        seed = hashlib.sha256(b"%d %d %d" % (config.seed, number, self._data_parallel["rank"])).digest()
        torch.manual_seed(int.from_bytes(seed[:7], "little"))
        summed = self._accumulate(batch, self._data_parallel["world_size"] / max(labeled, 1))
        summed, term, usr1 = world.sum(summed, self._signal == signal.SIGTERM, self._signal == signal.SIGUSR1)
        loss = summed / config.tensor_parallel_size / max(labeled, 1)
        if not math.isfinite(loss):
            muster.progress(self.step, loss=loss)
            if self._saver:
                with contextlib.suppress(CheckpointError):
                    self._saver.close()
            hint = "lower the learning rate, or look at that step's data; no checkpoint includes this step"
            raise MusterError(f"the loss is {loss} at step {number}", hint=hint)
        norm = self.backend.step(number, factor)
        self.step = number
        muster.progress(number, loss=loss)
        metrics = {"loss": loss, "lr": config.peak_lr * factor, "grad_norm": norm, "skipped": norm is None}
        self.reporter.step(number, self.total, time.monotonic() - began, round(tokens), **metrics)
        return 128 + (signal.SIGTERM if term else signal.SIGUSR1) if term or usr1 else 0

    def _accumulate(self, batch: Batch, weight: float) -> float:
        """Accumulate the gradients of a batch's loss times `weight`, and return the summed loss."""
        backend, size = self.backend, self._config.micro_batch
        backend.model.train()
        starts = range(0, len(next(iter(batch.values()))), size)
        losses = []
        for start in starts:
            micro = self._on_device({name: rows[start : start + size] for name, rows in batch.items()})
            targets = self._objective.targets(micro)
            with backend.micro_step(last=start == starts[-1]):
                with backend.autocast():
                    loss, penalty = self._objective.loss(backend.model, micro, targets)
                whole = loss if penalty is None else loss + penalty * (targets != IGNORED).sum()
                backend.backward(whole * weight)
            losses.append(loss.detach())
        return float(torch.stack(losses).double().sum())

    def _on_device(self, batch: Batch) -> Batch:
        """Move a micro-batch to the device, without the padding that only longer rows of other micro-batches needed."""
        if "attention_mask" in batch:
            width = int(batch["attention_mask"].sum(1).max())
            aligned = {"input_ids", "attention_mask"}
            if self._objective.labels_follow_inputs:
                aligned.add("labels")
            batch = {name: rows[:, :width] if name in aligned else rows for name, rows in batch.items()}
        return {name: rows.to(self._world.device, non_blocking=True) for name, rows in batch.items()}

    def _handle_signals(self) -> None:
        """Catch SIGTERM and SIGUSR1, unless Muster's `should_stop` or the user already handles them."""
        muster.should_stop()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: setattr(self, "_signal", number))

    def _new_loader(self, global_batch: int) -> Any:
        config = self._config
        if len(config.dataset) < global_batch:
            raise UsageError(
                f"there are {len(config.dataset):,} samples to train on, too few for a batch of {global_batch:,}",
                hint="use a smaller batch or fewer ranks, or give training a larger share of the data",
            )
        return data.Loader(config.dataset, global_batch, config.seed, shuffle=config.shuffle, **self._data_parallel)

    def _has_no_batch_left(self) -> bool:
        state = self._loader.state_dict()
        return bool(state["position"] + self._loader.global_batch > state["size"])

    def _count_steps(self) -> int:
        """Return the step at which training ends, given the loader's current position."""
        config, loader = self._config, self._loader
        if config.epochs is None:
            return config.steps or 0
        state = loader.state_dict()
        left = 0
        if state["epoch"] < config.epochs:
            this_epoch = (state["size"] - state["position"]) // loader.global_batch
            left = this_epoch + (config.epochs - state["epoch"] - 1) * len(loader)
        return int(min(self.step + left, config.steps or math.inf))

    def state_tensors(self) -> dict[str, Any]:
        """Return the weights and moments that a checkpoint holds."""
        return self.backend.state_tensors()

    def record(self) -> dict[str, Any]:
        """Return the rest of the state, for a checkpoint's manifest."""
        state = self._loader.state_dict()
        return {
            "engine": self.backend.state_values(),
            "data": {"epoch": state["epoch"], "position": state["position"]},
            "global_batch": self._loader.global_batch,
            "asked_of_each": self._config.global_batch // self._data_parallel["world_size"],
        }

    def resume(self, start: Start, read_into: Callable[[dict[str, Any]], None]) -> None:
        """Load a checkpoint, and move the loader to its position unless only the weights are wanted."""
        backend, config, world, manifest = self.backend, self._config, self._world, start.manifest
        before, ranks, global_batch = manifest["global_batch"], self._data_parallel["world_size"], config.global_batch
        if config.batch_follows_ranks:
            global_batch = resume.resumed_global_batch(manifest, config.global_batch // ranks, ranks)
        # The dataset is built before the ranks meet, so its length can follow a save's batch size but not a snapshot's.
        if start.is_snapshot and config.dataset_batch not in (None, global_batch):
            raise Unusable("the number of ranks has changed, and with it the order of the data")
        if self._needs_warmup_step:
            self._needs_warmup_step = False
            self._accumulate(next(iter(self._new_loader(config.global_batch))), 0.0)
            backend.step(manifest["step"], 0.0)
        tensors = backend.state_tensors()
        if start.weights_only:
            read_into({name: each for name, each in tensors.items() if name.startswith("weight/")})
            backend.restore(tensors, backend.state_values() | {"updates": 0})
            world.say(f"starting from the weights of {start.name}")
            return
        read_into(tensors)
        backend.restore(tensors, manifest["engine"])
        self._loader = self._new_loader(global_batch)
        if global_batch != before:
            world.notice(f"the global batch size changes from {before} in the checkpoint to {global_batch}")
        # A Megatron dataset is shorter when fewer steps are requested, so the saved position may be past its end.
        position = min(manifest["data"]["position"], len(config.dataset))
        self._loader.load_state_dict(self._loader.state_dict() | manifest["data"] | {"position": position})
        self.step = manifest["step"]
        world.say(f"resuming from {start.name}")

    def _finish(self) -> None:
        """Wait for the last save. A run that resumed from a snapshot of its last step has yet to make it."""
        if self._saver:
            if self._saver.has_resumed:
                self._saver.save()
            self._saver.close()
