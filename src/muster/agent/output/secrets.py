"""Hide the values of a task's `secrets` in everything that leaves the agent."""

import os
from typing import Any

_MIN_LENGTH = 4  # hiding anything shorter would garble the log, and protect nothing
_MASK = "***"


class Secrets:
    """Replaces each of the given values with `***`."""

    def __init__(self, values: list[str]) -> None:
        # Each line of a value is hidden too, because a terminal or a log prefix can come between the lines of a key.
        parts = {part for value in values for part in (value, *value.splitlines()) if len(part) >= _MIN_LENGTH}
        self._texts = sorted(parts, key=len, reverse=True)
        self._bytes = [os.fsencode(text) for text in self._texts]

    def hide(self, value: Any) -> Any:
        """Return a string, or lists and dictionaries of strings, with the secrets hidden."""
        if isinstance(value, str):
            for text in self._texts:
                value = value.replace(text, _MASK)
        elif isinstance(value, list):
            return [self.hide(item) for item in value]
        elif isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        return value

    def hide_in_stream(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the bytes that are safe to forward, and a tail to hold back since it may be the start of a secret."""
        held = 0
        for secret in self._bytes:
            data = data.replace(secret, _MASK.encode())
        for secret in self._bytes:
            held = next((size for size in range(len(secret) - 1, held, -1) if data.endswith(secret[:size])), held)
        return data[: len(data) - held], data[len(data) - held :]
