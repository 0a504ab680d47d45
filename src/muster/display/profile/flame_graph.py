"""Writes the ranks' profiles in the two formats that flame graph viewers read."""

import collections
import json
import re
from collections.abc import Sequence

from muster.diagnosis import tracebacks
from muster.protocol.profiles import RankProfile
from muster.protocol.stacks import Frame


def folded(profiles: Sequence[RankProfile], folder: str) -> str:
    """Return folded stacks, as flamegraph.pl reads them. Each begins with its rank, and ends with its milliseconds."""
    milliseconds: dict[str, float] = collections.defaultdict(float)
    for profile in profiles:
        # The format has no escapes, so a name must not hold the characters that end a frame or a line.
        names = [re.sub(r"[;\r\n]", " ", _name(frame, folder)) for frame in profile.frames]
        for stack in profile.stacks:
            path = [f"rank {profile.rank}", *(names[index] for index in stack.frames)]
            milliseconds[";".join(path)] += 1000 * stack.seconds
    return "".join(f"{path} {max(round(weight), 1)}\n" for path, weight in milliseconds.items())


def speedscope(profiles: Sequence[RankProfile], folder: str) -> str:
    """Return a file in speedscope's format, with one profile for each rank."""
    indices: dict[Frame, int] = {}
    described = []
    for profile in profiles:
        shared = [indices.setdefault(frame, len(indices)) for frame in profile.frames]
        weights = [stack.seconds for stack in profile.stacks]
        described.append(
            {
                "type": "sampled",
                "name": f"rank {profile.rank}",
                "unit": "seconds",
                "startValue": 0,
                "endValue": sum(weights),
                "samples": [[shared[index] for index in stack.frames] for stack in profile.stacks],
                "weights": weights,
            }
        )
    frames = [{"name": _name(frame, folder), "file": frame.file, "line": frame.line} for frame in indices]
    schema = "https://www.speedscope.app/file-format-schema.json"
    return json.dumps({"$schema": schema, "shared": {"frames": frames}, "profiles": described})


def _name(frame: Frame, folder: str) -> str:
    return f"{frame.function} ({tracebacks.location(frame, folder)})"
