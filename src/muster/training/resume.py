"""Which checkpoint training starts from, whether it may, and with what batch."""

from pathlib import Path
from typing import Any, NamedTuple

from muster.errors import UsageError
from muster.training.checkpoints import Checkpoints, glimpse
from muster.training.config import Keeping
from muster.training.distributed import World


class Start(NamedTuple):
    path: Path
    manifest: dict[str, Any]
    weights_only: bool


def own_checkpoints(keeping: Keeping, world: World) -> Checkpoints | None:
    """None where there is nowhere to keep them."""
    if keeping.folder is None:
        return None
    checkpoints = Checkpoints(keeping.folder / "checkpoints", keeping.keep, world)
    if checkpoints.prepare():
        return checkpoints
    world.notice(
        f"warning: the hosts do not share {keeping.folder}, so there will be no checkpoints to resume from; "
        "the result is written on the first host"
    )
    return None


def find_start(own: Checkpoints | None, keeping: Keeping, world: World) -> Start | None:
    if found := own and own.newest():
        start = Start(*found, weights_only=False)
    elif found := _of_source(keeping, world):
        start = Start(*found, weights_only=keeping.weights_only)
    else:
        return None
    for part in ["model"] if start.weights_only else keeping.identity:
        _check_unchanged(start, part, keeping.identity[part])
    return start


def _of_source(keeping: Keeping, world: World) -> tuple[Path, dict[str, Any]] | None:
    source = keeping.source
    if source is None or (source == keeping.folder and not keeping.weights_only):
        return None
    if found := Checkpoints(source / "checkpoints", keeping.keep, world).newest():
        return found
    # Megatron's scripts name it before it exists. Anything else that is there was meant to be loaded.
    if keeping.weights_only or world.gather(source.is_file() or any(source.glob("*")))[0]:
        raise UsageError(
            f"{source} holds no checkpoint to start from",
            hint="name the folder that an earlier job saved to: the one that holds checkpoints/",
        )
    world.notice(f"{source} holds no checkpoint, so training starts from the beginning")
    return None


def _check_unchanged(start: Start, part: str, facts: dict[str, Any]) -> None:
    was = start.manifest["identity"].get(part, {})
    # Flags only explain a changed fingerprint, and not every checkpoint records them.
    facts = {name: value for name, value in facts.items() if name in was or not name.startswith("--")}
    if differing := [name for name in {**facts, **was} if was.get(name) != facts.get(name)]:
        raise UsageError(
            f"cannot resume from {start.path}: the {part} has changed",
            evidence="\n".join(f"{name}: was {was.get(name)}, is now {facts.get(name)}" for name in differing[:3]),
            hint="go back to what it was, or train into another folder",
        )


def batch_on_resuming(folders: list[Path | None], each: int, ranks: int) -> int:
    """The global batch that training will take, where the flags give only that of each rank."""
    manifests = (glimpse(folder / "checkpoints") for folder in folders if folder)
    manifest = next(filter(None, manifests), None)
    return kept_batch(manifest, each, ranks) if manifest else each * ranks


def kept_batch(manifest: dict[str, Any], each: int, ranks: int) -> int:
    """Another number of ranks alone is no reason to change it, if they can share it."""
    before: int = manifest["global_batch"]
    return before if manifest["asked_of_each"] == each and before % ranks == 0 else each * ranks
