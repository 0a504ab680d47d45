"""`muster data prepare`: tokenize files into a corpus. It also accepts the flags of Megatron's `preprocess_data.py`."""

import argparse
import os
import time
from typing import TYPE_CHECKING

from muster import formatting
from muster.cli.parser import Parser, whole
from muster.display.console import notice
from muster.errors import UsageError

if TYPE_CHECKING:
    from muster.data.tokenizers.spec import Spec

_EXAMPLES = """\
  muster data prepare web/*.jsonl --tokenizer openai-community/gpt2 --output-prefix web --append-eod
  muster run --hosts a,b -n 1 -m muster data prepare /shared/web --tokenizer gpt2 --output-prefix /shared/web"""

# Each value of Megatron's --tokenizer-type, and the flags that it requires.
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
    """Prepare the corpora, print their prefixes on rank 0, and return the exit code."""
    options = _parser().parse_intermixed_args(argv)
    if not (inputs := [*options.inputs, *options.input]):
        hint = "put the files first: --json-keys takes every word that follows it" if len(options.json_keys) > 1 else ""
        raise UsageError("no input files were given", hint=hint or "see `muster data prepare --help`")
    # Imported here so that --help works without NumPy, and without the time to import it.
    from muster.data import distributed
    from muster.data.build.documents import Documents
    from muster.data.build.pool import Parallelism
    from muster.data.formats.base import ROW_LIMIT_VARIABLE
    from muster.data.sources import locate

    if options.max_row_mib:
        os.environ[ROW_LIMIT_VARIABLE] = str(options.max_row_mib)  # the workers inherit it
    if options.partitions > 1 and not options.keep_sequential_samples:
        distributed.notice_on_rank_zero(
            "--partitions has no effect: documents keep their order, as with --keep-sequential-samples"
        )
    started = time.monotonic()
    keys = tuple(dict.fromkeys(options.json_keys))
    language = options.lang if options.split_sentences else ""
    documents = Documents(
        keys, options.append_eod, _adds_special_tokens(options), language, options.keep_newlines and bool(language)
    )
    found = locate.find(inputs, format=options.format)
    info = distributed.rank_info()
    parallelism = Parallelism(options.workers, info.rank, info.world_size, info.local_world_size)
    corpora = documents.prepare(
        found, _tokenizer(options), options.eod_token, options.skip_malformed, options.output_prefix, parallelism
    )
    if distributed.is_rank_zero():
        for corpus in corpora:
            amount = f"{len(corpus.documents) - 1:,} documents, {len(corpus.tokens):,} tokens"
            notice(f"ready after {formatting.duration(time.monotonic() - started)}: {amount}")
            print(corpus.prefix, flush=True)
    return 0


def _parser() -> Parser:
    parser = Parser(
        "data prepare",
        "Tokenize files into a corpus, and print its prefix.\nIf several ranks run this, they divide the work.",
        "INPUT... --tokenizer NAME_OR_PATH [FLAGS]",
        _EXAMPLES,
    )
    flag = parser.add_argument
    flag("inputs", nargs="*", metavar="INPUT", help="a file, glob, directory, URL, or dataset on the Hugging Face Hub")
    flag(
        "--tokenizer",
        "--tokenizer-model",
        metavar="NAME_OR_PATH",
        help="a model on the Hub, or a tokenizer's directory or file",
    )
    flag(
        "--output-prefix", metavar="P", help="write P_KEY_document.bin and .idx; P may be a URL (default: in the cache)"
    )
    flag(
        "--json-keys",
        nargs="+",
        default=["text"],
        metavar="KEY",
        help="the columns to tokenize, each into its own corpus (default: text)",
    )
    flag("--append-eod", action="store_true", help="end each document with the end-of-document (EOD) token")
    flag("--eod-token", metavar="TOKEN", help="the EOD token (default: the tokenizer's EOS)")
    flag("--add-special-tokens", action="store_true", help="add the tokenizer's own BOS and EOS")
    flag(
        "--format",
        help="the files' format, such as jsonl, csv, parquet, text (a document on each line) or document "
        "(one in each file) (default: by file extension)",
    )
    flag("--skip-malformed", action="store_true", help="skip and count malformed rows instead of failing")
    flag("--max-row-mib", type=whole(1, 1 << 20), metavar="N", help="refuse a row longer than this (default: 256)")
    flag("--workers", type=whole(1, 4096), default=0, metavar="N", help="the CPU cores to use (default: the job's)")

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

    flag = parser.add_argument_group("accepted for compatibility with Megatron, and ignored").add_argument
    flag("--partitions", type=whole(1), default=1, metavar="N")
    for name in ("log-interval", "padded-vocab-size", "vocab-extra-ids"):
        flag(f"--{name}", type=whole(0), metavar="N")
    for name in ("keep-sequential-samples", "tokenizer-hf-use-fast", "tokenizer-hf-no-use-fast", "trust-remote-code"):
        flag(f"--{name}", action="store_true")
    return parser


def _type(options: argparse.Namespace) -> str:
    return options.tokenizer_type or ("GPT2BPETokenizer" if options.vocab_file else "HuggingFaceTokenizer")


def _adds_special_tokens(options: argparse.Namespace) -> bool:
    """Return whether BOS and EOS are added. Each of Megatron's two flags applies to only some tokenizers."""
    if options.add_special_tokens:
        return True
    if options.legacy_tokenizer:
        return _type(options) in ("HuggingFaceTokenizer", "Llama2Tokenizer")
    return options.hf_special and _type(options).startswith(("HuggingFace", "GPT2", "Bert"))


def _tokenizer(options: argparse.Namespace) -> "Spec":
    from muster.data.tokenizers import spec

    kind = _type(options)
    if kind not in _TYPES:
        raise UsageError(
            f"--tokenizer-type {kind} is not supported", hint=f"the supported types are: {', '.join(_TYPES)}"
        )
    values = [getattr(options, name) for name in _TYPES[kind]]
    if not all(values):
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in _TYPES[kind])
        raise UsageError(f"name the tokenizer with {flags}", hint="for example --tokenizer openai-community/gpt2")
    if kind == "NullTokenizer":
        return spec.null(values[0])
    found = spec.find(values if len(values) == 2 else values[0])
    return found.configured(do_lower_case="Lower" in kind) if kind.startswith("Bert") else found
