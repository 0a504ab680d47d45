"""Lines of CSV as records, in such a way that a bad quote costs one record and not those after it."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from muster.data.sources import streams
from muster.data.sources.model import MAX_ROW_BYTES


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter


class Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    fault: str = ""

    @property
    def blank(self) -> bool:
        return not self.fault and not any(cell and not cell.isspace() for cell in self.cells)


def records(lines: Iterable[str], dialect: Dialect, name: str, first: int = 1) -> Iterator[Record]:
    # The limit belongs to the process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    fresh = iter(lines)
    again: deque[str] = deque()
    taken: list[str] = []
    size = 0

    def take() -> str:
        nonlocal size
        line = again.popleft() if again else next(fresh, "")
        size += len(line)
        if size > MAX_ROW_BYTES:
            raise streams.too_long(f"{name}:{first}")
        if line:
            taken.append(line)
        return line

    while True:
        try:
            for cells in _parser(iter(take, ""), dialect):
                yield Record(first, first + len(taken) - 1, cells)
                first, size = first + len(taken), 0
                taken.clear()
            return
        except csv.Error as error:
            yield Record(first, first + len(taken) - 1, [], str(error))
        again.extendleft(reversed(taken[1:]))
        first, size = first + 1, 0
        taken.clear()


def _parser(lines: Iterator[str], dialect: Dialect) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )


def width(cells: list[str]) -> int:
    """The number of cells, less the empty ones at the end that spreadsheets add."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def fits(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) or width(cells) <= width(header) <= len(cells)
