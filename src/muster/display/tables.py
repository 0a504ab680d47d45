"""Columns of text that fit a width."""

from collections.abc import Sequence

from muster import formatting


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), width: int | None = None) -> list[str]:
    """The columns in `right` are aligned so. Past the width, a last one of text is cut, and numbers close up."""
    cells = [[" ".join(formatting.printable(cell).split("\n")) for cell in row] for row in rows]
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    gap = " " if width and sum(sizes) + 2 * (len(sizes) - 1) > width and len(sizes) - 1 in right else "  "
    lines = [
        gap.join(cell.rjust(sizes[i]) if i in right else cell.ljust(sizes[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    ]
    return [formatting.shorten(line, width) for line in lines] if width else lines
