"""A real memory limit."""

import contextlib
import os
import uuid
from pathlib import Path

import pytest

LIMIT = 256 << 20


@contextlib.contextmanager
def memory_limit():
    """A command prefix that runs its command in a new memory cgroup below this process's own."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {controller: path for _, controllers, path in rows for controller in controllers.split(",")}
    if "memory" in paths:
        own = Path(f"/sys/fs/cgroup/memory{paths['memory']}")
        limit, swap = "memory.limit_in_bytes", "memory.swappiness"
    else:
        own, limit, swap = Path(f"/sys/fs/cgroup{paths.get('', '')}"), "memory.max", "memory.swap.max"
    group = own / f"muster-test-{uuid.uuid4().hex}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"needs root, to make a memory cgroup: {error.strerror}")
    try:
        if not (group / limit).exists():
            pytest.skip("needs root, and a cgroup that hands the memory controller to its children")
        (group / limit).write_text(str(LIMIT))
        if (group / swap).exists():
            (group / swap).write_text("0")
        yield "sh", "-c", 'echo $$ >"$0" && exec "$@"', os.fspath(group / "cgroup.procs")
    finally:
        group.rmdir()
