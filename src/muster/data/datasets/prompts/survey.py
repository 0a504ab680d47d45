"""Find out which layouts a dataset's files have, and which of their columns are filled."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from muster.data.build.request import MalformedRow
from muster.data.cache import checksums, entries
from muster.data.datasets.prompts import layouts
from muster.data.datasets.prompts.converters import Options, Prompts
from muster.data.datasets.prompts.layouts import Layout
from muster.data.errors import DataError
from muster.data.formats import base, registry
from muster.data.formats.json import JsonReader
from muster.data.tokenizers import spec

_VERSION = 3
_MAX_COLUMNS = 1000  # JSON rows may each have keys of their own


class Survey(NamedTuple):
    """What one file holds."""

    kinds: list[tuple[Layout, bool]]  # each layout that a row has, and whether that row holds messages
    filled: list[str]  # the columns that have a value in some row
    usable: bool  # whether some row has all that the phase needs


def survey(sources: Sequence[base.Source], options: Options) -> list[Survey]:
    """Return the survey of each file. One process reads the files, and the result is cached."""
    digests = checksums.cached_sha256s([source.path for source in sources])
    formats = [source.format for source in sources]
    key = entries.cache_key(["survey", _VERSION, digests, formats, options.columns, options.phase])

    def save(directory: Path) -> None:
        (directory / "survey.json").write_text(json.dumps([_survey_file(source, options) for source in sources]))

    entry = entries.build_once(entries.entry_path("orders", key), save, f"the layout of {sources[0].name}")
    return [
        Survey([(Layout(*layout), chat) for layout, chat in kinds], filled, usable)
        for kinds, filled, usable in json.loads((entry / "survey.json").read_bytes())
    ]


def _survey_file(source: base.Source, options: Options) -> Survey:
    candidates = layouts.candidates(options.columns, options.phase)
    names = {base.normalize_name(name): name for layout in candidates for name in layout.columns()}
    rename = functools.lru_cache(256)(lambda keys: [names.get(base.normalize_name(key), key) for key in keys])
    kinds: dict[tuple[Layout, bool], None] = {}
    filled: dict[str, None] = {}
    usable, cells, is_json = False, source.format in ("csv", "tsv"), "json" in source.format
    with contextlib.suppress(DataError):  # the build reports it, with its place
        for given in _whole_rows(source, candidates):
            if len(filled) < _MAX_COLUMNS and not given.keys() <= filled.keys():
                filled |= {name: None for name, value in given.items() if value not in (None, "", [], {})}
            row = dict(zip(rename(tuple(given)), given.values(), strict=True)) | given
            row = {name: value or None for name, value in row.items()} if cells else row
            if layout := layouts.recognize(row, (each for each in candidates if each.has_chat(row))):
                kinds[layout, layout.is_conversational(row)] = None
                usable = usable or _is_usable(dict.fromkeys(layout.columns()) | row, layout, options)
            if usable and not is_json and len(filled) == len(given) and _has_one_layout(frozenset(row), candidates):
                break  # the rest of such a table can show nothing new
    # Where most rows have a prompt, one without is incomplete. Its prompt is not implied.
    if any(layout.prompt and layout.rejected for layout, _ in kinds):
        kinds.pop((layouts.IMPLIED, False), None)
    return Survey(list(kinds), list(filled), usable)


@functools.cache
def _has_one_layout(columns: frozenset[str], candidates: tuple[Layout, ...]) -> bool:
    return sum(columns.issuperset(layout.needed) for layout in candidates) == 1


def _is_usable(row: dict[str, Any], layout: Layout, options: Options) -> bool:
    with contextlib.suppress(MalformedRow, RecursionError):
        return Prompts(spec.null(0), Options(options.phase), [layout]).example(row)[0] is not None
    return False


def _whole_rows(source: base.Source, candidates: Sequence[Layout]) -> Iterator[dict[str, Any]]:
    """Yield each well-formed row of a file, with all its columns."""
    reader = registry.open_reader(base.whole_file(source), skip=lambda _: None)
    if isinstance(reader, JsonReader):
        yield from (value for _, value in reader.values() if isinstance(value, dict))
        return
    required, columns = _header(source, candidates)
    for chunk in registry.chunks(source, source.size):
        yield from (row for _, row in registry.open_reader(chunk, required, columns, lambda _: None, restore_json=True))


def _header(source: base.Source, candidates: Sequence[Layout]) -> tuple[tuple[str, ...], list[str]]:
    """Return the needed columns of the first layout that a table has, and all its columns.

    A CSV file's header may be below a title, where it is found by the columns that are asked for.
    """
    for layout in candidates:
        with contextlib.suppress(DataError):
            columns = registry.open_reader(base.whole_file(source), layout.needed).columns()
            if set(map(base.normalize_name, layout.needed)) <= set(map(base.normalize_name, columns)):
                return layout.needed, [name for name in columns if columns.count(name) == 1]
    return (), registry.columns(source)
