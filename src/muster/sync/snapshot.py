"""Copying the working directory for a job that waits in a queue, so that it runs the code as it was when submitted."""

import os
import shutil

from muster.errors import UsageError
from muster.job.plan import ShippedFile
from muster.sync.listing import list_shipment
from muster.sync.receiver import StagedFile, changed_during_sync


def snapshot(folder: str, name: str) -> str:
    """Copy the files that `--sync` would ship, and return the copy's path. Ignored files, such as data, are linked.

    The copy is inside `folder`, which the nodes must share anyway. It is not in the run, because `muster clean` deletes
    runs and the job may write its checkpoints into the copy.
    """
    root = os.path.join(folder, ".muster-sync", name)
    while os.path.lexists(root):  # It belongs to a run that was deleted, or that is in another MUSTER_HOME.
        root += "+"
    files = {file.path: file for file in list_shipment(folder, folder, filtered=True).files or ()}
    try:
        _copy_into(root, folder, files)
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        raise
    return root


def _copy_into(root: str, folder: str, paths: dict[str, ShippedFile]) -> None:
    parents = {""} | {os.path.dirname(path) for path in paths}
    while above := {os.path.dirname(parent) for parent in parents} - parents:
        parents |= above
    try:
        os.makedirs(root)
        with open(os.path.join(folder, ".muster-sync", ".gitignore"), "w") as ignored:
            ignored.write("*\n")
        for parent in sorted(parents):
            os.makedirs(os.path.join(root, parent), exist_ok=True)
            for entry in os.scandir(os.path.join(folder, parent)):
                path = os.path.join(parent, entry.name)
                target = os.path.join(parent, os.readlink(entry)) if entry.is_symlink() else path
                links_outside = entry.is_symlink() and os.path.normpath(target).startswith("..")
                if path in paths and not links_outside:
                    _copy(paths[path], entry.path, os.path.join(root, path))
                elif path not in parents and not entry.name.startswith((".muster-sync", "__pycache__")):
                    os.symlink(entry.path, os.path.join(root, path))
    except OSError as error:
        raise UsageError(
            f"cannot copy the directory to {root}: {error}", hint="make room, or leave out --sync"
        ) from None


def _copy(file: ShippedFile, source: str, target: str) -> None:
    if file.mode is None:
        os.symlink(file.digest, target)
        return
    staged, left = StagedFile(os.path.dirname(target), file.mode), file.size
    with open(source, "rb") as original:
        while data := original.read(min(left, 1 << 20)):
            left -= len(data)
            staged.write(data)
    if staged.digest != file.digest:
        staged.discard()
        raise changed_during_sync(source)
    staged.publish(target)
    shutil.copystat(source, target)
