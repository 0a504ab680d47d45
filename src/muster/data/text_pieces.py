"""`TextPieces`, a very long text that is never made into one `str`."""

import bisect
import itertools
from collections.abc import Sequence


class TextPieces:
    """A text that has a length and can be sliced. `str()` gives all of it.

    One emoji makes Python store every character of a `str` in four bytes. In pieces, it affects only its own piece.
    """

    def __init__(self, pieces: Sequence[str]) -> None:
        self._pieces = pieces
        self._starts = [0, *itertools.accumulate(map(len, pieces))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> str:
        start, stop, _ = span.indices(len(self))
        numbers = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        return "".join(self._pieces[n][max(start - self._starts[n], 0) : stop - self._starts[n]] for n in numbers)

    def __str__(self) -> str:
        return "".join(self._pieces)


Text = str | TextPieces
