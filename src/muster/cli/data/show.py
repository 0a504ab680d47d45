"""`muster data show`: print documents of a corpus as text, or rows of prompts or chats as a model sees them."""

import sys

from muster import formatting
from muster.cli.data import prompts
from muster.cli.parser import Parser, whole
from muster.data.corpus.reader import Corpus
from muster.data.tokenizers import encoders, spec
from muster.display.console import notice
from muster.errors import UsageError


def main(argv: list[str]) -> int:
    """Print the documents, and return the exit code."""
    parser = Parser(
        "data show",
        "Print documents of a corpus as text, or rows of prompts or chats as a model sees them.",
        examples="  muster data show web_text_document 7 8\n"
        "  muster data show chats.jsonl 0 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --answers-only",
    )
    parser.add_argument(
        "prefix",
        metavar="PREFIX",
        help="a corpus, as its path without .bin or .idx; or a file or directory of prompts or chats",
    )
    parser.add_argument(
        "numbers",
        nargs="*",
        type=whole(0, 1 << 62),
        metavar="N",
        help="the documents or rows to print, counted from 0 (default: the first three)",
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="the tokenizer to use (default: the one that the corpus was prepared with)",
    )
    parser.add_argument("--ids", action="store_true", help="print token ids instead of text")
    prompts.add_flags(parser, "truncate rows to this many tokens")
    options = parser.parse_intermixed_args(argv)
    if prompts.names_rows(options.prefix):
        prompts.show(options)
        return 0
    corpus = Corpus(options.prefix)
    count = len(corpus.documents) - 1
    if beyond := [number for number in options.numbers if number >= count]:
        raise UsageError(f"there is no document {beyond[0]}: {corpus.prefix} has {count:,}, counted from 0")
    encoder = None if options.ids else _encoder(corpus, options.tokenizer)
    for number in options.numbers or range(min(count, 3)):
        ids = corpus.document(number).tolist()
        if encoder and (corpus.dtype.kind == "f" or not all(0 <= each < encoder.size for each in ids)):
            raise UsageError(
                f"document {number} has ids that are not in the vocabulary of {encoder.spec.name}",
                hint="see them with --ids",
            )
        notice(f"document {number}: {formatting.count(len(ids), 'token')}")
        text = encoder.decode(ids) if encoder else " ".join(map(str, ids))
        sys.stdout.buffer.write(f"{formatting.printable(text) if sys.stdout.isatty() else text}\n".encode())
        sys.stdout.buffer.flush()
    return 0


def _encoder(corpus: Corpus, name: str | None) -> encoders.Encoder | None:
    recorded = (corpus.manifest or {}).get("tokenizer", {})
    if not (name or recorded.get("source")):
        notice("showing ids, since no tokenizer is recorded; name one with --tokenizer")
        return None
    try:
        encoder = encoders.load(spec.find(name or recorded["source"]))
    except UsageError as error:
        error.hint = error.hint if name else "name the corpus's tokenizer with --tokenizer, or see the ids with --ids"
        raise
    if corpus.tokenizer_digest not in (None, encoder.vocabulary_digest()):
        notice(f"{encoder.spec.name} is not, or is no longer, the tokenizer that this corpus was made with")
    return encoder
