"""`muster data prepare`, which also takes the command line of Megatron's `preprocess_data.py`."""

import argparse
import time
from typing import TYPE_CHECKING

from muster import formatting
from muster.cli.parser import Parser, notice, whole
from muster.errors import UsageError

if TYPE_CHECKING:
    from muster.data.tokenizers.spec import Spec

_EXAMPLES = """\
  muster data prepare web/*.jsonl --tokenizer openai-community/gpt2 --output-prefix web --append-eod
  muster run --hosts a,b -n 1 -m muster data prepare /shared/web --tokenizer gpt2 --output-prefix /shared/web"""

_TYPES = {
    "HuggingFaceTokenizer": ("tokenizer",),
    "SentencePieceTokenizer": ("tokenizer",),
    "GPTSentencePieceTokenizer": ("tokenizer",),
    "Llama2Tokenizer": ("tokenizer",),
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "BertWordPieceLowerCase": ("vocab_file",),
    "BertWordPieceCase": ("vocab_file",),
    "NullTokenizer": ("vocab_size",),
}


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    if not (inputs := [*options.inputs, *options.input]):
        hint = "put them first: --json-keys takes every word that follows it" if len(options.json_keys) > 1 else ""
        raise UsageError("name the files to prepare", hint=hint or "see `muster data prepare --help`")
    # Not before: --help should need no NumPy, nor the time to import it.
    from muster.data import distributed
    from muster.data.build.documents import Documents
    from muster.data.build.pool import Share
    from muster.data.sources import locate

    if options.partitions > 1 and not options.keep_sequential_samples:
        distributed.announce(
            "--partitions has no effect: documents keep their order, as with --keep-sequential-samples"
        )
    started = time.monotonic()
    keys = tuple(dict.fromkeys(options.json_keys))
    language = options.lang if options.split_sentences else ""
    documents = Documents(
        keys, options.append_eod, _adds_special_tokens(options), language, options.keep_newlines and bool(language)
    )
    found = locate.find(inputs, format=options.format)
    share = Share(options.workers, *distributed.place())
    corpora = documents.prepare(
        found, _tokenizer(options), options.eod_token, options.skip_malformed, options.output_prefix, share
    )
    if distributed.speaks():
        for corpus in corpora:
            amount = f"{len(corpus.documents) - 1:,} documents, {len(corpus.tokens):,} tokens"
            notice(f"ready after {formatting.duration(time.monotonic() - started)}: {amount}")
            print(corpus.prefix, flush=True)
    return 0


def _parser() -> Parser:
    parser = Parser(
        "data prepare",
        "Tokenise files into a corpus, and print its prefix. As the ranks of a job, they share the work.",
        "INPUT... --tokenizer NAME_OR_PATH [FLAGS]",
        _EXAMPLES,
    )
    flag = parser.add_argument
    flag("inputs", nargs="*", metavar="INPUT", help="a file, glob, folder, URL, or set on the hub")
    flag("--tokenizer", "--tokenizer-model", metavar="NAME_OR_PATH", help="a model on the hub, a folder or a file")
    flag("--output-prefix", metavar="P", help="write P_KEY_document.bin and .idx (default: in the cache)")
    flag("--json-keys", nargs="+", default=["text"], metavar="KEY", help="the columns; each gives a corpus (text)")
    flag("--append-eod", action="store_true", help="end each document with the tokenizer's EOS")
    flag("--eod-token", metavar="TOKEN", help="the token that ends a document, in place of that")
    flag("--add-special-tokens", action="store_true", help="add the tokenizer's own BOS and EOS")
    flag("--format", help="jsonl, json, csv, tsv, parquet, arrow, text or document (by the extension)")
    flag("--skip-malformed", action="store_true", help="count malformed rows, and go on")
    flag("--workers", type=whole(1, 4096), default=0, metavar="N", help="cores to use (all)")

    flag = parser.add_argument_group("as in Megatron's preprocess_data.py").add_argument
    flag("--input", action="append", default=[], metavar="INPUT")
    flag("--tokenizer-type", metavar="TYPE")
    flag("--vocab-file", metavar="FILE")
    flag("--merge-file", metavar="FILE")
    flag("--vocab-size", type=whole(1, (1 << 31) - 1), metavar="N")
    flag("--legacy-tokenizer", action="store_true")
    flag("--tokenizer-hf-include-special-tokens", dest="hf_special", action="store_true")
    flag("--tokenizer-hf-no-include-special-tokens", dest="hf_special", action="store_false")
    flag("--split-sentences", action="store_true")
    flag("--keep-newlines", action="store_true")
    flag("--lang", default="english")

    flag = parser.add_argument_group("taken from Megatron, with no effect").add_argument
    flag("--partitions", type=whole(1), default=1, metavar="N")
    for name in ("log-interval", "padded-vocab-size", "vocab-extra-ids"):
        flag(f"--{name}", type=whole(0), metavar="N")
    for name in ("keep-sequential-samples", "tokenizer-hf-use-fast", "tokenizer-hf-no-use-fast", "trust-remote-code"):
        flag(f"--{name}", action="store_true")
    return parser


def _type(options: argparse.Namespace) -> str:
    return options.tokenizer_type or ("GPT2BPETokenizer" if options.vocab_file else "HuggingFaceTokenizer")


def _adds_special_tokens(options: argparse.Namespace) -> bool:
    """Each of Megatron's two flags holds for some of its tokenizers only."""
    if options.add_special_tokens:
        return True
    if options.legacy_tokenizer:
        return _type(options) in ("HuggingFaceTokenizer", "Llama2Tokenizer")
    return options.hf_special and _type(options).startswith(("HuggingFace", "GPT2", "Bert"))


def _tokenizer(options: argparse.Namespace) -> "Spec":
    from muster.data.tokenizers import spec

    kind = _type(options)
    if kind not in _TYPES:
        raise UsageError(f"--tokenizer-type {kind} is not supported", hint=f"these are: {', '.join(_TYPES)}")
    values = [getattr(options, name) for name in _TYPES[kind]]
    if not all(values):
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in _TYPES[kind])
        raise UsageError(f"name the tokenizer with {flags}", hint="for example --tokenizer openai-community/gpt2")
    if kind == "NullTokenizer":
        return spec.null(values[0])
    found = spec.find(values if len(values) == 2 else values[0])
    return found.configured(do_lower_case="Lower" in kind) if kind.startswith("Bert") else found
