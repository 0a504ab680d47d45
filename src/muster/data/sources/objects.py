"""JSON values as rows. Each names its own columns, so any may lack one or spell it in another case."""

import contextlib
import itertools
import json
from abc import abstractmethod
from collections.abc import Generator, Iterator
from functools import cached_property, lru_cache
from typing import Any

from muster import formatting
from muster.data.sources.reader import Reader, Row, fold, quoted, whole

# A column that none of the first rows has is missing from the file, and not merely from a row.
FIRST_ROWS = 100

Values = Generator[tuple[int, Any], None, None]


class Objects(Reader):
    # Whether the latest value came from the standard library's parser, which lets half a character pass.
    unchecked = False

    @abstractmethod
    def values(self) -> Values: ...

    def columns(self) -> list[str]:
        with contextlib.closing(self.values()) as values:
            for mark, value in values:
                if isinstance(value, dict):
                    return list(value)
                self._not_an_object(mark, value)
        return []

    def rows(self) -> Iterator[Row]:
        names, keys_of = self.names, lru_cache(256)(self._keys)
        for mark, value in self.values():
            if type(value) is not dict:
                self._not_an_object(mark, value)
                continue
            try:
                row = {name: value[name] for name in names}
            except KeyError:
                keys, lacking = keys_of(tuple(value))
                if lacking is not None:
                    self._lacks(mark, lacking, value)
                    continue
                row = {name: value.get(key) for name, key in keys}
            if self._is_whole_text(row):
                yield mark, row
            else:
                self.malformed(mark, "half of a surrogate pair", "an escape from \\ud800 to \\udfff stands alone")

    def _is_whole_text(self, row: dict[str, Any]) -> bool:
        try:
            if self.unchecked:
                for value in row.values():
                    (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()
        except (UnicodeEncodeError, RecursionError):
            return False
        return True

    def _keys(self, columns: tuple[str, ...]) -> tuple[list[tuple[str, str | None]], str | None]:
        """The key for each name, and the first required name that has none."""
        positions = {name: self.position(name, columns) for name in self.names}
        keys = [(name, None if position is None else columns[position]) for name, position in positions.items()]
        return keys, next((name for name in self.required if positions[name] is None), None)

    def _not_an_object(self, mark: int, value: Any) -> None:
        shown = "a list" if isinstance(value, list) else formatting.shorten(json.dumps(value), 80)
        self.malformed(mark, "not a JSON object", f'found {shown}, where a row looks like {{"text": "..."}}')

    def _lacks(self, mark: int, name: str, value: dict[str, Any]) -> None:
        if fold(name) in map(fold, self._first_columns):
            self.malformed(mark, "missing column", f"the row has no {name!r}; its columns: {quoted(list(value))}")
            return
        hint = ""
        for key, inner in value.items():
            if isinstance(inner, list) and inner and isinstance(inner[0], dict) and name in inner[0]:
                hint = f"the rows seem to lie inside {key!r}: save that list by itself, as an array or as JSON Lines"
        raise self.no_column(name, self._first_columns or list(value), hint)

    @cached_property
    def _first_columns(self) -> list[str]:
        with contextlib.closing(type(self)(whole(self.source), skip=lambda _: None).values()) as values:
            first = (value for _, value in itertools.islice(values, FIRST_ROWS) if isinstance(value, dict))
            return list(dict.fromkeys(itertools.chain.from_iterable(first)))
