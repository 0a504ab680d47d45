"""On NFS, a file that another host has removed gives ESTALE. No NFS server can be had here, so the error is staged."""

import errno
from pathlib import Path

from muster.data.cache.lease import Lease


def stale_once(function):
    errors = [OSError(errno.ESTALE, "Stale file handle")]

    def call(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return call


def test_a_stale_handle_counts_as_a_file_that_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "read_bytes", stale_once(Path.read_bytes))
    result = tmp_path / "result"
    Lease(tmp_path / "lease").run_once(stale_once(result.exists), result.touch, lambda: None)
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
