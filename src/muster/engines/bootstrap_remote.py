"""The first Python code to run on a host. It fetches the package unless the host has it, and becomes the keeper.

This file is sent as text, followed by a call of `main`. It keeps to the syntax of Python 3.6, so that an interpreter
which is too old can say so.
"""

import os
import sys

KEEP_UNUSED_FOR = 30 * 86400  # Another version's directory is removed after this many seconds without use.
_IN_USE = "/.used"  # A file in each version's directory, which every keeper that runs from it locks.


def private_folder() -> str:
    """Return a directory for unpacked packages that only this user can write to, or exit."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    fallback = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"muster-agents-{os.geteuid()}")
    # Without a home directory, `~` is not expanded.
    for folder in (fallback,) if cache.startswith("~") else (os.path.join(cache, "muster", "agents"), fallback):
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            status = os.lstat(folder)
        except OSError:
            continue
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
            return folder
    sys.exit(
        f"Muster needs a directory that only you can write to, and can use neither {cache}/muster/agents nor {fallback}"
    )


def fetch(size: int) -> bytes:
    """Read `size` bytes from stdin, or exit if it ends first."""
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data


def read_files(package: str) -> "list[tuple[str, bytes]]":
    """Return the relative path and the contents of each file of the package, in a fixed order."""
    files = []
    for folder, _, names in sorted(os.walk(package)):
        for name in sorted(names):
            if name.endswith((".py", ".bash", ".html")):
                path = os.path.join(folder, name)
                with open(path, "rb") as file:
                    files.append((os.path.relpath(path, package), file.read()))
    return files


def checksum(files: "list[tuple[str, bytes]]") -> int:
    """Return a checksum of the files' names and contents."""
    import zlib

    return zlib.crc32(b"\0".join(part for name, content in files for part in (os.fsencode(name), content)))


def is_intact(root: str, expected: int) -> bool:
    """Return whether the unpacked package is complete.

    A tmp cleaner may have deleted files, or a crash emptied some.
    """
    try:
        return checksum(read_files(os.path.join(root, "muster"))) == expected
    except OSError:
        return False


def unpack(data: bytes, root: str) -> None:
    """Unpack the package into `root`, or repair the copy that is there. Then remove unused versions."""
    import marshal
    import shutil
    import zlib

    temporary, files = f"{root}.{os.urandom(6).hex()}", marshal.loads(zlib.decompress(data))
    try:
        for name, content in files:
            path = os.path.join(temporary, "muster", name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(content)
        if not os.path.isdir(root):
            os.rename(temporary, root)
        elif not is_intact(root, checksum(files)):  # Repair it file by file, since other jobs may be running from it.
            for name, _ in files:
                path = os.path.join(root, "muster", name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(os.path.join(temporary, "muster", name), path)
    except OSError as error:
        if not is_intact(root, checksum(files)):  # Otherwise a host that shares this disk unpacked it first.
            sys.exit(f"cannot unpack Muster in {root}: {error.strerror}")
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    remove_unused(root)


def mark_in_use(root: str) -> None:
    """Lock the directory against removal for as long as this process lives."""
    import fcntl

    try:
        fd = os.open(root + _IN_USE, os.O_RDWR | os.O_CREAT, 0o600)
        os.utime(fd)
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return  # It is not unpacked yet, or this disk has no locks, in which case nothing is removed either.


def remove_unused(own_root: str) -> None:
    """Remove the versions that have long been unused, and what a killed unpacking left behind."""
    import contextlib
    import fcntl
    import re
    import shutil
    import time

    folder = os.path.dirname(own_root)
    for name in os.listdir(folder):
        root = os.path.join(folder, name)
        if root == own_root or not re.fullmatch(r"[0-9a-f]{24}(\.[0-9a-f]{12})?", name):
            continue
        with contextlib.suppress(OSError):
            used = os.stat(root + _IN_USE if os.path.exists(root + _IN_USE) else root).st_mtime
            if used < time.time() - KEEP_UNUSED_FOR:
                with open(root + _IN_USE, "ab") as mark:
                    fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(root)


def main(mark: bytes, digest: str, expected: int, size: int, relay: bool) -> None:
    """Fetch the package if necessary, and run the keeper on stdin and stdout. `bootstrap.py` is the other side."""
    if sys.version_info < (3, 10):  # noqa: UP036  (an image's Python can be any)
        sys.exit("Muster needs Python 3.10 or newer, and this is " + sys.version.split()[0])
    root = os.path.join(private_folder(), digest)
    mark_in_use(root)
    if not is_intact(root, expected):
        os.write(1, mark + b"?")
        unpack(fetch(size), root)
        mark_in_use(root)
    sys.path.insert(0, root)
    keeper = __import__("muster.agent.keeper", fromlist=["run_keeper_on_stdio"])
    server = (
        __import__("muster.engines.container_relay", fromlist=["ContainerRelay"]).ContainerRelay
        if relay
        else keeper.Agent
    )
    os.write(1, mark + b"!")
    keeper.run_keeper_on_stdio(lambda *stream: server(*stream).run())
