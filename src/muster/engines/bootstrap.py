"""Turns a POSIX shell at the far end of a stream into an agent.

The shell's command is a constant. The interpreter's path, the code and the package all follow as data, each when the
far end asks with a mark. Whatever else arrives before the last mark, such as a login script's greeting, is noise.
"""

import functools
import hashlib
import marshal
import os
import sys
import zlib
from collections.abc import Callable

import muster
from muster.engines import bootstrap_remote
from muster.job.model import Job
from muster.job.plan import Host
from muster.system.event_loop import Loop

_MARK = b"<muster-5c1e>"

# One line, with no single quote, backslash or `!`, so that it passes through csh and fish as it does through bash.
SHELL_SCRIPT = (
    'printf "%s%s." "<muster-" "5c1e>"; IFS= read -r python && IFS= read -r code || exit; '
    'for p in "$python" python3 python; do '
    '"$p" -I -S -c "import sys; sys.exit(sys.version_info < (3, 10))" 2>/dev/null && exec "$p" -I -S -c "$code"; '
    'done; echo "no Python of 3.10 or newer: tried $python, python3 and python" >&2; exit 127'
)


@functools.cache
def _package() -> tuple[str, bytes, int]:
    """Its digest, its bytes, and the checksum of its files."""
    files = bootstrap_remote.read_files(os.path.dirname(os.path.abspath(muster.__file__)))
    data = marshal.dumps(files, 2)  # later versions encode object identity, and so differ from run to run
    return hashlib.sha256(data).hexdigest()[:24], zlib.compress(data, 1), bootstrap_remote.checksum(files)


def unpacked_package() -> tuple[str, str]:
    """Its digest, and a folder here that holds nothing else, for an engine that copies files itself."""
    digest, data, checksum = _package()
    root = os.path.join(bootstrap_remote.private_folder(), digest)
    bootstrap_remote.mark_in_use(root)
    if not bootstrap_remote.is_whole(root, checksum):
        bootstrap_remote.write_out(data, root)
    return digest, root


@functools.cache
def code(*, relay: bool) -> str:
    """For `python -I -S -c`. With `relay`, the code starts the agent in a container."""
    digest, data, checksum = _package()
    with open(bootstrap_remote.__file__, encoding="utf-8") as file:
        source = f"{file.read()}\nmain({_MARK!r}, {digest!r}, {checksum}, {len(data)}, {relay})"
    return f"exec({source!a})"


OnReady = Callable[[int, int], object]


class Bootstrap:
    """Hands the descriptors to `on_ready`, or closes them if the stream ends first."""

    @classmethod
    def of_shell(cls, loop: Loop, reading: int, writing: int, job: Job, host: Host, on_ready: OnReady) -> None:
        """With a container, the job's Python is the image's, and the host may well have ours."""
        python = sys.executable if job.container else host.python or job.program.python
        lines = [python.replace("\n", ""), code(relay=job.container is not None), ""]
        cls(loop, reading, writing, on_ready, os.fsencode("\n".join(lines)))

    def __init__(self, loop: Loop, reading: int, writing: int, on_ready: OnReady, for_shell: bytes = b"") -> None:
        self._loop, self._reading, self._writing = loop, reading, writing
        self._for_shell, self._on_ready = for_shell, on_ready
        self._seen = b""
        self._unsent = memoryview(b"")
        os.set_blocking(reading, False)
        os.set_blocking(writing, False)
        loop.on_readable(reading, self._read)

    def _read(self) -> None:
        try:
            data = os.read(self._reading, 1 << 16)
        except BlockingIOError:
            return
        _, mark, after = (self._seen + data).partition(_MARK)
        self._seen = mark + after if mark else (self._seen + data)[-len(_MARK) :]
        if not data:
            self._let_go()
            os.close(self._reading)
            os.close(self._writing)
        elif after[:1] == b"!":
            self._let_go()
            self._on_ready(self._reading, self._writing)
        elif after:
            self._seen = after[1:]
            self._unsent = memoryview(self._for_shell if after[:1] == b"." else _package()[1])
            self._loop.on_writable(self._writing, self._write)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._writing, self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._loop.on_writable(self._writing, None)

    def _let_go(self) -> None:
        self._loop.on_readable(self._reading, None)
        self._loop.on_writable(self._writing, None)
