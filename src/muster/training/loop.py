"""The step loop.

A step's result depends only on the weights, its global batch and its number. The loss is summed over every labelled
token of that batch and divided by their count, however ranks and micro-batches share it. Random numbers are seeded anew
for each step and rank, so a checkpoint has no generator to restore.
"""

import hashlib
import itertools
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch

import muster
from muster import data, formatting
from muster.errors import MusterError, UsageError
from muster.training import checkpoints, resume
from muster.training.backend import Engine
from muster.training.config import Batch, Course, Keeping, Objective
from muster.training.distributed import Preempted, World
from muster.training.losses import IGNORED
from muster.training.metrics import Reporter


class Training:
    def __init__(self, engine: Engine, objective: Objective, course: Course, keeping: Keeping, world: World) -> None:
        self.engine, self._world = engine, world
        self._objective, self._course, self._keeping = objective, course, keeping
        self.step = self._signal = 0
        self.reporter = Reporter(world, keeping.folder, keeping.tensorboard, keeping.log_interval)
        self._place: dict[str, Any] = {"rank": world.rank // course.copies, "world_size": world.size // course.copies}
        self._checkpoints = resume.own_checkpoints(keeping, world)
        self._loader = self._new_loader(course.global_batch)
        if start := resume.find_start(self._checkpoints, keeping, world):
            self._resume(start)
        self._evaluated = world.gather(self.reporter.begin(self.step))[0]
        self.total = self._count_steps()

    @property
    def epoch(self) -> int:
        """Whole passes over the data so far."""
        return int(self._loader.epoch + self._has_no_batch_left())

    @property
    def between_epochs(self) -> bool:
        """Or at the start, or the end."""
        return self.step in (0, self.total) or self._has_no_batch_left()

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Trains, and yields before the first step and after each, for the recipe to evaluate. Raises `Preempted`.

        A step is saved before it is yielded, so that a failed evaluation loses no training. It is yielded again on
        resuming, unless it has been evaluated.
        """
        world, loader = self._world, self._loader
        if not self._evaluated:
            yield self.step
        if self.step >= self.total:
            world.say(f"step {self.step} has been reached, so there is nothing left to train")
            return
        self._heed_signals()
        size = formatting.count(world.size, "rank")
        amount = f"{formatting.count(self.total, 'step')} of {formatting.count(loader.global_batch, 'sample')}"
        world.say(f"training on {size} ({self.engine.description}): {amount}")
        batches = (batch for _ in itertools.count() for batch in loader)
        last = min(until or self.total, self.total)
        while self.step < last:
            began, factor = time.monotonic(), self._course.schedule(self)
            stop = self._train_on(next(batches), factor, began)
            if stop or self.step == last or self.step % self._keeping.interval == 0:
                self._save()
            if stop:
                self._finish()
                saved = "saved; the same command goes on from there" if self._checkpoints else "with nowhere to save it"
                world.say(f"stopped at step {self.step}, {saved}")
                raise Preempted(stop if stop > 1 else 0)  # Muster gives its own verdict; another launcher needs a code
            yield self.step
        self._finish()
        if self.step < self.total:
            world.say(f"stopped at step {self.step} of {self.total}, as asked")

    def evaluate(self, dataset: Any, micro_batch: int, *, start: int = 0, samples: int | None = None) -> float:
        """The mean loss for each token, with no sample counted twice."""
        places = range(start, start + (len(dataset) if samples is None else samples))
        subset = torch.utils.data.Subset(dataset, [place % len(dataset) for place in places])
        options = {"shuffle": False, "drop_last": False, "collate": getattr(dataset, "collate", None), **self._place}
        total = count = 0.0
        self.engine.model.eval()
        with torch.no_grad(), self.engine.computing():
            for batch in data.Loader(subset, micro_batch * self._place["world_size"], **options):
                batch = self._on_device(batch)
                targets = self._objective.targets(batch)
                total += self._objective.loss(self.engine.model, batch, targets)[0].item()
                count += (targets != IGNORED).sum().item()
                muster.progress(self.step)
        self.engine.settle()
        total, count = self._world.sum(total, count)
        return total / max(count, 1)

    # A step

    def _train_on(self, batch: Batch, factor: float, began: float) -> int:
        """Gives 0 to go on, 1 if Muster asks to stop, or else the exit code for a signal."""
        course, world, number = self._course, self._world, self.step + 1
        own = int((self._objective.targets(batch) != IGNORED).sum())
        labelled, tokens = (each / course.copies for each in world.sum(own, self._objective.tokens(batch)))
        seed = hashlib.sha256(b"%d %d %d" % (course.seed, number, self._place["rank"])).digest()
        torch.manual_seed(int.from_bytes(seed[:7], "little"))
        summed = self._accumulate(batch, self._place["world_size"] / max(labelled, 1))
        summed, asked, term, usr1 = world.sum(
            summed, muster.should_stop(), self._signal == signal.SIGTERM, self._signal == signal.SIGUSR1
        )
        loss = summed / course.copies / max(labelled, 1)
        if not math.isfinite(loss):
            if self._checkpoints:
                self._checkpoints.wait()
            hint = "lower the learning rate, or look at that step's data; no checkpoint has been touched by it"
            raise MusterError(f"the loss is {loss} at step {number}", hint=hint)
        norm = self.engine.step(number, factor)
        self.step = number
        muster.progress(number, loss=loss)
        metrics = {"loss": loss, "lr": course.peak_rate * factor, "grad_norm": norm, "skipped": norm is None}
        self.reporter.step(number, self.total, time.monotonic() - began, round(tokens), **metrics)
        return 128 + signal.SIGTERM if term else 128 + signal.SIGUSR1 if usr1 else int(bool(asked))

    def _accumulate(self, batch: Batch, weight: float) -> float:
        engine, size = self.engine, self._course.micro_batch
        engine.model.train()
        starts = range(0, len(next(iter(batch.values()))), size)
        losses = []
        for start in starts:
            micro = self._on_device({name: rows[start : start + size] for name, rows in batch.items()})
            targets = self._objective.targets(micro)
            with engine.micro_step(last=start == starts[-1]):
                with engine.computing():
                    loss, penalty = self._objective.loss(engine.model, micro, targets)
                whole = loss if penalty is None else loss + penalty * (targets != IGNORED).sum()
                engine.backward(whole * weight)
            losses.append(loss.detach())
        return float(torch.stack(losses).double().sum())

    def _on_device(self, batch: Batch) -> Batch:
        """Without the padding that only other micro-batches' longer rows needed."""
        if "attention_mask" in batch:
            width = int(batch["attention_mask"].sum(1).max())
            aligned = ("input_ids", "attention_mask", *["labels"] * self._objective.labels_follow_inputs)
            batch = {name: rows[:, :width] if name in aligned else rows for name, rows in batch.items()}
        return {name: rows.to(self._world.device, non_blocking=True) for name, rows in batch.items()}

    def _heed_signals(self) -> None:
        """Under Muster, `should_stop` takes them. Under another launcher they are ours to catch."""
        muster.should_stop()
        for number in (signal.SIGTERM, signal.SIGUSR1):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: setattr(self, "_signal", number))

    # The place in the data

    def _new_loader(self, global_batch: int) -> Any:
        course = self._course
        if len(course.dataset) < global_batch:
            raise UsageError(
                f"there are {len(course.dataset):,} samples to train on, too few for one step of {global_batch:,}",
                hint="use a smaller batch or fewer ranks, or give training a larger share of the data",
            )
        return data.Loader(course.dataset, global_batch, course.seed, shuffle=course.shuffle, **self._place)

    def _has_no_batch_left(self) -> bool:
        state = self._loader.state_dict()
        return bool(state["position"] + self._loader.global_batch > state["size"])

    def _count_steps(self) -> int:
        course, loader = self._course, self._loader
        if course.epochs is None:
            return course.steps or 0
        state = loader.state_dict()
        this_epoch = (state["size"] - state["position"]) // loader.global_batch
        left = this_epoch + (course.epochs - state["epoch"] - 1) * len(loader) if state["epoch"] < course.epochs else 0
        return int(min(self.step + left, course.steps or math.inf))

    # Checkpoints

    def _resume(self, start: resume.Start) -> None:
        engine, course, world, manifest = self.engine, self._course, self._world, start.manifest
        if engine.needs_rehearsal:
            self._accumulate(next(iter(self._new_loader(course.global_batch))), 0.0)
            engine.step(manifest["step"], 0.0)
        tensors = engine.tensors()
        if start.weights_only:
            checkpoints.load(start.path, {name: each for name, each in tensors.items() if name.startswith("weight/")})
            engine.restore(tensors, engine.values() | {"updates": 0})
            world.say(f"starting from the weights of {start.path}")
            return
        checkpoints.load(start.path, tensors)
        engine.restore(tensors, manifest["engine"])
        before, ranks = manifest["global_batch"], self._place["world_size"]
        if course.batch_follows_ranks:
            self._loader = self._new_loader(resume.kept_batch(manifest, course.global_batch // ranks, ranks))
        if self._loader.global_batch != before:
            world.notice(f"a step had {before} samples, and has {self._loader.global_batch} from here")
        # Megatron's sets are shorter where fewer steps are asked for.
        position = min(manifest["data"]["position"], len(course.dataset))
        self._loader.load_state_dict(self._loader.state_dict() | manifest["data"] | {"position": position})
        self.step = manifest["step"]
        world.say(f"resuming from {start.path}")

    def _save(self) -> None:
        if self._checkpoints:
            state = self._loader.state_dict()
            record = {
                "identity": self._keeping.identity,
                "engine": self.engine.values(),
                "data": {"epoch": state["epoch"], "position": state["position"]},
                "global_batch": self._loader.global_batch,
                "asked_of_each": self._course.global_batch // self._place["world_size"],
            }
            self._checkpoints.save(self.step, self.engine.tensors(), record)

    def _finish(self) -> None:
        if self._checkpoints:
            self._checkpoints.wait(needed=True)
