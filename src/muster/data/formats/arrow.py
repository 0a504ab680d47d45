"""Parquet and Arrow. Marks count rows from the start of the piece."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from muster.data.errors import DataError, need
from muster.data.formats import streams
from muster.data.formats.base import Piece, Reader, Row, Source, whole

# How much becomes Python objects at a time.
_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 2048
# A row group cannot be cut, so a piece may be this many times its target and still count as bounded.
_SLACK = 4


class Table(Reader):
    allows_compression = False

    @classmethod
    def pieces(cls, source: Source, target: int) -> list[Piece]:
        reader = cls(whole(source))
        with reader.opened() as file:
            parts = list(reader.parts(file))
        return _gather(source, parts, target) or [Piece(source, 0, 0, True, source.size)]

    @abstractmethod
    def open(self, stack: contextlib.ExitStack) -> Any: ...

    @abstractmethod
    def schema(self, file: Any) -> Any: ...

    @abstractmethod
    def parts(self, file: Any) -> Iterable[tuple[int, int, int]]:
        """The start, stop and decoded size of each stretch that can be read alone."""

    @abstractmethod
    def batches(self, file: Any, columns: list[str]) -> Iterator[tuple[Any, float]]:
        """The piece's record batches, each with the share of the piece that is then done."""

    @abstractmethod
    def rows_before(self, file: Any) -> int: ...

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        arrow = need("pyarrow")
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

    def where(self, mark: int) -> str:
        with self.opened() as file:
            return f"{self.source.name}, row {self.rows_before(file) + mark}"

    def rows(self) -> Iterator[Row]:
        with self.opened() as file:
            present = self.schema(file).names
            columns = {name: present[at] for name, at in self.positions(present).items() if at is not None}
            absent, mark = dict.fromkeys(self.names), 0
            for batch, share in self.batches(file, list(dict.fromkeys(columns.values()))):
                step = _rows_at_a_time(batch.num_rows, batch.get_total_buffer_size())
                for start in range(0, batch.num_rows, step):
                    part = batch.slice(start, step)
                    cells = [self._values(part, column) for column in columns.values()]
                    for values in zip(*cells, strict=True) if cells else [()] * part.num_rows:
                        mark += 1
                        yield mark, absent | dict(zip(columns, values, strict=True))
                self.done = int(self.piece.size * share)

    def _values(self, batch: Any, column: str) -> list[Any]:
        array = batch.column(column)
        # Damaged offsets would otherwise be followed out of the buffer.
        array.validate(full=True)
        try:
            return list(array.to_pylist())
        except (ValueError, OverflowError) as error:
            raise DataError(
                f"cannot read the column {column!r} of {self.source.name}", evidence=str(error), hint="save it as text"
            ) from None


def _rows_at_a_time(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(size, 1)))


def _gather(source: Source, parts: list[tuple[int, int, int]], target: int) -> list[Piece]:
    runs: list[tuple[int, int, int]] = []
    for start, stop, size in parts:
        if runs and runs[-1][2] + size <= target:
            runs[-1] = runs[-1][0], stop, runs[-1][2] + size
        else:
            runs.append((start, stop, size))
    ends = list(itertools.accumulate(max(size, 1) for _, _, size in runs))
    cuts = [0, *(source.size * end // ends[-1] for end in ends)]
    return [
        Piece(source, start, stop, size <= _SLACK * target, cuts[index + 1] - cuts[index])
        for index, (start, stop, size) in enumerate(runs)
    ]


class Parquet(Table):
    """A piece is a range of row groups."""

    def open(self, stack: contextlib.ExitStack) -> Any:
        # Without these settings, a whole row group is read into memory at once.
        file = need("pyarrow.parquet").ParquetFile(self.source.path, buffer_size=streams.BLOCK, pre_buffer=False)
        return stack.enter_context(file)

    def schema(self, file: Any) -> Any:
        return file.schema_arrow

    def parts(self, file: Any) -> Iterable[tuple[int, int, int]]:
        return [(i, i + 1, file.metadata.row_group(i).total_byte_size) for i in range(file.num_row_groups)]

    def batches(self, file: Any, columns: list[str]) -> Iterator[tuple[Any, float]]:
        indices = range(self.piece.start, min(self.piece.stop, file.num_row_groups))
        groups = {index: file.metadata.row_group(index) for index in indices}
        total, done = sum(group.num_rows for group in groups.values()), 0
        for index, group in groups.items():
            step = _rows_at_a_time(group.num_rows, group.total_byte_size)
            for batch in file.iter_batches(step, row_groups=[index], columns=columns, use_threads=False):
                done += batch.num_rows
                yield batch, done / max(total, 1)

    def rows_before(self, file: Any) -> int:
        return sum(file.metadata.row_group(index).num_rows for index in range(self.piece.start))


class Arrow(Table):
    """A piece is a range of batches in the file format, and of bytes in the stream format that `datasets` writes."""

    def open(self, stack: contextlib.ExitStack) -> Any:
        arrow = need("pyarrow")
        mapped = stack.enter_context(arrow.memory_map(self.source.path))
        indexed = mapped.read(6) == b"ARROW1"
        mapped.seek(0)
        return (arrow.ipc.open_file(mapped), None) if indexed else (arrow.ipc.open_stream(mapped), mapped)

    def schema(self, file: Any) -> Any:
        return file[0].schema

    def parts(self, file: Any) -> Iterable[tuple[int, int, int]]:
        reader, stream = file
        if stream is None:
            count = reader.num_record_batches
            return [(index, index + 1, self.source.size // count) for index in range(count)]
        # A stream's batches rest on the dictionaries before them.
        if any("dictionary<" in str(field.type) for field in reader.schema):
            return [(0, self.source.size, self.source.size)]
        cuts = [0, *(stream.tell() for _ in reader)]
        return [(start, stop, stop - start) for start, stop in itertools.pairwise(cuts)]

    def batches(self, file: Any, columns: list[str]) -> Iterator[tuple[Any, float]]:
        start, stop = self.piece.start, self.piece.stop
        for batch, reached in self._between(file, start, stop):
            yield batch, min(1.0, (reached - start) / (stop - start))

    def rows_before(self, file: Any) -> int:
        return sum(batch.num_rows for batch, _ in self._between(file, 0, self.piece.start))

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
