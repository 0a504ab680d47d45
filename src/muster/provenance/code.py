"""Reads the state of the user's code: its commit, and the files that differ from that commit."""

import os
import stat
from collections.abc import Sequence

from muster import formatting
from muster.provenance import git
from muster.provenance.record import Code
from muster.provenance.redaction import Redactor

MOST_FILE_BYTES = 512 << 10
MOST_BYTES = 4 << 20
MOST_FILES = 1000
EVERYTHING = "."  # In `Code.left_out`, this stands for files that could not be listed.

_SOURCE = (".py", ".pyx", ".sh", ".bash", ".sbatch", ".slurm", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_SETTINGS = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".jinja")
_NOT_THE_USERS = ("site-packages", "node_modules", "wandb", ".muster-sync")


def read_code(folder: str, words: Sequence[str], redactor: Redactor) -> Code:
    """Return the code of a command with these words that is run in `folder`.

    Of the files that git does not track, only code and settings count, since the rest are data and jobs' output.
    """
    root, commit, branch, left_out = git.find_root(folder), "", "", {}
    named = named_files(folder, words)
    changed = [*named, *_beside_script(named)]
    if root:
        try:
            commit, branch, changed = _ask_git(root, named)
        except git.GitError as error:
            left_out = {EVERYTHING: error.message}
    root = root or folder
    inside = [os.path.relpath(path, root) for path in dict.fromkeys(changed) if path.startswith(os.path.join(root, ""))]
    return _with_files(Code(root, commit, branch, {}, (), {}, left_out), inside, redactor)


def named_files(folder: str, words: Sequence[str]) -> list[str]:
    """Return the paths of the code and settings that a command line names."""
    names = [word.rpartition("=")[2] for word in words]
    names += [f"{word.replace('.', '/')}.py" for word in words if word.replace(".", "").isidentifier()]  # Modules.
    paths = (os.path.normpath(os.path.join(folder, name)) for name in names)
    return [path for path in paths if path.endswith((*_SOURCE, *_SETTINGS, ".json")) and _is_small_file(path)]


def nearby_source(folder: str, words: Sequence[str]) -> list[str]:
    """Return the files that a command line names, and the Python files beside its script."""
    named = named_files(folder, words)
    return list(dict.fromkeys([*named, *_beside_script(named)]))


def _is_small_file(path: str) -> bool:
    return os.path.isfile(path) and (path.endswith(_SOURCE) or os.path.getsize(path) <= MOST_FILE_BYTES)


def _beside_script(named: list[str]) -> list[str]:
    folder = next((os.path.dirname(path) for path in named if path.endswith(_SOURCE)), None)
    names = sorted(name for name in os.listdir(folder) if name.endswith(".py")) if folder else []
    return [os.path.join(folder or "", name) for name in names[:MOST_FILES]]


def _ask_git(root: str, named: list[str]) -> tuple[str, str, list[str]]:
    """Return the commit, the branch, and the paths that differ from the commit, with the most telling first."""
    headers, changed = {}, []
    for entry in git.paths(root, "status", "--porcelain=v2", "--branch", "--no-renames", "--untracked-files=no"):
        if entry.startswith("# "):
            name, _, headers[name] = entry[2:].partition(" ")
        else:
            changed.append(entry.split(" ", 10 if entry.startswith("u") else 8)[-1])
    tracked = set(git.paths(root, "ls-files"))
    tracked_folders = set(map(os.path.dirname, tracked))
    patterns = (f"*{suffix}" for suffix in (*_SOURCE, *_SETTINGS))
    # Settings in a directory that git knows nothing of are likely to be a job's output, as Hydra's are.
    new = [
        path
        for path in git.paths(root, "ls-files", "--others", "--exclude-standard", "--", *patterns)
        if (path.endswith(_SOURCE) or os.path.dirname(path) in tracked_folders) and not _is_installed(root, path)
    ]
    untracked_named = [path for path in named if os.path.relpath(path, root) not in tracked]
    paths = (os.path.join(root, path) for path in [*changed, *sorted(new, key=lambda path: path.count("/"))])
    commit, branch = (headers.get(name, "") for name in ("branch.oid", "branch.head"))
    return commit.replace("(initial)", ""), branch.replace("(detached)", ""), [*untracked_named, *paths]


def _is_installed(root: str, path: str) -> bool:
    parts = path.split("/")
    return not set(parts).isdisjoint(_NOT_THE_USERS) or os.path.exists(os.path.join(root, parts[0], "pyvenv.cfg"))


def _with_files(code: Code, paths: list[str], redactor: Redactor) -> Code:
    """Add the contents of the files, up to the limits."""
    room, executable = MOST_BYTES, []
    if len(paths) > MOST_FILES:
        code.left_out[EVERYTHING] = f"{len(paths):,} files had changed, and only {MOST_FILES:,} are kept"
    for path in paths[:MOST_FILES]:
        try:
            status = os.lstat(full_path := os.path.join(code.root, path))
            if reason := _why_not_kept(status, room):
                code.left_out[path] = reason
                continue
            with open(full_path, "rb") as file:
                text = git.as_text(file.read(MOST_FILE_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            code.files[path] = None
            continue
        except OSError as error:
            code.left_out[path] = str(error.strerror)
            continue
        if "\0" in text:
            code.left_out[path] = "it is not text"
            continue
        room -= status.st_size
        code.files[path] = masked = redactor.source(path, text)
        if masked != text:
            pairs = enumerate(zip(text.split("\n"), masked.split("\n"), strict=True), 1)
            code.masked[path] = tuple(number for number, (before, after) in pairs if before != after)
        if status.st_mode & stat.S_IXUSR:
            executable.append(path)
    return code._replace(executable=tuple(executable))


def _why_not_kept(status: os.stat_result, room: int) -> str | None:
    if not stat.S_ISREG(status.st_mode):
        return "it is a submodule with changes of its own" if stat.S_ISDIR(status.st_mode) else "it is a link"
    if status.st_size > MOST_FILE_BYTES:
        return f"it is larger than {formatting.size(MOST_FILE_BYTES)}"
    return f"the record holds only {formatting.size(MOST_BYTES)}" if status.st_size > room else None
