"""Verifying and merging corpora, whoever wrote them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from muster.data.cache import entries
from muster.data.cache.lease import Lease
from muster.data.corpus.reader import Corpus, prefix_of, workshop_of
from muster.data.corpus.verify import verify
from muster.data.corpus.writer import Batch, Writer
from muster.data.errors import DataError, writing
from muster.data.progress import Progress

_FACTS = ("vocabulary", "vocab_size", "eod_id", "pad_id")
_DOCUMENTS_AT_ONCE = 1 << 14


def merge(corpora: Sequence[Corpus], prefix: str) -> Corpus:
    prefix = prefix_of(prefix)
    facts = _common_facts(corpora)
    if any(os.path.realpath(f"{each.prefix}.bin") == os.path.realpath(f"{prefix}.bin") for each in corpora):
        raise DataError(f"{prefix} is both an input and the output", hint="choose another --output-prefix")
    for corpus in corpora:
        verify(corpus)  # or the new checksums would vouch for old damage
    inputs = [{"name": corpus.prefix, "format": "corpus", "sha256": corpus.fingerprint} for corpus in corpora]
    dtype = np.result_type(*(corpus.dtype for corpus in corpora))
    workshop = workshop_of(prefix)

    def write() -> None:
        total = sum(corpus.tokens.nbytes for corpus in corpora)
        with Writer(prefix, dtype, workshop) as writer, Progress("merging", total) as progress:
            for corpus in corpora:
                for batch in _batches(corpus):
                    writer.add(batch)
                    progress.advance(batch.tokens.nbytes)
            writer.seal(facts | {"inputs": inputs})
            writer.publish()

    with writing(workshop.parent):
        try:
            Lease(workshop / "join.lease").see_to(lambda: False, write, entries.waiting_for(prefix))
        finally:
            with contextlib.suppress(OSError):
                workshop.rmdir()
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
    first, *rest = (corpus.manifest or {} for corpus in corpora)
    facts = {name: first[name] for name in _FACTS if name in first and all(first[name] == r.get(name) for r in rest)}
    return facts | ({"tokenizer": first["tokenizer"]} if "vocabulary" in facts else {})


def _batches(corpus: Corpus) -> Iterator[Batch]:
    taken = 0
    for start in range(0, len(corpus.documents) - 1, _DOCUMENTS_AT_ONCE):
        edges = corpus.documents[start : start + _DOCUMENTS_AT_ONCE + 1]
        sequences = slice(edges[0], edges[-1])
        lengths = corpus.lengths[sequences]
        tokens = corpus.tokens[taken : (taken := taken + int(lengths.sum(dtype=np.int64)))]
        yield Batch(tokens, lengths, np.diff(edges), lengths[:0] if corpus.modes is None else corpus.modes[sequences])
