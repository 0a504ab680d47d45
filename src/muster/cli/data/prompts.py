"""What `muster data show` and `muster data info` do with files of prompts or chats, as opposed to a corpus."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from muster import formatting
from muster.cli.parser import Parser, whole
from muster.data.build import builder
from muster.data.build.request import MalformedRow
from muster.data.corpus.reader import prefix_of
from muster.data.corpus.writer import DocumentBlock
from muster.data.datasets import base
from muster.data.datasets.prompts import inputs, reading, selection
from muster.data.datasets.prompts.converters import Options
from muster.data.formats import registry
from muster.data.formats.base import Reader, Source
from muster.data.tokenizers import encoders, spec
from muster.data.tokenizers.chat_template import common_prefix_length
from muster.display.console import notice
from muster.errors import UsageError

OPEN, CLOSE = "⟦", "⟧"
_USUAL_LENGTHS = (512, 1024, 2048, 4096, 8192)


def add_flags(parser: Parser, length_help: str) -> None:
    """Add the flags that say how prompts and chats are read. They are those of the recipe `sft`."""
    group = parser.add_argument_group("for prompts and chats")

    def add(name: str, **options: Any) -> None:
        group.add_argument(f"--{name}", *([f"--{name.replace('-', '_')}"] if "-" in name else []), **options)

    add("answers-only", action="store_true", help="leave prompts out of the loss")
    add("max-seq-len", type=whole(1, 1 << 30), metavar="N", help=length_help)
    add("columns", nargs="+", metavar="NAME", help="the prompt and answer columns, or the one column that holds chats")
    add("phase", type=whole(1, 3), default=1, metavar="N", help="1: answers (default); 2: preference pairs; 3: prompts")
    add(
        "as-chat",
        action=argparse.BooleanOptionalAction,
        help="put plain prompts and answers through the chat template (default: only instructions, as Alpaca's)",
    )
    add("allow-lossy-template", action="store_true", help="go on when the chat template loses a part of a row")
    add("skip-malformed", action="store_true", help="skip and count malformed rows instead of failing")


def names_rows(path: str) -> bool:
    """Return whether an argument names files of rows, and not a corpus."""
    if "://" in path:
        return path.startswith("hf://datasets/") or bool(registry.format_of(path))
    if os.path.exists(f"{prefix_of(path)}.idx"):
        return False
    is_corpus_directory = os.path.isdir(path) and any(name.endswith(".idx") for name in os.listdir(path))
    return bool(registry.format_of(path)) or (os.path.isdir(path) and not is_corpus_directory)


def _options(flags: argparse.Namespace) -> Options:
    return Options(flags.phase, reading.as_names(flags.columns), None, flags.as_chat, flags.allow_lossy_template)


def show(flags: argparse.Namespace) -> None:
    """Print rows as a model sees them, with the tokens that count in the loss between brackets."""
    if not flags.tokenizer:
        raise UsageError(f"{flags.prefix} is not tokenized yet", hint="name the model with --tokenizer")
    files = inputs.find_files(flags.prefix)
    reading.check_recognized(files, _options(flags))
    request, _ = reading.request(files, spec.find(flags.tokenizer), _options(flags), flags.skip_malformed)
    converter, encoder = request.converter, encoders.load(request.tokenizer)
    numbers = flags.numbers or [0, 1, 2]
    rows, count = {}, 0
    for count, found in enumerate(_rows(files.train, *converter.columns, flags.skip_malformed), 1):
        if count - 1 in numbers:
            rows[count - 1] = found
        if count > max(numbers):
            break
    if beyond := [number for number in flags.numbers or [0] if number not in rows]:
        raise UsageError(f"there is no row {beyond[0]}: {flags.prefix} has {count:,}, counted from 0")
    for number in filter(rows.__contains__, numbers):
        reader, line, row = rows[number]
        try:
            item, reason = converter.read(row)
        except MalformedRow as error:
            reader.malformed(line, error.reason, error.evidence, error.fix)
            item, reason = None, error.reason
        if reason:
            notice(f"row {number} is left out: {reason}")
            continue
        for name, block in zip(converter.outputs, converter.encode([item], encoder), strict=True):
            _print_row(f"row {number}, {name}" if flags.phase == 2 else f"row {number}", block, encoder, flags)


def _rows(sources: list[Source], required: Any, optional: Any, skip: bool) -> Iterator[tuple[Reader, int, Any]]:
    for source in sources:
        for chunk in registry.chunks(source, source.size):
            reader = registry.open_reader(
                chunk, required, optional, (lambda _: None) if skip else None, restore_json=True
            )
            yield from ((reader, line, row) for line, row in reader)


def _print_row(title: str, block: DocumentBlock, encoder: encoders.Encoder, flags: argparse.Namespace) -> None:
    trained = np.repeat(block.modes == 1, block.lengths)
    if flags.phase == 1 and not flags.answers_only:
        trained[:] = True
    ends_with_suffix = block.tokens.tolist()[-len(encoder.affixes[1]) :] == encoder.affixes[1]
    length, suffix = flags.max_seq_len or len(trained), len(encoder.affixes[1]) if ends_with_suffix else 0
    ids, trained = base.truncate(block.tokens, length, suffix).tolist(), base.truncate(trained, length, suffix)
    size = formatting.count(len(ids), "token") + (f" of {len(block.tokens):,}" if len(ids) < len(block.tokens) else "")
    notice(f"{title}: {size}; the {int(trained.sum()):,} between {OPEN} and {CLOSE} are trained on")

    def text_of(stop: int) -> str:
        return " ".join(map(str, ids[:stop])) if flags.ids else encoder.decode(ids[:stop])

    # A run is decoded with all that precedes it, since some decoders drop the space at the start of a text.
    text, pieces, start, stop = text_of(len(ids)), [], 0, 0
    for in_loss, run in itertools.groupby(trained.tolist()):
        stop += len(list(run))
        end = max(common_prefix_length(text_of(stop), text), start)
        pieces.append(f"{OPEN}{text[start:end]}{CLOSE}" if in_loss else text[start:end])
        start = end
    marked = "".join(pieces)
    sys.stdout.buffer.write(f"{formatting.printable(marked) if sys.stdout.isatty() else marked}\n".encode())
    sys.stdout.buffer.flush()


def summary(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the layout of a dataset's train files and, given a tokenizer, their lengths."""
    files, options = inputs.find_files(flags.prefix), _options(flags)
    tokenizer = flags.tokenizer and spec.find(flags.tokenizer)
    found = reading.inspect(files, options, not tokenizer or bool(tokenizer.chat_template))
    result: dict[str, Any] = {
        "inputs": [source.name for source in files.train],
        "layout": found.description or None,
        "unread": found.unread,
        "useless": found.useless,
    }
    if not tokenizer:
        return result | {"rows": sum(1 for _ in _rows(files.train, (), (), flags.skip_malformed))}
    request, chats = reading.request(files, tokenizer, options, flags.skip_malformed, quiet=True)
    corpora = builder.open_or_build(request)
    if not len(corpora[0]):
        raise builder.no_tokens_error(request, corpora[0].dropped)
    part = selection.Part(corpora, [], 0 if chats else base.manifest_value(corpora[0], "suffix_length"), False)
    lengths = selection.select([part], selection.Rules(flags.phase, 0, (1 << 31) - 1, False))["length"]

    def at(limit: int) -> dict[str, int]:
        rules = selection.Rules(flags.phase, 0, limit, flags.answers_only)
        _, left_out, answers_cut = selection.select([part], rules)["counts"].tolist()
        return {"length": limit, "cut": int((lengths > limit).sum()), "answers_cut": answers_cut, "left_out": left_out}

    usual = [limit for limit in _USUAL_LENGTHS if limit < 2 * lengths.max() or limit == _USUAL_LENGTHS[0]]
    quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="higher").tolist()
    return result | {
        "tokenizer": tokenizer.name,
        "rows": len(lengths),
        "dropped": corpora[0].dropped,
        "tokens": sum(len(corpus.tokens) for corpus in corpora),
        "answer_tokens": sum(int(corpus.lengths[selection.modes(corpus) == 1].sum()) for corpus in corpora),
        **dict(zip(("shortest", "median", "95th_percentile", "longest"), quantiles, strict=True)),
        "limits": [at(limit) for limit in ([flags.max_seq_len] if flags.max_seq_len else usual)],
    }


