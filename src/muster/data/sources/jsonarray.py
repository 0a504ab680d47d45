"""A JSON array, or objects that span lines, read a value at a time: the file may be one line of any length."""

import json
import re
from typing import IO, Any

from muster import formatting
from muster.data.errors import DataError
from muster.data.sources import streams
from muster.data.sources.jsonlines import explain
from muster.data.sources.model import MAX_ROW_BYTES
from muster.data.sources.objects import Objects, Values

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
