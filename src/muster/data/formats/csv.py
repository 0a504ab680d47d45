"""CSV and TSV. Every cell is text."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import IO

from muster.data.errors import DataError
from muster.data.formats import csv_parsing, streams
from muster.data.formats.base import MAX_ROW_BYTES, Reader, Row
from muster.data.formats.csv_parsing import Layout, Record, fits, records, width


class Delimited(Reader):
    def columns(self) -> list[str]:
        found = self._layout()
        return [cell.strip() for cell in found.header.cells if cell.strip()] if found else []

    def rows(self) -> Iterator[Row]:
        found = self._layout()
        if found is None:
            return
        header = found.header.cells
        positions = self.positions(header).items()
        dialect = found.dialect._replace(quoted=found.dialect.delimiter != "\t" or self._uses_quotes(found))
        with streams.text(self.source) as (stream, tell):
            for record in records(_body(stream, found), dialect, self.source.name, found.header.last_line + 1):
                if record.blank:
                    continue
                if record.fault or not fits(record.cells, header):
                    self._refuse(record, found)
                    continue
                self.done = tell()
                yield record.line, {name: None if at is None else record.cells[at] for name, at in positions}

    def _layout(self) -> Layout | None:
        with streams.text(self.source) as (stream, _):
            lines = csv_parsing.sample(_lines(stream))
        found = csv_parsing.guess(lines, "\t" if self.source.format == "tsv" else ",", self.required, self.source.name)
        if found and found.header.fault:
            raise DataError(
                f"{self.where(found.header.line)}: cannot read the header",
                evidence=found.header.fault,
                hint="close its quotes, and check that the file is CSV",
            )
        return found

    def _uses_quotes(self, found: Layout) -> bool:
        with streams.text(self.source) as (stream, _):
            return csv_parsing.uses_quotes(_body(stream, found), found, self.source.name)

    def _refuse(self, record: Record, found: Layout) -> None:
        if record.fault:
            evidence = f"the row can be followed as far as line {record.last_line}: {record.fault}"
            self.malformed(record.line, "unclosed or stray quote", evidence, 'close it, and write "" for one in a cell')
            return
        evidence = f"the row has {len(record.cells)}, and the header on line {found.header.line} has "
        evidence += str(width(found.header.cells))
        mend = f"put quotes around cells that hold {found.dialect.delimiter!r} or a line break"
        self.malformed(record.line, "wrong number of fields", evidence, mend)


def _lines(stream: IO[str]) -> Iterator[str]:
    return iter(partial(stream.readline, MAX_ROW_BYTES + 1), "")


def _body(stream: IO[str], found: Layout) -> Iterator[str]:
    return itertools.islice(_lines(stream), found.header.last_line, None)
