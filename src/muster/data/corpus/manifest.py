"""The manifest beside a corpus, which records what Megatron's files do not: how it was made, and its checksums."""

import json
from pathlib import Path
from typing import Any

from muster import formatting
from muster.data.errors import DataError

VERSION = 1
SUFFIX = ".manifest.json"
_SECTIONS: dict[str, type] = {"tokenizer": dict, "settings": dict, "inputs": list, "dropped": dict}


def path(prefix: str) -> Path:
    """Return the path of a corpus's manifest."""
    return Path(prefix + SUFFIX)


def read(prefix: str) -> dict[str, Any] | None:
    """Return a corpus's manifest, or None if it has none. Raise a `DataError` if the manifest is unusable."""
    hint = "prepare the corpus again, or delete that file to use it without checksums"
    try:
        record: dict[str, Any] = json.loads(path(prefix).read_bytes())
        if record["version"] > VERSION:
            raise DataError(f"{path(prefix)} was written by a newer version of Muster", hint="upgrade Muster")
        if not all({"size", "sha256", "glance"} <= record["files"][kind].keys() for kind in ("bin", "idx")):
            raise KeyError
        if not all(isinstance(record.get(name, kind()), kind) for name, kind in _SECTIONS.items()):
            raise TypeError
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DataError(f"cannot read {path(prefix)}: {error.strerror}", hint=hint) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{path(prefix)} is damaged", hint=hint) from None
    return record


def changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """List, for the user, the differences between an existing corpus's manifest and the one now wanted."""
    found = _changed_inputs(old.get("inputs", []), new["inputs"])
    was, now = old.get("tokenizer", {}), new["tokenizer"]
    if was.get("digest") != now["digest"]:
        same = was.get("name") == now["name"]
        changed = "the tokenizer or its special tokens changed"
        found.append(changed if same else f"the tokenizer is {now['name']}, not {was.get('name')}")
    if old.get("settings", {}).keys() != new["settings"].keys():
        return [*found, "another version of Muster prepared it"]
    for name, value in new["settings"].items():
        if (previous := old.get("settings", {}).get(name)) != value:
            short = len(repr((value, previous))) < 80
            found.append(f"{name} is {value!r}, not {previous!r}" if short else f"the {name} changed")
    return found


def _changed_inputs(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[str]:
    def content(entry: dict[str, Any]) -> tuple[str, str]:
        return entry["sha256"], entry["format"]

    if [*map(content, old)] == [*map(content, new)]:
        return []
    before, after = ({entry.get("place"): entry for entry in entries} for entries in (old, new))
    both = [(before[place], entry) for place, entry in after.items() if place in before]
    groups = {
        "changed": [now for was, now in both if was["sha256"] != now["sha256"]],
        "is read in another format": [now for was, now in both if was["format"] != now["format"]],
        "was added": [entry for place, entry in after.items() if place not in before],
        "was removed": [entry for place, entry in before.items() if place not in after],
    }
    found = [
        f"{formatting.listing([each['name'] for each in group], 3)} {what}" for what, group in groups.items() if group
    ]
    return found or ["the order of the inputs changed"]
