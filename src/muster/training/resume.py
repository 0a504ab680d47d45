"""A recipe's checkpoints: which one to start from, whether it matches this run, and its global batch size."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch.distributed.checkpoint as dcp

import muster
from muster.checkpoint import Saver
from muster.checkpoint.errors import Unusable
from muster.checkpoint.parts import Checkpoint
from muster.checkpoint.saves.directory import Directory
from muster.checkpoint.saves.storage import StorageFailure
from muster.checkpoint.state.tensors import StateTensor
from muster.data.cache import checksums
from muster.data.datasets.base import CORRECTED_NOTICE
from muster.errors import UsageError
from muster.training.config import CheckpointConfig
from muster.training.distributed import World

_STATE = "recipe"


class Start(NamedTuple):
    """The checkpoint that training starts from."""

    name: str
    manifest: dict[str, Any]
    weights_only: bool
    is_snapshot: bool = False


class Resumable(Protocol):
    """What the training loop does for its checkpoints."""

    def state_tensors(self) -> dict[str, Any]:
        """Return the weights and moments. Those that are not DTensors are the same on every rank."""

    def record(self) -> dict[str, Any]:
        """Return the rest of the state, for the manifest."""

    def resume(self, start: Start, read_into: Callable[[dict[str, Any]], None]) -> None:
        """Continue from a checkpoint, whose tensors `read_into` loads."""


class RecipeSaver(Saver):
    """The `Saver` of a run's directory. It records the run's settings, and resumes only where they match."""

    def __init__(
        self,
        folder: Path,
        training: Resumable,
        checkpointing: CheckpointConfig,
        world: World,
        *,
        is_source: bool = False,
    ) -> None:
        """With `is_source`, this is the directory of another run to start from, and is only read."""
        self._training, self._checkpointing, self._world = training, checkpointing, world
        self._weights_only = is_source and checkpointing.weights_only
        self.has_resumed = False
        super().__init__(
            folder / "checkpoints",
            {_STATE: _Tensors(training)},
            save_every=None if is_source else checkpointing.interval,
            snapshot_every=checkpointing.snapshot_interval,
            keep=checkpointing.keep,
        )

    def _describe(self) -> dict[str, Any]:
        return {
            "identity": self._checkpointing.identity,
            "settings": dict(self._checkpointing.settings),
            **self._training.record(),
        }

    def _restore(self, checkpoint: Checkpoint) -> None:
        start = Start(checkpoint.name, checkpoint.manifest, self._weights_only, checkpoint.is_snapshot)
        read_into = self._open_version_1(start) if start.manifest["version"] == 1 else self._open(checkpoint)
        check_settings(start, self._checkpointing, self._world)
        self._training.resume(start, read_into)
        self.has_resumed = True

    def _open(self, checkpoint: Checkpoint) -> Callable[[dict[str, Any]], None]:
        reader = self._reader(checkpoint)
        return lambda tensors: reader.read_into({f"{_STATE}.{name}": tensor for name, tensor in tensors.items()})

    def _open_version_1(self, start: Start) -> Callable[[dict[str, Any]], None]:
        """Version 1 is what `torch.distributed.checkpoint` writes, with a checksum of each file in the manifest."""
        world, path, damage = self._world, Path(start.name), None
        for name, entry in sorted(start.manifest["files"].items())[world.rank :: world.size]:
            if not (path / name).is_file():
                damage = f"{name} is missing"
            elif checksums.sha256(path / name, lambda _: muster.progress(start.manifest["step"])) != entry["sha256"]:
                damage = f"{name} does not match its checksum"
        if damage := next(filter(None, world.gather(damage)), None):
            raise Unusable(damage)
        warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint\.")
        return lambda tensors: dcp.load(tensors, checkpoint_id=path)


class _Tensors(NamedTuple):
    """The one entry of a recipe's state."""

    training: Resumable

    def state_dict(self) -> dict[str, StateTensor]:
        return {
            name: StateTensor(tensor, is_weight=name.startswith("weight/"), is_replicated=True)
            for name, tensor in self.training.state_tensors().items()
        }

    def load_state_dict(self, _: object) -> None:
        """Do nothing: `RecipeSaver` loads the tensors in place, since it may want only the weights."""


def start(training: Resumable, checkpointing: CheckpointConfig, world: World) -> RecipeSaver | None:
    """Resume from the run's own newest checkpoint, or else from that of the run to start from.

    Return the run's saver, or None if it has no output directory.
    """
    own = RecipeSaver(checkpointing.directory, training, checkpointing, world) if checkpointing.directory else None
    if own:
        own.load()
    if not (own and own.has_resumed):
        _start_from_source(training, checkpointing, world)
    return own


