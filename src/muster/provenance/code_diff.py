"""Compares two states of the code. What the records do not hold is read from the repository."""

import contextlib
import difflib
from typing import Literal, NamedTuple

from muster.provenance import git
from muster.provenance.code import EVERYTHING
from muster.provenance.record import Code
from muster.provenance.redaction import Redactor

_MOST_FILES = 200


class FileChange(NamedTuple):
    """How one file differs. `patch` is a unified diff, and is empty if a version cannot be read as text."""

    path: str
    change: Literal["added", "deleted", "changed"]
    patch: str


class CodeChanges(NamedTuple):
    """The files that differ. `doubt` says why others may differ too."""

    files: list[FileChange]
    doubt: str | None = None


def uncommitted(code: Code, redactor: Redactor) -> list[FileChange]:
    """Return how the code differed from its commit."""
    return compare(Code(code.root, code.commit, repository=code.repository), code, redactor).files


def compare(before: Code, after: Code, redactor: Redactor) -> CodeChanges:
    """Return the differences between two states, which may be of two commits."""
    paths, doubt = {*before.files, *after.files}, None
    roots = list(dict.fromkeys([after.git_folder, before.git_folder]))
    if before.commit != after.commit:
        between = _ask_any(roots, "diff", "-z", "--name-only", "--no-renames", before.commit, after.commit, "--")
        if between is None:
            doubt = "the two commits cannot be compared here, so only uncommitted changes are"
        paths.update((between or "").split("\0")[:-1])
    if unknown := sorted({*before.left_out, *after.left_out}):
        reasons = before.left_out | after.left_out
        doubt = doubt or "; ".join(describe_left_out(path, reasons[path]) for path in unknown[:3])
    changes: list[FileChange] = []
    for path in sorted(paths.difference(unknown)):
        if len(changes) >= _MOST_FILES and path not in before.files and path not in after.files:
            changes.append(FileChange(path, "changed", ""))
            continue
        old, new = (_content(code, path, roots, redactor) for code in (before, after))
        if old != new:
            changes.append(_change(path, old, new))
        elif old is None and path not in before.files and path not in after.files:
            changes.append(FileChange(path, "changed", ""))  # It is a submodule.
    return CodeChanges(changes, doubt)


def describe_left_out(path: str, reason: str) -> str:
    """Say which file a record lacks, and why."""
    return f"the list of changes is not whole: {reason}" if path == EVERYTHING else f"{path} is not recorded: {reason}"


def _content(code: Code, path: str, roots: list[str], redactor: Redactor) -> str | None:
    if path in code.files or not code.commit:
        return code.files.get(path)
    text = _ask_any(roots, "cat-file", "blob", f"{code.commit}:{path}")
    return text if text is None or "\0" in text else redactor.source(path, text)


def _ask_any(roots: list[str], *arguments: str) -> str | None:
    for root in roots:
        with contextlib.suppress(git.GitError):
            return git.run(root, *arguments)
    return None


def _change(path: str, old: str | None, new: str | None) -> FileChange:
    texts = old or "", new or ""
    is_text = not any("\0" in text or len(text) > 1 << 20 for text in texts)
    old_lines, new_lines = (text.removesuffix("\n").split("\n") if text and is_text else [] for text in texts)
    patch = "\n".join(difflib.unified_diff(old_lines, new_lines, f"a/{path}", f"b/{path}", lineterm=""))
    return FileChange(path, "added" if old is None else "deleted" if new is None else "changed", patch)
