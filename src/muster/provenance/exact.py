"""Moves a rerun into a copy of the recorded code, so that it neither imports from the working tree nor writes to it."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence

from muster import formatting
from muster.errors import MusterError, UsageError
from muster.paths import home_folder
from muster.provenance import checkout
from muster.provenance.facts import Facts
from muster.provenance.record import Code
from muster.provenance.rerun import Rerun

COPIES = "reruns"  # In MUSTER_HOME. `muster clean` leaves them alone, because they hold the jobs' output.


def move_to_copy(
    rerun: Rerun,
    facts: Facts,
    code: Code,
    files: dict[str, str | None],
    links: Sequence[str],
    say: Callable[[str], None],
) -> Rerun:
    """Make the copy, and return the rerun as it runs there."""
    parent = os.path.join(home_folder(), COPIES)
    try:
        os.makedirs(parent, exist_ok=True)
        copy = _Copy(code.root, tempfile.mkdtemp(prefix=f"{facts.run.name}-", dir=parent), rerun.folder)
    except OSError as error:
        raise MusterError(f"cannot make a directory in {parent}: {error.strerror}") from None
    try:
        checkout.rebuild(code, files, copy.root)
        os.makedirs(copy.folder, exist_ok=True)
        for path in links:
            copy.link(path)
    except BaseException:
        shutil.rmtree(copy.root, ignore_errors=True)
        raise
    if not code.commit:
        say("the run had no git commit, so the copy has only its script, the files that it named, and those beside it")
    # An editable install, or PYTHONPATH, would lead the ranks back to the working tree.
    search_path = (os.environ | rerun.restored).get("PYTHONPATH", "").split(os.pathsep)
    search_path += [folder for folder in facts.import_folders if copy.has(folder) and folder != rerun.folder]
    search_path = [copy.path_for(entry) if copy.has(entry) else entry for entry in search_path if entry]
    restored = rerun.restored | ({"PYTHONPATH": os.pathsep.join(dict.fromkeys(search_path))} if search_path else {})
    flags = [rerun.flags[0], *map(copy.word_for, rerun.flags[1:])]
    program = list(map(copy.word_for, rerun.program))
    if copy.lacking:
        names, first = formatting.listing(list(copy.lacking)), next(iter(copy.lacking))
        say(f"the copy lacks {names}, which git does not hold; if the job reads that, add `--link {first}`")
    elif not links:
        say("the copy has nothing that git ignores, such as data; `--link PATH` adds that")
    return Rerun(flags, program, copy.folder, restored)


class _Copy:
    """The new directory `root`, which stands for the working tree `original`."""

    def __init__(self, original: str, root: str, launched_in: str) -> None:
        self._original, self.root, self._launched_in = original, root, launched_in
        self.folder = self.path_for(launched_in)
        self.lacking: dict[str, None] = {}  # The paths that the command names, and that only the working tree has.

    def path_for(self, path: str) -> str:
        """Return the place in the copy of a path inside the working tree."""
        return os.path.normpath(os.path.join(self.root, os.path.relpath(self._absolute(path), self._original)))

    def has(self, path: str) -> bool:
        """Return whether a path is inside the working tree, and exists in the copy too."""
        return self._is_inside(path) and os.path.lexists(self.path_for(path))

    def link(self, path: str) -> None:
        """Make a file or directory of the working tree appear in the copy."""
        if not self._is_inside(path) or not os.path.exists(self._absolute(path)):
            raise UsageError(f"--link {path}: {self._original} has no {self._absolute(path)}")
        if not self.has(path):
            os.makedirs(os.path.dirname(self.path_for(path)), exist_ok=True)
            os.symlink(self._absolute(path), self.path_for(path))
        elif os.path.isdir(self._absolute(path)) and not os.path.islink(self.path_for(path)):
            for name in os.listdir(self._absolute(path)):  # git holds a part of it, such as data/prepare.py.
                self.link(os.path.join(path, name))

    def word_for(self, word: str) -> str:
        """Return an argument as it must be in the copy. Only one that is a path, or `name=path`, changes."""
        name, equals, path = word.partition("=") if "=" in word and not word.startswith("/") else ("", "", word)
        exists = bool(path) and os.path.lexists(self._absolute(path))
        if path.startswith("../") and not self._is_inside(path):
            path = self._absolute(path)
        elif exists and self._is_inside(path) and not self.has(path) and _is_interpreter(path):
            path = self._absolute(path)  # A virtual environment is only read, and works only where it was made.
        elif path and self._is_inside(path):
            if exists and not self.has(path):
                self.lacking[os.path.relpath(self._absolute(path), self._launched_in)] = None
            path = self.path_for(path) if os.path.isabs(path) else path
        return name + equals + path

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._launched_in, path))

    def _is_inside(self, path: str) -> bool:
        return os.path.join(self._absolute(path), "").startswith(os.path.join(self._original, ""))


def _is_interpreter(path: str) -> bool:
    return os.path.basename(os.path.dirname(path)) == "bin"
