"""`data.Loader`, whose batches depend only on a seed and a position, and so are the same on any number of ranks."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muster.data import distributed
from muster.data.corpus.reader import Corpus
from muster.data.datasets import base
from muster.data.datasets.megatron.dataset import BlendedDataset, GPTDataset, Item
from muster.data.errors import DataError, check_integer, require
from muster.data.loading import collation, prefetch, shuffle
from muster.data.loading.fingerprint import DatasetIdentity

Collate = Callable[[Sequence[Any]], Any]

STATE_VERSION = 1


class Loader:
    """A resumable data loader that yields the same global batches on any world size.

    It takes the place of a `DataLoader` with a `DistributedSampler`. Each rank gets its own contiguous slice of every
    global batch. One `for` loop is one epoch, or the rest of the epoch after `load_state_dict` or a `break`. Each epoch
    has a new order, with no call to `set_epoch`.

    Args:
        dataset: Any map-style dataset, that is, an object with `__len__` and `__getitem__`.
        global_batch: The number of samples in a batch, summed over all ranks. It must be a multiple of `world_size`.
        seed: The seed of the shuffle. It must be the same on every rank.
        shuffle: Whether to shuffle each epoch. False reads the dataset in order, which is right for `gpt_datasets`.
        drop_last: Whether to drop an epoch's last batch if it is incomplete. Pass False for evaluation: every sample is
            then used exactly once. A rank with no sample in that batch gets one row that is masked out of the loss, or
            a batch with no rows if the items cannot be masked.
        rank: This process's data-parallel rank. By default it comes from `torch.distributed` or from the launcher's
            environment variables. Under tensor parallelism, pass the rank in the data-parallel group.
        world_size: The number of data-parallel ranks, which by default is found as `rank` is.
        collate: A function that makes a batch from a list of items. By default it is the dataset's own `collate`, or
            else one that stacks items into tensors, padding `input_ids`, `labels` and other fields on the right.
        prefetch: How many batches to read ahead on a thread, or in each worker. Use 0 for a dataset that is tied to
            one thread, as an SQLite connection is. A dataset that is seen to use a global random generator is not read
            on a thread.
        workers: How many processes to read in, as `num_workers` is for a `DataLoader`. 0 reads in this process.

    Attributes:
        epoch: The current epoch, from 0. It advances when a loop over the loader finishes.
        dataset: The dataset that was passed in.
        global_batch: The number of samples in a batch, summed over all ranks.
        rank: This process's data-parallel rank.
        world_size: The number of data-parallel ranks.

    Raises:
        DataError: An argument is invalid, `world_size` does not divide `global_batch`, or the dataset is smaller than
            one batch and `drop_last` is true.

    Example:
        ```python
        loader = data.Loader(train, global_batch=64, seed=0)
        if resuming:
            loader.load_state_dict(checkpoint["loader"])
        while loader.epoch < 3:
            for batch in loader:
                train_one_step(batch)
                checkpoint["loader"] = loader.state_dict()
        ```
    """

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
        require("torch")
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DataError(
                f"a Loader needs a map-style dataset, with __len__ and __getitem__, not {type(dataset).__name__}"
            )
        detected = distributed.rank_info() if world_size != 1 else distributed.RankInfo(0, 1, 1)
        self.world_size = check_integer("world_size", detected.world_size if world_size is None else world_size, 1)
        self.rank = check_integer("rank", detected.rank if rank is None else rank, 0, self.world_size - 1)
        self.dataset, self.global_batch = dataset, check_integer("global_batch", global_batch, 1)
        self._seed, self._shuffle, self._drop_last = check_integer("seed", seed, 0, 1 << 64), bool(shuffle), drop_last
        self._size = len(dataset)
        self._check_sizes()
        self._collate = collate or _default_collate(dataset)
        self._identity = DatasetIdentity(dataset)
        # Random numbers drawn on a prefetch thread would interleave with the model's in no fixed order.
        self._prefetch = (
            0 if self._identity.uses_global_rng and not workers else check_integer("prefetch", prefetch, 0, 1024)
        )
        self._workers = check_integer("workers", workers, 0, 1024)
        self.epoch = self._position = 0
        self._generation = 0  # changes whenever existing iterators become invalid
        self._loaded = False

    def __len__(self) -> int:
        """Return the number of batches in a whole epoch, which is the same on every rank."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        """Return an iterator over the rest of the current epoch. Any earlier iterator becomes invalid."""
        if self._position and not self._starts(self._position) and not self._loaded:
            self._next_epoch()  # the previous loop was left by a `break` after its last batch
        self._loaded = False
        self._generation += 1
        return self._run(self._generation)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, to save in a checkpoint.

        The position counts the batches that were yielded, and not those that were prefetched.

        Returns:
            A dict that can be written as JSON. It is the same on every rank, so saving one copy is enough.

        Example:
            ```python
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
            ```
        """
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
        """Move to a saved position, in constant time.

        The world size and the batch size may differ from the saved run's.

        Args:
            state: A dict that `state_dict` returned.

        Raises:
            DataError: The state was saved with a different dataset, seed or `shuffle`, or is not a loader's state.

        Example:
            ```python
            loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
            ```
        """
        own = self.state_dict()
        if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
            raise DataError(f"cannot read a loader state of version {state['version']!r}", hint="upgrade Muster")
        if not isinstance(state, Mapping) or not own.keys() <= state.keys() or not isinstance(state["samples"], list):
            raise DataError(
                "this is not the state of a Loader", evidence=repr(state)[:200], hint="pass what state_dict() returned"
            )
        hint = "use the dataset and the seed that the state was saved with, or do not load the state"
        resized = f"size: saved {state['size']}, now {self._size}" if state["size"] != self._size else ""
        difference = resized or self._identity.difference(state["data"], state["samples"])
        released = base.as_released(self.dataset) if difference else None
        if difference and (released is None or released.fingerprint != state["data"]):
            raise DataError("the loader state was saved with a different dataset", evidence=difference, hint=hint)
        if state["seed"] != own["seed"]:
            was, now = ("no shuffle" if each["seed"] is None else f"seed {each['seed']}" for each in (state, own))
            raise DataError(
                "the loader state was saved with a different seed or shuffle setting",
                evidence=f"saved {was}, now {now}",
                hint=hint,
            )
        position = min(check_integer("the saved position", state["position"], 0, state["size"]), self._size)
        if difference:
            distributed.notice_on_rank_zero(base.CORRECTED_NOTICE)
        self.epoch, self._position = check_integer("the saved epoch", state["epoch"], 0, 1 << 62), position
        self._loaded = True
        self._generation += 1

    def _check_sizes(self) -> None:
        if self.global_batch % self.world_size:
            raise DataError(
                f"global_batch={self.global_batch} is not divisible by the world size, {self.world_size}",
                hint=f"use a multiple of {self.world_size}",
            )
        if self._drop_last and self._size < self.global_batch:
            raise DataError(
                f"the dataset has {self._size} samples, too few for one batch of {self.global_batch}",
                hint="use a smaller batch; or for evaluation, pass drop_last=False",
            )

    def _starts(self, position: int) -> range:
        """Return the position at which each remaining batch of the epoch starts."""
        stop = self._size - self.global_batch + 1 if self._drop_last else self._size
        return range(position, stop, self.global_batch)

    def _next_epoch(self) -> None:
        self.epoch, self._position = self.epoch + 1, 0

    def _run(self, generation: int) -> Iterator[Any]:
        self._check_current(generation)
        starts = self._starts(self._position)
        with contextlib.closing(self._batches(self._local_indices(starts, self.epoch))) as fetched:
            for start, batch in zip(starts, fetched, strict=True):
                self._position = min(start + self.global_batch, self._size)
                yield batch
                self._check_current(generation)
        self._next_epoch()

    def _check_current(self, generation: int) -> None:
        if self._generation != generation:
            raise DataError(
                "this iterator is no longer valid: load_state_dict() or iter(loader) was called after it was created",
                hint="start a new loop over the loader; two loops at once need two loaders",
            )

    def _local_indices(self, starts: range, epoch: int) -> Iterator[list[int]]:
        """Yield this rank's sample indices for each batch.

        They are computed for many batches at once, which costs little more than for one.
        """
        many = max(4096 * self.world_size // self.global_batch, 1)
        for first in range(0, len(starts), many):
            spans = [self._span(start) for start in starts[first : first + many]]
            positions = np.concatenate(spans)
            if self._shuffle:
                positions = shuffle.permute(positions, self._size, self._seed, epoch)
            yield from (
                batch_indices.tolist()
                for batch_indices in np.split(positions, np.cumsum([len(s) for s in spans[:-1]], dtype=int))
            )

    def _span(self, start: int) -> Any:
        """Return this rank's positions in the global batch that begins at `start`."""
        each, more = divmod(min(self.global_batch, self._size - start), self.world_size)
        first = start + self.rank * each + min(self.rank, more)
        count = each + 1 if self.rank < more else each
        return np.arange(first, first + count)

    def _batches(self, indices: Iterator[list[int]]) -> Generator[Any, None, None]:
        reader = _BatchReader(self.dataset, self._collate)
        if reader.samples_ahead:
            indices = prefetch.announced(indices, self.dataset.request, reader.samples_ahead)
        if self._workers:
            torch = require("torch")
            # Without a generator of its own, the DataLoader would draw its seed from the script's.
            generator = torch.Generator().manual_seed(hash((self._seed, self.epoch, self.rank)) % (1 << 63))
            options = {"num_workers": self._workers, "prefetch_factor": self._prefetch or 1, "generator": generator}
            running = iter(torch.utils.data.DataLoader(reader, None, sampler=indices, collate_fn=_as_is, **options))
            try:
                yield from running
            finally:
                # A traceback would keep the workers alive until garbage collection, which waits 5 s for each.
                getattr(running, "_shutdown_workers", lambda: None)()
        elif self._prefetch:
            # Collating stays on this thread, since it may draw random numbers or use the current device.
            with contextlib.closing(prefetch.prefetched(reader.items, indices, self._prefetch)) as fetched:
                for items in fetched:
                    yield reader.batch(items)
        else:
            for batch_indices in indices:
                yield reader[batch_indices]


class _BatchReader:
    """Reads and collates one rank's slice of a batch. It is also the dataset that `DataLoader` workers index."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate
        is_gpt = isinstance(dataset, GPTDataset | BlendedDataset)
        self.samples_ahead = dataset.samples_ahead if is_gpt else 0
        self._reads_stacked = is_gpt and collate is collation.collate

    def __getitem__(self, batch_indices: list[int]) -> Any:
        return self.batch(self.items(batch_indices))

    def items(self, batch_indices: list[int]) -> list[Any] | Item:
        """Return a list of the items, or their stacked fields if the dataset can read them so."""
        if self.samples_ahead:
            self._dataset.request(batch_indices)
        if self._reads_stacked and batch_indices:
            stacked: Item = self._dataset.stacked(batch_indices)
            return stacked
        return [self._dataset[index] for index in batch_indices]

    def batch(self, items: list[Any] | Item) -> Any:
        """Turn what `items` has returned into a batch."""
        if isinstance(items, dict):
            return {name: require("torch").from_numpy(field) for name, field in items.items()}
        return self._collate(items) if items else collation.placeholder_batch(self._collate([self._dataset[0]]))


def _default_collate(dataset: Any) -> Collate:
    if isinstance(dataset, Corpus):
        return functools.partial(_collate_sequences, pad_id=base.pad_id_of(dataset))
    return getattr(dataset, "collate", None) or collation.collate


def _collate_sequences(items: Sequence[Any], pad_id: int) -> Any:
    return collation.collate([{"input_ids": item} for item in items], pad_id, masks=True)


def _as_is(batch: Any) -> Any:
    return batch
