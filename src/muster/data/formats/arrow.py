"""Parquet and Arrow, read through pyarrow."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from muster.data.errors import DataError, require
from muster.data.formats import nested, streams
from muster.data.formats.base import Chunk, Reader, Row, Source, max_row_bytes, whole_file

# Limits on how much of a table is converted to Python objects at a time.
_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 2048
# A row group cannot be cut, so a chunk may be this many times its target and still count as bounded.
_SLACK = 4


class TableReader(Reader):
    """The base of both columnar formats. Rows are numbered from the start of the chunk."""

    allows_compression = False

    @classmethod
    def chunks(cls, source: Source, target: int) -> list[Chunk]:
        """Cut a file into chunks of whole row groups or record batches."""
        reader = cls(whole_file(source))
        with reader.opened() as file:
            ranges = list(reader.ranges(file))
        return _group_into_chunks(source, ranges, target) or [Chunk(source, 0, 0, True, source.size)]

    @abstractmethod
    def open(self, stack: contextlib.ExitStack) -> Any:
        """Open the file, and register its cleanup with `stack`."""

    @abstractmethod
    def schema(self, file: Any) -> Any:
        """Return the Arrow schema of an opened file."""

    @abstractmethod
    def ranges(self, file: Any) -> Iterable[tuple[int, int, int]]:
        """List the start, stop and decoded size of each range that can be read independently."""

    @abstractmethod
    def batches(self, file: Any, columns: list[str]) -> Iterator[tuple[Any, float]]:
        """Yield the chunk's record batches, each with the fraction of the chunk that is then read."""

    @abstractmethod
    def rows_before(self, file: Any) -> int:
        """Count the rows before this chunk."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Open the file for the block, turning pyarrow's errors into `DataError`."""
        arrow = require("pyarrow")
        try:
            with contextlib.ExitStack() as stack:
                yield self.open(stack)
        except (FileNotFoundError, PermissionError) as error:
            raise streams.unreadable(self.source.name, error) from None
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise streams.damaged(self.source, str(error).partition("\n")[0][:300]) from None

    def columns(self) -> list[str]:
        with self.opened() as file:
            return list(self.schema(file).names)

    def where(self, number: int) -> str:
        with self.opened() as file:
            return f"{self.source.name}, row {self.rows_before(file) + number}"

    def rows(self) -> Iterator[Row]:
        """Yield the requested columns of each row, converting a bounded number of rows at a time."""
        with self.opened() as file:
            present = self.schema(file).names
            columns = {name: present[at] for name, at in self.positions(present).items() if at is not None}
            absent, number = dict.fromkeys(self.names), 0
            for batch, fraction in self.batches(file, list(dict.fromkeys(columns.values()))):
                step = _rows_at_a_time(batch.num_rows, batch.get_total_buffer_size())
                for start in range(0, batch.num_rows, step):
                    part = batch.slice(start, step)
                    self._check_sizes(part, list(columns.values()), number + 1)
                    cells = [self._values(part, column) for column in columns.values()]
                    for values in zip(*cells, strict=True) if cells else itertools.repeat((), part.num_rows):
                        number += 1
                        yield number, absent | dict(zip(columns, values, strict=True))
                self.bytes_read = int(self.chunk.size * fraction)

    def _check_sizes(self, batch: Any, columns: list[str], first: int) -> None:
        """Refuse a row that is too long, before Python gets a copy of it. `first` is the number of the first row."""
        limit = max_row_bytes()
        if batch.get_total_buffer_size() <= limit or batch.nbytes <= limit:
            return
        for index in range(batch.num_rows):
            if sum(_cell_size(batch.column(column).slice(index, 1)) for column in columns) > limit:
                raise streams.too_long(self.where(first + index))

    def _values(self, batch: Any, column: str) -> list[Any]:
        array = batch.column(column)
        # Without validation, pyarrow would follow damaged offsets past the end of the buffer.
        array.validate(full=True)
        try:
            values = array.to_pylist()
            return list(map(nested.restorer(array.type), values) if self.restore_json else values)
        except (ValueError, OverflowError) as error:
            raise DataError(
                f"cannot read the column {column!r} of {self.source.name}", evidence=str(error), hint="save it as text"
            ) from None


def _cell_size(cell: Any) -> int:
    """Return the size of an array of one value, without the buffers that it shares with other values."""
    cell.validate()
    if str(cell.type).startswith("dictionary"):
        index = cell.indices[0].as_py()
        return 0 if index is None else _cell_size(cell.dictionary.slice(max(index, 0), 1))
    if str(cell.type) == "string_view":
        cell.validate(full=True)
        return int(cell.cast("large_string").nbytes)
    return int(cell.nbytes)


def _rows_at_a_time(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(size, 1)))


