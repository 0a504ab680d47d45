"""Parse CSV lines into records, and detect a file's delimiter, header row and quoting.

Each candidate delimiter is tried on the first lines. Its header is the first row that most later rows fit. The
delimiter whose header looks like column names and explains the most lines wins. `csv.Sniffer` cannot do this job: it
assumes that the header is the first line, and is misled by titles above it and by prose in the cells.
"""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from muster.data.formats import streams
from muster.data.formats.base import max_row_bytes, normalize_name

_LONG_CELL = 1 << 16
_PLACEHOLDER = "\ud800"  # half of a surrogate pair, which text that was decoded from UTF-8 cannot have
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


class Dialect(NamedTuple):
    """How the cells of a file are separated and quoted."""

    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter


class Record(NamedTuple):
    """One parsed row, which may span several lines."""

    line: int
    last_line: int
    cells: list[str]
    fault: str = ""  # the parser's error, if the row could not be parsed

    @property
    def blank(self) -> bool:
        """Whether the row has only empty cells."""
        return not self.fault and not any(cell and not cell.isspace() for cell in self.cells)


class _Lines:
    """Gives a stream's lines to the parser, and keeps those of the current record in case they must be parsed again.

    The parser takes four bytes for each character of a cell. So the inside of a very long quoted cell is read in blocks
    that bypass it: the parser gets `_PLACEHOLDER` for each, and `finish` puts the text back.
    """

    def __init__(self, stream: IO[str], name: str, first: int, ahead: Iterable[str]) -> None:
        self._stream, self._name, self._limit = stream, name, max_row_bytes()
        self._again: deque[str] = deque(ahead)  # blocks that come before the rest of the stream
        self._split: Iterator[str] = iter(())  # the lines that come before those blocks
        self._taken: list[str] = []
        self._bypassed: list[str] = []
        self._size = 0
        self._first, self._last = first, first - 1

    def take(self) -> str:
        """Return the next line, or "" at the end of the file."""
        # The parser asks for a record's second line only inside quotes.
        is_in_long_cell = self._size > _LONG_CELL
        text, bypass = next(self._split, ""), False
        if not text and (is_in_long_cell or self._again):
            text = self._again.popleft() if self._again else self._stream.read(_LONG_CELL) + self._read_line()
            bypass = is_in_long_cell and bool(text) and '"' not in text.replace('""', "")
            if not bypass:
                self._split = iter(_LINE.findall(text))
                text = next(self._split, "")
        if text := text or self._read_line():
            self._taken.append(text)
            self._last += text.count("\n", 0, -1) + 1 if bypass else 1
            self._size += streams.utf8_size(text)
        if self._size > self._limit:
            raise streams.too_long(f"{self._name}:{self._first}")
        if bypass:
            self._bypassed.append(text)
        return _PLACEHOLDER if bypass else text

    def finish(self, cells: list[str]) -> Record:
        """Return the record that the lines taken so far make up, and begin the next."""
        if self._bypassed:
            blocks = (block.replace('""', '"') for block in self._bypassed)
            cells = [_restored(cell, blocks) for cell in cells]
        record = Record(self._first, self._last, cells)
        self._begin(self._last + 1)
        return record

    def fail(self, fault: str) -> Record:
        """Return the record that could not be parsed, and begin the next on its second line."""
        record = Record(self._first, self._last, [], fault)
        self._again.extendleft(filter(None, reversed([*self._taken[1:], "".join(self._split)])))
        self._begin(self._first + 1)
        return record

    def _begin(self, line: int) -> None:
        self._first, self._last, self._size = line, line - 1, 0
        self._taken, self._bypassed = [], []

    def _read_line(self) -> str:
        return self._stream.readline(self._limit + 1)


def _restored(cell: str, blocks: Iterator[str]) -> str:
    first, *later = cell.split(_PLACEHOLDER)
    return "".join([first, *(text for after in later for text in (next(blocks), after))])


