"""`muster data info`"""

import json
from typing import Any

import numpy as np

from muster import formatting
from muster.cli.parser import Parser, notice
from muster.data.cache import entries
from muster.data.corpus.reader import Corpus
from muster.data.errors import DataError


def main(argv: list[str]) -> int:
    parser = Parser("data info", "Describe a corpus.", examples="  muster data info web_text_document")
    parser.add_argument("prefix", nargs="?", metavar="PREFIX", help="without one, list the corpora in the cache")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)
    if options.prefix:
        facts = _facts(Corpus(options.prefix))
        print(json.dumps(facts) if options.json else formatting.printable(_described(facts)))
        return 0
    cached = []
    for index in sorted(entries.root().glob("corpora/*/*.idx")):
        try:
            cached.append(_facts(Corpus(index)))
        except DataError as error:
            notice(error.message)
    lines = [f"{each['prefix']}  {each['tokens']:,} tokens  {formatting.listing(each['inputs'], 2)}" for each in cached]
    print(json.dumps(cached) if options.json else "\n".join(lines) or f"no corpus is in {entries.root()}")
    return 0


def _facts(corpus: Corpus) -> dict[str, Any]:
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


def _described(facts: dict[str, Any]) -> str:
    settings = [name if value is True else f"{name}={value}" for name, value in facts["settings"].items() if value]
    lines = {
        "documents": f"{facts['documents']:,}",
        "sequences": f"{facts['sequences']:,}, of {facts['shortest']:,} to {facts['longest']:,} tokens",
        "tokens": f"{facts['tokens']:,}, as {facts['dtype']} ({formatting.size(facts['bytes'])})",
        "modes": "one for each sequence" * facts["multimodal"],
        "tokenizer": facts["tokenizer"] or "not recorded",
        "EOD": "" if facts["eod_id"] is None else str(facts["eod_id"]),
        "inputs": formatting.listing(facts["inputs"]),
        "settings": ", ".join(formatting.shorten(" ".join(each.split()), 60) for each in settings),
        "left out": ", ".join(f"{reason}: {count:,}" for reason, count in facts["dropped"].items()),
        "checksums": "SHA-256, in the manifest" if facts["checksums"] else "none: there is no manifest",
    }
    return "\n".join([facts["prefix"], *(f"  {name:<11}{text}" for name, text in lines.items() if text)])
