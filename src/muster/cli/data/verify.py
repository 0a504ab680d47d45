"""`muster data verify`: check corpora for damage."""

import sys

from muster.cli.parser import Parser
from muster.data.corpus import verify
from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError


def main(argv: list[str]) -> int:
    """Verify each corpus, and return 1 if any is damaged."""
    description = "Read whole corpora, and check their checksums. Exits with 1 if any is damaged."
    parser = Parser("data verify", description, examples="  muster data verify web_text_document")
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX", help="a corpus: its path without .bin or .idx")
    code = 0
    for prefix in parser.parse_args(argv).prefixes:
        try:
            verify.verify(corpus := Corpus(prefix))
        except DataError as error:
            print(error.render(), file=sys.stderr)
            code = 1
            continue
        outcome = (
            "checksums match"
            if corpus.manifest
            else "the index is valid; there are no checksums to check the tokens against"
        )
        print(f"{corpus.prefix}: {outcome}", flush=True)
    return code
