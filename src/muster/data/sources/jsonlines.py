"""JSON Lines."""

import json

from muster.data.errors import need
from muster.data.sources.lines import Lines
from muster.data.sources.objects import Objects, Values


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
