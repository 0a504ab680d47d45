"""Find special tokens in text, such as those that end a turn of a chat."""

import re
import types

from muster.data.errors import require
from muster.data.tokenizers.spec import SPECIAL, Spec

# Text of this shape is a template's marker even where the tokenizer does not call it special, as in DeepSeek's.
_USUAL_SHAPE = r"<[|\uff5c][^|\uff5c<>\s]{1,40}[|\uff5c]>"
_LONGEST = 128


class SpecialTokens:
    """The special tokens of one tokenizer."""

    def __init__(self, spec: Spec) -> None:
        named = [*map(spec.config.get, SPECIAL), *spec.config.get("added", ()), *_listed_in_definition(spec)]
        others = {token for token in named if token and token.strip() and not re.fullmatch(_USUAL_SHAPE, token)}
        self._pattern = re.compile("|".join([_USUAL_SHAPE, *map(re.escape, sorted(others, key=len, reverse=True))]))

    def leading(self, text: str) -> str:
        """Return the special token that a text starts with, or ""."""
        found = self._pattern.match(text)
        return found[0] if found else ""

    def trailing(self, text: str) -> str:
        """Return the special token that a text ends with, or ""."""
        found = self._pattern.findall(text[-_LONGEST:])
        return str(found[-1]) if found and text.endswith(found[-1]) else ""

    def end_of_turn(self, text: str, start: int, stop: int) -> int | None:
        """Return where an answer stops once it includes the token that ends its turn, or None if it has no such token.

        That token is the last one of `text[start:stop]`, or else the one that `stop` cuts or that follows at once.
        """
        nearby = list(self._pattern.finditer(text, max(start, stop - _LONGEST), stop + _LONGEST))
        inside = [found for found in nearby if found.end() <= stop]
        following = nearby[len(inside)] if len(nearby) > len(inside) else None
        if inside:
            rest = text[inside[-1].end() : min(stop, following.start()) if following else stop]
            if not any(map(str.isalnum, rest)):
                return stop
        return following.end() if following and not text[stop : following.start()].strip() else None


def _listed_in_definition(spec: Spec) -> list[str]:
    if spec.kind != "json":
        return []
    msgspec = require("msgspec")
    try:
        # The vocabulary is skipped, never parsed.
        fields = msgspec.json.decode(spec.definition(), type=types.GenericAlias(dict, (str, msgspec.Raw)))
        return [each["content"] for each in msgspec.json.decode(fields["added_tokens"]) if each["special"]]
    except (OSError, ValueError, KeyError, TypeError, msgspec.DecodeError):
        return []  # loading the tokenizer reports a damaged file