def _start_from_source(training: Resumable, checkpointing: CheckpointConfig, world: World) -> None:
    source = checkpointing.source
    if source is None or (source == checkpointing.directory and not checkpointing.weights_only):
        return
    with RecipeSaver(source, training, checkpointing, world, is_source=True) as saver:
        saver.load()
        if saver.has_resumed:
            return
    # Megatron's scripts pass --load before the directory exists. If it has content, the user meant that to be loaded.
    if checkpointing.weights_only or world.gather(source.is_file() or any(source.glob("*")))[0]:
        raise UsageError(
            f"{source} holds no checkpoint to start from",
            hint="pass the output directory of an earlier job: the one that holds checkpoints/",
        )
    world.notice(f"{source} holds no checkpoint, so training starts from the beginning")


def check_settings(start: Start, checkpointing: CheckpointConfig, world: World) -> None:
    """Raise unless a checkpoint is of this model and this data. Name every setting that differs."""
    if "identity" not in start.manifest:
        raise UsageError(f"{start.name} was not written by a recipe", hint="use another output directory")
    changed_parts = []
    changes: dict[str, tuple[Any, Any]] = {}
    for part in ["model"] if start.weights_only else checkpointing.identity:
        was, facts = start.manifest["identity"].get(part, {}), checkpointing.identity[part]
        if part == "data set" and _saved_before_correction(start, checkpointing):
            world.notice(CORRECTED_NOTICE)
        elif differing := _differing(was, facts):
            changed_parts.append(f"the {part}")
            changes |= {name: (was.get(name), facts.get(name)) for name in differing}
    saved = {} if start.weights_only else start.manifest.get("settings", {})
    for name, value in checkpointing.settings.items():
        if saved.get(name, value) != value and name.lstrip("-") not in changes:
            changes.setdefault(name, (saved[name], value))

    lines = [f"{name}: was {was}, is now {now}" for name, (was, now) in changes.items()]
    afresh = "to start afresh, use another output directory"
    if checkpointing.source not in (None, checkpointing.directory):
        afresh += ", and no --load"
    elif checkpointing.directory:
        afresh += f", or delete {checkpointing.directory / 'checkpoints'}"
    if changed_parts:
        raise UsageError(
            f"cannot resume from {start.name}: {' and '.join(changed_parts)} "
            f"{'has' if len(changed_parts) == 1 else 'have'} changed",
            evidence="\n".join(lines),
            hint=f"restore the earlier settings; or, {afresh}",
        )
    if lines:
        heading = f"these settings differ from those of {start.name}, and apply only to the steps after it:"
        world.notice("\n  ".join([f"warning: {heading}", *lines, afresh]))


def _saved_before_correction(start: Start, checkpointing: CheckpointConfig) -> bool:
    """Return whether the checkpoint's data is this run's, as it was before Muster corrected its tokens."""
    was = start.manifest["identity"].get("data set", {})
    differing = _differing(was, checkpointing.identity["data set"])
    if not differing or not set(differing) <= {"rows", "fingerprint"}:
        return False
    released = checkpointing.released_data()
    return released is not None and not _differing(was, released)


def _differing(was: dict[str, Any], facts: dict[str, Any]) -> list[str]:
    # Flags are recorded only to explain a changed fingerprint, so a checkpoint that lacks them can still be resumed.
    facts = {name: value for name, value in facts.items() if name in was or not name.startswith("--")}
    return [name for name in {**facts, **was} if was.get(name) != facts.get(name)]


def global_batch_on_resume(directories: list[Path | None], per_rank: int, ranks: int) -> int:
    """Return the global batch size that training will use, when the flags give only each rank's."""
    manifests = (_peek_manifest(directory / "checkpoints") for directory in directories if directory)
    manifest = next(filter(None, manifests), None)
    return resumed_global_batch(manifest, per_rank, ranks) if manifest else per_rank * ranks


def _peek_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the newest manifest of a recipe's save, before the process group exists. Loading reports any trouble."""
    try:
        manifest = Directory(directory).newest_manifest()
    except StorageFailure:
        return None
    return manifest if manifest and "global_batch" in manifest else None


def resumed_global_batch(manifest: dict[str, Any], per_rank: int, ranks: int) -> int:
    """Return a checkpoint's global batch size if only the number of ranks has changed, and still divides it.

    Otherwise return the size that follows from the flags.
    """
    before: int = manifest["global_batch"]
    return before if manifest["asked_of_each"] == per_rank and before % ranks == 0 else per_rank * ranks
