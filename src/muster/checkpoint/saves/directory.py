"""The saves in one directory: listing them, committing one, and deleting old ones.

A save is the folder `step-N`. Its files are written in place, under names that hold the writer's generation, and it
counts once its manifest exists. An older save is deleted only after a newer one has been committed.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from muster.checkpoint.errors import DirectoryError
from muster.checkpoint.parts import VERSION, order_of
from muster.checkpoint.saves.storage import Storage, StorageFailure

MANIFEST, TORCH_METADATA = "manifest.json", ".metadata"
NOT_FINITE = "not_finite"  # The field of a manifest that names a weight with NaN or an infinity, if there is one.
_MARKER = ".generation-"
_OVERTAKEN = "a later attempt or another job has started to write there"


class Listed(NamedTuple):
    """One `step-N` folder."""

    folder: str
    files: list[str]
    manifest: dict[str, Any] | None  # None if it is missing or damaged
    is_committed: bool

    @property
    def step(self) -> int:
        return int(self.folder.removeprefix("step-"))

    @property
    def generations(self) -> dict[str, int]:
        """The generation that wrote each of the parts here. Those of version 1 count as generation 0."""
        matches = (re.fullmatch(r"(?:(\d+)(?:-last)?\.|__\d+_)\d+\.distcp", name) for name in self.files)
        return {match[0]: int(match[1] or 0) for match in matches if match}

    @property
    def order(self) -> tuple[int, int]:
        """Its place among checkpoints, which the names of its files tell if the manifest cannot."""
        return order_of(self.manifest) if self.manifest else (max(self.generations.values(), default=0), self.step)


def folder_of(step: int) -> str:
    """Return the name of the folder of a step's save."""
    return f"step-{step:08}"


def part_name(manifest: dict[str, Any], rank: int) -> str:
    """Return the name of a rank's file. No two writers use the same name, so neither can damage the other's save."""
    return f"{manifest['generation']}{'-last' if manifest.get('is_last_snapshot') else ''}.{rank}.distcp"


