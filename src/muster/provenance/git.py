"""Runs git, in ways that never write to the user's repository."""

import os
import subprocess

from muster.errors import MusterError

TIMEOUT = 20.0


class GitError(MusterError):
    """git is missing, failed or was too slow."""


def find_root(folder: str) -> str | None:
    """Return the top of the working tree that holds the directory, if any does."""
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return folder


def run(root: str, *arguments: str, timeout: float | None = TIMEOUT) -> str:
    """Return what a git command prints."""
    # A git hook that launches a job has variables such as GIT_INDEX_FILE, which name its own repository.
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("GIT_DIR", "GIT_INDEX", "GIT_WORK"))
    }
    env |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_LFS_SKIP_SMUDGE": "1", "GIT_NO_LAZY_FETCH": "1"}
    argv = ["git", "-C", root, "-c", "core.fsmonitor=", "-c", "core.quotePath=false", *arguments]
    try:
        result = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except FileNotFoundError:
        raise GitError("git is not installed") from None
    except subprocess.TimeoutExpired:
        raise GitError(f"`git {arguments[0]}` took more than {TIMEOUT:.0f}s") from None
    if result.returncode:
        raise GitError(f"git said: {os.fsdecode(result.stderr).strip().partition(chr(10))[0]}")
    return as_text(result.stdout)


def paths(root: str, *arguments: str) -> list[str]:
    """Return the entries that a git command prints with -z."""
    return run(root, arguments[0], "-z", *arguments[1:]).split("\0")[:-1]


def common_folder(root: str) -> str:
    """Return the directory that holds the commits. For a linked worktree, that is the main one's `.git`."""
    return os.path.normpath(os.path.join(root, run(root, "rev-parse", "--git-common-dir").removesuffix("\n")))


def as_text(data: bytes) -> str:
    """Decode a file so that `as_bytes` gives the same bytes back."""
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    """Reverse `as_text`."""
    return text.encode(errors="surrogateescape")
