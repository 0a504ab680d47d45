"""Which exceptions keep a failed job's last snapshot from being saved."""

import pytest

from muster.coordinator.state.last_snapshot import LastSnapshot
from muster.protocol.snapshots import HeldSnapshot, SnapshotId, SnapshotsHeld
from muster.protocol.verdict import Cause


@pytest.mark.parametrize(
    ("summary", "is_saved"),
    [
        ("ValueError: loss=nan.", False),
        ("RuntimeError: NaN/Inf in the gradients", False),
        ("RuntimeError: a non-finite norm in data/a.bin", False),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data/nan-tw/a.bin'", True),
        ("OSError: cannot read models/inf.pt", True),
        ("KeyError: 'info'", True),
    ],
)
def test_only_an_exception_about_nan_is_a_reason_not_to_save(summary, is_saved):
    last = LastSnapshot()
    last.on_report(0, SnapshotsHeld((HeldSnapshot(SnapshotId(0, 1, 16), 1, (0,)),)))
    last.on_attempt_ended(Cause("exception", "", summary))
    last.write([0])
    assert last.is_being_written == is_saved
