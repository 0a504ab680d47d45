"""Keeps the values of a task's `secrets` out of everything that leaves the agent."""

import os
from typing import Any

_SHORTEST = 4  # hiding anything shorter would garble the log, and protect nothing
_MASK = "***"


class Secrets:
    def __init__(self, values: list[str]) -> None:
        # Line by line too, since a terminal or a prefix can come between the lines of a key.
        parts = {part for value in values for part in (value, *value.splitlines()) if len(part) >= _SHORTEST}
        self._texts = sorted(parts, key=len, reverse=True)
        self._bytes = [os.fsencode(text) for text in self._texts]

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            for text in self._texts:
                value = value.replace(text, _MASK)
        elif isinstance(value, list):
            return [self.hide(item) for item in value]
        elif isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        return value

    def hide_in_stream(self, data: bytes) -> tuple[bytes, bytes]:
        """What is safe to pass on, and an ending that the next bytes could turn into a secret."""
        unsure = 0
        for secret in self._bytes:
            data = data.replace(secret, _MASK.encode())
        for secret in self._bytes:
            unsure = next((size for size in range(len(secret) - 1, unsure, -1) if data.endswith(secret[:size])), unsure)
        return data[: len(data) - unsure], data[len(data) - unsure :]
