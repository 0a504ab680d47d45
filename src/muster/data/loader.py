"""Batches whose order depends only on a seed and a position, so that they are the same on any number of ranks."""

import collections
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from muster.data import identity, launcher, rows, shuffle
from muster.data.errors import DataError, need, whole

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
        collate: Callable[[Sequence[Any]], Any] | None = None,
        prefetch: int = 2,
        workers: int = 0,
    ) -> None:
        need("torch")
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DataError(f"a Loader needs a dataset with a length and items by number, not {type(dataset).__name__}")
        usual = launcher.place() if rank is None or world_size is None else (0, 1)
        self.world_size = whole("world_size", usual[1] if world_size is None else world_size, 1)
        self.rank = whole("rank", usual[0] if rank is None else rank, 0, self.world_size - 1)
        self.dataset, self.global_batch = dataset, whole("global_batch", global_batch, 1)
        self._seed, self._shuffle, self._drop_last = whole("seed", seed, 0, 1 << 64), bool(shuffle), drop_last
        self._size = len(dataset)
        self._check_sizes()
        self._collate = collate or getattr(dataset, "collate", None) or rows.collate
        self._identity = identity.identify(dataset)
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
        return {"version": STATE_VERSION, "epoch": self.epoch, "position": self._position, **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not self.state_dict().keys() <= state.keys():
            raise DataError("this is not the state of a Loader", evidence=repr(state)[:200])
        if state["version"] != STATE_VERSION:
            raise DataError("this loader state was saved by a later Muster", hint="upgrade muster-train")
        differing = [
            name for name, value in self._order().items() if state[name] != value and "" not in (value, state[name])
        ]
        if differing:
            other_data = {"size", "data"} & set(differing)
            raise DataError(
                f"the saved loader state belongs to {'other data' if other_data else 'another order'}",
                evidence="\n".join(f"{name}: saved {state[name]}, now {self._order()[name]}" for name in differing),
                hint="use the data and settings that it was saved with, or start without it",
            )
        position = whole("the saved position", state["position"], 0, self._size)
        self.epoch, self._position = whole("the saved epoch", state["epoch"], 0, 1 << 62), position
        self._loaded = True
        self._pass += 1

    def _order(self) -> dict[str, Any]:
        seed = self._seed if self._shuffle else None
        return {"seed": seed, "size": self._size, "data": self._identity.fingerprint}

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
        starts = self._starts(self._position)
        batches = self._batches(self._shares(starts, self.epoch))
        try:
            for start, batch in zip(starts, batches, strict=False):
                self._position = min(start + self.global_batch, self._size)
                yield batch
                if self._pass != this_pass:
                    raise DataError("this pass over the loader is stale: a state was loaded, or another pass begun")
        finally:
            batches.close()
        self._next_epoch()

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
            yield from torch.utils.data.DataLoader(fetch, None, sampler=shares, collate_fn=_as_is, **options)
        elif self._prefetch:
            yield from _ahead((functools.partial(fetch.__getitem__, share) for share in shares), self._prefetch)
        else:
            yield from map(fetch.__getitem__, shares)


class _Fetch:
    def __init__(self, dataset: Any, collate: Callable[[Sequence[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, share: list[int]) -> Any:
        if share:
            return self._collate([self._dataset[index] for index in share])
        return _emptied(self._collate([self._dataset[0]]))


def _as_is(batch: Any) -> Any:
    return batch


def _emptied(batch: Any) -> Any:
    """For a rank that the last batch does not reach: it keeps step with the others, and counts nothing."""
    if isinstance(batch, Mapping):
        return {name: _emptied(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [
            _emptied(value) for value in batch if isinstance(value, Mapping | list | tuple) or hasattr(value, "shape")
        ]
    return batch[:0] if getattr(batch, "ndim", 0) else batch


def _ahead(calls: Iterator[Callable[[], Any]], depth: int) -> Iterator[Any]:
    pool = ThreadPoolExecutor(1, "muster loader")
    pending: collections.deque[Future[Any]] = collections.deque()
    try:
        for call in calls:
            pending.append(pool.submit(call))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
