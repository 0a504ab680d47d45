"""Batches whose order depends only on a seed and a position, so that they are the same on any number of ranks."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muster.data import distributed
from muster.data.corpus.reader import Corpus
from muster.data.datasets import base
from muster.data.errors import DataError, need, whole
from muster.data.loading import collation, prefetch, shuffle
from muster.data.loading.fingerprint import Identity

Collate = Callable[[Sequence[Any]], Any]

STATE_VERSION = 1


class Loader:
    """Yields this rank's contiguous share of each global batch. One pass is one epoch, or the rest of one."""

    def __init__(
        self,
        dataset: Any,
        global_batch: int,
        seed: int = 0,
        *,
        shuffle: bool = True,
        drop_last: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        collate: Collate | None = None,
        prefetch: int = 2,
        workers: int = 0,
    ) -> None:
        need("torch")
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DataError(f"a Loader needs a dataset with a length and items by number, not {type(dataset).__name__}")
        usual = distributed.place() if world_size != 1 else (0, 1)
        self.world_size = whole("world_size", usual[1] if world_size is None else world_size, 1)
        self.rank = whole("rank", usual[0] if rank is None else rank, 0, self.world_size - 1)
        self.dataset, self.global_batch = dataset, whole("global_batch", global_batch, 1)
        self._seed, self._shuffle, self._drop_last = whole("seed", seed, 0, 1 << 64), bool(shuffle), drop_last
        self._size = len(dataset)
        self._check_sizes()
        self._collate = collate or _usual_collate(dataset)
        self._identity = Identity(dataset)
        # Another thread's draws would fall among the model's in no fixed order.
        self._prefetch = 0 if self._identity.draws and not workers else whole("prefetch", prefetch, 0, 1024)
        self._workers = whole("workers", workers, 0, 1024)
        self.epoch = self._position = 0
        self._pass = 0
        self._loaded = False

    def __len__(self) -> int:
        """Batches in a whole epoch, on every rank."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        if self._position and not self._starts(self._position) and not self._loaded:
            self._next_epoch()  # the last pass was left after its last batch
        self._loaded = False
        self._pass += 1
        return self._run(self._pass)

    def state_dict(self) -> dict[str, Any]:
        """Counts the batches that were handed out, not those fetched ahead."""
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "position": self._position,
            "seed": self._seed if self._shuffle else None,
            "size": self._size,
            "data": self._identity.fingerprint,
            "samples": self._identity.samples(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()
        if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
            raise DataError(f"cannot read a loader state of version {state['version']!r}", hint="upgrade Muster")
        if not isinstance(state, Mapping) or not own.keys() <= state.keys() or not isinstance(state["samples"], list):
            raise DataError(
                "this is not the state of a Loader", evidence=repr(state)[:200], hint="pass what state_dict() returned"
            )
        hint = "use the data and settings that it was saved with, or start without it"
        resized = f"size: saved {state['size']}, now {self._size}" if state["size"] != self._size else ""
        if difference := resized or self._identity.difference(state["data"], state["samples"]):
            raise DataError("the saved loader state belongs to other data", evidence=difference, hint=hint)
        if state["seed"] != own["seed"]:
            was, now = ("no shuffle" if each["seed"] is None else f"seed {each['seed']}" for each in (state, own))
            raise DataError(
                "the saved loader state belongs to another order", evidence=f"saved {was}, now {now}", hint=hint
            )
        position = whole("the saved position", state["position"], 0, self._size)
        self.epoch, self._position = whole("the saved epoch", state["epoch"], 0, 1 << 62), position
        self._loaded = True
        self._pass += 1

    def _check_sizes(self) -> None:
        if self.global_batch % self.world_size:
            raise DataError(
                f"a global batch of {self.global_batch} cannot be shared equally by {self.world_size} ranks",
                hint=f"use a multiple of {self.world_size}",
            )
        if self._drop_last and self._size < self.global_batch:
            raise DataError(
                f"the dataset has {self._size} samples, too few for one batch of {self.global_batch}",
                hint="use a smaller batch; or for evaluation, pass drop_last=False",
            )

    def _starts(self, position: int) -> range:
        return range(position, self._size - (self.global_batch - 1) * self._drop_last, self.global_batch)

    def _next_epoch(self) -> None:
        self.epoch, self._position = self.epoch + 1, 0

    def _run(self, this_pass: int) -> Iterator[Any]:
        self._check_current(this_pass)
        starts = self._starts(self._position)
        with contextlib.closing(self._batches(self._shares(starts, self.epoch))) as fetched:
            for start, batch in zip(starts, fetched, strict=True):
                self._position = min(start + self.global_batch, self._size)
                yield batch
                self._check_current(this_pass)
        self._next_epoch()

    def _check_current(self, this_pass: int) -> None:
        if self._pass != this_pass:
            raise DataError(
                "this pass over the loader is stale: a state was loaded, or another pass begun",
                hint="iterate over the loader again; two passes at once need two loaders",
            )

    def _shares(self, starts: range, epoch: int) -> Iterator[list[int]]:
        """Worked out for many batches at once, which costs little more than for one."""
        many = max(4096 * self.world_size // self.global_batch, 1)
        for first in range(0, len(starts), many):
            spans = [self._span(start) for start in starts[first : first + many]]
            positions = np.concatenate(spans)
            if self._shuffle:
                positions = shuffle.permute(positions, self._size, self._seed, epoch)
            yield from (
                share.tolist() for share in np.split(positions, np.cumsum([len(s) for s in spans[:-1]], dtype=int))
            )

    def _span(self, start: int) -> Any:
        each, more = divmod(min(self.global_batch, self._size - start), self.world_size)
        first = start + self.rank * each + min(self.rank, more)
        return np.arange(first, first + each + (self.rank < more))

    def _batches(self, shares: Iterator[list[int]]) -> Generator[Any, None, None]:
        fetch = _Fetch(self.dataset, self._collate)
        if self._workers:
            torch = need("torch")
            # With a generator of its own, starting a pass takes nothing from the script's.
            generator = torch.Generator().manual_seed(hash((self._seed, self.epoch, self.rank)) % (1 << 63))
            options = {"num_workers": self._workers, "prefetch_factor": self._prefetch or 1, "generator": generator}
            running = iter(torch.utils.data.DataLoader(fetch, None, sampler=shares, collate_fn=_as_is, **options))
            try:
                yield from running
            finally:
                # An error's traceback would keep them for the garbage collector, which then waits 5 s for each.
                getattr(running, "_shutdown_workers", lambda: None)()
        elif self._prefetch:
            # Collating stays on this thread, since it may draw random numbers or use the current device.
            with contextlib.closing(prefetch.ahead(fetch.items, shares, self._prefetch)) as fetched:
                for items in fetched:
                    yield fetch.batch(items)
        else:
            for share in shares:
                yield fetch[share]


class _Fetch:
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, share: list[int]) -> Any:
        return self.batch(self.items(share))

    def items(self, share: list[int]) -> list[Any]:
        return [self._dataset[index] for index in share]

    def batch(self, items: list[Any]) -> Any:
        return self._collate(items) if items else collation.uncounted(self._collate([self._dataset[0]]))


def _usual_collate(dataset: Any) -> Collate:
    if isinstance(dataset, Corpus):
        return functools.partial(_of_sequences, pad_id=base.pad_id_of(dataset))
    return getattr(dataset, "collate", None) or collation.collate


def _of_sequences(items: Sequence[Any], pad_id: int) -> Any:
    return collation.collate([{"input_ids": item} for item in items], pad_id, masks=True)


def _as_is(batch: Any) -> Any:
    return batch
