"""The step loop.

A step's result depends only on the weights, its global batch and its number. The loss is summed over every labelled
token of that batch and divided by their count, however ranks and micro-batches share it. Random numbers are seeded anew
for each step and rank, so a checkpoint has no generator to restore.
"""

import hashlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import muster
from muster import data, words
from muster.errors import MusterError, UsageError
from muster.training.checkpoints import Checkpoints, glimpse
from muster.training.engines import Engine
from muster.training.losses import IGNORED
from muster.training.reporting import Reporter
from muster.training.world import Preempted, World

Batch = dict[str, Any]


class Objective(NamedTuple):
    targets: Callable[[Batch], Any]  # what each position is to predict, or IGNORED
    loss: Callable[[Any, Batch, Any], tuple[Any, Any]]  # the summed loss, and any penalty for each token, or None
    tokens: Callable[[Batch], int]  # how many are not padding
    labels_follow_inputs: bool = True


class Course(NamedTuple):
    """How much to train on, and in what order."""

    dataset: Any
    micro_batch: int
    global_batch: int
    seed: int
    peak_rate: float
    schedule: Callable[["Training"], float]  # the share of the peak rates for the coming step
    epochs: int | None = None
    steps: int | None = None  # whichever of the two ends first
    shuffle: bool = True
    copies: int = 1  # neighbouring ranks that get the same batch
    batch_follows_ranks: bool = False  # the global batch was not asked for, but follows from the number of ranks


class Keeping(NamedTuple):
    folder: Path | None
    identity: dict[str, Any]  # a checkpoint is resumed only if all of this is as it was
    interval: int
    keep: int
    source: Path | None = None  # to start from, while `folder` has no checkpoint
    weights_only: bool = False  # of the source
    tensorboard: Path | None = None
    log_interval: int | None = None


