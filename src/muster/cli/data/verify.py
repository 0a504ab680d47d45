"""`muster data verify`"""

import sys

from muster.cli.parser import Parser
from muster.data.corpus import verify
from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError


def main(argv: list[str]) -> int:
    description = "Read whole corpora, and test their checksums. Exits with 1 if any is damaged."
    parser = Parser("data verify", description, examples="  muster data verify web_text_document")
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX")
    code = 0
    for prefix in parser.parse_args(argv).prefixes:
        try:
            verify.verify(corpus := Corpus(prefix))
        except DataError as error:
            print(error.render(), file=sys.stderr)
            code = 1
            continue
        outcome = (
            "checksums match" if corpus.manifest else "the index is sound; there are no checksums to test the tokens"
        )
        print(f"{corpus.prefix}: {outcome}", flush=True)
    return code
