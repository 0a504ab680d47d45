"""Makes a named tuple behave as a message.

Messages are named tuples because importing `dataclasses` would slow every launch. As plain tuples, though,
`StopAtCall(8)` would equal `ForwardSignal(8)`, and a message with no fields would be false.
"""

from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def message(kind: T) -> T:
    """Make the class's instances always true, and equal only to instances of the same class."""
    patched: Any = kind
    patched.__eq__, patched.__ne__, patched.__bool__ = _equal, _not_equal, _true
    return kind


def _equal(self: tuple[object, ...], other: object) -> bool:
    return type(self) is type(other) and tuple.__eq__(self, other)


def _not_equal(self: tuple[object, ...], other: object) -> bool:
    return not _equal(self, other)


def _true(self: object) -> bool:
    return True
