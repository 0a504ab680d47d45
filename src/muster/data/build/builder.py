"""Open the corpora that a `BuildRequest` describes, building them first if they are missing or out of date."""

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
from muster.data.build.request import BuildRequest
from muster.data.build.shards import DamagedShards, Shards, group_chunks
from muster.data.cache import checksums, entries, files
from muster.data.cache.lease import Lease
from muster.data.corpus import manifest
from muster.data.corpus.reader import Corpus, build_dir_of
from muster.data.corpus.writer import Writer
from muster.data.errors import DataError, explain_write_errors, notice
from muster.data.formats import registry
from muster.data.progress import Progress
from muster.data.remote import corpus as remote
from muster.data.remote.errors import redact
from muster.data.remote.objects import is_url

_ROUNDS = 4  # of tokenizing and joining; one is enough unless shards were damaged or discarded
# Increase this when the input is divided differently, so that the shards of an older, interrupted build are not used.
_SHARD_LAYOUT = 2


def open_or_build(
    request: BuildRequest, prefixes: Sequence[str] = (), parallelism: pool.Parallelism = pool.SINGLE_PROCESS
) -> list[Corpus]:
    """Return one corpus for each output of the request, stored at `prefixes` or else in the cache."""
    if prefixes and is_url(prefixes[0]):
        built = _open_or_upload(_Build(request, (), parallelism), prefixes)
    else:
        built = _Build(request, prefixes, parallelism).run()
    distributed.report_dropped(request.name(), built[0].dropped)
    return built


def _open_or_upload(build: "_Build", addresses: Sequence[str]) -> list[Corpus]:
    """Return the corpora at these URLs. If they are missing or out of date, build them in the cache and upload them."""

    def is_uploaded() -> bool:
        return all((remote.read_manifest(address) or {}).get("key") == build.key for address in addresses)

    def upload() -> None:
        if not is_uploaded():
            for corpus, address in zip(built, addresses, strict=True):
                remote.publish(corpus.prefix, address)

    if not is_uploaded():
        remote.check_writable(addresses[0])
        built = build.run()
        # The others wait on the disk, since asking the store again and again would cost requests.
        lease = Lease(Path(built[0].prefix).with_name(".upload.lease"))
        lease.run_once(lambda: False, upload, entries.waiting_notice(redact(addresses[0])))
    return [Corpus(address) for address in addresses]


def no_tokens_error(request: BuildRequest, dropped: Mapping[str, int]) -> DataError:
    """Return the error for an input in which every row was left out."""
    evidence = [f"{reason}: {formatting.count(count, 'row')}" for reason, count in dropped.items()]
    with contextlib.suppress(DataError):
        evidence.append(f"its columns are: {', '.join(registry.columns(request.inputs[0])) or 'none'}")
    return DataError(
        f"no row of {request.name()} has any text to tokenize",
        evidence="\n".join(evidence),
        hint=f"check that this is the right file, and {request.column_hint}",
    )


