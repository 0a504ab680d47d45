"""Decide how a dataset's rows are read, and tell the user what was found and what is left unread."""

from collections.abc import Sequence
from typing import NamedTuple

from muster import formatting
from muster.data import distributed
from muster.data.build.request import BuildRequest
from muster.data.datasets.prompts import layouts, survey
from muster.data.datasets.prompts.converters import Options, Prompts
from muster.data.datasets.prompts.inputs import Files
from muster.data.datasets.prompts.known_datasets import KNOWN_DATASETS, PREFERENCES
from muster.data.datasets.prompts.layouts import Layout
from muster.data.errors import DataError
from muster.data.formats import base, registry
from muster.data.tokenizers import as_in_transformers
from muster.data.tokenizers.spec import Spec

_COLUMN_HINT = "choose the prompt and answer columns, as in --columns question answer (columns= in Python)"
_PAIRS_COLUMN_HINT = "choose the columns of the pairs, as in --columns prompt chosen rejected (columns= in Python)"
# Shards are small: a short row takes many times its size while it is encoded, and workers share a host with the ranks.
MAX_SHARD_SIZE = 1 << 19


class Found(NamedTuple):
    """What a dataset's files hold."""

    layouts: list[Layout]  # empty if no row has any
    description: str
    templated: bool  # whether any row goes through the chat template
    only_chats: bool  # whether all do
    unread: list[str]  # filled columns
    useless: list[str]  # the names of files in which no row can be used


def as_names(columns: Sequence[str] | None) -> tuple[str, ...]:
    """Return the `columns` argument as a tuple."""
    return (columns,) if isinstance(columns, str) else tuple(columns or ())


def inspect(files: Files, options: Options, has_template: bool) -> Found:
    """Return what a dataset's files hold."""
    if files.named:
        return Found([], f"DeepSpeed-Chat's {files.named}", False, False, [], [])
    sources = files.train + files.valid
    surveys = survey.survey(sources, options)
    order = layouts.candidates(options.columns, options.phase)
    kinds = sorted({kind for each in surveys for kind in each.kinds}, key=lambda kind: (order.index(kind[0]), kind[1]))
    templated = {kind: kind[1] or options.is_templated(kind[0], has_template) for kind in kinds}
    read = {base.normalize_name(name) for kind in kinds for name in kind[0].columns(templated=templated[kind])}
    filled = dict.fromkeys(name for each in surveys for name in each.filled)
    return Found(
        list(dict.fromkeys(layout for layout, _ in kinds)),
        " and ".join(dict.fromkeys(_describe(*kind, templated[kind], list(filled)) for kind in kinds)),
        any(templated.values()),
        bool(kinds) and all(templated.values()),
        [name for name in filled if base.normalize_name(name) not in read],
        [source.name for source, each in zip(sources, surveys, strict=True) if each.filled and not each.usable],
    )


def check_recognized(files: Files, options: Options) -> None:
    """Raise a `DataError` if a dataset's rows fill some columns, but not those of any layout."""
    found = inspect(files, options, has_template=True)
    if found.unread and not found.layouts and not options.columns:
        raise DataError(
            f"the layout of {files.train[0].name} is not recognized",
            evidence=f"its filled columns: {base.format_columns(found.unread)}",
            hint=_column_hint(options),
        )


def _column_hint(options: Options) -> str:
    return _PAIRS_COLUMN_HINT if options.phase == 2 else _COLUMN_HINT


def _describe(layout: Layout, conversational: bool, templated: bool, filled: list[str]) -> str:
    read = set(map(base.normalize_name, layout.columns(templated=templated)))
    columns = [name for name in filled if base.normalize_name(name) in read]
    name = f"conversational {layout.name}" if conversational and layout.joining != "chat" else layout.name
    return f"{name} ({', '.join(columns)}), {'through the chat template' if templated else 'as plain text'}"