def records(
    stream: IO[str], dialect: Dialect, name: str, first: int = 1, ahead: Iterable[str] = ()
) -> Iterator[Record]:
    """Parse the lines `ahead` and then a stream into records, numbering the lines from `first`.

    After a bad quote, parsing starts again on the next line, so the error costs one record and not all that follow.
    """
    # The limit is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), max_row_bytes()))
    lines = _Lines(stream, name, first, ahead)
    while True:
        try:
            yield from map(lines.finish, _parser(iter(lines.take, ""), dialect))
            return
        except csv.Error as error:
            yield lines.fail(str(error))


def _parse(lines: list[str], dialect: Dialect, name: str, first: int = 1) -> Iterator[Record]:
    return records(io.StringIO(), dialect, name, first, lines)


def _parser(lines: Iterator[str], dialect: Dialect) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )


def width(cells: list[str]) -> int:
    """Count a row's cells, without the empty ones that spreadsheets add at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def fits(cells: list[str], header: list[str]) -> bool:
    """Return whether a row has as many cells as the header, ignoring empty cells at the end of either."""
    return len(cells) == len(header) or width(cells) <= width(header) <= len(cells)


DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 30
SAMPLE_SIZE = 1 << 20
_SAMPLE_ROWS = 100

_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\s*', re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w .()/%#?-]{0,63}|Unnamed: \d+|#|")
_IDENTIFIER = re.compile(r"[a-z_][a-z0-9_]*|")
_TITLE = re.compile(r"^# |:$|: |\d[-/.]\d+[-/.]\d|\s(19|20)\d\d\b")
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


class Layout(NamedTuple):
    """A file's dialect and header row."""

    dialect: Dialect
    header: Record


def sample(lines: Iterable[str]) -> list[str]:
    """Return the first `SAMPLE_SIZE` characters of a file, as whole lines."""
    taken, size = [], 0
    for line in lines:
        taken.append(line)
        size += len(line)
        if size > SAMPLE_SIZE:
            break
    return taken


def guess(lines: list[str], usual: str, wanted: Sequence[str], name: str) -> Layout | None:
    """Detect the layout of a file from its first lines, or return None if it has no rows.

    `usual` is the delimiter that the file's extension suggests, and `wanted` are the columns that the caller needs.
    """
    declared = _SEP_LINE.fullmatch(lines[0]) if lines else None
    tables = {}
    for delimiter in declared[1] if declared else dict.fromkeys(usual + DELIMITERS):
        dialect, skipped = Dialect(delimiter), 1 if declared else 0
        found = _parse(lines[skipped:], dialect, name, 1 + skipped)
        if rows := list(itertools.islice((row for row in found if not row.blank), _SAMPLE_ROWS)):
            tables[dialect] = rows
    if next(iter(tables), None) != Dialect(declared[1] if declared else usual):
        return None
    layouts = [Layout(dialect, _header(rows)) for dialect, rows in tables.items()]
    layout = max(layouts, key=lambda layout: _score(layout.header, tables[layout.dialect]))
    if not _has(layout.header, wanted):
        layout = _by_names(tables, layout, wanted) or layout
    return _with_padding(layout, lines, name)


def _header(rows: list[Record]) -> Record:
    """Choose the header among a file's first rows, skipping title rows."""
    wide = [row for row in rows[: MAX_TITLE_ROWS + 1] if width(row.cells) > 1]
    heads = [row for row in wide if _heads_a_table(row, rows)]
    if not heads:
        return next((row for row in wide[:1] if _all(_IDENTIFIER, row) or _is_title(rows[0])), rows[0])
    # A first row of plain identifiers is the header even if the rows under it are malformed.
    if _all(_IDENTIFIER, rows[0]) and not _all(_IDENTIFIER, heads[0]):
        return rows[0]
    below_titles = next(itertools.dropwhile(_is_title, heads), heads[0])
    return below_titles if _all(_NAME, below_titles) else heads[0]


def _heads_a_table(header: Record, rows: list[Record]) -> bool:
    below = [row for row in rows if row.line > header.line and not row.fault]
    return 2 * sum(_lies_under(row, header) for row in below) >= max(len(below), 1)


def _lies_under(row: Record, header: Record) -> bool:
    """Return whether a row belongs under a header. Stricter than `fits`, since spreadsheets pad title rows."""
    return fits(row.cells, header.cells) and (width(row.cells) <= width(header.cells) or _all(_IDENTIFIER, header))