class Training:
    def __init__(self, engine: Engine, objective: Objective, course: Course, keeping: Keeping, world: World) -> None:
        self.engine, self._objective, self._course, self._keeping, self._world = (
            engine,
            objective,
            course,
            keeping,
            world,
        )
        self.step = self._saved = 0
        self.reporter = Reporter(world, keeping.folder, keeping.tensorboard, keeping.log_interval)
        self._place: dict[str, Any] = {"rank": world.rank // course.copies, "world_size": world.size // course.copies}
        self._signal = 0
        self._checkpoints = self._open_checkpoints()
        self._resume()
        self.reporter.begin(self.step)
        self.total = self._count_steps()

    @property
    def epoch(self) -> int:
        """Whole passes over the data so far."""
        state = self._loader.state_dict()
        return int(state["epoch"] + (state["position"] + self._loader.global_batch > state["size"]))

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Trains, and yields after each step, for the recipe to evaluate. Raises `Preempted`."""
        world, loader = self._world, self._loader
        self._heed_signals()
        size = words.count(world.size, "rank")
        world.say(
            f"training on {size} ({self.engine.description}): {self.total} steps of {loader.global_batch} samples"
        )
        batches = (batch for _ in iter(int, 1) for batch in loader)
        last = min(until or self.total, self.total)
        while self.step < last:
            began, factor = time.monotonic(), self._course.schedule(self)
            stop = self._train_on(next(batches), factor, began)
            if not stop:
                yield self.step
            if stop or self.step == last or self.step % self._keeping.interval == 0:
                self._save()
            if stop:
                self._finish()
                saved = "saved; the same command goes on from there" if self._checkpoints else "with nowhere to save it"
                world.say(f"stopped at step {self.step}, {saved}")
                raise Preempted(stop if stop > 1 else 0)  # Muster gives its own verdict; another launcher needs a code
        self._finish()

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

    # Checkpoints

    def _open_checkpoints(self) -> Checkpoints | None:
        if self._keeping.folder is None:
            return None
        checkpoints = Checkpoints(self._keeping.folder / "checkpoints", self._keeping.keep, self._world)
        if checkpoints.prepare():
            return checkpoints
        self._world.notice(
            f"warning: the hosts do not share {self._keeping.folder}, so there will be no checkpoints to resume from; "
            "the result is written on the first host"
        )
        return None

    def _resume(self) -> None:
        keeping, course, world = self._keeping, self._course, self._world
        store = self._checkpoints
        found = store.newest() if store else None
        fresh = found is None and keeping.weights_only
        if found is None and keeping.source and keeping.source != keeping.folder:
            store = Checkpoints(keeping.source / "checkpoints", 1, world)
            if (found := store.newest()) is None:
                world.notice(f"{keeping.source} holds no checkpoint, so training starts from the beginning")
        self._loader = self._new_loader(course.global_batch)
        if store is None or found is None:
            return
        path, manifest = found
        self._check_identity(path, manifest["identity"], only=("model",) if fresh else None)
        if self.engine.needs_rehearsal:
            self._accumulate(next(iter(self._new_loader(course.global_batch))), 0.0)
            self.engine.step(manifest["step"], 0.0)
        tensors = self.engine.tensors()
        store.load(path, {name: each for name, each in tensors.items() if not fresh or name.startswith("weight/")})
        if fresh:
            self.engine.restore(tensors, self.engine.values() | {"updates": 0})
            world.say(f"starting from the weights of {path}")
            return
        self.engine.restore(tensors, manifest["engine"])
        before, ranks = manifest["global_batch"], self._place["world_size"]
        if course.batch_follows_ranks:
            self._loader = self._new_loader(_kept_batch(manifest, course.global_batch // ranks, ranks))
        if self._loader.global_batch != before:
            world.notice(f"a step had {before} samples, and has {self._loader.global_batch} from here")
        self._loader.load_state_dict(self._loader.state_dict() | manifest["data"])
        self.step = self._saved = manifest["step"]
        world.say(f"resuming from {path}")

    def _check_identity(self, path: Path, saved: dict[str, Any], only: tuple[str, ...] | None) -> None:
        for part, facts in self._keeping.identity.items():
            was = saved.get(part, {})
            differing = [name for name in {**was, **facts} if was.get(name) != facts.get(name)]
            if differing and part in (only or (part,)):
                raise UsageError(
                    f"cannot resume from {path}: the {part} has changed",
                    evidence="\n".join(
                        f"{name}: was {was.get(name)}, is now {facts.get(name)}" for name in differing[:3]
                    ),
                    hint="go back to what it was, or train into another folder",
                )

    def _new_loader(self, global_batch: int) -> Any:
        course = self._course
        return data.Loader(course.dataset, global_batch, course.seed, shuffle=course.shuffle, **self._place)

    def _count_steps(self) -> int:
        course, loader = self._course, self._loader
        if course.epochs is None:
            return course.steps or 0
        state = loader.state_dict()
        this_epoch = (state["size"] - state["position"]) // loader.global_batch
        left = this_epoch + (course.epochs - state["epoch"] - 1) * len(loader) if state["epoch"] < course.epochs else 0
        return int(min(self.step + left, course.steps or math.inf))

    def _save(self) -> None:
        if self._checkpoints and self._saved != self.step:
            state, self._saved = self._loader.state_dict(), self.step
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


def batch_on_resuming(folders: list[Path | None], each: int, ranks: int) -> int:
    """The global batch that `Training` will take, where the flags give only that of each rank."""
    manifests = (glimpse(folder / "checkpoints") for folder in folders if folder)
    manifest = next(filter(None, manifests), None)
    return _kept_batch(manifest, each, ranks) if manifest else each * ranks


def _kept_batch(manifest: dict[str, Any], each: int, ranks: int) -> int:
    """Another number of ranks alone is no reason to change it, if they can share it."""
    before: int = manifest["global_batch"]
    return before if manifest["asked_of_each"] == each and before % ranks == 0 else each * ranks


def folder_of(name: str | None) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(name))) if name else None
