"""JSON Lines and JSON arrays."""

import contextlib
import itertools
import json
import re
import types
from abc import abstractmethod
from collections.abc import Generator, Iterator
from functools import cached_property, lru_cache
from typing import IO, Any

from muster import formatting
from muster.data.errors import DataError, require
from muster.data.formats import streams
from muster.data.formats.base import Reader, Row, format_columns, max_row_bytes, normalize_name, whole_file
from muster.data.formats.text import LineReader
from muster.data.text_pieces import TextPieces

# If none of this many first rows has a column, the file lacks it, which is an error even when skipping malformed rows.
FIRST_ROWS = 100

_LONG_LINE = 16 << 20
_PIECE = 1 << 20
_LONGEST_CHARACTER = 12  # bytes of JSON, for a surrogate pair

Values = Generator[tuple[int, Any], None, None]


class JsonReader(Reader):
    """The base of both JSON formats. Each row names its own columns, so any may lack one or spell it differently."""

    # Whether the latest value came from the standard library's parser, which accepts unpaired surrogates.
    may_hold_surrogates = False

    @abstractmethod
    def values(self) -> Values:
        """Yield each JSON value with its line number."""

    def columns(self) -> list[str]:
        """Return the keys of the first object."""
        with contextlib.closing(self.values()) as values:
            for number, value in values:
                if isinstance(value, dict):
                    return list(value)
                self._not_an_object(number, value)
        return []

    def rows(self) -> Iterator[Row]:
        """Yield the requested columns of each object."""
        names, keys_of = self.names, lru_cache(256)(self._keys)
        for number, value in self.values():
            if type(value) is not dict:
                self._not_an_object(number, value)
                continue
            try:
                row = {name: value[name] for name in names}
            except KeyError:
                keys, missing = keys_of(tuple(value))
                if missing is not None:
                    self._report_missing(number, missing, value)
                    continue
                row = {name: value.get(key) for name, key in keys}
            if self._is_valid_unicode(row):
                yield number, row
            else:
                self.malformed(number, "half of a surrogate pair", "an escape from \\ud800 to \\udfff stands alone")

    def _is_valid_unicode(self, row: dict[str, Any]) -> bool:
        try:
            if self.may_hold_surrogates:
                for value in row.values():
                    (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()
        except (UnicodeEncodeError, RecursionError):
            return False
        return True

    def _keys(self, columns: tuple[str, ...]) -> tuple[list[tuple[str, str | None]], str | None]:
        """Return the actual key of each requested column, and the first required column that is missing."""
        positions = {name: self.position(name, columns) for name in self.names}
        keys = [(name, None if position is None else columns[position]) for name, position in positions.items()]
        return keys, next((name for name in self.required if positions[name] is None), None)

    def _not_an_object(self, number: int, value: Any) -> None:
        shown = "a list" if isinstance(value, list) else formatting.shorten(json.dumps(value), 80)
        self.malformed(number, "not a JSON object", f'found {shown}, where a row looks like {{"text": "..."}}')

    def _report_missing(self, number: int, name: str, value: dict[str, Any]) -> None:
        """Report a row that lacks a required column: as malformed if other rows have it, or else as an error."""
        if normalize_name(name) in map(normalize_name, self._first_columns):
            self.malformed(
                number, "missing column", f"the row has no {name!r}; its columns: {format_columns(list(value))}"
            )
            return
        hint = ""
        for key, inner in value.items():
            if isinstance(inner, list) and inner and isinstance(inner[0], dict) and name in inner[0]:
                hint = f"the rows seem to be inside {key!r}: save that list by itself, as an array or as JSON Lines"
        raise self.no_column(name, self._first_columns or list(value), hint)

    @cached_property
    def _first_columns(self) -> list[str]:
        with contextlib.closing(type(self)(whole_file(self.source), skip=lambda _: None).values()) as values:
            first = (value for _, value in itertools.islice(values, FIRST_ROWS) if isinstance(value, dict))
            return list(dict.fromkeys(itertools.chain.from_iterable(first)))


class JsonLinesReader(LineReader, JsonReader):
    """JSON Lines: one object on each line."""

    def values(self) -> Values:
        """Parse each line with msgspec, which is several times faster than `json`."""
        msgspec = require("msgspec")
        decode, parse_errors = msgspec.json.Decoder().decode, (msgspec.DecodeError, ValueError, RecursionError)
        for first, lines in self.blocks():
            for number, line in enumerate(lines, first):
                try:
                    value = _in_pieces(line) if len(line) > _LONG_LINE and self.allow_pieces else decode(line)
                except parse_errors:
                    yield from self._parse_leniently(number, line)
                else:
                    yield number, value

    def _parse_leniently(self, number: int, line: bytes) -> Values:
        """Parse a line that msgspec rejected with `json`, since Python writes NaN, Infinity and huge integers."""
        text = self.decode(number, line).strip()
        if not text:
            return
        try:
            value = json.loads(text)
        except json.JSONDecodeError as error:
            self.malformed(number, "malformed JSON", explain(error))
        except ValueError:
            self.malformed(number, "malformed JSON", "a number has too many digits")
        except RecursionError:
            self.malformed(number, "JSON nested too deeply")
        else:
            self.may_hold_surrogates = True
            yield number, value
            self.may_hold_surrogates = False


def _in_pieces(line: bytes) -> dict[str, Any]:
    """Parse an object, and return its long strings as `TextPieces`."""
    msgspec = require("msgspec")
    row = {}
    for name, raw in msgspec.json.decode(line, type=types.GenericAlias(dict, (str, msgspec.Raw))).items():
        content = memoryview(raw)
        is_long_string = len(content) > _PIECE and bytes(content[:1]) == b'"'
        row[name] = TextPieces(list(_string_pieces(content[1:-1]))) if is_long_string else msgspec.json.decode(raw)
    return row


def _string_pieces(content: memoryview) -> Iterator[str]:
    """Decode the inside of a JSON string. A cut within a character or an escape fails to decode, and is moved."""
    msgspec = require("msgspec")
    while content:
        for stop in range(_PIECE, _PIECE + _LONGEST_CHARACTER):
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                piece = msgspec.json.decode(b'"%b"' % bytes(content[:stop]))
                break
        else:
            raise ValueError("not a valid JSON string")
        yield piece
        content = content[stop:]


def explain(error: json.JSONDecodeError) -> str:
    """Describe a syntax error, quoting the text around it."""
    near = error.doc[max(0, error.pos - 40) : error.pos + 40]
    return f"{error.msg.removesuffix(' at')}, near: {' '.join(near.split())}"


_BETWEEN = re.compile(r"[\s,\ufeff]*")
# A literal or escape that the buffer's end cuts off is reported at its start, at most this far from that end.
_EDGE = 16
_decode = json.JSONDecoder().raw_decode


class _Window:
    """A sliding buffer over JSON text, for parsing one value at a time: the file may be one line of any length."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name, self._limit = stream, name, max_row_bytes()
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end of the file."""
        while True:
            gap = _BETWEEN.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def step(self) -> None:
        """Move past one character."""
        self._at += 1

    def value(self) -> Any:
        """Parse the next value, reading more of the file until the value is complete."""
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos >= len(self._text) - _EDGE or error.msg.startswith("Unterminated string")
                if not (cut and self._read_more()):
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    raise self.syntax_error(f"line {line}: {explain(error)}") from None
            except RecursionError:
                raise self.syntax_error("it is nested too deeply") from None
            except ValueError:
                raise self.syntax_error("a number has too many digits") from None
            else:
                if isinstance(value, dict) or end < len(self._text) - _EDGE or not self._read_more():
                    if 4 * (end - self._at) > self._limit:  # a character has up to four bytes
                        self._checked_size(end)
                    self._move(end)
                    if end > streams.BLOCK and 2 * end > len(self._text):  # free the text of a long value
                        self._text, self._at = self._text[end:], 0
                    return value

    def syntax_error(self, evidence: str) -> DataError:
        """Return the error for a syntax error at the current line."""
        return DataError(
            f"{self._name}:{self.line}: malformed JSON",
            evidence=formatting.printable(evidence),
            hint="fix the file; --skip-malformed (skip_malformed=True) can skip bad syntax only in JSON Lines",
        )

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _checked_size(self, stop: int) -> int:
        """Return the size of the current value's text up to `stop`, or raise an error if that is past the limit."""
        if (size := streams.utf8_size(self._text, self._at, stop)) > self._limit:
            raise streams.too_long(f"{self._name}:{self.line}")
        return size

    def _read_more(self) -> bool:
        """Read more text, and return whether there was any. Doubling the buffer keeps parsing a long value linear."""
        held = self._checked_size(len(self._text))
        more = self._stream.read(min(max(streams.BLOCK, held), self._limit + 1 - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


class JsonArrayReader(JsonReader):
    """A JSON array of objects, or a series of objects that each span several lines."""

    may_hold_surrogates = True

    def values(self) -> Values:
        """Parse the values one at a time, so that memory does not grow with the file."""
        with streams.open_text(self.source) as (stream, tell):
            window, inside = _Window(stream, self.source.name), False
            while ahead := window.peek():
                if ahead == ("]" if inside else "["):
                    window.step()
                    inside = not inside
                    continue
                line = window.line
                value = window.value()
                self.bytes_read = tell()
                yield line, value
            if inside:
                raise window.syntax_error("the file ends before the array's closing ], so it may be truncated")
