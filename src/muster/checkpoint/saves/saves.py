"""What the ranks do together in a directory: find its saves, take it over, and write a save in the background."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from muster.checkpoint.errors import DirectoryError
from muster.checkpoint.group import Group, Hosts
from muster.checkpoint.parts import Checkpoint, Chunk, Contents, Part, first_not_finite, order_of
from muster.checkpoint.saves import part_file
from muster.checkpoint.saves.directory import MANIFEST, NOT_FINITE, Directory, Listed, folder_of, part_name
from muster.checkpoint.saves.storage import StorageFailure
from muster.data.distributed import notice_on_rank_zero
from muster.data.errors import notice

T = TypeVar("T")


class Saves:
    """The saves of one directory. Every rank must call each method."""

    def __init__(self, location: "str | os.PathLike[str]", keep: int, group: Group, hosts: Hosts) -> None:
        self.directory = Directory(location)
        self.is_shared = True  # whether all hosts see the same files; known after `take_over`
        self.unusable: set[str] = set()  # the folders that could not be loaded
        self._keep, self._group, self._hosts = keep, group, hosts
        self._background: Group | None = None
        self._thread = ThreadPoolExecutor(1, "muster-save")
        self._writing: Future[str | None] | None = None
        self._has_warned_of_nan = False

    @property
    def is_writing(self) -> bool:
        """Whether this rank's thread is still at work. This alone is not a collective."""
        return self._writing is not None and not self._writing.done()

    def check_writable(self) -> None:
        """Raise unless every host can write to the directory."""
        self._on_each_host(self.directory.check_writable, "write to")

    def find(self) -> list[Checkpoint]:
        """Return the committed saves that any host sees, with the parts that this rank can read."""
        by_host: list[list[Listed]] = self._on_each_host(self.directory.list, "read")
        own = {each.folder: each.files for each in by_host[self._hosts.index_of[self._group.rank]]}
        found: dict[tuple[str, str], Checkpoint] = {}
        for each in (each for listed in by_host for each in listed if each.is_committed):
            name, manifest = f"{self.directory.name}/{each.folder}", each.manifest
            if manifest:
                parts = self._parts(each.folder, manifest, own.get(each.folder, []))
                found[name, manifest["sha256"]] = Checkpoint(name, manifest, parts)
            else:
                found[name, ""] = Checkpoint(
                    name,
                    {"generation": each.order[0], "step": each.step},
                    {},
                    damage=f"its {MANIFEST} is missing or damaged",
                )
        return list(found.values())

    def _parts(self, folder: str, manifest: dict[str, Any], files: list[str]) -> dict[int, Part]:
        names = {rank: part_name(manifest, rank) for rank in range(manifest.get("ranks", 0))}
        storage = self.directory.storage
        return {rank: part_file.PartFile(storage, f"{folder}/{name}") for rank, name in names.items() if name in files}

    def newest_generation(self) -> int:
        """Return the newest generation that any host knows to have written here."""

        def on_host() -> int:
            manifest = self.directory.newest_manifest()
            return max(self.directory.newest_generation(), order_of(manifest)[0] if manifest else 0)

        return max(self._on_each_host(on_host, "read"))

    def take_over(self) -> int:
        """Begin a new generation, so that no earlier writer can commit, and return its number."""
        directory, generation = self.directory, self.newest_generation() + 1
        token = self._group.gather(os.urandom(4).hex())[0]
        self._on_each_host(lambda: directory.announce(generation, token), "write to", here=self._group.rank == 0)
        self.is_shared = all(self._on_each_host(lambda: directory.has_announcement(generation, token), "read"))
        if not self.is_shared:
            self._on_each_host(lambda: directory.announce(generation, token), "write to")
            notice_on_rank_zero(
                f"the hosts do not share {directory.name}, so each keeps its own ranks' parts of a checkpoint there; "
                "resuming needs all of these hosts"
            )
        self._on_each_host(lambda: directory.remove_unfinished(generation), "write to", here=self._commits)
        self._background = Group()
        return generation

    def start(self, manifest: dict[str, Any], contents: Contents) -> None:
        """Write a save in the background. Its tensors must not change while `is_writing`."""
        self._writing = self._thread.submit(self._write_or_warn, manifest, contents)

    def wait_until_written(self) -> None:
        """Wait for this rank's thread, and leave its result for `finish`."""
        if self._writing:
            self._writing.exception()

    def finish(self) -> str | None:
        """Wait for the save that was started last, and return why it failed, if it did."""
        writing, self._writing = self._writing, None
        return writing.result() if writing else None

    def close(self) -> None:
        """End the thread, and close its connections."""
        self._thread.shutdown()
        if self._background:
            self._background.close()

    @property
    def _commits(self) -> bool:
        return self._group.rank == 0 if self.is_shared else self._hosts.local_rank == 0

    def _write_or_warn(self, manifest: dict[str, Any], contents: Contents) -> str | None:
        """Tell of a failure at once, since the script may not call `finish` for hours, or at all."""
        if problem := self._write(manifest, contents):
            problem = f"cannot save the checkpoint of step {manifest['step']} in {self.directory.name}: {problem}"
            if self._group.rank == 0:
                notice(f"warning: {problem}")
        return problem

    def _write(self, manifest: dict[str, Any], contents: Contents) -> str | None:
        """Write this rank's part, and commit once all are written. Return the problem, the same on every rank."""
        group, directory, folder = self._background, self.directory, folder_of(manifest["step"])
        assert group
        name = f"{folder}/{part_name(manifest, group.rank)}"
        if key := group.first_problem(first_not_finite(contents)):
            manifest = {**manifest, NOT_FINITE: key}
            if group.rank == 0 and not self._has_warned_of_nan:
                self._has_warned_of_nan = True
                notice(f"warning: {key} is not finite in the save of step {manifest['step']}")
        contents = _without_copies(part_file.with_checksums(contents), group)
        results = group.gather(_attempt(lambda: part_file.write(directory.storage, name, contents)))
        if problem := next((problem for _, problem in results if problem), None):
            directory.discard(manifest, group.rank)
            return str(problem)
        if self._commits:
            files = {part_name(manifest, rank): chunks for rank, (chunks, _) in enumerate(results)}
            metadata = part_file.torch_metadata(files)
            _, problem = _attempt(lambda: directory.commit(manifest, metadata, generation=manifest["generation"]))
        # On hosts' own disks, an older save may go only once every host has committed the new one.
        if not (problem := group.first_problem(problem)):
            if self._commits:
                _attempt(lambda: directory.prune(manifest, self._keep, self.unusable))
            self.unusable.discard(folder)
        return problem

    def _on_each_host(self, function: Callable[[], T], verb: str, *, here: bool = True) -> list[T]:
        """Call a function on the first rank of each host where `here` is true, and return the results on every rank."""
        own = _attempt(function) if here and self._hosts.local_rank == 0 else (None, None)
        results = self._group.gather(own)
        if problem := next((problem for _, problem in results if problem), None):
            hint = "check the path and your access to it, free some space, or choose another directory"
            raise DirectoryError(f"cannot {verb} {self.directory.name}: {problem}", hint=hint)
        return [results[ranks[0]][0] for ranks in self._hosts.ranks]


def _attempt(function: Callable[[], T]) -> tuple[T | None, str | None]:
    """Return a function's result or its problem, so that the other ranks can be told."""
    try:
        return function(), None
    except StorageFailure as failure:
        return None, str(failure)


def _without_copies(contents: Contents, group: Group) -> Contents:
    """Leave out the chunks that equal the lowest rank's, which loading takes in their place."""
    first: dict[tuple[str, tuple[int, ...]], Chunk] = {}
    for chunks in group.gather([chunk for chunk, _ in contents])[: group.rank]:
        for chunk in chunks:
            first.setdefault(chunk.block, chunk._replace(start=0))
    return [(chunk, tensor) for chunk, tensor in contents if first.get(chunk.block) != chunk._replace(start=0)]
