"""Checkpoints: torch's sharded format, with checksums, written in the background and published by a rename.

A folder named `step-N` is whole, or was damaged afterwards, which its checksums show. Older ones are deleted only once
a newer one is in place. docs/recipes.md has the layout.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import muster
from muster.data.cache import checksums, files
from muster.data.errors import DataError
from muster.errors import MusterError, UsageError
from muster.training.distributed import World

VERSION = 1
MANIFEST = "manifest.json"


class Checkpoints:
    def __init__(self, folder: Path, keep: int, world: World) -> None:
        warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint\.")
        self.folder, self._keep, self._world = folder, keep, world
        self._group: Any = None  # the background's own, since its collectives fall among training's in no fixed order
        self._pool = ThreadPoolExecutor(1, "muster checkpoint")
        self._writing: tuple[int, Future[str | None]] | None = None

    def prepare(self) -> bool:
        """Clears away unfinished saves, and says whether every rank sees the same folder."""
        world, problem, token = self._world, None, f".{os.urandom(6).hex()}.tmp"
        if world.rank == 0:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                for unfinished in self.folder.glob(".*.tmp"):
                    shutil.rmtree(unfinished, ignore_errors=True)
                (self.folder / token).mkdir()
            except OSError as error:
                problem = error.strerror
        problem, token = world.gather((problem, token))[0]
        if problem:
            raise UsageError(f"cannot write to {self.folder}: {problem}", hint="make room, or choose another folder")
        with contextlib.suppress(OSError):
            os.listdir(self.folder)  # a network disk's cache may not know of it yet
        shared = all(world.gather((self.folder / token).is_dir()))
        if world.rank == 0:
            (self.folder / token).rmdir()
        self._group = dist.new_group(backend="gloo")
        return shared

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest whole one, and its manifest."""
        candidates = self._world.gather(_published(self.folder))[0]
        for name in reversed(candidates):
            manifest, damage = self._examine(self.folder / name)
            if not (damage := next(filter(None, self._world.gather(damage)), None)):
                return self.folder / name, manifest
            self._world.notice(f"passing over the checkpoint {self.folder / name}: {damage}")
        if candidates:
            raise MusterError(
                f"every checkpoint in {self.folder} is damaged",
                hint="restore one from a copy; or move that folder away, to train from the start",
            )
        return None

    def save(self, step: int, tensors: dict[str, Any], record: dict[str, Any]) -> None:
        """Returns once the tensors have been copied."""
        self.wait()
        scratch = self.folder / self._world.gather(f".step-{step}.{os.urandom(4).hex()}.tmp")[0]
        written = dcp.async_save(tensors, storage_writer=dcp.FileSystemWriter(scratch), process_group=self._group)
        self._writing = step, self._pool.submit(self._complete, written, scratch, step, record)

    def wait(self, *, needed: bool = False) -> None:
        """For the save that is under way. Unless it is `needed`, training goes on after a failure."""
        writing, self._writing = self._writing, None
        if writing and (problem := writing[1].result()):
            if needed:
                hint = "make room there, and run the same command: it resumes from the checkpoint before"
                raise MusterError(f"cannot save step {writing[0]} in {self.folder}: {problem}", hint=hint)
            self._world.notice(f"warning: cannot save step {writing[0]} in {self.folder}: {problem}; training goes on")

    def _complete(self, written: Any, scratch: Path, step: int, record: dict[str, Any]) -> str | None:
        """Runs in the background. Gives what went wrong, the same on every rank."""
        rank, sums, problem = self._world.rank, {}, None
        try:
            written.result()
            own = [*scratch.glob(f"__{rank}_*.distcp"), *[scratch / ".metadata"] * (rank == 0)]
            sums = {path.name: {"size": path.stat().st_size, "sha256": checksums.compute(path)} for path in own}
        except (dcp.CheckpointException, OSError, DataError) as error:
            problem = _reason(error)
        results = self._world.gather((sums, problem), self._group)
        problem = next((problem for _, problem in results if problem), None)
        if rank == 0:
            try:
                if not problem:
                    every = {name: entry for sums, _ in results for name, entry in sums.items()}
                    self._publish(scratch, step, {"version": VERSION, "step": step, **record, "files": every})
            except OSError as error:
                problem = _reason(error)
            shutil.rmtree(scratch, ignore_errors=True)
        outcome: str | None = self._world.gather(problem, self._group)[0]
        return outcome

    def _publish(self, scratch: Path, step: int, manifest: dict[str, Any]) -> None:
        manifest["sha256"] = _digest(manifest)
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        files.sync(scratch / MANIFEST)
        _sync_folder(scratch)
        target = self.folder / f"step-{step:08}"
        # One that is here already, or is of a later step, was found to be damaged.
        for damaged in (name for name in _published(self.folder) if _step_of(name) >= step):
            _discard(self.folder / damaged)
        scratch.rename(target)
        _sync_folder(self.folder)
        for old in _published(self.folder)[: -self._keep]:
            _discard(self.folder / old)

    def _examine(self, path: Path) -> tuple[dict[str, Any], str | None]:
        """Each rank reads its share of the files."""
        manifest = files.recall(path / MANIFEST)
        if isinstance(manifest, dict) and isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
            raise UsageError(f"{path} was written by a later Muster", hint="upgrade Muster")
        if not _is_sound(manifest):
            return {}, f"its {MANIFEST} is missing or damaged"
        for name, entry in sorted(manifest["files"].items())[self._world.rank :: self._world.size]:
            if not (path / name).is_file():
                return manifest, f"{name} is missing"
            if checksums.compute(path / name, lambda _: muster.progress(manifest["step"])) != entry["sha256"]:
                return manifest, f"{name} does not match its checksum"
        return manifest, None


def load(path: Path, tensors: dict[str, Any]) -> None:
    dcp.load(tensors, checkpoint_id=path)


def glimpse(folder: Path) -> dict[str, Any] | None:
    """The newest sound manifest, for what must be known before the ranks have met. Its files are not tested."""
    manifests = (files.recall(folder / name / MANIFEST) for name in reversed(_published(folder)))
    return next((each for each in manifests if _is_sound(each) and each["version"] == VERSION), None)


def _is_sound(manifest: Any) -> bool:
    return isinstance(manifest, dict) and manifest.get("sha256") == _digest(manifest)


def _digest(manifest: dict[str, Any]) -> str:
    rest = {name: value for name, value in manifest.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _published(folder: Path) -> list[str]:
    """Oldest first."""
    return sorted((path.name for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=_step_of)


def _step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def _discard(path: Path) -> None:
    shutil.rmtree(path.rename(files.scratch_name(path)), ignore_errors=True)


def _sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network disks refuse this, and need it least
            os.fsync(fd)
    finally:
        os.close(fd)


def _reason(error: BaseException) -> str:
    for wrapped, _ in getattr(error, "failures", {}).values():
        error = wrapped
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:200]
