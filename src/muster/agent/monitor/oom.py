"""Measure free memory, and detect that the kernel's OOM killer has killed a process."""

import collections
import os

from muster.protocol.stacks import OomKill

SAMPLE_INTERVAL = 2.0


class MemoryMonitor:
    """Watches the memory of this host, or of the job's cgroup if that has a lower limit.

    The kernel counts its OOM kills, per cgroup and for the host, but does not say which process it killed. So the count
    is sampled, and a process's death is blamed on the OOM killer only if the count rose in the last few seconds.
    """

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._cgroups = _memory_cgroups(proc)
        self._samples = collections.deque([self._kill_count()], maxlen=5)

    def sample(self) -> None:
        self._samples.append(self._kill_count())

    def recent_kill(self) -> OomKill | None:
        """Return the limit that was hit if the OOM killer has acted in the last few seconds, and otherwise None."""
        if self._kill_count() <= self._samples[0]:
            return None
        limit, folder = self._limit()
        if folder is None:
            return OomKill("host", limit, None)
        return OomKill("cgroup", limit, _number(folder, "memory.peak", "memory.max_usage_in_bytes"))

    def room(self) -> tuple[int, int]:
        """Return the memory limit, and the bytes that would be free below it if the kernel dropped its file cache."""
        limit, folder = self._limit()
        room = (_field(f"{self._proc}/meminfo", "MemAvailable:") or 0) * 1024
        if folder is None:
            return limit, room
        stat = {name: int(size) for name, size in map(str.split, _lines(f"{folder}/memory.stat"))}
        cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        used = _number(folder, "memory.current", "memory.usage_in_bytes") or 0
        return limit, max(min(room, limit - used + cached), 0)

    def _limit(self) -> tuple[int, str | None]:
        """Return the lowest memory limit, and the folder of the cgroup that sets it or None for the host's total."""
        total = (_field(f"{self._proc}/meminfo", "MemTotal:") or 0) * 1024
        limits = [
            (limit, folder)
            for folder in self._cgroups
            if (limit := _number(folder, "memory.max", "memory.limit_in_bytes")) and limit < total
        ]
        return min(limits) if limits else (total, None)

    def _kill_count(self) -> int:
        # A kill is counted in the victim's own cgroup, so that count is more specific than the host's.
        files = [f"{folder}/{name}" for folder in self._cgroups[:1] for name in ("memory.events", "memory.oom_control")]
        counts = (_field(path, "oom_kill") for path in [*files, f"{self._proc}/vmstat"])
        return next((count for count in counts if count is not None), 0)


def _memory_cgroups(proc: str) -> list[str]:
    """Return the folder of this process's memory cgroup, followed by those of its ancestors."""
    paths: dict[str, str] = {}
    for line in _lines(f"{proc}/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    wanted, path = ("cgroup", paths["memory"]) if "memory" in paths else ("cgroup2", paths.get("", "/"))
    for line in _lines(f"{proc}/self/mountinfo"):
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[0] == wanted and (wanted == "cgroup2" or "memory" in filesystem[-1].split(",")):
            root, point = mount[3:5]
            parts = [part for part in os.path.relpath(path, root).split("/") if part != "."]
            if ".." not in parts:
                return [os.path.join(point, *parts[:depth]) for depth in range(len(parts), -1, -1)]
    return []


def _lines(path: str) -> list[str]:
    try:
        with open(path, errors="replace") as file:
            return file.read().splitlines()
    except OSError:
        return []


def _field(path: str, name: str) -> int | None:
    return next((int(fields[1]) for fields in map(str.split, _lines(path)) if fields[0] == name), None)


def _number(folder: str, *names: str) -> int | None:
    return next((int(line) for name in names for line in _lines(f"{folder}/{name}") if line.isdecimal()), None)
