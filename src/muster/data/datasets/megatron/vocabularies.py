"""Check that an id means the same token in all the corpora that one model reads."""

import contextlib
from collections.abc import Sequence

from muster.data import distributed
from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError
from muster.data.tokenizers import encoders, spec


def check_same_tokens(corpora: Sequence[Corpus], allow_mixed: bool) -> None:
    """Raise a `DataError` if the corpora's ids mean different tokens, or only say so if `allow_mixed` is set.

    A corpus with no manifest does not record its tokenizer, so it passes.
    """
    distinct = list({corpus.tokenizer_digest: corpus for corpus in corpora if corpus.tokenizer_digest}.values())
    if len(distinct) < 2:
        return
    largest, *others = sorted(distinct, key=_vocabulary_size, reverse=True)
    other = next((corpus for corpus in others if not _extends(largest, corpus)), None)
    if other is None:
        return
    pair = sorted((largest, other), key=distinct.index)
    message = f"{pair[0].prefix} and {pair[1].prefix} were prepared with different tokenizers"
    if not allow_mixed:
        raise DataError(
            f"{message}, so their ids mean different tokens",
            evidence="\n".join(f"{each.prefix}: {_recorded_tokenizer(each).get('name')}" for each in pair),
            hint="prepare them with the same tokenizer, or go on regardless with --allow-mixed-tokenizers "
            "(allow_mixed_tokenizers=True in Python)",
        )
    distributed.notice_on_rank_zero(f"{message}, so an id may not mean the same in both")


def _extends(larger: Corpus, smaller: Corpus) -> bool:
    """Return whether one corpus's vocabulary is the other's with tokens added, as an instruct model's often is."""
    source, size = _recorded_tokenizer(larger).get("source"), _vocabulary_size(smaller)
    if source and size < _vocabulary_size(larger):
        with contextlib.suppress(DataError):
            encoder = encoders.load(spec.find(source))
            unchanged = encoder.vocabulary_digest() == larger.tokenizer_digest
            return unchanged and encoder.vocabulary_digest(size) == smaller.tokenizer_digest
    return False


def _vocabulary_size(corpus: Corpus) -> int:
    return int((corpus.manifest or {}).get("vocab_size", 0))


def _recorded_tokenizer(corpus: Corpus) -> dict[str, str]:
    return dict((corpus.manifest or {}).get("tokenizer", {}))
