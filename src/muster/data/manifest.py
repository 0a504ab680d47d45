"""What Megatron's files do not say: how a corpus was made, and its checksums."""

import json
from pathlib import Path
from typing import Any

from muster import words
from muster.data.errors import DataError

VERSION = 1
SUFFIX = ".manifest.json"


def path(prefix: str) -> Path:
    return Path(prefix + SUFFIX)


def read(prefix: str) -> dict[str, Any] | None:
    hint = "prepare the corpus again, or delete that file to use it without checksums"
    try:
        record: dict[str, Any] = json.loads(path(prefix).read_bytes())
        if record["version"] > VERSION:
            raise DataError(f"{path(prefix)} was written by a later Muster", hint="upgrade muster-train")
        if not all({"size", "sha256", "glance"} <= record["files"][kind].keys() for kind in ("bin", "idx")):
            raise KeyError
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DataError(f"cannot read {path(prefix)}: {error.strerror}", hint=hint) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{path(prefix)} is damaged", hint=hint) from None
    return record


def changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Why what was made as `old` will not do for `new`."""
    before, after = ({each["name"]: each["sha256"] for each in record.get("inputs", ())} for record in (old, new))
    found = []
    if [*before.values()] != [*after.values()]:
        groups = {
            "changed": [name for name in after if before.get(name, after[name]) != after[name]],
            "was added": [name for name in after if name not in before],
            "is gone": [name for name in before if name not in after],
        }
        found = [f"{words.listing(names, 3)} {what}" for what, names in groups.items() if names]
        found = found or ["the order of the inputs changed"]
    was, now = old.get("tokenizer") or {}, new["tokenizer"]
    if was.get("digest") != now["digest"]:
        same = was.get("name") == now["name"]
        found.append("the tokenizer changed" if same else f"the tokenizer is {now['name']}, not {was.get('name')}")
    for name, value in new["settings"].items():
        if (previous := old.get("settings", {}).get(name)) != value:
            short = len(repr((value, previous))) < 80
            found.append(f"{name} is {value!r}, not {previous!r}" if short else f"the {name} changed")
    return found
