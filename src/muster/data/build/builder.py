"""Opens the corpora of a task, having built them if they are not there."""

import collections
import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster import formatting
from muster.data import distributed
from muster.data.build import pool
from muster.data.build.request import Task
from muster.data.build.shards import Damaged, Parts
from muster.data.cache import checksums, entries, files
from muster.data.cache.lease import Lease
from muster.data.corpus import manifest
from muster.data.corpus.reader import Corpus, workshop_of
from muster.data.corpus.writer import Writer
from muster.data.errors import DataError, notice, writing
from muster.data.formats import registry
from muster.data.progress import Progress

_ROUNDS = 4  # one is enough, unless parts were damaged or set aside


def corpora(task: Task, prefixes: Sequence[str] = (), share: pool.Share = pool.ALONE) -> list[Corpus]:
    """One for each stream, at `prefixes` or else in the cache."""
    built = _Build(task, prefixes, share).run()
    distributed.report_dropped(task.name(), built[0].dropped)
    return built


def nothing_found(task: Task, dropped: Mapping[str, int]) -> DataError:
    evidence = [f"{reason}: {formatting.count(count, 'row')}" for reason, count in dropped.items()]
    with contextlib.suppress(DataError):
        evidence.append(f"its columns are: {', '.join(registry.columns(task.inputs[0])) or 'none'}")
    return DataError(
        f"no row of {task.name()} gives any tokens",
        evidence="\n".join(evidence),
        hint=f"check that this is the right file, and {task.naming}",
    )


