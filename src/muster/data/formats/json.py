"""JSON values as rows. Each names its own columns, so any may lack one or spell it in another case."""

import contextlib
import itertools
import json
import re
from abc import abstractmethod
from collections.abc import Generator, Iterator
from functools import cached_property, lru_cache
from typing import IO, Any

from muster import formatting
from muster.data.errors import DataError, need
from muster.data.formats import streams
from muster.data.formats.base import MAX_ROW_BYTES, Reader, Row, fold, quoted, whole
from muster.data.formats.text import Lines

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


class JsonLines(Lines, Objects):
    def values(self) -> Values:
        msgspec = need("msgspec")
        decode, refusals = msgspec.json.Decoder().decode, (msgspec.DecodeError, ValueError, RecursionError)
        for first, lines in self.blocks():
            for mark, line in enumerate(lines, first):
                try:
                    value = decode(line)
                except refusals:
                    yield from self._second_try(mark, line)
                else:
                    yield mark, value

    def _second_try(self, mark: int, line: bytes) -> Values:
        """msgspec is strict, and Python itself writes NaN, Infinity and numbers of any size."""
        text = self.decode(mark, line).strip()
        if not text:
            return
        try:
            value = json.loads(text)
        except json.JSONDecodeError as error:
            self.malformed(mark, "malformed JSON", explain(error))
        except ValueError:
            self.malformed(mark, "malformed JSON", "a number has too many digits")
        except RecursionError:
            self.malformed(mark, "JSON nested too deeply")
        else:
            self.unchecked = True
            yield mark, value
            self.unchecked = False


def explain(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 40) : error.pos + 40]
    return f"{error.msg.removesuffix(' at')}, near: {' '.join(near.split())}"


_BETWEEN = re.compile(r"[\s,\ufeff]*")
# A literal or an escape that the window cuts short is reported at its start, at most this far from the edge.
_EDGE = 16
_decode = json.JSONDecoder().raw_decode


class _Window:
    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The first character of whatever comes next, or "" at the end."""
        while True:
            gap = _BETWEEN.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._widen():
                return self._text[self._at : self._at + 1]

    def step(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos >= len(self._text) - _EDGE or error.msg.startswith("Unterminated string")
                if not (cut and self._widen()):
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    raise self.broken(f"line {line}: {explain(error)}") from None
            except RecursionError:
                raise self.broken("it is nested too deeply") from None
            except ValueError:
                raise self.broken("a number has too many digits") from None
            else:
                if isinstance(value, dict) or end < len(self._text) - _EDGE or not self._widen():
                    self._move(end)
                    return value

    def broken(self, evidence: str) -> DataError:
        return DataError(
            f"{self._name}:{self.line}: malformed JSON",
            evidence=formatting.printable(evidence),
            hint="mend the file; --skip-malformed (skip_malformed=True) can find the next row only in JSON Lines",
        )

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        """Doubling keeps the work on one long value linear."""
        held = len(self._text) - self._at
        if held > MAX_ROW_BYTES:
            raise streams.too_long(f"{self._name}:{self.line}")
        more = self._stream.read(min(max(streams.BLOCK, held), MAX_ROW_BYTES + 1 - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


class JsonArray(Objects):
    unchecked = True

    def values(self) -> Values:
        with streams.text(self.source) as (stream, tell):
            window, inside = _Window(stream, self.source.name), False
            while ahead := window.peek():
                if ahead == ("]" if inside else "["):
                    window.step()
                    inside = not inside
                    continue
                line = window.line
                value = window.value()
                self.done = tell()
                yield line, value
            if inside:
                raise window.broken("the file ends before the array's closing ], so it may be cut short")