def _group_into_chunks(source: Source, ranges: list[tuple[int, int, int]], target: int) -> list[Chunk]:
    """Group adjacent ranges into chunks of up to `target` decoded bytes."""
    runs: list[tuple[int, int, int]] = []
    for start, stop, size in ranges:
        if runs:
            run_start, _, run_size = runs[-1]
            if run_size + size <= target:
                runs[-1] = run_start, stop, run_size + size
                continue
        runs.append((start, stop, size))
    ends = list(itertools.accumulate(max(size, 1) for _, _, size in runs))
    cuts = [0, *(source.size * end // ends[-1] for end in ends)]
    return [
        Chunk(source, start, stop, size <= _SLACK * target, cuts[index + 1] - cuts[index], size)
        for index, (start, stop, size) in enumerate(runs)
    ]


class ParquetReader(TableReader):
    """A Parquet file. A chunk is a range of row groups."""

    def open(self, stack: contextlib.ExitStack) -> Any:
        """Open the file for reading in small buffers."""
        # Without these settings, a whole row group is read into memory at once.
        file = require("pyarrow.parquet").ParquetFile(self.source.path, buffer_size=streams.BLOCK, pre_buffer=False)
        return stack.enter_context(file)

    def schema(self, file: Any) -> Any:
        return file.schema_arrow

    def ranges(self, file: Any) -> Iterable[tuple[int, int, int]]:
        return [(i, i + 1, file.metadata.row_group(i).total_byte_size) for i in range(file.num_row_groups)]

    def batches(self, file: Any, columns: list[str]) -> Iterator[tuple[Any, float]]:
        """Yield the record batches of the chunk's row groups."""
        indices = range(self.chunk.start, min(self.chunk.stop, file.num_row_groups))
        groups = {index: file.metadata.row_group(index) for index in indices}
        total, done = sum(group.num_rows for group in groups.values()), 0
        for index, group in groups.items():
            self._check_average_size(group, columns, done + 1)
            step = _rows_at_a_time(group.num_rows, group.total_byte_size)
            for batch in file.iter_batches(step, row_groups=[index], columns=columns, use_threads=False):
                done += batch.num_rows
                yield batch, done / max(total, 1)

    def _check_average_size(self, group: Any, columns: list[str], first: int) -> None:
        """Refuse a row group without decompressing it, if even its average row is too long."""
        allowed = max_row_bytes() * max(group.num_rows, 1)
        if group.total_byte_size > allowed:
            stored = map(group.column, range(group.num_columns))
            wanted = [each for each in stored if each.path_in_schema.partition(".")[0] in columns]
            if sum(each.total_uncompressed_size for each in wanted) > allowed:
                others = f" or one of the next {group.num_rows - 1:,}" if group.num_rows > 1 else ""
                raise streams.too_long(self.where(first) + others)

    def rows_before(self, file: Any) -> int:
        return sum(file.metadata.row_group(index).num_rows for index in range(self.chunk.start))


class ArrowReader(TableReader):
    """An Arrow file. A chunk is a range of batches, or of bytes in the stream format that `datasets` writes."""

    def open(self, stack: contextlib.ExitStack) -> Any:
        """Return a reader of the file, and for the stream format also the mapped file, to seek in."""
        arrow = require("pyarrow")
        mapped = stack.enter_context(arrow.memory_map(self.source.path))
        indexed = mapped.read(6) == b"ARROW1"
        mapped.seek(0)
        return (arrow.ipc.open_file(mapped), None) if indexed else (arrow.ipc.open_stream(mapped), mapped)

    def schema(self, file: Any) -> Any:
        reader, _ = file
        return reader.schema

    def ranges(self, file: Any) -> Iterable[tuple[int, int, int]]:
        """List each record batch as a range, unless the stream cannot be cut."""
        reader, stream = file
        if stream is None:
            count = reader.num_record_batches
            return [(index, index + 1, self.source.size // count) for index in range(count)]
        # In a stream, batches depend on the dictionaries that come before them.
        if any("dictionary<" in str(field.type) for field in reader.schema):
            return [(0, self.source.size, self.source.size)]
        cuts = [0, *(stream.tell() for _ in reader)]
        return [(start, stop, stop - start) for start, stop in itertools.pairwise(cuts)]

    def batches(self, file: Any, columns: list[str]) -> Iterator[tuple[Any, float]]:
        """Yield the record batches between the chunk's start and stop."""
        start, stop = self.chunk.start, self.chunk.stop
        for batch, reached in self._between(file, start, stop):
            yield batch, min(1.0, (reached - start) / (stop - start))

    def rows_before(self, file: Any) -> int:
        return sum(batch.num_rows for batch, _ in self._between(file, 0, self.chunk.start))

    def _between(self, file: Any, start: int, stop: int) -> Iterator[tuple[Any, int]]:
        reader, stream = file
        if stream is None:
            yield from ((reader.get_batch(i), i + 1) for i in range(start, min(stop, reader.num_record_batches)))
            return
        if start:
            stream.seek(start)
        batches = iter(reader)
        while stream.tell() < stop and (batch := next(batches, None)) is not None:
            yield batch, stream.tell()
