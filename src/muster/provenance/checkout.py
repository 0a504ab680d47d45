"""Rebuilds a run's code in a new directory, for `muster rerun --exact`. The user's working tree is only read."""

import contextlib
import os
from pathlib import Path

from muster.errors import MusterError, UsageError
from muster.provenance import code_diff, git
from muster.provenance.record import Code
from muster.provenance.redaction import Redactor


def unmasked_files(code: Code, redactor: Redactor) -> dict[str, str | None]:
    """Return the recorded files, with each masked line taken from the working tree, where that still has it."""
    files = dict(code.files)
    for path, numbers in code.masked.items():
        current = ""
        with contextlib.suppress(OSError):
            current = git.as_text(Path(code.root, path).read_bytes())
        originals: dict[str, list[str]] = {}
        for masked, line in zip(redactor.source(path, current).split("\n"), current.split("\n"), strict=True):
            if masked != line:
                originals.setdefault(masked, []).append(line)
        lines = (files[path] or "").split("\n")
        for number in numbers:
            if not originals.get(lines[number - 1]):
                raise UsageError(
                    f"line {number} of {path} held a secret, which was not recorded",
                    evidence=lines[number - 1].strip()[:200],
                    hint=f"put that line into {os.path.join(code.root, path)} again, with its value",
                )
            lines[number - 1] = originals[lines[number - 1]].pop(0)
        files[path] = "\n".join(lines)
    return files


def check_whole(code: Code) -> None:
    """Raise if the code cannot be rebuilt as it was."""
    if code.left_out:
        lines = "\n".join(code_diff.describe_left_out(*each) for each in list(code.left_out.items())[:5])
        raise UsageError("the run does not hold all of its code", evidence=lines, hint="rerun it without --exact")
    try:
        if code.commit:
            git.run(code.root, "cat-file", "-e", f"{code.commit}^{{commit}}")
    except git.GitError as error:
        text = f"the commit {code.commit[:12]} cannot be found in {code.root}"
        raise UsageError(text, evidence=error.message, hint="fetch it, or rerun without --exact") from None


def rebuild(code: Code, files: dict[str, str | None], folder: str) -> None:
    """Fill an empty directory with the commit, and then with the files that differed from it."""
    try:
        if code.commit:
            _clone(code.root, code.commit, folder)
        for name, text in sorted(files.items(), key=lambda each: each[1] is not None):  # Deletions make room first.
            path = Path(folder, name)
            if not path.parent.resolve().is_relative_to(os.path.realpath(folder)):
                raise MusterError(f"{name} lies behind a link that leads out of the repository")
            if path.is_symlink() or path.is_file():
                path.unlink()
            if text is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(git.as_bytes(text))
                path.chmod(0o755 if name in code.executable else 0o644)
    except OSError as error:
        raise MusterError(f"cannot write the run's code to {folder}: {error}") from None


def _clone(root: str, commit: str, folder: str) -> None:
    """Check out a commit and its submodules. The clone borrows the repository's objects, and copies none."""
    git.run(root, "clone", "--quiet", "--shared", "--no-checkout", "--", root, folder, timeout=None)
    git.run(folder, "-c", "core.hooksPath=/dev/null", "checkout", "--quiet", "--detach", commit, timeout=None)
    for entry in git.paths(folder, "ls-files", "--stage"):
        mode, submodule_commit, _ = entry.partition("\t")[0].split()
        path = entry.partition("\t")[2]
        if mode == "160000" and os.path.exists(os.path.join(root, path, ".git")):
            _clone(os.path.join(root, path), submodule_commit, os.path.join(folder, path))