def _score(header: Record, rows: list[Record]) -> tuple[bool, float, int]:
    """Score a candidate header for comparison between delimiters. Higher is better."""
    explained = [row for row in rows if row.line >= header.line and fits(row.cells, header.cells)]
    share = sum(row.last_line - row.line + 1 for row in explained) / max(row.last_line for row in rows)
    if width(header.cells) < 2:
        # One column explains any file, so it must not win over a table with a title, or over the usual delimiter.
        return header.line == rows[0].line and _all(_IDENTIFIER, header), 0, 0
    return _all(_NAME, header), round(share, 1), width(header.cells)


def _all(pattern: re.Pattern[str], row: Record) -> bool:
    return not row.fault and all(pattern.fullmatch(cell.strip().strip('"')) for cell in row.cells)


def _is_title(row: Record) -> bool:
    # A spreadsheet's merged cells, which label groups of columns, are saved as a row with many empty cells.
    labels = sum(bool(cell.strip()) for cell in row.cells)
    if width(row.cells) > 2 and 2 * labels <= width(row.cells) + 1 and not _all(_IDENTIFIER, row):
        return True
    return any(_TITLE.search(cell[:200].strip()) and not cell.startswith("Unnamed: ") for cell in row.cells)


def _has(row: Record, wanted: Sequence[str]) -> bool:
    return set(map(normalize_name, wanted)) <= {normalize_name(cell).strip('"') for cell in row.cells}


def _by_names(tables: dict[Dialect, list[Record]], guessed: Layout, wanted: Sequence[str]) -> Layout | None:
    """Look for a header that has the wanted columns, where the guessed header lacks them.

    Below the guessed header, a cell that reads "text" is more likely data, unless a blank line sets its row apart.
    """
    for dialect, rows in tables.items():
        end = 0
        for row in rows[: MAX_TITLE_ROWS + 1]:
            apart = row.line > end + 1 and _all(_NAME, row) and not _all(_IDENTIFIER, guessed.header)
            alone = width(guessed.header.cells) < 2 and not _all(_IDENTIFIER, guessed.header)
            if _has(row, wanted) and (row.line <= guessed.header.line or apart or alone):
                return Layout(dialect, row)
            end = row.last_line
    return None


def _with_padding(layout: Layout, lines: list[str], name: str) -> Layout:
    """Switch to a dialect that skips the space after each delimiter, if the header is written that way."""
    later = layout.header.cells[1 : width(layout.header.cells)]
    if not later or layout.header.cells[0].startswith(" ") or not all(cell.startswith(" ") for cell in later):
        return layout
    dialect, line = layout.dialect._replace(padded=True), layout.header.line
    return Layout(dialect, next(_parse(lines[line - 1 :], dialect, name, line)))


def uses_quotes(lines: Iterable[str], layout: Layout, name: str) -> bool:
    """Return whether quotes in a TSV file enclose cells, or are ordinary characters.

    Spreadsheets quote TSV cells, while most programs do not. The interpretation with fewer malformed rows wins.
    """
    lines = sample(itertools.dropwhile(lambda line: '"' not in line, lines))
    quoted = list(_parse(lines, layout.dialect, name))
    plain = list(_parse(lines, layout.dialect._replace(quoted=False), name))
    faults = _faults(quoted, layout.header), _faults(plain, layout.header)
    if faults[0] != faults[1] or width(layout.header.cells) < 2:
        return faults[0] <= faults[1]
    # Two stray quotes may enclose lines by chance, but then no quote between them is doubled.
    if any('"' in cell and "\n" in cell for row in quoted for cell in row.cells):
        return True
    return all(_QUOTED_CELL.fullmatch(cell) for row in plain for cell in row.cells if '"' in cell)


def _faults(rows: list[Record], header: Record) -> tuple[int, int]:
    """Count the rows that do not fit the header, and those whose number of cells differs from it at all."""
    filled = [row.cells for row in rows if not row.blank]
    return sum(not fits(row, header.cells) for row in filled), sum(len(row) != len(header.cells) for row in filled)
