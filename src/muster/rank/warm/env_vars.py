"""Find which environment variables could change what an import does, and which may be written to disk."""

from __future__ import annotations

import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping
    from typing import Any

NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"

# Native code names these, but reads them only when CUDA or a process group is initialised, which no preload does.
_READ_AFTER_IMPORT = re.compile(
    r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|(TORCH_)?(NCCL|GLOO)_.*|TORCHELASTIC_.*|MASTER_(ADDR|PORT)"
    r"|(LOCAL_|GROUP_|ROLE_|CROSS_)?(RANK|(WORLD_)?SIZE)"
)
# These change from one shell command to the next, and affect no library.
_SHELL_STATE = re.compile(r"_|OLDPWD|SHLVL|SSH_(CLIENT|CONNECTION|TTY)|TMUX(_PANE)?|WINDOWID|MUSTER_TASK.*")
# The interpreter, the dynamic loader and the C library read these before anything can watch them.
_READ_AT_START = re.compile(r"PYTHON.*|L[DC]_.*|LANG.*|TZ|HOME|MALLOC_.*|GLIBC_.*|COVERAGE_.*|MUSTER_MEGATRON_HELPERS")
_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"://[^/]*@|^(?=.*\d)[\w+=.-]{20,}$")

_raw_environment: dict[bytes, bytes] = vars(os.environ)["_data"]
_found_in_binaries: dict[tuple[str, str], bool] = {}


def environment() -> dict[str, str]:
    """Return a copy of the environment, without counting as a read of it."""
    encoding = sys.getfilesystemencoding()
    items = list(_raw_environment.items())
    return {
        name.decode(encoding, "surrogateescape"): value.decode(encoding, "surrogateescape") for name, value in items
    }


def raw_environment() -> dict[bytes, bytes]:
    """Return the live dictionary behind `os.environ`, which is quick to compare."""
    return _raw_environment


def differing(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """Return the names of the environment variables that differ, leaving out those that cannot affect an import."""
    names = (name for name in {*first, *second} if first.get(name) != second.get(name))
    return sorted(name for name in names if name != NVML_CHECK and not _SHELL_STATE.fullmatch(name))


def apply(changes: Mapping[str, str | None]) -> None:
    """Set each environment variable, or remove it if its value is None."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def changes_between(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    """Return the argument to `apply` that turns `before` into `after`."""
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def is_read_at_start(name: str) -> bool:
    """Return whether an environment variable is read when a process starts, so that a fork cannot change its effect."""
    return bool(_READ_AT_START.fullmatch(name))


def is_set_by_launcher(name: str) -> bool:
    """Return whether an environment variable is one of those that configure GPUs or torch.distributed."""
    return bool(_READ_AFTER_IMPORT.fullmatch(name))


def may_be_secret(name: str, value: str, known_secrets: Iterable[str]) -> bool:
    """Return whether an environment variable's name or value looks like a credential."""
    looks_secret = _SECRET_NAME.search(name) or _SECRET_VALUE.search(value)
    return bool(looks_secret) or any(secret and secret in value for secret in known_secrets)


def native_code_may_read(name: str, binaries: Iterable[str]) -> bool:
    """Return whether one of these shared libraries contains the name. Calls of C's `getenv` cannot be observed."""
    if _READ_AFTER_IMPORT.fullmatch(name):
        return False
    for path in binaries:
        if (name, path) not in _found_in_binaries:
            _found_in_binaries[name, path] = _holds_string(path, os.fsencode(name) + b"\0")
        if _found_in_binaries[name, path]:
            return True
    return False


def _holds_string(path: str, text: bytes) -> bool:
    """Return whether an ELF file's `.rodata` contains `text`. The GPU kernels in other sections can be gigabytes."""
    import mmap
    import struct

    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", data, 0x28)
            sections = [struct.unpack_from("<I20xQQ", data, table + index * entry_size) for index in range(count)]
            _, names_start, _ = sections[names_index]
            for name_offset, start, size in sections:
                name_start = names_start + name_offset
                if data[name_start : name_start + 7] == b".rodata" and data.find(text, start, start + size) >= 0:
                    return True
            return False
    except (OSError, ValueError, IndexError, struct.error):
        return True


class ReadTracker:
    """Reports each environment variable that is read by name. It replaces the dictionary behind `os.environ`.

    Iterating over the environment, as `dict(os.environ)` does, reads no name in particular, and only sets `scanned`.
    """

    def __init__(self, on_read: Callable[[str], object]) -> None:
        self.scanned = False
        self._on_read = on_read
        self._data: dict[bytes, bytes] = vars(os.environ)["_data"]
        self._listed: set[bytes] = set()

    def start(self) -> None:
        """Start reporting reads."""
        self.scanned = False
        self._listed.clear()
        vars(os.environ)["_data"] = vars(os.environb)["_data"] = self

    def stop(self) -> None:
        vars(os.environ)["_data"] = vars(os.environb)["_data"] = self._data

    def __getitem__(self, name: bytes) -> bytes:
        if name in self._listed:
            self._listed.remove(name)
        else:
            self._on_read(os.fsdecode(name))
        return self._data[name]

    def __iter__(self) -> Iterator[bytes]:
        self.scanned = True
        self._listed.update(self._data)
        return iter(self._data)

    def __setitem__(self, name: bytes, value: bytes) -> None:
        self._data[name] = value

    def __delitem__(self, name: bytes) -> None:
        del self._data[name]

    def __len__(self) -> int:
        return len(self._data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)
