"""Concatenate corpora, whether Muster or Megatron wrote them, for `muster data merge`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from muster.data.cache import entries
from muster.data.cache.lease import Lease
from muster.data.corpus.reader import Corpus, build_dir_of, prefix_of
from muster.data.corpus.verify import verify
from muster.data.corpus.writer import DocumentBlock, Writer
from muster.data.errors import DataError, explain_write_errors
from muster.data.progress import Progress
from muster.data.remote import corpus as remote
from muster.data.remote.objects import is_url

_TOKENIZER_KEYS = ("vocabulary", "vocab_size", "eod_id", "pad_id")
_DOCUMENTS_AT_ONCE = 1 << 14


def merge(corpora: Sequence[Corpus], prefix: str) -> Corpus:
    """Write the documents of all `corpora`, in order, as a new corpus at `prefix`, and open it."""
    if is_url(prefix := prefix_of(prefix)):
        return _merge_to_url(corpora, prefix)
    metadata = _common_metadata(corpora)
    if any(os.path.realpath(f"{each.prefix}.bin") == os.path.realpath(f"{prefix}.bin") for each in corpora):
        raise DataError(f"{prefix} is both an input and the output", hint="choose another --output-prefix")
    for corpus in corpora:
        verify(corpus)  # otherwise the new checksums would hide existing damage
    inputs = [{"name": corpus.prefix, "format": "corpus", "sha256": corpus.fingerprint} for corpus in corpora]
    dtype = np.result_type(*(corpus.dtype for corpus in corpora))
    build_dir = build_dir_of(prefix)

    def write() -> None:
        total = sum(corpus.tokens.nbytes for corpus in corpora)
        with Writer(prefix, dtype, build_dir) as writer, Progress("merging", total) as progress:
            for corpus in corpora:
                for block in _blocks(corpus):
                    writer.add(block)
                    progress.advance(block.tokens.nbytes)
            writer.finish(metadata | {"inputs": inputs})
            writer.publish()

    with explain_write_errors(build_dir.parent):
        try:
            Lease(build_dir / "join.lease").run_once(lambda: False, write, entries.waiting_notice(prefix))
        finally:
            with contextlib.suppress(OSError):
                build_dir.rmdir()
    return Corpus(prefix)


def _merge_to_url(corpora: Sequence[Corpus], address: str) -> Corpus:
    remote.check_writable(address)
    with explain_write_errors(entries.cache_dir()):
        entries.cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entries.cache_dir()) as scratch:
            remote.publish(merge(corpora, f"{scratch}/merged").prefix, address)
    return Corpus(address)


def _common_metadata(corpora: Sequence[Corpus]) -> dict[str, Any]:
    """Return the tokenizer metadata that all corpora share, or raise a `DataError` if they cannot be merged."""
    known = [corpus for corpus in corpora if corpus.tokenizer_digest]
    if different := [corpus for corpus in known if corpus.tokenizer_digest != known[0].tokenizer_digest]:
        raise DataError(
            "these corpora were made with different tokenizers, so their ids mean different things",
            evidence="\n".join(
                f"{each.prefix}: {(each.manifest or {})['tokenizer']['name']}" for each in (known[0], different[0])
            ),
            hint="prepare them with the same tokenizer",
        )
    if len({corpus.modes is None for corpus in corpora if len(corpus)}) > 1:
        raise DataError("a multimodal corpus cannot be merged with a plain one")
    first, *rest = (corpus.manifest or {} for corpus in corpora)
    metadata = {
        name: first[name] for name in _TOKENIZER_KEYS if name in first and all(first[name] == r.get(name) for r in rest)
    }
    return metadata | ({"tokenizer": first["tokenizer"]} if "vocabulary" in metadata else {})


def _blocks(corpus: Corpus) -> Iterator[DocumentBlock]:
    taken = 0
    for start in range(0, len(corpus.documents) - 1, _DOCUMENTS_AT_ONCE):
        edges = corpus.documents[start : start + _DOCUMENTS_AT_ONCE + 1]
        sequences = slice(edges[0], edges[-1])
        lengths = corpus.lengths[sequences]
        tokens = corpus.tokens[taken : (taken := taken + int(lengths.sum(dtype=np.int64)))]
        yield DocumentBlock(
            tokens, lengths, np.diff(edges), lengths[:0] if corpus.modes is None else corpus.modes[sequences]
        )
