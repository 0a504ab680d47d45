"""Verify a corpus against its checksums, for `muster data verify`."""

import hashlib
import shlex
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from muster.data.cache import checksums
from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError
from muster.data.progress import Progress
from muster.data.remote.objects import is_url

_TOKENS_AT_ONCE = 1 << 22


def verify(corpus: Corpus) -> None:
    """Read a whole corpus, and raise a `DataError` if it is damaged.

    Without a manifest there are no checksums, so only the index and the signs of the ids are checked.
    """
    corpus.check_index()
    paths = {kind: f"{corpus.prefix}.{kind}" for kind in ("idx", "bin")}
    with Progress("verifying", corpus.tokens.nbytes) as progress:
        if corpus.manifest and is_url(corpus.prefix):  # The index was checked when it was downloaded.
            digest = hashlib.sha256()
            for block in _blocks(corpus, progress):
                digest.update(block.data)
            _compare(corpus, "bin", digest.hexdigest())
        elif corpus.manifest:
            _compare(corpus, "idx", checksums.sha256(paths["idx"]))
            _compare(corpus, "bin", checksums.sha256(paths["bin"], progress.advance))
        elif corpus.dtype.kind == "i":
            for number, block in enumerate(_blocks(corpus, progress)):
                if block.min() < 0:
                    position = number * _TOKENS_AT_ONCE + block.argmin()
                    raise DataError(f"{paths['bin']} is damaged: token {position:,} has a negative id")


def _blocks(corpus: Corpus, progress: Progress) -> Iterator[NDArray[Any]]:
    for start in range(0, len(corpus.tokens), _TOKENS_AT_ONCE):
        yield (block := corpus.tokens[start : start + _TOKENS_AT_ONCE])
        progress.advance(block.nbytes)


def _compare(corpus: Corpus, kind: str, found: str) -> None:
    if found != (expected := (corpus.manifest or {})["files"][kind]["sha256"]):
        evidence = f"SHA-256 when prepared: {expected}\nSHA-256 now:           {found}"
        # Running `prepare` again is not enough: it only samples a corpus, and would reuse this one.
        delete = (
            "delete it" if is_url(corpus.prefix) else f"run `muster data clean --delete {shlex.quote(corpus.prefix)}`"
        )
        hint = f"copy it again; or {delete}, and prepare it again"
        raise DataError(f"{corpus.prefix}.{kind} is damaged", evidence=evidence, hint=hint)
