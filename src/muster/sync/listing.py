"""Lists the files to ship: the working directory for `--sync`, and a task's `file_mounts`."""

import itertools
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from muster import formatting
from muster.errors import UsageError
from muster.job.plan import Shipment
from muster.sync.receiver import describe, identity

MOST_FILES = 100_000
MOST_BYTES = 20 << 30

Rules = list[tuple[str, Any]]  # The directory and the patterns of each .gitignore, with the nearest last.


def list_shipment(source: str, target: str, *, filtered: bool) -> Shipment:
    """List a file or directory with its digests. With `filtered`, leave out what .gitignore leaves out."""
    try:
        paths, size = [], 0
        rules = _rules_above(source) if filtered else None
        found = _walk(source, rules) if os.path.isdir(source) else iter([source])
        for path in itertools.chain(found, _tracked_though_ignored(source) if filtered else ()):
            paths.append(path[len(source) :].lstrip(os.sep))
            size += os.lstat(path).st_size
            if len(paths) > MOST_FILES or size > MOST_BYTES:
                raise UsageError(
                    f"{source} is too large to ship: the limits are {MOST_FILES:,} files and "
                    f"{formatting.size(MOST_BYTES)}",
                    evidence=f"the limit was passed at {path}",
                    hint="list data and checkpoints in .gitignore, and keep them on a shared disk",
                )
        paths = list(dict.fromkeys(paths))
        return Shipment(source, target, identity(source, paths), tuple(describe(source, path) for path in paths))
    except OSError as error:
        raise UsageError(f"cannot ship {error.filename}: {error.strerror}", hint="check the path") from None


def _tracked_though_ignored(folder: str) -> list[str]:
    """Return the files that git tracks although .gitignore matches them."""
    argv = ["git", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]
    try:
        listed = subprocess.run(argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except FileNotFoundError:
        return []
    return list(filter(os.path.isfile, (os.path.join(folder, name) for name in os.fsdecode(listed).split("\0"))))


def _walk(folder: str, rules: Rules | None) -> Iterator[str]:
    if rules is not None:
        rules = rules + _rules_in(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name.startswith(".muster-sync") or (rules is not None and _is_left_out(entry.path, is_folder, rules)):
            continue
        if is_folder:
            yield from _walk(entry.path, rules)
        elif entry.is_symlink() or entry.is_file():
            yield entry.path


def _is_left_out(path: str, is_folder: bool, rules: Rules) -> bool:
    # A virtual environment works only where it was made.
    if os.path.basename(path) in (".git", "__pycache__") or os.path.isfile(os.path.join(path, "pyvenv.cfg")):
        return True
    suffix = "/" if is_folder else ""
    answers = (spec.check_file(os.path.relpath(path, folder) + suffix).include for folder, spec in rules[::-1])
    return next((answer for answer in answers if answer is not None), False)


def _rules_in(folder: str) -> Rules:
    try:
        from pathspec import GitIgnoreSpec
    except ImportError:
        raise UsageError("--sync needs the pathspec package", hint="install Muster in this environment") from None
    rules = []
    for name in (".git/info/exclude", ".gitignore"):
        if os.path.isfile(path := os.path.join(folder, name)):
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                lines = file.read().split("\n")
            # git skips a pattern that it cannot read, whereas pathspec would refuse the whole file.
            rules.append(
                (folder, GitIgnoreSpec.from_lines(line for line in lines if line != "!" and line[-1:] != "\\"))
            )
    return rules


def _rules_above(folder: str) -> Rules:
    """Return the rules of the enclosing git repository, or none if there is none or it ignores this directory."""
    start, above = folder, []
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return []
        above.append(folder := os.path.dirname(folder))
    rules = [rule for folder in reversed(above) for rule in _rules_in(folder)]
    return [] if _is_left_out(start, True, rules) else rules
