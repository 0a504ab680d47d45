"""Verifying, merging and clearing away corpora, whoever wrote them."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.data import cache, digests, manifest
from muster.data.corpus import Corpus, prefix_of
from muster.data.errors import DataError, writing
from muster.data.lease import SILENCE
from muster.data.progress import Progress
from muster.data.writer import Batch, Writer

_KINDS = ("corpora", "orders", "downloads", "tokenizers", "digests", "history")
_DOCUMENTS_AT_ONCE = 1 << 14


def verify(corpus: Corpus) -> None:
    """Reads all of it. Without a manifest, only the index and the signs of the ids can be checked."""
    corpus.check_index()
    paths = {kind: f"{corpus.prefix}.{kind}" for kind in ("idx", "bin")}
    with Progress("verifying", sum(map(os.path.getsize, paths.values()))) as progress:
        if corpus.manifest:
            for kind, path in paths.items():
                expected, found = corpus.manifest["files"][kind]["sha256"], digests.compute(path, progress.advance)
                if found != expected:
                    evidence = f"SHA-256 when prepared: {expected}\nSHA-256 now:           {found}"
                    raise DataError(f"{path} is damaged", evidence=evidence, hint="copy it again, or prepare it again")
        elif corpus.dtype.kind == "i":
            for start in range(0, len(corpus.tokens), 1 << 22):
                if (block := corpus.tokens[start : start + (1 << 22)]).min() < 0:
                    raise DataError(f"{paths['bin']} is damaged: token {start + block.argmin():,} has a negative id")
                progress.advance(block.nbytes)


def merge(corpora: Sequence[Corpus], prefix: str) -> Corpus:
    prefix = prefix_of(prefix)
    facts = _common_facts(corpora)
    if any(os.path.realpath(f"{each.prefix}.bin") == os.path.realpath(f"{prefix}.bin") for each in corpora):
        raise DataError(f"{prefix} is both an input and the output", hint="choose another --output-prefix")
    dtype = np.result_type(*(corpus.dtype for corpus in corpora))
    folder = Path(prefix).parent
    for corpus in corpora:
        verify(corpus)  # or the new checksums would vouch for old damage
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        total = sum(corpus.tokens.nbytes for corpus in corpora)
        with Writer(prefix, dtype, folder) as writer, Progress("merging", total) as progress:
            for corpus in corpora:
                for batch in _batches(corpus):
                    writer.add(batch)
                    progress.advance(batch.tokens.nbytes)
            inputs = [{"name": corpus.prefix, "format": "corpus", "sha256": corpus.fingerprint} for corpus in corpora]
            writer.seal(facts | {"inputs": inputs})
            writer.publish()
    return Corpus(prefix)


def _common_facts(corpora: Sequence[Corpus]) -> dict[str, Any]:
    known = [corpus for corpus in corpora if corpus.tokenizer_digest]
    if odd := [corpus for corpus in known if corpus.tokenizer_digest != known[0].tokenizer_digest]:
        raise DataError(
            "these corpora were made with different tokenizers, so their ids mean different things",
            evidence="\n".join(
                f"{each.prefix}: {(each.manifest or {})['tokenizer']['name']}" for each in (known[0], odd[0])
            ),
            hint="prepare them with the same one",
        )
    if len({corpus.modes is None for corpus in corpora if len(corpus)}) > 1:
        raise DataError("a multimodal corpus cannot be merged with a plain one")
    first = (corpora[0].manifest or {}) if len(known) == len(corpora) else {}
    return {name: first[name] for name in ("tokenizer", "vocab_size", "eod_id", "pad_id") if name in first}


def _batches(corpus: Corpus) -> Iterator[Batch]:
    taken = 0
    for start in range(0, len(corpus.documents) - 1, _DOCUMENTS_AT_ONCE):
        edges = corpus.documents[start : start + _DOCUMENTS_AT_ONCE + 1]
        sequences = slice(edges[0], edges[-1])
        lengths = corpus.lengths[sequences]
        tokens = corpus.tokens[taken : (taken := taken + int(lengths.sum(dtype=np.int64)))]
        yield Batch(tokens, lengths, np.diff(edges), lengths[:0] if corpus.modes is None else corpus.modes[sequences])


class Removable(NamedTuple):
    path: Path
    size: int
    busy: bool


def in_cache(unused_for: float) -> list[Removable]:
    entries = [entry for kind in _KINDS for entry in sorted((cache.root() / kind).glob("*"))]
    building = {entry.name.split(".")[1] for entry in entries if ".lease." in entry.name and _beats(entry)}
    found = [_removable(entry) for entry in entries if _age(entry) >= unused_for]
    return [each._replace(busy=each.busy or each.path.name.lstrip(".").split(".")[0] in building) for each in found]


def of_corpus(name: str, *, itself: bool) -> list[Removable]:
    """What interrupted builds left, the indices that Megatron cached beside it and, if asked, the corpus."""
    prefix = Path(prefix_of(name))
    own = [Path(f"{prefix}.idx"), Path(f"{prefix}.bin"), manifest.path(str(prefix))]
    beside = prefix.parent.glob(".*.building")
    paths = [each for each in beside if each.name.startswith((f".{prefix.name}_", f".{prefix.name}."))]
    paths += prefix.glob("cache/*_indices")
    if not paths and not any(map(os.path.exists, own)):
        raise DataError(f"there is no corpus {prefix}", hint="name it by the prefix of its .bin and .idx files")
    return [_removable(path) for path in paths + own * itself if path.exists()]


def remove(path: Path) -> None:
    """A folder is renamed first, so that nobody opens half of it."""
    with writing(path.parent), contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(path.with_name(f".{os.urandom(6).hex()}.tmp")))
        else:
            path.unlink()


def _removable(path: Path) -> Removable:
    inside = [path, *path.rglob("*")]
    size = 0
    for each in inside:
        with contextlib.suppress(OSError):
            size += each.lstat().st_size * each.is_file()
    return Removable(path, size, any("lease." in each.name and _beats(each) for each in inside))


def _beats(lease: Path) -> bool:
    return _age(lease) < SILENCE


def _age(path: Path) -> float:
    try:
        return max(time.time() - path.lstat().st_mtime, 0)
    except OSError:
        return float("inf")
