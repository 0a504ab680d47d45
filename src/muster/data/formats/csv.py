"""CSV and TSV. Every cell is read as text."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import IO

from muster.data.errors import DataError
from muster.data.formats import csv_parsing, streams
from muster.data.formats.base import MissingColumn, Reader, Row, max_row_bytes
from muster.data.formats.csv_parsing import Layout, Record, fits, records, width


class CsvReader(Reader):
    """A CSV or TSV file, whose delimiter and header row are detected from its first lines."""

    def columns(self) -> list[str]:
        layout = self._layout()
        return [cell.strip() for cell in layout.header.cells if cell.strip()] if layout else []

    def rows(self) -> Iterator[Row]:
        """Yield each record below the header, reporting those that do not match it as malformed."""
        layout = self._layout()
        if layout is None:
            return
        header = layout.header.cells
        try:
            positions = self.positions(header).items()
        except MissingColumn as error:
            found = f"line {layout.header.line} was taken as the header, and {layout.dialect.delimiter!r} as delimiter"
            raise MissingColumn(error.message, evidence=f"{error.evidence}\n{found}", hint=error.hint) from None
        dialect = layout.dialect._replace(quoted=layout.dialect.delimiter != "\t" or self._uses_quotes(layout))
        with streams.open_text(self.source) as (stream, tell):
            for record in records(_body(stream, layout), dialect, self.source.name, layout.header.last_line + 1):
                if record.blank:
                    continue
                if record.fault or not fits(record.cells, header):
                    self._report_malformed(record, layout)
                    continue
                self.bytes_read = tell()
                yield record.line, {name: None if at is None else record.cells[at] for name, at in positions}

    def _layout(self) -> Layout | None:
        with streams.open_text(self.source) as (stream, _):
            lines = csv_parsing.sample(_lines(stream))
        layout = csv_parsing.guess(lines, "\t" if self.source.format == "tsv" else ",", self.required, self.source.name)
        if layout and layout.header.fault:
            raise DataError(
                f"{self.where(layout.header.line)}: cannot read the header",
                evidence=layout.header.fault,
                hint="close its quotes, and check that the file is CSV",
            )
        return layout

    def _uses_quotes(self, layout: Layout) -> bool:
        with streams.open_text(self.source) as (stream, _):
            return csv_parsing.uses_quotes(_lines(_body(stream, layout)), layout, self.source.name)

    def _report_malformed(self, record: Record, layout: Layout) -> None:
        if record.fault:
            evidence = f"parsing this row failed at line {record.last_line}: {record.fault}"
            self.malformed(
                record.line,
                "unclosed or stray quote",
                evidence,
                'close the quote, and write "" for a quote inside a cell',
            )
            return
        evidence = f"the row has {len(record.cells)}, but the header on line {layout.header.line} has "
        evidence += str(width(layout.header.cells))
        fix = f"put quotes around cells that hold {layout.dialect.delimiter!r} or a line break"
        self.malformed(record.line, "wrong number of fields", evidence, fix)


def _lines(stream: IO[str]) -> Iterator[str]:
    return iter(partial(stream.readline, max_row_bytes() + 1), "")


def _body(stream: IO[str], layout: Layout) -> IO[str]:
    """Move a stream past the header, and return it."""
    for _ in itertools.islice(_lines(stream), layout.header.last_line):
        pass
    return stream
