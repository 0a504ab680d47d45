"""The training loop.

A step's result depends only on the weights, its global batch and its number. The loss is summed over every labeled
token or every pair of that batch and divided by their count, however ranks and micro-batches divide the batch. The
random generator is seeded again for each step and rank, so a checkpoint has no generator state to restore.

A step waits for the device only once its last backward pass is queued. Its sums over the ranks run in the background.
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
from muster.training import flops, resume
from muster.training.backend import Backend
from muster.training.config import Batch, CheckpointConfig, Loss, Objective, TrainConfig
from muster.training.distributed import Preempted, World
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
        self.reporter = Reporter(world, checkpointing)
        peak = flops.peak(torch.cuda.get_device_name(), backend.precision) if world.on_gpu else None
        self._peak_rate = peak * world.size / objective.flops_per_token if peak and objective.flops_per_token else None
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

    def evaluate(
        self, dataset: Any, micro_batch: int, *, start: int = 0, samples: int | None = None
    ) -> dict[str, float]:
        """Return the mean of the loss and of its figures over `samples` items from `start`, with none counted twice."""
        places = range(start, start + (len(dataset) if samples is None else samples))
        subset = torch.utils.data.Subset(dataset, [place % len(dataset) for place in places])
        options = {
            "shuffle": False,
            "drop_last": False,
            "collate": getattr(dataset, "collate", None),
            **self._data_parallel,
        }
        results, count = [], 0
        self.backend.model.eval()
        with torch.no_grad(), self.backend.autocast():
            for batch in data.Loader(subset, micro_batch * self._data_parallel["world_size"], **options):
                results.append(self._objective.loss(self.backend.model, self._without_spare_padding(batch)))
                count += self._objective.count(batch)
                muster.progress(self.step)
        self.backend.after_evaluation()
        sums = _add_up(results)
        terms, *totals = self._world.sum(count, *sums.values())
        return {name: total / max(terms, 1) for name, total in zip(sums, totals, strict=True)}

    def _train_on(self, batch: Batch, factor: float, began: float) -> int:
        """Run one step. Return the exit code for a signal that any rank has received, or else 0."""
        config, world, number = self._config, self._world, self.step + 1
        counting = world.start_sum(self._objective.count(batch), self._objective.tokens(batch))
        seed = hashlib.sha256(b"%d %d %d" % (config.seed, number, self._data_parallel["rank"])).digest()
        torch.manual_seed(int.from_bytes(seed[:7], "little"))
        # Ranks that split the layers have the same batch, and so each is counted several times.
        sums = self._accumulate(batch, lambda: world.size / max(counting()[0], config.tensor_parallel_size))
        summing = world.start_sum(self._signal == signal.SIGTERM, self._signal == signal.SIGUSR1, *sums.values())
        try:
            norm = self.backend.step(number, factor)
        except MusterError:
            self._check_finite(summing()[2], number)  # that would be the reason why the gradients are not finite
            raise
        (term, usr1, *totals), (terms, tokens) = summing(), counting()
        means = {name: total / max(terms, 1) for name, total in zip(sums, totals, strict=True)}
        self._check_finite(means["loss"], number)
        self.step = number
        muster.progress(number, loss=means["loss"])
        metrics = {**means, "lr": config.peak_lr * factor, "grad_norm": norm, "skipped": norm is None}
        seen = round(tokens / config.tensor_parallel_size)
        self.reporter.step(number, self.total, time.monotonic() - began, seen, self._peak_rate, **metrics)
        return 128 + (signal.SIGTERM if term else signal.SIGUSR1) if term or usr1 else 0

    def _check_finite(self, loss: float, number: int) -> None:
        if math.isfinite(loss):
            return
        muster.progress(self.step, loss=loss)
        if self._saver:
            with contextlib.suppress(CheckpointError):
                self._saver.close()
        hint = "lower the learning rate, or look at that step's data; no checkpoint includes this step"
        raise MusterError(f"the loss is {loss} at step {number}", hint=hint) from None

    def _accumulate(self, batch: Batch, weight: Callable[[], float]) -> dict[str, float]:
        """Accumulate the gradients of a batch's loss times `weight()`, and return the sums of the loss and figures."""
        backend, size = self.backend, self._config.micro_batch
        backend.model.train()
        starts = range(0, len(next(iter(batch.values()))), size)
        results = []
        for start in starts:
            micro = self._without_spare_padding({name: rows[start : start + size] for name, rows in batch.items()})
            with backend.micro_step(last=start == starts[-1]):
                with backend.autocast():
                    loss = self._objective.loss(backend.model, micro)
                penalty = 0 if loss.penalty is None else loss.penalty * self._objective.count(micro)
                backend.backward((loss.summed + penalty) * weight())
            results.append(Loss(loss.summed.detach(), figures=loss.figures))
        return _add_up(results)

    def _without_spare_padding(self, batch: Batch) -> Batch:
        """Return a micro-batch without the padding that only longer rows of other micro-batches needed."""
        if "attention_mask" not in batch:
            return batch
        width = int(batch["attention_mask"].sum(1).max())
        aligned = {"input_ids", "attention_mask"}
        if self._objective.labels_follow_inputs:
            aligned.add("labels")
        return {name: rows[:, :width] if name in aligned else rows for name, rows in batch.items()}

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
            self._accumulate(next(iter(self._new_loader(config.global_batch))), lambda: 0.0)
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


def _add_up(results: list[Loss]) -> dict[str, float]:
    """Sum the loss and each figure over micro-batches, with one read from the device."""
    rows = [torch.stack([each.double() for each in (loss.summed, *loss.figures.values())]) for loss in results]
    return dict(zip(("loss", *results[0].figures), torch.stack(rows).sum(0).tolist(), strict=True))
