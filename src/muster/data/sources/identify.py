"""What a file on disk is, from its name and its first bytes."""

import codecs
import os
import re
import stat

from muster.data.errors import DataError
from muster.data.sources import names, streams
from muster.data.sources.model import Source

_HEAD = 4096
# The last is a skippable frame, with which pzstd begins.
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
# An array of objects, or an object that goes on past its first line.
_NOT_LINES = re.compile(rb'\[\s*([{\]]|$)|\{[ \t]*[\r\n]|\{"[^"\n]*":\s*\[[ \t]*[\r\n]')


def identify(name: str, path: str, format: str | None) -> Source:
    size, head = _head(name, path)
    format = format or names.format_of(name)
    if not format:
        raise DataError(
            f"cannot tell the format of {name}",
            hint=f"{names.KNOWN}; unpack or rename it, or name the format with --format (format=)",
        )
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{name} is a Git LFS pointer, not the data", hint="run `git lfs pull` in its repository")
    by_content = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), "")
    source = Source(name, path, format, by_content or names.compression_of(name), size)
    if source.compression and not size:
        raise streams.damaged(source, "it is empty")
    if source.compression and format in ("parquet", "arrow"):
        raise DataError(f"{name} cannot be read while it is compressed as a whole", hint="decompress it first")
    return source._replace(format=_kind_of_json(source, head)) if format in ("json", "jsonl") else source


def _head(name: str, path: str) -> tuple[int, bytes]:
    try:
        status = os.stat(path)
        # Redirected from a file, these look regular, but mean something else in a worker process.
        if not stat.S_ISREG(status.st_mode) or path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/")):
            raise streams.not_a_file(name)
        with open(path, "rb") as file:
            return status.st_size, file.read(_HEAD)
    except OSError as error:
        raise streams.unreadable(name, error) from None


def _kind_of_json(source: Source, head: bytes) -> str:
    if source.compression:
        with streams.binary(source) as (stream, _):
            head = stream.read(_HEAD)
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if source.format == "json" and (not start or start.startswith(b"[")):
        return "json"
    return "json" if _NOT_LINES.match(start) else "jsonl"