class _Build:
    """One process's part in a build: it reuses the corpora, builds them, or waits for another process to."""

    def __init__(self, request: BuildRequest, prefixes: Sequence[str], parallelism: pool.Parallelism) -> None:
        self._request, self._parallelism = request, parallelism
        paths = [source.path for source in request.inputs]
        self._file_states = {path: checksums.file_state(path) for path in (*paths, *request.tokenizer.paths)}
        for source in request.inputs:
            if self._file_states[source.path].size != source.size:  # its chunks would be based on the old size
                raise checksums.changed_error(source.name)
        self._record = _record_of(request, checksums.cached_sha256s(paths))
        contents = [(each["format"], each["sha256"]) for each in self._record["inputs"]]
        self.key = entries.cache_key([contents, self._record["tokenizer"]["digest"], self._record["settings"]])
        self._entry = None if prefixes else entries.entry_path("corpora", self.key)
        outputs = [re.sub(r"\W", "_", output) for output in request.converter.outputs]
        self._prefixes = [os.path.abspath(each) for each in prefixes] or [f"{self._entry}/{each}" for each in outputs]
        if len(set(self._prefixes)) < len(outputs):
            raise DataError(
                f"{formatting.listing(request.converter.outputs)} would be written to the same file",
                hint="prepare each column separately",
            )
        self._build_dir = build_dir_of(self._prefixes[0])
        self._opened: list[Corpus] = []

    def run(self) -> list[Corpus]:
        """Return the corpora, once they exist."""
        if not self._done():
            with explain_write_errors(self._build_dir.parent):
                self._build()
        if self._entry:
            files.touch(self._entry)
        return self._opened

    def _done(self) -> bool:
        """Return whether up-to-date corpora exist, and open them if so."""
        if not self._opened:
            with contextlib.suppress(DataError):
                if all((manifest.read(prefix) or {}).get("key") == self.key for prefix in self._prefixes):
                    self._opened = [Corpus(prefix) for prefix in self._prefixes]
        return bool(self._opened)

    def _build(self) -> None:
        files.check_file_system(self._entry.parent if self._entry else self._build_dir.parent)
        size = self._request.shard_size()
        chunks = [chunk for source in self._request.inputs for chunk in registry.chunks(source, size)]
        shards = Shards(self._build_dir / f"{self.key}.{_SHARD_LAYOUT}", group_chunks(chunks, size))
        try:
            if self._parallelism.world_size > 1:
                if self._parallelism.rank == 0:
                    self._begin(shards)
                self._tokenize(shards)
            waiting = entries.waiting_notice(self._request.name())
            Lease(self._build_dir / "join.lease").run_once(self._done, lambda: self._build_and_join(shards), waiting)
        except (DataError, OSError):
            if not self._done():  # if it is done, another process finished first and removed the build directory
                raise
        finally:
            if self._opened:
                shards.remove()
            for directory in (shards.directory, self._build_dir, self._entry or self._build_dir):
                with contextlib.suppress(OSError):
                    directory.rmdir()

    def _begin(self, shards: Shards) -> None:
        self._explain_rebuild()
        for other in self._build_dir.glob("*"):
            if other.is_dir() and other != shards.directory:
                shutil.rmtree(other, ignore_errors=True)  # an interrupted build of an earlier version of the input

    def _build_and_join(self, shards: Shards) -> None:
        """Tokenize whatever is missing, and join the shards. Only the holder of the join lease does this."""
        if self._parallelism.world_size == 1:
            self._begin(shards)
        for _ in range(_ROUNDS):
            self._tokenize(shards)
            if not self._done():
                with contextlib.suppress(DamagedShards, FileNotFoundError):
                    self._join(shards)
            if self._done():
                return
        raise DataError(
            f"{self._prefixes[0]} keeps being changed or damaged while it is prepared",
            hint="check that no other job writes a different corpus there, and that the disk is healthy",
        )

    def _tokenize(self, shards: Shards) -> None:
        shards.start()
        if not shards.complete():
            pool.run_workers(self._request, shards, self._file_states, self._parallelism, lambda: not self._done())

    def _join(self, shards: Shards) -> None:
        """Concatenate the shards into corpora, and publish them."""
        dropped: collections.Counter[str] = collections.Counter()
        writers: list[Writer] = []
        tokenizer_info: dict[str, Any] = {}
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(Progress("writing the corpus", self._request.size()))
            for blocks, metadata in shards.load(len(self._prefixes)):
                if not writers:
                    tokenizer_info = metadata["tokenizer"]
                    dtype = np.dtype(tokenizer_info.pop("dtype"))
                    writers = [
                        stack.enter_context(Writer(prefix, dtype, shards.directory)) for prefix in self._prefixes
                    ]
                dropped.update(metadata["dropped"])
                for writer, block in zip(writers, blocks, strict=True):
                    writer.add(block)
                progress.advance(metadata["bytes"])
            if not (self._request.allow_empty or any(writer.tokens for writer in writers)):
                shards.remove()
                raise no_tokens_error(self._request, dropped)
            for writer in writers:
                writer.finish({"key": self.key, **tokenizer_info, **self._record, "dropped": dict(dropped)})
            for writer in writers:
                writer.publish()

    def _explain_rebuild(self) -> None:
        """Tell the user why an existing corpus cannot be reused."""
        prefix = self._prefixes[0]
        if old := _manifest_of(prefix) or self._previous_manifest():
            same = old.get("key") == self.key
            otherwise = "its files are damaged or missing" if same else "another version of Muster prepared it"
            reasons = manifest.changes(old, self._record) or [otherwise]
            notice(f"preparing {self._request.name()} again: {'; '.join(reasons)}")
        elif os.path.exists(f"{prefix}.idx"):
            notice(f"replacing {prefix}, which has no manifest to say what it was made from")

    def _previous_manifest(self) -> dict[str, Any] | None:
        """Return the manifest of the most recently used cached corpus of this kind that shares an input file."""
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


def _record_of(request: BuildRequest, digests: Sequence[str]) -> dict[str, Any]:
    """Return the manifest's description of a request, in the types that it has when read back from JSON."""
    downloads = f"{entries.cache_dir()}/downloads/"  # each version of a remote file has its own path there
    record = {
        "tokenizer": request.tokenizer.record(),
        "settings": request.converter.settings() | {"skip_malformed": request.skip_malformed},
        "inputs": [
            {
                "name": source.name,
                "place": source.name if source.path.startswith(downloads) else source.path,
                "format": source.format,
                "size": source.size,
                "sha256": digest,
            }
            for source, digest in zip(request.inputs, digests, strict=True)
        ],
    }
    return dict(json.loads(json.dumps(record, default=lambda number: number.item())))
