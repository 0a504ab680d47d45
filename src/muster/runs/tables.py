"""Columns of text that fit a width."""

from collections.abc import Sequence

from muster import words


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), width: int | None = None) -> list[str]:
    """The columns in `right` are aligned so. Past the width, the last one is cut."""
    cells = [[" ".join(words.printable(cell).split("\n")) for cell in row] for row in rows]
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(cell.rjust(sizes[i]) if i in right else cell.ljust(sizes[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    ]
    return [words.shorten(line, width) for line in lines] if width else lines
