"""Verify a corpus against its checksums, for `muster data verify`."""

import os
import shlex

from muster.data.cache import checksums
from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError
from muster.data.progress import Progress


def verify(corpus: Corpus) -> None:
    """Read a whole corpus, and raise a `DataError` if it is damaged.

    Without a manifest there are no checksums, so only the index and the signs of the ids are checked.
    """
    corpus.check_index()
    paths = {kind: f"{corpus.prefix}.{kind}" for kind in ("idx", "bin")}
    with Progress("verifying", sum(map(os.path.getsize, paths.values()))) as progress:
        if corpus.manifest:
            for kind, path in paths.items():
                expected, found = corpus.manifest["files"][kind]["sha256"], checksums.sha256(path, progress.advance)
                if found != expected:
                    evidence = f"SHA-256 when prepared: {expected}\nSHA-256 now:           {found}"
                    # Running `prepare` again is not enough: it only samples a corpus, and would reuse this one.
                    delete = f"muster data clean --delete {shlex.quote(corpus.prefix)}"
                    hint = f"copy it again; or run `{delete}`, and prepare it again"
                    raise DataError(f"{path} is damaged", evidence=evidence, hint=hint)
        elif corpus.dtype.kind == "i":
            for start in range(0, len(corpus.tokens), 1 << 22):
                if (block := corpus.tokens[start : start + (1 << 22)]).min() < 0:
                    raise DataError(f"{paths['bin']} is damaged: token {start + block.argmin():,} has a negative id")
                progress.advance(block.nbytes)
