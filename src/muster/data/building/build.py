"""Opens the corpora of a task, having built them if they are not there."""

import collections
import contextlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster import words
from muster.data import cache, digests, files, launcher, manifest, sources
from muster.data.building import crew
from muster.data.building.parts import Damaged, Parts
from muster.data.building.task import Task
from muster.data.corpus import Corpus
from muster.data.errors import DataError, notice, writing
from muster.data.lease import Lease
from muster.data.writer import Writer

_ALONE = crew.Share()


def corpora(task: Task, prefixes: Sequence[str] = (), share: crew.Share = _ALONE) -> list[Corpus]:
    """One for each stream, at `prefixes` or else in the cache."""
    return _Build(task, prefixes, share).run()


def report_dropped(what: str, dropped: Mapping[str, int]) -> None:
    if dropped and launcher.speaks():
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
        notice(f"{what}: left out {words.count(sum(dropped.values()), 'row')} ({reasons})")


def name_of(inputs: Sequence[sources.Source]) -> str:
    return words.listing([source.name for source in inputs], 2)


class _Build:
    def __init__(self, task: Task, prefixes: Sequence[str], share: crew.Share) -> None:
        self._task, self._share = task, share
        self._stamps = {source.path: digests.stamp(source.path) for source in task.inputs}
        sums = digests.of_all([source.path for source in task.inputs])
        self._record: dict[str, Any] = {
            "tokenizer": task.tokenizer.record(),
            "settings": task.converter.settings() | {"skip_malformed": task.skip_malformed},
            "inputs": [
                {"name": source.name, "format": source.format, "size": source.size, "sha256": digest}
                for source, digest in zip(task.inputs, sums, strict=True)
            ],
        }
        contents = [(each["format"], each["sha256"]) for each in self._record["inputs"]]
        self._key = cache.key_of([contents, self._record["tokenizer"]["digest"], self._record["settings"]])
        self._entry = None if prefixes else cache.folder("corpora", self._key)
        streams = [re.sub(r"\W", "_", stream) for stream in task.converter.streams]
        self._prefixes = [os.path.abspath(each) for each in prefixes] or [f"{self._entry}/{each}" for each in streams]
        first = Path(self._prefixes[0])
        self._workshop = first.with_name(f".{first.name}.building")
        self._opened: list[Corpus] = []

    def run(self) -> list[Corpus]:
        if not self._done():
            with writing(self._workshop.parent):
                self._build()
        if self._entry:
            cache.mark_used(self._entry)
        return self._opened or [Corpus(prefix) for prefix in self._prefixes]

    def _done(self) -> bool:
        try:
            opened = [Corpus(prefix) for prefix in self._prefixes if os.path.exists(f"{prefix}.idx")]
        except DataError:
            return False
        if [(each.manifest or {}).get("key") for each in opened] != [self._key] * len(self._prefixes):
            return False
        self._opened = opened
        return True

    def _build(self) -> None:
        size = self._task.part_size()
        pieces = [piece for source in self._task.inputs for piece in sources.pieces(source, size)]
        parts = Parts(self._workshop / self._key, pieces)
        try:
            if self._share.ranks > 1:
                self._tokenise(parts)
            waiting = cache.waiting_for(name_of(self._task.inputs))
            Lease(self._workshop / "lease").see_to(self._done, lambda: self._lead(parts), waiting)
        except (DataError, OSError, Damaged):
            if not self._done():  # or else another builder finished first, and cleared the folder under us
                self._clear_if_empty(parts)
                raise
        parts.remove()
        self._clear_if_empty(parts)

    def _clear_if_empty(self, parts: Parts) -> None:
        for folder in (parts.folder, self._workshop, self._entry or self._workshop):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _lead(self, parts: Parts) -> None:
        self._say_what_changed()
        for other in self._workshop.iterdir():
            if other.is_dir() and other != parts.folder:
                shutil.rmtree(other, ignore_errors=True)  # an interrupted build of what the input used to be
        while not self._done():
            self._tokenise(parts)
            with contextlib.suppress(Damaged):
                self._join(parts)
                break
        if self._entry:
            files.remember(self._history(), self._record)

    def _tokenise(self, parts: Parts) -> None:
        parts.folder.mkdir(parents=True, exist_ok=True)
        if not parts.complete():
            crew.tokenise(self._task, parts, self._stamps, self._share)

    def _join(self, parts: Parts) -> None:
        dropped: collections.Counter[str] = collections.Counter()
        writers: list[Writer] = []
        facts: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            for batches, about in parts.load(len(self._prefixes)):
                if not writers:
                    facts = about["tokenizer"]
                    dtype = np.dtype(facts.pop("dtype"))
                    writers = [stack.enter_context(Writer(prefix, dtype, parts.folder)) for prefix in self._prefixes]
                dropped.update(about["dropped"])
                for writer, batch in zip(writers, batches, strict=True):
                    writer.add(batch)
            if not any(writer.tokens for writer in writers):
                parts.remove()
                raise self._nothing_found(dropped)
            for writer in writers:
                writer.seal({"key": self._key, **facts, **self._record, "dropped": dict(dropped)})
            for writer in writers:
                writer.publish()

    def _nothing_found(self, dropped: Mapping[str, int]) -> DataError:
        evidence = [f"{reason}: {words.count(count, 'row')}" for reason, count in dropped.items()]
        with contextlib.suppress(DataError):
            evidence.append(f"its columns are: {', '.join(sources.columns(self._task.inputs[0]))}")
        return DataError(
            f"no row of {name_of(self._task.inputs)} gives any tokens",
            evidence="\n".join(evidence),
            hint="check that this is the right file, and the right column",
        )

    def _history(self) -> Path:
        """The cache's last build of this kind from the same places."""
        places = sorted({os.path.dirname(source.path) for source in self._task.inputs})
        splits = [os.path.basename(source.path) for source in self._task.inputs[:1]]
        return cache.folder("history", cache.key_of([places, splits, self._task.converter.streams]))

    def _say_what_changed(self) -> None:
        prefix = self._prefixes[0]
        same = files.recall(manifest.path(prefix))
        old = same or (files.recall(self._history()) if self._entry else None)
        if isinstance(old, dict):
            reasons = manifest.changes(old, self._record) or ["its files are damaged or missing"] * bool(same)
            if reasons:
                notice(f"preparing {name_of(self._task.inputs)} again: {'; '.join(reasons)}")
        elif os.path.exists(f"{prefix}.idx"):
            notice(f"replacing {prefix}, which has no manifest to say what it was made from")
