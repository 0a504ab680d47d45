"""Lists the files to ship: the working folder for `--sync`, and a task's `file_mounts`."""

import itertools
import os
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

from muster import formatting
from muster.agent.sync_receiver import StagedFile, changed_during_sync, describe, identity
from muster.errors import UsageError
from muster.job.model import Job, Shipment, ShippedFile

MOST_FILES = 100_000
MOST_BYTES = 20 << 30

Rules = list[tuple[str, Any]]  # each .gitignore's folder and patterns, the nearest last


def with_folder(job: Job) -> Job:
    """The folder goes first, since other targets may lie within it."""
    if all(host.local for host in job.hosts):
        return job
    program = job.program
    if program.kind != "module" and program.target.startswith(job.folder + os.sep):  # it may land at another path
        program = program._replace(target=os.path.join(".", os.path.relpath(program.target, job.folder)))
    return job._replace(program=program, shipments=(shipment(job.folder, job.folder, filtered=True), *job.shipments))


def shipment(source: str, target: str, *, filtered: bool) -> Shipment:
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


def snapshot(folder: str, name: str) -> str:
    """A copy of what would be shipped, with links to what would be left out, such as data.

    It lies in the folder itself, which the nodes must share anyway, and not in the run, which `muster clean` deletes:
    the job may write its checkpoints there.
    """
    root = os.path.join(folder, ".muster-sync", name)
    while os.path.lexists(root):  # of a run that was deleted, or that is in another MUSTER_HOME
        root += "+"
    files = {file.path: file for file in shipment(folder, folder, filtered=True).files or ()}
    try:
        _copy_into(root, folder, files)
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        raise
    return root


def _copy_into(root: str, folder: str, paths: dict[str, ShippedFile]) -> None:
    parents = {""} | {os.path.dirname(path) for path in paths}
    while above := {os.path.dirname(parent) for parent in parents} - parents:
        parents |= above
    try:
        os.makedirs(root)
        with open(os.path.join(folder, ".muster-sync", ".gitignore"), "w") as ignored:
            ignored.write("*\n")
        for parent in sorted(parents):
            os.makedirs(os.path.join(root, parent), exist_ok=True)
            for entry in os.scandir(os.path.join(folder, parent)):
                path = os.path.join(parent, entry.name)
                leads_out = entry.is_symlink() and os.path.normpath(
                    os.path.join(parent, os.readlink(entry))
                ).startswith("..")
                if path in paths and not leads_out:
                    _copy(paths[path], entry.path, os.path.join(root, path))
                elif path not in parents and not entry.name.startswith((".muster-sync", "__pycache__")):
                    os.symlink(entry.path, os.path.join(root, path))
    except OSError as error:
        raise UsageError(f"cannot copy the folder to {root}: {error}", hint="make room, or leave out --sync") from None


def _copy(file: ShippedFile, source: str, target: str) -> None:
    if file.mode is None:
        os.symlink(file.digest, target)
        return
    staged, left = StagedFile(os.path.dirname(target), file.mode), file.size
    with open(source, "rb") as original:
        while data := original.read(min(left, 1 << 20)):
            left -= len(data)
            staged.write(data)
    if staged.digest != file.digest:
        staged.discard()
        raise changed_during_sync(source)
    staged.publish(target)
    shutil.copystat(source, target)


def _tracked_though_ignored(folder: str) -> list[str]:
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
    answers = (spec.check_file(os.path.relpath(path, folder) + "/" * is_folder).include for folder, spec in rules[::-1])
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
            # git passes over a pattern that it cannot read, where pathspec refuses the whole file.
            rules.append(
                (folder, GitIgnoreSpec.from_lines(line for line in lines if line != "!" and line[-1:] != "\\"))
            )
    return rules


def _rules_above(folder: str) -> Rules:
    """Those of the enclosing repository, if there is one, and unless it ignores this very folder."""
    start, above = folder, []
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return []
        above.append(folder := os.path.dirname(folder))
    rules = [rule for folder in reversed(above) for rule in _rules_in(folder)]
    return [] if _is_left_out(start, True, rules) else rules
