"""The two files in which a run keeps what was launched. Their field names are stored on disk."""

import contextlib
import json
import os
import zlib
from typing import Any, NamedTuple

from muster.errors import MusterError
from muster.protocol import codec
from muster.runs import writer

VERSION = 1
LAUNCH_FILE, CODE_FILE = "launch.json", "code.json.gz"
_GZIP = 31  # zlib's wbits for a gzip header.


class Launch(NamedTuple):
    """How a run was started. Secrets are masked."""

    command: tuple[str, ...]  # The words after `muster`. A call of `muster.run` has none.
    folder: str
    program_at: int = 0  # The index of the script in `command`. The words before it are the launcher's.
    environment: dict[str, str] = {}  # noqa: RUF012  (the job's variables that bear on training)
    defaults: tuple[str, ...] = ()  # The flags that came from pyproject.toml.
    muster: str = ""
    overridden: tuple[str, ...] = ()  # The variables whose values a flag or a task file gave, and not the shell.

    @property
    def script_arguments(self) -> tuple[str, ...]:
        return self.command[self.program_at + 1 :]


class Code(NamedTuple):
    """The code of a run: a commit, and the files that differed from it. Paths are relative to `root`."""

    root: str
    commit: str = ""  # Empty outside a git repository, or before its first commit.
    branch: str = ""
    # Whole files are kept, and not a patch, since a patch with a masked line does not apply. None is a deleted file.
    files: dict[str, str | None] = {}  # noqa: RUF012
    executable: tuple[str, ...] = ()
    masked: dict[str, tuple[int, ...]] = {}  # noqa: RUF012  (the lines of each file that held a secret, from 1)
    left_out: dict[str, str] = {}  # noqa: RUF012  (changed files that are not kept, each with the reason)
    repository: str = ""  # The `.git` that holds the commit. It outlasts `root` if that is a linked worktree.

    @property
    def git_folder(self) -> str:
        """A directory in which git can find the commit."""
        return self.repository if os.path.isdir(self.repository) else self.root


def write_launch(folder: str, launch: Launch) -> None:
    """Store the launch in a run's directory."""
    writer.replace_file(folder, LAUNCH_FILE, _encode(launch))


def write_code(folder: str, code: Code) -> None:
    """Store the code in a run's directory."""
    packer = zlib.compressobj(wbits=_GZIP)
    writer.replace_file(folder, CODE_FILE, packer.compress(_encode(code)) + packer.flush())


def read_launch(folder: str) -> Launch | None:
    """Return a run's launch, or None if it has none that can be read."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, LAUNCH_FILE), "rb") as file:
        launch: Launch = _decode(Launch, file.read(), file.name)
        return launch
    return None


def read_code(folder: str) -> Code | None:
    """Return a run's code, or None if it has none that can be read."""
    with contextlib.suppress(OSError, ValueError, zlib.error), open(os.path.join(folder, CODE_FILE), "rb") as file:
        code: Code = _decode(Code, zlib.decompress(file.read(), _GZIP), file.name)
        return code
    return None


def _encode(record: Launch | Code) -> bytes:
    return json.dumps({"version": VERSION, **codec.plain(record)}, indent=1).encode()


def _decode(kind: type, data: bytes, path: str) -> Any:
    fields = json.loads(data)
    if isinstance(fields, dict) and fields.get("version", VERSION) != VERSION:
        raise MusterError(f"{path} was written by a newer Muster", hint="upgrade Muster to read it")
    return codec.build(kind, fields)
