"""Choose the checkpoint to resume from, check that it matches this run, and keep its global batch size if possible."""

from pathlib import Path
from typing import Any, NamedTuple

from muster.data.datasets.base import CORRECTED_NOTICE
from muster.errors import UsageError
from muster.training.checkpoints import Checkpoint, Checkpoints, peek_manifest
from muster.training.config import CheckpointConfig
from muster.training.distributed import World


class Start(NamedTuple):
    """The checkpoint that training starts from."""

    path: Path
    manifest: dict[str, Any]
    weights_only: bool


def own_checkpoints(checkpointing: CheckpointConfig, world: World) -> Checkpoints | None:
    """Return the run's own checkpoints, or None if it has no output directory that all hosts share."""
    if checkpointing.directory is None:
        return None
    checkpoints = Checkpoints(checkpointing.directory / "checkpoints", checkpointing.keep, world)
    if checkpoints.prepare():
        return checkpoints
    world.notice(
        f"warning: the hosts do not share {checkpointing.directory}, so there will be no checkpoints to resume from; "
        "the result is written on the first host"
    )
    return None


def find_start(own: Checkpoints | None, checkpointing: CheckpointConfig, world: World) -> Start | None:
    """Return the run's own newest checkpoint, or else that of the run to start from, or else None."""
    if found := own and own.newest():
        start = Start(found.path, found.manifest, weights_only=False)
    elif found := _newest_in_source(checkpointing, world):
        start = Start(found.path, found.manifest, weights_only=checkpointing.weights_only)
    else:
        return None
    for part in ["model"] if start.weights_only else checkpointing.identity:
        if part == "data set" and _saved_before_correction(start, checkpointing):
            world.notice(CORRECTED_NOTICE)
        else:
            _check_unchanged(start, part, checkpointing.identity[part])
    return start


def _newest_in_source(checkpointing: CheckpointConfig, world: World) -> Checkpoint | None:
    source = checkpointing.source
    if source is None or (source == checkpointing.directory and not checkpointing.weights_only):
        return None
    if found := Checkpoints(source / "checkpoints", checkpointing.keep, world).newest():
        return found
    # Megatron's scripts pass --load before the directory exists. If it has content, the user meant that to be loaded.
    if checkpointing.weights_only or world.gather(source.is_file() or any(source.glob("*")))[0]:
        raise UsageError(
            f"{source} holds no checkpoint to start from",
            hint="pass the output directory of an earlier job: the one that holds checkpoints/",
        )
    world.notice(f"{source} holds no checkpoint, so training starts from the beginning")
    return None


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


def _check_unchanged(start: Start, part: str, facts: dict[str, Any]) -> None:
    was = start.manifest["identity"].get(part, {})
    if differing := _differing(was, facts):
        raise UsageError(
            f"cannot resume from {start.path}: the {part} has changed",
            evidence="\n".join(f"{name}: was {was.get(name)}, is now {facts.get(name)}" for name in differing[:3]),
            hint="restore the earlier settings, or use another output directory to start a new run",
        )


def global_batch_on_resume(directories: list[Path | None], per_rank: int, ranks: int) -> int:
    """Return the global batch size that training will use, when the flags give only each rank's."""
    manifests = (peek_manifest(directory / "checkpoints") for directory in directories if directory)
    manifest = next(filter(None, manifests), None)
    return resumed_global_batch(manifest, per_rank, ranks) if manifest else per_rank * ranks


def resumed_global_batch(manifest: dict[str, Any], per_rank: int, ranks: int) -> int:
    """Return a checkpoint's global batch size if only the number of ranks has changed, and still divides it.

    Otherwise return the size that follows from the flags.
    """
    before: int = manifest["global_batch"]
    return before if manifest["asked_of_each"] == per_rank and before % ranks == 0 else per_rank * ranks