def as_text(facts: dict[str, Any]) -> str:
    """Format the result of `summary`."""
    lines = {
        "layout": facts["layout"] or "not recognized; name the prompt and answer columns with --columns",
        "rows": f"{facts['rows']:,}",
        "left out": ", ".join(f"{reason}: {count:,}" for reason, count in facts.get("dropped", {}).items()),
        "not read": ", ".join(facts["unread"]),
        "no use": formatting.listing(facts["useless"], 10) if facts["useless"] else "",
        "lengths": "name the model with --tokenizer to see them",
    }
    if "tokens" in facts:
        lines["lengths"] = (
            f"{facts['shortest']:,} to {facts['longest']:,} tokens; "
            f"the median is {facts['median']:,}, and 95% have at most {facts['95th_percentile']:,}"
        )
        lines["tokens"] = f"{facts['tokens']:,}, of which {facts['answer_tokens']:,} are answers"
        lines["tokenizer"] = facts["tokenizer"]
    for limit in facts.get("limits", ()):
        text = f"cuts {formatting.count(limit['cut'], 'row')} ({limit['cut'] / facts['rows']:.1%})"
        text += f", of which {limit['left_out']:,} would be left out" if limit["left_out"] else ""
        lines[f"at {limit['length']:,}"] = text
    title = formatting.listing(facts["inputs"])
    return "\n".join([title, *(f"  {name:<10} {text}" for name, text in lines.items() if text)])
