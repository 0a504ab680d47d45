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
            git.run(code.git_folder, "cat-file", "-e", f"{code.commit}^{{commit}}")
    except git.GitError as error:
        text = f"the commit {code.commit[:12]} cannot be found in {code.root}"
        raise UsageError(text, evidence=error.message, hint="fetch it, or rerun without --exact") from None


def rebuild(code: Code, files: dict[str, str | None], folder: str, top: str) -> None:
    """Check the commit out in `folder`, and add the files that differed from it. Nothing is written outside `top`."""
    os.makedirs(folder, exist_ok=True)
    if code.commit:
        _clone(code.git_folder, code.root, code.commit, folder)
    for name, text in sorted(files.items(), key=lambda each: each[1] is not None):  # Deletions make room first.
        path = Path(os.path.normpath(os.path.join(folder, name)))
        if not path.parent.resolve().is_relative_to(os.path.realpath(top)):
            raise MusterError(f"{name} lies behind a link that leads out of the repository")
        if path.is_symlink() or path.is_file():
            path.unlink()
        if text is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(git.as_bytes(text))
            path.chmod(0o755 if name in code.executable else 0o644)


def _clone(repository: str, root: str, commit: str, folder: str) -> None:
    """Check out a commit, and the submodules that the working tree `root` has. The clone borrows their objects."""
    git.run(repository, "clone", "--quiet", "--shared", "--no-checkout", "--", repository, folder, timeout=None)
    # git ignores --shared for a shallow repository, and the clone then lacks a commit that is on no branch.
    objects = os.path.join(git.common_folder(repository), "objects")
    Path(folder, ".git/objects/info/alternates").write_bytes(os.fsencode(f"{objects}\n"))
    git.run(folder, "-c", "core.hooksPath=/dev/null", "checkout", "--quiet", "--detach", commit, timeout=None)
    for entry in git.paths(folder, "ls-files", "--stage"):
        description, _, path = entry.partition("\t")
        mode, submodule_commit, _ = description.split()
        submodule = os.path.join(root, path)
        if mode == "160000" and os.path.exists(os.path.join(submodule, ".git")):
            _clone(submodule, submodule, submodule_commit, os.path.join(folder, path))
