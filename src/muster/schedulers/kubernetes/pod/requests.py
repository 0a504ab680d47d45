"""What the user's machine asks of the first pod, through `kubectl exec`.

`copy` reads from stdin how much of each of the run's files that machine has, and writes what is new. `receive SIZE`
reads the working directory's archive from stdin.
"""

import json
import os
import sys
from pathlib import Path

from muster.schedulers.kubernetes import record
from muster.schedulers.kubernetes.pod import settings, workdir


def main(request: str, *arguments: str) -> None:
    """Answer one request."""
    job = settings.Settings.of_this_pod()
    if request == "receive":
        workdir.receive(sys.stdin.buffer.read, int(arguments[0]), job.workdir_digest)
        return
    have = json.loads(sys.stdin.buffer.readline())
    update = record.read_new(job.run_folder, have, is_running=os.path.exists(settings.COMMAND_RUNS))
    sys.stdout.buffer.write(record.pack(update._replace(needs_workdir=workdir.is_missing(job.workdir_digest))))
    sys.stdout.buffer.flush()
    Path(settings.LAST_COPIED).touch()
    if update.is_whole:
        Path(settings.ALL_COPIED).touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
