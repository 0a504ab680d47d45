"""`muster data info`: describe a corpus or a file of prompts or chats, or list the corpora in the cache."""

import json
from typing import Any

import numpy as np

from muster import formatting
from muster.cli.data import prompts
from muster.cli.parser import Parser
from muster.data.cache import entries
from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError
from muster.display.console import notice


def main(argv: list[str]) -> int:
    """Print the description, and return the exit code."""
    parser = Parser(
        "data info",
        "Describe a corpus, or a file of prompts or chats.",
        examples="  muster data info web_text_document\n"
        "  muster data info chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --max-seq-len 1024",
    )
    parser.add_argument(
        "prefix",
        nargs="?",
        metavar="PREFIX",
        help="a corpus, as its path without .bin or .idx; or a file or directory of prompts or chats "
        "(default: list the corpora in the cache)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--tokenizer", metavar="NAME_OR_PATH", help="the tokenizer that measures prompts or chats")
    prompts.add_flags(parser, "count the rows that this length would cut (default: several usual lengths)")
    options = parser.parse_args(argv)
    if options.prefix and prompts.names_rows(options.prefix):
        facts = prompts.summary(options)
        print(json.dumps(facts) if options.json else formatting.printable(prompts.as_text(facts)))
        return 0
    if options.prefix:
        summary = _summary(Corpus(options.prefix))
        print(json.dumps(summary) if options.json else formatting.printable(_as_text(summary)))
        return 0
    cached = []
    for index in sorted(entries.cache_dir().glob("corpora/*/*.idx")):
        try:
            cached.append(_summary(Corpus(index)))
        except DataError as error:
            notice(error.message)
    lines = [f"{each['prefix']}  {each['tokens']:,} tokens  {formatting.listing(each['inputs'], 2)}" for each in cached]
    print(json.dumps(cached) if options.json else "\n".join(lines) or f"there are no corpora in {entries.cache_dir()}")
    return 0


def _summary(corpus: Corpus) -> dict[str, Any]:
    record, lengths = corpus.manifest or {}, corpus.lengths if len(corpus) else np.zeros(1, np.int32)
    return {
        "prefix": corpus.prefix,
        "documents": len(corpus.documents) - 1,
        "sequences": len(corpus),
        "tokens": len(corpus.tokens),
        "dtype": corpus.dtype.name,
        "bytes": corpus.tokens.nbytes,
        "shortest": int(lengths.min()),
        "longest": int(lengths.max()),
        "multimodal": corpus.modes is not None,
        "checksums": bool(record),
        "tokenizer": record.get("tokenizer", {}).get("name"),
        "eod_id": corpus.eod_id,
        "inputs": [each["name"] for each in record.get("inputs", ())],
        "settings": record.get("settings", {}),
        "dropped": corpus.dropped,
    }


def _as_text(summary: dict[str, Any]) -> str:
    settings = [name if value is True else f"{name}={value}" for name, value in summary["settings"].items() if value]
    lines = {
        "documents": f"{summary['documents']:,}",
        "sequences": f"{summary['sequences']:,}, of {summary['shortest']:,} to {summary['longest']:,} tokens",
        "tokens": f"{summary['tokens']:,}, as {summary['dtype']} ({formatting.size(summary['bytes'])})",
        "modes": "one for each sequence" if summary["multimodal"] else "",
        "tokenizer": summary["tokenizer"] or "not recorded",
        "EOD": "" if summary["eod_id"] is None else str(summary["eod_id"]),
        "inputs": formatting.listing(summary["inputs"]),
        "settings": ", ".join(formatting.shorten(" ".join(each.split()), 60) for each in settings),
        "left out": ", ".join(f"{reason}: {count:,}" for reason, count in summary["dropped"].items()),
        "checksums": "SHA-256, in the manifest" if summary["checksums"] else "none: there is no manifest",
    }
    return "\n".join([summary["prefix"], *(f"  {name:<11}{text}" for name, text in lines.items() if text)])
