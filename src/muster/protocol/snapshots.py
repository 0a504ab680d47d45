"""What agents and the coordinator say about the snapshots of `muster.checkpoint`. The snapshots never pass here."""

from typing import NamedTuple

from muster.protocol.message import message


class SnapshotId(NamedTuple):
    """One snapshot. Of those in a series, the greatest is the newest."""

    series: int  # It stands for the checkpoint directory.
    generation: int
    step: int


class HeldSnapshot(NamedTuple):
    """The parts of one snapshot that a host has whole."""

    snapshot: SnapshotId
    ranks: int  # Each rank made one part.
    parts: tuple[int, ...]


@message
class SnapshotsHeld(NamedTuple):
    """The snapshots in a host's memory, once an attempt's ranks have ended. A host that never had any sends nothing."""

    held: tuple[HeldSnapshot, ...]
    loss_was_finite: bool = True  # This is about the last loss that each of the host's ranks reported.


@message
class WriteSnapshot(NamedTuple):
    """Write these parts of a snapshot as a save, and answer with `SnapshotWritten`."""

    snapshot: SnapshotId
    parts: tuple[int, ...]


@message
class SnapshotWritten(NamedTuple):
    """A host has written its parts of a snapshot to `path`, or has failed with `problem`."""

    snapshot: SnapshotId
    path: str = ""
    problem: str = ""
