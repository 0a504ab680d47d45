"""Reads the state of the user's code: its commit, and the files that differ from that commit."""

import os
import stat
from collections.abc import Collection, Sequence

from muster import formatting
from muster.provenance import git
from muster.provenance.record import Code
from muster.provenance.redaction import Redactor

MOST_FILE_BYTES = 512 << 10
MOST_BYTES = 4 << 20
MOST_FILES = 1000
EVERYTHING = "."  # In `Code.left_out`, this stands for files that could not be listed.

SOURCE = (".py", ".pyx", ".sh", ".bash", ".sbatch", ".slurm", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
SETTINGS = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".jinja")
_NOT_THE_USERS = ("site-packages", "dist-packages", "node_modules", ".muster-sync")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def read_code(folder: str, words: Sequence[str], redactor: Redactor) -> Code:
    """Return the code of a command with these words that is run in `folder`.

    Of the files that git does not track, only code and settings count, since the rest are data and jobs' output.
    """
    named = [path for path in named_files(folder, words) if not is_installed(path)]
    script_folder = _script_folder(named) or folder
    repository = git.find_root(folder) or git.find_root(script_folder)
    code = Code(repository or (folder if is_under(script_folder, folder) else script_folder))
    named = [spelled_from(code.root, path) for path in named]
    changed = [*named, *_beside_script(named)]
    if repository:
        try:
            code, changed = _ask_git(repository, named)
        except git.GitError as error:
            code = code._replace(left_out={EVERYTHING: error.message})
    inside = [path for path in dict.fromkeys(changed) if is_under(path, code.root) or is_under(path, folder)]
    return _with_files(code, [os.path.relpath(path, code.root) for path in inside], redactor)


def named_files(folder: str, words: Sequence[str]) -> list[str]:
    """Return the paths of the code and settings that a command line names."""
    names = [word.rpartition("=")[2] for word in words]
    names += [f"{word.replace('.', '/')}.py" for word in words if word.replace(".", "").isidentifier()]  # Modules.
    paths = (os.path.normpath(os.path.join(folder, name)) for name in names)
    return [path for path in paths if path.endswith((*SOURCE, *SETTINGS, ".json")) and _is_small_file(path)]


def nearby_source(folder: str, words: Sequence[str]) -> list[str]:
    """Return the files that a command line names, and the Python files beside its script."""
    named = named_files(folder, words)
    return list(dict.fromkeys([*named, *_beside_script(named)]))


def is_under(path: str, folder: str) -> bool:
    """Return whether an absolute path is this directory, or lies inside it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def spelled_from(root: str, path: str) -> str:
    """Return an absolute path so that it starts with `root`, if it leads there through a link, as $PWD often does."""
    parts = os.path.normpath(path).split("/")
    for end in range(2, len(parts) + 1):
        if is_under(real := os.path.realpath("/".join(parts[:end])), root):
            return os.path.join(real, *parts[end:])
    return os.path.normpath(path)


def is_installed(path: str) -> bool:
    """Return whether a path belongs to a library, or to a copy of the user's code that some tool has made."""
    return not set(path.split("/")).isdisjoint(_NOT_THE_USERS)


def _is_small_file(path: str) -> bool:
    return os.path.isfile(path) and (path.endswith(SOURCE) or os.path.getsize(path) <= MOST_FILE_BYTES)


def _script_folder(named: list[str]) -> str | None:
    return next((os.path.realpath(os.path.dirname(path)) for path in named if path.endswith(SOURCE)), None)


def _beside_script(named: list[str]) -> list[str]:
    if not (folder := _script_folder(named)):
        return []
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(".py")][:MOST_FILES]


def _ask_git(root: str, named: list[str]) -> tuple[Code, list[str]]:
    """Return the commit, and the paths that differ from it, with the most telling first."""
    headers, changed = {}, []
    flags = ["--porcelain=v2", "--branch", "--no-renames", "--untracked-files=no", "--ignore-submodules=untracked"]
    for entry in git.paths(root, "status", *flags):
        if entry.startswith("# "):
            name, _, headers[name] = entry[2:].partition(" ")
        else:
            changed.append(entry.split(" ", 10 if entry.startswith("u") else 8)[-1])
    tags = {entry[2:]: entry[0] for entry in git.paths(root, "ls-files", "-v")}
    # `git status` does not look at a file that is marked --skip-worktree or --assume-unchanged.
    changed += [path for path, tag in tags.items() if tag in "Ssh" and os.path.isfile(os.path.join(root, path))]
    untracked_named = [path for path in named if os.path.relpath(path, root) not in tags]
    paths = [os.path.join(root, path) for path in [*changed, *_new_files(root, tags.keys())]]
    code = Code(
        root,
        commit=headers.get("branch.oid", "").replace("(initial)", ""),
        branch=headers.get("branch.head", "").replace("(detached)", ""),
        repository=git.common_folder(root),
    )
    return code, [*untracked_named, *paths]


def _new_files(root: str, tracked: Collection[str]) -> list[str]:
    """Return the untracked code and settings, those nearest to the top first."""
    folders = set(map(os.path.dirname, tracked))
    settings_folders = {os.path.dirname(path) for path in tracked if path.endswith(SETTINGS)} - {""}

    def is_users(path: str) -> bool:
        top, folder = os.path.join(root, path.partition("/")[0]), os.path.dirname(path)
        is_environment = any(os.path.exists(os.path.join(top, mark)) for mark in _ENVIRONMENT_MARKS)
        if is_environment or is_installed(path) or "wandb" in folder.split("/"):  # wandb keeps copies of the code.
            return False
        # Settings in a new directory are a job's output, as in Hydra's outputs/, unless it is like conf/model/.
        return path.endswith(SOURCE) or folder in folders or os.path.dirname(folder) in settings_folders

    patterns = [f"*{suffix}" for suffix in (*SOURCE, *SETTINGS)]
    untracked = git.paths(root, "ls-files", "--others", "--exclude-standard", "--", *patterns)
    return sorted(filter(is_users, untracked), key=lambda path: path.count("/"))


def _with_files(code: Code, paths: list[str], redactor: Redactor) -> Code:
    """Add the contents of the files, up to the limits."""
    room, executable = MOST_BYTES, []
    code = code._replace(files={}, masked={}, left_out=dict(code.left_out))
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
