"""The table of file formats, and how a file's format is detected from its name and first bytes."""

import codecs
import os
import posixpath
import re
import stat
from collections.abc import Callable, Sequence
from typing import NamedTuple

from muster.data.errors import DataError
from muster.data.formats import arrow, csv, json, streams, text
from muster.data.formats.base import Chunk, Reader, Source, whole_file


class Format(NamedTuple):
    """How files of one format are read and recognized."""

    reader: type[Reader]
    extensions: tuple[str, ...]  # messages name the first


# The keys are the values of `--format`. They are also part of each corpus's cache key, so never rename one.
FORMATS = {
    "jsonl": Format(json.JsonLinesReader, (".jsonl", ".ndjson", ".jsonlines")),
    "json": Format(json.JsonArrayReader, (".json",)),
    "csv": Format(csv.CsvReader, (".csv",)),
    "tsv": Format(csv.CsvReader, (".tsv", ".tab")),
    "parquet": Format(arrow.ParquetReader, (".parquet", ".pq")),
    "arrow": Format(arrow.ArrowReader, (".arrow", ".feather")),
    "text": Format(text.TextReader, (".txt", ".text")),
    "document": Format(text.DocumentReader, ()),
}

_BY_EXTENSION = {extension: name for name, format in FORMATS.items() for extension in format.extensions}
_USUAL_EXTENSIONS = [format.extensions[0] for format in FORMATS.values() if format.extensions]
KNOWN_EXTENSIONS = f"the known extensions are {', '.join(_USUAL_EXTENSIONS)}, with or without .gz or .zst"

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_HEAD = 4096
# The last entry is a skippable zstd frame, which pzstd writes at the start of a file.
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
# Matches JSON that is not JSON Lines: an array of objects, or an object that continues past its first line.
_NOT_LINES = re.compile(rb'\[\s*([{\]]|$)|\{[ \t]*[\r\n]|\{"[^"\n]*":\s*\[[ \t]*[\r\n]')


def chunks(source: Source, target: int) -> list[Chunk]:
    """Cut a file into one or more chunks, of about `target` bytes where the format allows.

    The sizes of the chunks add up to the size of the file.
    """
    return FORMATS[source.format].reader.chunks(source, max(target, 1))


def columns(source: Source) -> list[str]:
    """Return the column names in a file's header, schema or first row. An empty file has none."""
    return open_reader(whole_file(source)).columns()


def open_reader(
    chunk: Chunk,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    skip: Callable[[str], None] | None = None,
    *,
    restore_json: bool = False,
) -> Reader:
    """Return a reader of a chunk's rows. `Reader` describes the arguments."""
    return FORMATS[chunk.source.format].reader(chunk, required, optional, skip, restore_json)


def compression_of(name: str) -> str:
    """Return the compression that a file's extension implies, or "" for none."""
    return _COMPRESSIONS.get(posixpath.splitext(name)[1].lower(), "")


def format_of(name: str) -> str | None:
    """Return the format that a file's extension implies, or None for an unknown extension."""
    stem = posixpath.splitext(name)[0] if compression_of(name) else name
    return _BY_EXTENSION.get(posixpath.splitext(stem)[1].lower())


def identify(name: str, path: str, format: str | None) -> Source:
    """Inspect a local file, and return its `Source`. A given `format` overrides the file's extension."""
    size, head = _head(name, path)
    format = format or format_of(name)
    if not format:
        raise DataError(
            f"cannot tell the format of {name}",
            hint=f"{KNOWN_EXTENSIONS}; unpack or rename it, or name the format with --format (format= in Python)",
        )
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{name} is a Git LFS pointer, not the data", hint="run `git lfs pull` in its repository")
    by_content = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), "")
    source = Source(name, path, format, by_content or compression_of(name), size)
    if source.compression and not size:
        raise streams.damaged(source, "it is empty")
    if source.compression and not FORMATS[format].reader.allows_compression:
        raise DataError(
            f"{name} is compressed, but a {format} file can only be read uncompressed", hint="decompress it first"
        )
    return source._replace(format=_kind_of_json(source, head)) if format in ("json", "jsonl") else source


def _head(name: str, path: str) -> tuple[int, bytes]:
    try:
        status = os.stat(path)
        # When redirected from a file, /dev/stdin looks like a regular file, but is something else in a worker.
        if not stat.S_ISREG(status.st_mode) or path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/")):
            raise streams.not_a_file(name)
        with open(path, "rb") as file:
            return status.st_size, file.read(_HEAD)
    except OSError as error:
        raise streams.unreadable(name, error) from None


def _kind_of_json(source: Source, head: bytes) -> str:
    """Return "json" or "jsonl" according to a file's content, since either extension is used for both."""
    if source.compression:
        with streams.open_binary(source) as (stream, _):
            head = stream.read(_HEAD)
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if source.format == "json" and (not start or start.startswith(b"[")):
        return "json"
    return "json" if _NOT_LINES.match(start) else "jsonl"
