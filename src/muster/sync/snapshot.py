"""Copying the working directory for a job that waits in a queue, so that it runs the code as it was when submitted."""

import os
import shutil

from muster.errors import UsageError
from muster.job.plan import ShippedFile
from muster.sync.listing import list_shipment
from muster.sync.receiver import StagedFile, changed_during_sync


def snapshot(folder: str, name: str) -> str:
    """A copy of what would be shipped, with links to what would be left out, such as data.

    It lies in the folder itself, which the nodes must share anyway, and not in the run, which `muster clean` deletes:
    the job may write its checkpoints there.
    """
    root = os.path.join(folder, ".muster-sync", name)
    while os.path.lexists(root):  # of a run that was deleted, or that is in another MUSTER_HOME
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
                leads_out = entry.is_symlink() and os.path.normpath(
                    os.path.join(parent, os.readlink(entry))
                ).startswith("..")
                if path in paths and not leads_out:
                    _copy(paths[path], entry.path, os.path.join(root, path))
                elif path not in parents and not entry.name.startswith((".muster-sync", "__pycache__")):
                    os.symlink(entry.path, os.path.join(root, path))
    except OSError as error:
        raise UsageError(f"cannot copy the folder to {root}: {error}", hint="make room, or leave out --sync") from None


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