def _converter(files: Files, tokenizer: Spec, options: Options, found: Found) -> tuple[Prompts, Spec]:
    """Return the converter of a dataset's rows, and the tokenizer to use with it."""
    if files.named:
        tokenizer = as_in_transformers.for_prompts(tokenizer)
        return Prompts(tokenizer, options, [], KNOWN_DATASETS[files.named].columns, named=files.named), tokenizer
    _check(files.train[0], tokenizer, options, found)
    resolve = as_in_transformers.for_chats if found.templated else as_in_transformers.for_prompts
    tokenizer = resolve(tokenizer)
    # With no layout found, the build counts what the rows lack of the usual one.
    chosen = found.layouts or layouts.candidates(options.columns, options.phase)[:1]
    formats = {source.format for source in files.train + files.valid}
    shared = [name for name in chosen[0].needed if all(name in layout.needed for layout in chosen)]
    required = [] if formats & {"json", "jsonl"} else shared  # a JSON row may leave out a field that is null
    return Prompts(tokenizer, options, chosen, required, cells=bool(formats & {"csv", "tsv"})), tokenizer


def _check(first: base.Source, tokenizer: Spec, options: Options, found: Found) -> None:
    needed = PREFERENCES[: {1: 2, 2: 3, 3: 1}[options.phase]]
    name, columns = first.name, options.columns
    lacking = f"phase {options.phase} needs a column for each of: {', '.join(needed)}"
    if 1 < len(columns) < len(needed):
        raise DataError(lacking, evidence=f"columns={list(columns)!r}")
    if len(columns) == 1 < len(needed) and not found.layouts:
        raise DataError(
            f"{name} has no chats in a column {columns[0]!r}, and otherwise {lacking}",
            evidence=f"its columns: {base.format_columns(registry.columns(first))}",
            hint="leave --columns out (columns= in Python) to have the layout recognized",
        )
    if options.phase == 2 and found.layouts and not any(layout.rejected for layout in found.layouts):
        raise DataError(
            f"{name} has no preference pairs, but phase 2 needs the columns {', '.join(PREFERENCES)}",
            evidence=f"its layout is {found.description}",
            hint="use phase 1 or 3 for rows with one answer",
        )
    has_template = tokenizer.chat_template or tokenizer.tool_template
    if found.templated and not has_template and options.as_chat:
        raise DataError(
            f"the rows of {name} are to go through the chat template, but the tokenizer {tokenizer.name} has none",
            hint="use the model's instruction-tuned tokenizer; or, for plain prompts and answers, give --no-as_chat "
            "(as_chat=False in Python)",
        )
    if found.templated and not has_template:
        raise DataError(
            f"{name} has chat messages, but the tokenizer {tokenizer.name} has no chat template",
            hint="use the model's instruction-tuned tokenizer, or copy a chat_template.jinja into this one's directory",
        )


def _report(files: Files, found: Found) -> None:
    """Print a dataset's layout, its filled columns that are not read, and its files that give nothing."""
    name = formatting.listing([source.name for source in files.train], 2)
    if not found.layouts:
        return
    distributed.notice_on_rank_zero(f"{name}: the layout is {found.description}")
    if found.unread:
        distributed.notice_on_rank_zero(
            f"{name}: filled columns that are not read: {base.format_columns(found.unread)}"
        )
    if found.useless:
        distributed.notice_on_rank_zero(f"warning: no row of {formatting.listing(found.useless, 10)} can be used")


def request(
    files: Files, tokenizer: Spec, options: Options, skip_malformed: bool, *, quiet: bool = False
) -> tuple[BuildRequest, bool]:
    """Return the request that tokenizes a dataset's train files, and whether all their rows are chats."""
    found = inspect(files, options, bool(tokenizer.chat_template))
    prompts, tokenizer = _converter(files, tokenizer, options, found)
    if not quiet:
        _report(files, found)
    if found.templated and options.phase != 3 and not prompts.renderer.ends_its_turns():
        distributed.notice_on_rank_zero(
            f"warning: the chat template of {tokenizer.name} writes no special token after a chat's last answer, "
            "so the model does not learn to stop there"
        )
    # An eval file may be empty, and many datasets have no rejected answers.
    build = BuildRequest(
        files.train,
        tokenizer,
        prompts,
        skip_malformed,
        _column_hint(options),
        allow_empty=True,
        max_shard_size=MAX_SHARD_SIZE,
        restore_json=not files.named,
    )
    return build, found.only_chats
