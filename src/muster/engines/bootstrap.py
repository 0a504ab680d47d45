"""Turns a POSIX shell at the far end of a stream into an agent.

The shell's command is a constant, so no shell ever parses the user's text. Everything else follows as data, when the
far end asks for it by printing a marker and one character:

    .   send the paths of two interpreters to try, and the code of `bootstrap_remote.py`
    ?   send the package, which this host does not have yet
    !   the agent is running, and the stream is now its own

Any other output before the last marker, such as a login script's greeting, is ignored.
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

_MARKER = b"<muster-5c1e>"

# An old distribution's `python3` is too old, and a newer Python is installed beside it under one of these names.
_PYTHONS = "python3 python python3.14 python3.13 python3.12 python3.11 python3.10"

# One line, with no single quote, backslash or `!`, so that it passes through csh and fish as it does through bash.
SHELL_SCRIPT = (
    'printf "%s%s." "<muster-" "5c1e>"; IFS= read -r python && IFS= read -r own && IFS= read -r code || exit; '
    f'for p in "$python" "$own" {_PYTHONS}; do '
    '"$p" -I -S -c "import sys; sys.exit(sys.version_info < (3, 10))" 2>/dev/null && exec "$p" -I -S -c "$code"; '
    'done; echo "no Python of 3.10 or newer: tried $python, python3, python and python3.1x" >&2; exit 127'
)


@functools.cache
def _package() -> tuple[str, bytes, int]:
    """Return the package's digest, its compressed bytes, and the checksum of its files."""
    files = bootstrap_remote.read_files(os.path.dirname(os.path.abspath(muster.__file__)))
    data = marshal.dumps(files, 2)  # Later formats encode object identity, so they differ between runs.
    return hashlib.sha256(data).hexdigest()[:24], zlib.compress(data, 1), bootstrap_remote.checksum(files)


def unpacked_package() -> tuple[str, str]:
    """Return the package's digest and a local directory that holds only it, for an engine that copies files."""
    digest, data, checksum = _package()
    root = os.path.join(bootstrap_remote.private_folder(), digest)
    bootstrap_remote.mark_in_use(root)
    if not bootstrap_remote.is_intact(root, checksum):
        bootstrap_remote.unpack(data, root)
    return digest, root


@functools.cache
def code(*, relay: bool) -> str:
    """Return the program for `python -I -S -c`. With `relay`, it starts the agent in a container."""
    digest, data, checksum = _package()
    with open(bootstrap_remote.__file__, encoding="utf-8") as file:
        source = f"{file.read()}\nmain({_MARKER!r}, {digest!r}, {checksum}, {len(data)}, {relay})"
    return f"exec({source!a})"


OnReady = Callable[[int, int], object]


class Bootstrap:
    """Answers the far end's markers.

    It passes the descriptors to `on_ready`, or closes them if the stream ends first.
    """

    @classmethod
    def of_shell(
        cls, loop: Loop, reading: int, writing: int, job: Job, host: Host, on_ready: OnReady, *, in_image: bool = False
    ) -> None:
        """Bootstrap an agent through a shell that runs `SHELL_SCRIPT`. With `in_image`, it runs in the job's container.

        The shell tries the ranks' Python, unless that is in an image which has yet to be started. It then tries the
        path of this Python, which the host may well have.
        """
        relay = job.container is not None and not in_image
        python = sys.executable if relay else host.python or job.program.python
        lines = [python.replace("\n", ""), sys.executable.replace("\n", ""), code(relay=relay), ""]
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
        except OSError:  # A socket was reset.
            data = b""
        _, marker, after = (self._seen + data).partition(_MARKER)
        self._seen = marker + after if marker else (self._seen + data)[-len(_MARKER) :]
        if not data:
            self._stop_watching()
            os.close(self._reading)
            os.close(self._writing)
        elif after[:1] == b"!":
            self._stop_watching()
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

    def _stop_watching(self) -> None:
        self._loop.on_readable(self._reading, None)
        self._loop.on_writable(self._writing, None)