class Directory:
    """The directory as one process sees it. Its methods raise `StorageFailure`."""

    def __init__(self, location: "str | os.PathLike[str]") -> None:
        self.storage = Storage(location)
        self.name = self.storage.name

    def list(self) -> list[Listed]:
        """Return the folders of saves, finished or not, in the order of their steps."""
        names = self.storage.names()
        if MANIFEST in names and TORCH_METADATA in names:
            raise StorageFailure("it is a single save, and a Saver takes the directory that holds the saves")
        folders = [name for name in names if re.fullmatch(r"step-\d+", name)]
        return sorted(map(self._describe, folders), key=lambda each: each.step)

    def newest_manifest(self) -> dict[str, Any] | None:
        """Return the manifest of the newest save, without checking its files."""
        return max(filter(None, (each.manifest for each in self.list())), key=order_of, default=None)

    def newest_generation(self) -> int:
        """Return the newest generation that has announced itself here."""
        found = (re.match(rf"{re.escape(_MARKER)}(\d+)", name) for name in self.storage.names())
        return max((int(match[1]) for match in found if match), default=0)

    def check_writable(self) -> None:
        """Write a file and remove it."""
        name = f".probe-{os.urandom(6).hex()}"
        try:
            self.storage.create(name, b"Muster checks that it can write here.\n")
        finally:
            self.storage.remove(name)

    def announce(self, generation: int, token: str) -> None:
        """Stop earlier generations from committing. `token` lets other hosts tell whether they see this directory."""
        name = f"{_MARKER}{generation}-{token}"
        self.storage.create(name, b"")
        for other in self.storage.names():
            if other.startswith(_MARKER) and not other.startswith(f"{_MARKER}{generation}-"):
                self._remove_marker_before(other, generation)

    def _remove_marker_before(self, name: str, generation: int) -> None:
        number = name.removeprefix(_MARKER).partition("-")[0]
        if number.isdecimal() and int(number) < generation:
            self.storage.remove(name)

    def has_announcement(self, generation: int, token: str) -> bool:
        """Return whether this host sees what another host has announced."""
        return f"{_MARKER}{generation}-{token}" in self.storage.names()

    def remove_unfinished(self, generation: int) -> None:
        """Free the space of the saves that earlier generations did not finish."""
        for name in self.storage.names():
            if re.fullmatch(r"\.(step-\d+\.[0-9a-f]{8}|[0-9a-f]{12})\.tmp", name):  # from version 1
                self.storage.remove(name)
        for each in self.list():
            if not each.is_committed:
                self._remove_files_before(each, generation)

    def commit(self, manifest: dict[str, Any], torch_metadata: bytes | None, *, generation: int) -> None:
        """Make a save count, once its parts are written, unless a generation after `generation` has begun."""
        if self.newest_generation() > generation:
            raise StorageFailure(_OVERTAKEN)
        folder, sealed = folder_of(manifest["step"]), {**manifest, "sha256": _digest(manifest)}
        earlier = self._describe(folder)
        if earlier.manifest and order_of(earlier.manifest) > order_of(manifest):
            raise StorageFailure(_OVERTAKEN)
        if earlier.manifest == sealed:  # Another host, which shares the directory after all, was quicker.
            return
        for name in {MANIFEST, TORCH_METADATA}.intersection(earlier.files):
            self.storage.remove(f"{folder}/{name}")
        if torch_metadata:
            self.storage.create(f"{folder}/{TORCH_METADATA}", torch_metadata)
        # The manifest is never overwritten, so a writer that was paused after the checks above can replace nothing.
        text = json.dumps(sealed, indent=1) + "\n"
        is_first = self.storage.create(f"{folder}/{MANIFEST}", text.encode())
        if not is_first and self._describe(folder).manifest not in (None, sealed):
            raise StorageFailure(_OVERTAKEN)
        self._remove_files_before(earlier._replace(is_committed=True), manifest["generation"])

    def discard(self, manifest: dict[str, Any], rank: int) -> None:
        """Remove a rank's part of a save that has failed, and the folder if that was its last file."""
        folder = folder_of(manifest["step"])
        self.storage.remove(f"{folder}/{part_name(manifest, rank)}")
        with contextlib.suppress(StorageFailure):
            if not self.storage.names(folder):
                self.storage.remove(folder)

    def prune(self, newest: dict[str, Any], keep: int, unusable: Collection[str]) -> None:
        """Delete the saves before `newest` that are not among the `keep` newest.

        A last snapshot does not count towards `keep`, and goes once a later save exists. So do those that were found
        to be unusable. The newest save with finite weights is always kept, since training may have diverged after it.
        """
        older = [
            each
            for each in self.list()
            if each.is_committed and each.step != newest["step"] and each.order < order_of(newest)
        ]
        usable = [
            each
            for each in older
            if each.manifest and each.folder not in unusable and not each.manifest.get("is_last_snapshot")
        ]
        usable.sort(key=lambda each: each.order, reverse=True)
        kept = usable[: keep - 1]
        if NOT_FINITE in newest:
            kept += [each for each in usable if NOT_FINITE not in (each.manifest or {})][:1]
        for each in older:
            if each not in kept:
                self.storage.remove(f"{each.folder}/{MANIFEST}")
                self.storage.remove(each.folder)

    def _describe(self, folder: str) -> Listed:
        files = self.storage.names(folder)
        text = self.storage.read(f"{folder}/{MANIFEST}") if MANIFEST in files else None
        try:
            manifest = json.loads(text or b"")
        except ValueError:
            manifest = None
        if isinstance(manifest, dict) and isinstance(manifest.get("version"), int) and manifest["version"] > VERSION:
            raise DirectoryError(
                f"{self.name}/{folder} was written by a newer version of Muster", hint="upgrade Muster"
            )
        is_valid = isinstance(manifest, dict) and manifest.get("sha256") == _digest(manifest)
        # Version 1 gave a folder this name only once it was whole. An empty manifest was about to be written.
        is_committed = bool(text) or any(name.startswith("__") for name in files)
        return Listed(folder, files, manifest if is_valid else None, is_committed)

    def _remove_files_before(self, listed: Listed, generation: int) -> None:
        """Remove the parts that earlier generations wrote into a folder, and the folder if nothing else counts."""
        old = [name for name, number in listed.generations.items() if number < generation]
        if not listed.is_committed and set(listed.files) <= {*old, MANIFEST, TORCH_METADATA}:
            self.storage.remove(listed.folder)
            return
        for name in old:
            self.storage.remove(f"{listed.folder}/{name}")


def _digest(manifest: dict[str, Any]) -> str:
    rest = {name: value for name, value in manifest.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()