class _Build:
    def __init__(self, task: Task, prefixes: Sequence[str], share: pool.Share) -> None:
        self._task, self._share = task, share
        paths = [source.path for source in task.inputs]
        self._stamps = {path: checksums.stamp(path) for path in (*paths, *task.tokenizer.paths)}
        for source in task.inputs:
            if self._stamps[source.path][0] != source.size:  # it would be cut into pieces by its old size
                raise checksums.changed(source.name)
        self._record = _record_of(task, checksums.of_all(paths))
        contents = [(each["format"], each["sha256"]) for each in self._record["inputs"]]
        self._key = entries.key_of([contents, self._record["tokenizer"]["digest"], self._record["settings"]])
        self._entry = None if prefixes else entries.folder("corpora", self._key)
        streams = [re.sub(r"\W", "_", stream) for stream in task.converter.streams]
        self._prefixes = [os.path.abspath(each) for each in prefixes] or [f"{self._entry}/{each}" for each in streams]
        if len(set(self._prefixes)) < len(streams):
            raise DataError(
                f"{formatting.listing(task.converter.streams)} would share a file", hint="prepare each by itself"
            )
        self._workshop = workshop_of(self._prefixes[0])
        self._opened: list[Corpus] = []

    def run(self) -> list[Corpus]:
        if not self._done():
            with writing(self._workshop.parent):
                self._build()
        if self._entry:
            entries.mark_used(self._entry)
        return self._opened

    def _done(self) -> bool:
        if not self._opened:
            with contextlib.suppress(DataError):
                if all((manifest.read(prefix) or {}).get("key") == self._key for prefix in self._prefixes):
                    self._opened = [Corpus(prefix) for prefix in self._prefixes]
        return bool(self._opened)

    def _build(self) -> None:
        size = self._task.part_size()
        pieces = [piece for source in self._task.inputs for piece in registry.pieces(source, size)]
        parts = Parts(self._workshop / self._key, pieces)
        try:
            if self._share.ranks > 1:
                if self._share.rank == 0:
                    self._begin(parts)
                self._tokenise(parts)
            waiting = entries.waiting_for(self._task.name())
            Lease(self._workshop / "join.lease").see_to(self._done, lambda: self._lead(parts), waiting)
        except (DataError, OSError):
            if not self._done():  # or else another builder finished first, and cleared the folder under us
                raise
        finally:
            if self._opened:
                parts.remove()
            for folder in (parts.folder, self._workshop, self._entry or self._workshop):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _begin(self, parts: Parts) -> None:
        self._say_what_changed()
        for other in self._workshop.glob("*"):
            if other.is_dir() and other != parts.folder:
                shutil.rmtree(other, ignore_errors=True)  # an interrupted build of what the input used to be

    def _lead(self, parts: Parts) -> None:
        if self._share.ranks == 1:
            self._begin(parts)
        for _ in range(_ROUNDS):
            self._tokenise(parts)
            if not self._done():
                with contextlib.suppress(Damaged, FileNotFoundError):
                    self._join(parts)
            if self._done():
                return
        raise DataError(
            f"{self._prefixes[0]} keeps being changed or damaged while it is prepared",
            hint="check that no other job writes a different corpus there, and that the disk is sound",
        )

    def _tokenise(self, parts: Parts) -> None:
        parts.start()
        if not parts.complete():
            pool.tokenise(self._task, parts, self._stamps, self._share, lambda: not self._done())

    def _join(self, parts: Parts) -> None:
        dropped: collections.Counter[str] = collections.Counter()
        writers: list[Writer] = []
        facts: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(Progress("writing the tokens of", self._task.size()))
            for batches, about in parts.load(len(self._prefixes)):
                if not writers:
                    facts = about["tokenizer"]
                    dtype = np.dtype(facts.pop("dtype"))
                    writers = [stack.enter_context(Writer(prefix, dtype, parts.folder)) for prefix in self._prefixes]
                dropped.update(about["dropped"])
                for writer, batch in zip(writers, batches, strict=True):
                    writer.add(batch)
                progress.advance(about["bytes"])
            if not (self._task.allow_empty or any(writer.tokens for writer in writers)):
                parts.remove()
                raise nothing_found(self._task, dropped)
            for writer in writers:
                writer.seal({"key": self._key, **facts, **self._record, "dropped": dict(dropped)})
            for writer in writers:
                writer.publish()

    def _say_what_changed(self) -> None:
        prefix = self._prefixes[0]
        if old := _manifest_of(prefix) or self._predecessor():
            same = old.get("key") == self._key
            otherwise = "its files are damaged or missing" if same else "another version of Muster prepared it"
            reasons = manifest.changes(old, self._record) or [otherwise]
            notice(f"preparing {self._task.name()} again: {'; '.join(reasons)}")
        elif os.path.exists(f"{prefix}.idx"):
            notice(f"replacing {prefix}, which has no manifest to say what it was made from")

    def _predecessor(self) -> dict[str, Any] | None:
        """Of the cache's corpora of this kind, the one used last that shares an input."""
        if not self._entry:
            return None
        places = {each["place"] for each in self._record["inputs"]}
        for entry in sorted(self._entry.parent.iterdir(), key=files.age):
            old = _manifest_of(str(entry / Path(self._prefixes[0]).name))
            if old and places & {each.get("place") for each in old.get("inputs", ())}:
                return old
        return None


def _manifest_of(prefix: str) -> dict[str, Any] | None:
    try:
        return manifest.read(prefix)
    except DataError:
        return None


def _record_of(task: Task, sums: Sequence[str]) -> dict[str, Any]:
    """In the types that it will have when it is read back from a manifest."""
    downloads = f"{entries.root()}/downloads/"  # where each version of a remote file has another path
    record = {
        "tokenizer": task.tokenizer.record(),
        "settings": task.converter.settings() | {"skip_malformed": task.skip_malformed},
        "inputs": [
            {
                "name": source.name,
                "place": source.name if source.path.startswith(downloads) else source.path,
                "format": source.format,
                "size": source.size,
                "sha256": digest,
            }
            for source, digest in zip(task.inputs, sums, strict=True)
        ],
    }
    return dict(json.loads(json.dumps(record, default=lambda number: number.item())))
