"""Write the last snapshot of a job that has failed as a save. The agent runs this under the ranks' Python.

The arguments are the newest generation of the job, and the file descriptors of this host's slots. One line of JSON on
stdout gives the outcome. There is no process group, so the host that has rank 0's part waits for the other files.
"""

import json
import sys
import time
from typing import Any

from muster.checkpoint.parts import first_not_finite, order_of
from muster.checkpoint.saves import part_file
from muster.checkpoint.saves.directory import Directory, folder_of, part_name
from muster.checkpoint.saves.storage import StorageFailure
from muster.checkpoint.snapshots.slot import Slot
from muster.errors import MusterError


def main() -> None:
    """Write the slots that the command line names, and print the outcome."""
    generation, *descriptors = map(int, sys.argv[1:])
    try:
        outcome = _write([Slot(descriptor) for descriptor in descriptors], generation)
    except StorageFailure as failure:
        outcome = {"problem": str(failure)}
    except MusterError as error:
        outcome = {"problem": error.message}
    print(json.dumps(outcome), flush=True)


def _write(slots: list[Slot], generation: int) -> dict[str, Any]:
    header = slots[0].header()
    directory, manifest = Directory(header["directory"]), {**header["manifest"], "is_last_snapshot": True}
    folder = folder_of(manifest["step"])
    newest = directory.newest_manifest()
    if newest and not newest.get("is_last_snapshot") and order_of(newest) >= order_of(manifest):
        return {"path": f"{directory.name}/{folder_of(newest['step'])}"}
    parts = {slot.label.rank: slot.contents() for slot in slots if slot.label}
    if key := first_not_finite(each for contents in parts.values() for each in contents):
        return {"problem": f"{key} is not finite"}
    try:
        for rank, contents in parts.items():
            name = f"{folder}/{part_name(manifest, rank)}"
            part_file.write(directory.storage, name, part_file.with_checksums(contents))
    except StorageFailure:
        for rank in parts:
            directory.discard(manifest, rank)
        raise
    if not header["is_shared"]:
        directory.commit(manifest, None, generation=generation)
    elif 0 in parts:
        files = {}
        for name in (part_name(manifest, rank) for rank in range(manifest["ranks"])):
            # The coordinator ends the job if another host fails, or if the time runs out.
            while not part_file.is_complete(directory.storage, f"{folder}/{name}"):
                time.sleep(0.2)
                directory.storage.names(folder)  # This refreshes a network file system's cached listing.
            files[name] = part_file.PartFile(directory.storage, f"{folder}/{name}").chunks()
        directory.commit(manifest, part_file.torch_metadata(files), generation=generation)
    return {"path": f"{directory.name}/{folder}"}
