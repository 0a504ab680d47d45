"""The first Python to run on a host: it fetches the package unless the host has it, and becomes the keeper.

This file is sent as text, with a call to `main` after it.
"""

import os
import sys


def private_folder() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    spare = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"muster-agents-{os.geteuid()}")
    for folder in (os.path.join(cache, "muster", "agents"), spare):
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            status = os.lstat(folder)
        except OSError:
            continue
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
            return folder
    sys.exit(f"Muster needs a private folder, and can have neither {cache}/muster/agents nor {spare}")


def fetch(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data


def write_out(data: bytes, root: str) -> None:
    import marshal
    import zlib

    temporary = f"{root}.{os.urandom(6).hex()}"
    try:
        for name, content in marshal.loads(zlib.decompress(data)):
            path = os.path.join(temporary, "muster", name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(content)
        os.rename(temporary, root)
    except OSError as error:
        import shutil

        shutil.rmtree(temporary, ignore_errors=True)
        if not os.path.isdir(root):  # else a host that shares this disk was quicker
            sys.exit(f"cannot unpack Muster in {root}: {error.strerror}")


def main(mark: bytes, digest: str, size: int, porter: bool) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036  (an image's Python can be any)
        sys.exit("Muster needs Python 3.10 or newer, and this is " + sys.version.split()[0])
    root = os.path.join(private_folder(), digest)
    if not os.path.isdir(root):
        os.write(1, mark + b"?")
        write_out(fetch(size), root)
    sys.path.insert(0, root)
    keeper = __import__("muster.agent.keeper", fromlist=["keep_standard_streams"])
    server = __import__("muster.engines.porter", fromlist=["Porter"]).Porter if porter else keeper.Agent
    os.write(1, mark + b"!")
    keeper.keep_standard_streams(lambda *stream: server(*stream).run())
