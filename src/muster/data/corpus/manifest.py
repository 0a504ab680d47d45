"""The manifest beside a corpus, which records what Megatron's files do not: how it was made, and its checksums."""

import base64
import hashlib
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster import formatting
from muster.data.errors import DataError

VERSION = 1
SUFFIX = ".manifest.json"
_MOST_BLOCKS = 1 << 18
_HINT = "prepare the corpus again, or delete that file to use it without checksums"
_SECTIONS: dict[str, type] = {"tokenizer": dict, "settings": dict, "inputs": list, "dropped": dict}


def path(prefix: str) -> Path:
    """Return the path of a corpus's manifest."""
    return Path(prefix + SUFFIX)


def read(prefix: str) -> dict[str, Any] | None:
    """Return a local corpus's manifest, or None if it has none. Raise a `DataError` if the manifest is unusable."""
    try:
        return parse(path(prefix).read_bytes(), str(path(prefix)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DataError(f"cannot read {path(prefix)}: {error.strerror}", hint=_HINT) from None


def parse(text: bytes, name: str) -> dict[str, Any]:
    """Return the content of a manifest, or raise a `DataError` if it is unusable."""
    try:
        record: dict[str, Any] = json.loads(text)
        if record["version"] > VERSION:
            raise DataError(f"{name} was written by a newer version of Muster", hint="upgrade Muster")
        if not all({"size", "sha256", "glance"} <= record["files"][kind].keys() for kind in ("bin", "idx")):
            raise KeyError
        if not all(isinstance(record.get(section, kind()), kind) for section, kind in _SECTIONS.items()):
            raise TypeError
        size, blocks = record["files"]["bin"]["size"], block_checksums(record)
        if blocks is not None and len(blocks) != -(-size // block_size(size)):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DataError(f"{name} is damaged", hint=_HINT) from None
    return record


def block_size(size: int) -> int:
    """Return the size of the blocks in which a `.bin` file of this size is checked, and fetched from a URL."""
    return max(1 << 16, 1 << ((size - 1) // _MOST_BLOCKS).bit_length())


def encode_block_checksums(content: NDArray[np.uint8]) -> str:
    """Return the CRC-32 of each block, as a manifest has them."""
    size = block_size(len(content))
    sums = [zlib.crc32(content[start : start + size].data) for start in range(0, len(content), size)]
    return base64.b64encode(np.array(sums, "<u4").tobytes()).decode()


def block_checksums(record: dict[str, Any] | None) -> NDArray[np.uint32] | None:
    """Return the CRC-32 of each block of the `.bin` file, if the manifest has them."""
    text = record and record["files"]["bin"].get("blocks")
    return np.frombuffer(base64.b64decode(text), "<u4") if text else None


def sampled_digest(content: NDArray[np.uint8]) -> str:
    """Return a hash of a file's size and of 16 samples of its content.

    This is quick enough to check at every open, and covers the whole of a file of up to 256 KiB.
    """
    return digest_of_samples(len(content), [content[start:stop].data for start, stop in sampled_ranges(len(content))])


def sampled_ranges(size: int) -> list[tuple[int, int]]:
    """Return where each sample of `sampled_digest` starts and stops."""
    starts = [max(size - (1 << 14), 0) * place // 15 for place in range(16)]
    return [(start, min(start + (1 << 14), size)) for start in starts]


def digest_of_samples(size: int, samples: Sequence[bytes | memoryview]) -> str:
    """Return the hash of `sampled_digest`, given the samples."""
    return hashlib.sha256(b"".join([b"%d" % size, *samples])).hexdigest()[:32]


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
