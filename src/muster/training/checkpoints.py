"""Checkpoints in torch's distributed format, with checksums, written in the background and published by a rename.

A directory named `step-N` is complete, unless it was damaged afterwards, which its checksums show. An older checkpoint
is deleted only once a newer one is in place.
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
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import muster
from muster.data.cache import checksums, files
from muster.data.errors import DataError
from muster.errors import MusterError, UsageError
from muster.training.distributed import World

VERSION = 1
MANIFEST = "manifest.json"


class Checkpoint(NamedTuple):
    """One checkpoint whose checksums match."""

    path: Path
    manifest: dict[str, Any]


class Checkpoints:
    """The checkpoints in one directory. Every rank must call each method, since they use collectives."""

    def __init__(self, directory: Path, keep: int, world: World) -> None:
        warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint\.")
        self.directory, self._keep, self._world = directory, keep, world
        # Saving has its own process group, since its collectives interleave with training's in no fixed order.
        self._group: Any = None
        self._pool = ThreadPoolExecutor(1, "muster checkpoint")
        self._writing: tuple[int, Future[str | None]] | None = None

    def prepare(self) -> bool:
        """Create the directory and remove unfinished saves. Return whether every rank sees the same directory."""
        world, problem, token = self._world, None, f".{os.urandom(6).hex()}.tmp"
        if world.rank == 0:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                for unfinished in self.directory.glob(".*.tmp"):
                    shutil.rmtree(unfinished, ignore_errors=True)
                (self.directory / token).mkdir()
            except OSError as error:
                problem = error.strerror
        problem, token = world.gather((problem, token))[0]
        if problem:
            raise UsageError(
                f"cannot write to {self.directory}: {problem}", hint="free some space, or choose another directory"
            )
        with contextlib.suppress(OSError):
            os.listdir(self.directory)  # this refreshes a network file system's cached listing
        shared = all(world.gather((self.directory / token).is_dir()))
        if world.rank == 0:
            (self.directory / token).rmdir()
        self._group = dist.new_group(backend="gloo")
        return shared

    def newest(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, or None if there are no checkpoints at all."""
        candidates = self._world.gather(_published(self.directory))[0]
        for name in reversed(candidates):
            manifest, damage = self._verify(self.directory / name)
            if not (damage := next(filter(None, self._world.gather(damage)), None)):
                return Checkpoint(self.directory / name, manifest)
            self._world.notice(f"skipping the damaged checkpoint {self.directory / name}: {damage}")
        if candidates:
            raise MusterError(
                f"every checkpoint in {self.directory} is damaged",
                hint="restore one from a copy; or move that directory away, to train from the start",
            )
        return None

    def save(self, step: int, tensors: dict[str, Any], record: dict[str, Any]) -> None:
        """Start a save in the background, and return once the tensors have been copied."""
        self.wait()
        scratch = self.directory / self._world.gather(f".step-{step}.{os.urandom(4).hex()}.tmp")[0]
        written = dcp.async_save(tensors, storage_writer=dcp.FileSystemWriter(scratch), process_group=self._group)
        self._writing = step, self._pool.submit(self._complete, written, scratch, step, record)

    def wait(self, *, needed: bool = False) -> None:
        """Wait for the save in progress. A failed save is an error if it is `needed`, and otherwise a warning."""
        writing, self._writing = self._writing, None
        if writing is None:
            return
        step, outcome = writing
        if problem := outcome.result():
            message = f"cannot save the checkpoint of step {step} in {self.directory}: {problem}"
            if needed:
                hint = "free some space there, and run the same command: it resumes from the previous checkpoint"
                raise MusterError(message, hint=hint)
            self._world.notice(f"warning: {message}; training continues")

    def _complete(self, written: Any, scratch: Path, step: int, record: dict[str, Any]) -> str | None:
        """Finish a save on the background thread. Return what went wrong, if anything, the same on every rank."""
        rank, sums, problem = self._world.rank, {}, None
        try:
            written.result()
            own = list(scratch.glob(f"__{rank}_*.distcp"))
            if rank == 0:
                own.append(scratch / ".metadata")
            sums = {path.name: {"size": path.stat().st_size, "sha256": checksums.sha256(path)} for path in own}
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
        files.fsync(scratch / MANIFEST)
        _sync_directory(scratch)
        target = self.directory / f"step-{step:08}"
        # Any checkpoint of this step or a later one was found to be damaged, or training would have resumed from it.
        for damaged in (name for name in _published(self.directory) if _step_of(name) >= step):
            _discard(self.directory / damaged)
        scratch.rename(target)
        _sync_directory(self.directory)
        for old in _published(self.directory)[: -self._keep]:
            _discard(self.directory / old)

    def _verify(self, path: Path) -> tuple[dict[str, Any], str | None]:
        """Return a checkpoint's manifest, and any damage that this rank finds in its share of the files."""
        manifest = files.try_read_json(path / MANIFEST)
        if isinstance(manifest, dict) and isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
            raise UsageError(f"{path} was written by a newer version of Muster", hint="upgrade Muster")
        if not _is_valid(manifest):
            return {}, f"its {MANIFEST} is missing or damaged"
        for name, entry in sorted(manifest["files"].items())[self._world.rank :: self._world.size]:
            if not (path / name).is_file():
                return manifest, f"{name} is missing"
            if checksums.sha256(path / name, lambda _: muster.progress(manifest["step"])) != entry["sha256"]:
                return manifest, f"{name} does not match its checksum"
        return manifest, None


def load(path: Path, tensors: dict[str, Any]) -> None:
    """Load a checkpoint into `tensors`, in place, resharding it if the layout has changed."""
    dcp.load(tensors, checkpoint_id=path)


def peek_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the newest valid manifest without checking its files, for use before the process group exists."""
    manifests = (files.try_read_json(directory / name / MANIFEST) for name in reversed(_published(directory)))
    return next((each for each in manifests if _is_valid(each) and each["version"] == VERSION), None)


def _is_valid(manifest: Any) -> bool:
    return isinstance(manifest, dict) and manifest.get("sha256") == _digest(manifest)


def _digest(manifest: dict[str, Any]) -> str:
    rest = {name: value for name, value in manifest.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _published(directory: Path) -> list[str]:
    """List the names of the checkpoints in a directory, oldest first."""
    return sorted(
        (path.name for path in directory.glob("step-*") if re.fullmatch(r"step-\d+", path.name)), key=_step_of
    )


def _step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def _discard(path: Path) -> None:
    shutil.rmtree(path.rename(files.temporary_path(path)), ignore_errors=True)


def _sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems do not support this, and do not need it
            os.fsync(fd)
    finally:
        os.close(fd)


def _reason(error: BaseException) -> str:
    for wrapped, _ in getattr(error, "failures", {}).values():
        error = wrapped
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:200]
