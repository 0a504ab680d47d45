"""Changes paths into the working tree to those of its copy, for `muster rerun --exact`."""

import os
import re

from muster.errors import UsageError
from muster.provenance.code import is_under, spelled_from

_PATH_START = r"(?:(?<![\w./~}-])|(?<=://))"  # Not the middle of a relative path or a URL, but file:///path counts.
_PATH_REST = r"""[^\s:,;=&|<>'"()\[\]{}]*"""


class CopyPaths:
    """The paths of a copy of the working tree `original`, for a command that was typed in `launched_in`.

    The copy is made in the new directory `top`. If the command was typed outside the working tree, `top` stands for
    the directory that holds both, so that relative paths from one to the other still work.
    """

    def __init__(self, original: str, launched_in: str, top: str) -> None:
        self._original, self._launched_in, self._top = original, launched_in, top
        self._original_top = os.path.commonpath([original, launched_in])
        self._absolute_path = re.compile(rf"{_PATH_START}(?:{re.escape(original)}|~?/(?!/)){_PATH_REST}")
        self.root, self.folder = self.path_for(original), self.path_for(launched_in)
        self.lacking: dict[str, None] = {}  # The paths that the command names, and that only the working tree has.

    def absolute(self, path: str) -> str:
        """Return a path of the original command in full."""
        return spelled_from(self._original, os.path.join(self._launched_in, os.path.expanduser(path)))

    def is_inside(self, path: str) -> bool:
        """Return whether a path has a place in the copy."""
        return any(is_under(self.absolute(path), folder) for folder in (self._original, self._launched_in))

    def path_for(self, path: str) -> str:
        """Return a path's place in the copy."""
        return os.path.normpath(os.path.join(self._top, os.path.relpath(self.absolute(path), self._original_top)))

    def has(self, path: str) -> bool:
        """Return whether a path has a place in the copy, and exists there."""
        return self.is_inside(path) and os.path.exists(self.path_for(path))

    def link(self, path: str) -> None:
        """Make a file or directory of the working tree appear in the copy."""
        original, place = self.absolute(path), self.path_for(path)
        if not self.is_inside(path) or not os.path.exists(original):
            raise UsageError(f"--link {path}: {self._original} has no {original}")
        if not self.has(path):
            if os.path.islink(place):  # git holds a relative link, which leads nowhere from the copy.
                os.unlink(place)
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.symlink(original, place)
        elif os.path.isdir(original) and not os.path.islink(place):
            for name in os.listdir(original):  # git holds a part of it, such as data/prepare.py.
                if os.path.exists(os.path.join(original, name)):
                    self.link(os.path.join(original, name))

    def argument(self, word: str) -> str:
        """Return an argument as it must be in the copy. Absolute paths change anywhere in it, as in `sh -c "cd /a"`."""
        name, equals, value = word.rpartition("=")
        word = name + equals + self._relative_path(value)
        return self._absolute_path.sub(lambda found: self._moved(found[0]), word)

    def search_path(self, value: str) -> str:
        """Return a variable such as PATH as it must be in the copy. It still finds what only the working tree has."""
        entries = []
        for entry in value.split(os.pathsep):
            if entry and self.has(entry) and os.path.isabs(entry):
                entry = self.path_for(entry)
            elif entry and not self.has(entry) and not os.path.isabs(entry):
                entry = self.absolute(entry)
            entries.append(entry)
        return os.pathsep.join(entries)

    def _relative_path(self, path: str) -> str:
        """Make a relative path absolute if, from the copy, it would not lead to the right place."""
        if not path or path.startswith(("/", "~")):
            return path
        is_same_place = os.path.normpath(os.path.join(self.folder, path)) == self.path_for(path)
        if not self.is_inside(path) or not is_same_place or self._is_interpreter(path):
            return self.absolute(path) + "/" * path.endswith("/")
        self._note_if_lacking(path)
        return path

    def _moved(self, path: str) -> str:
        # Of a directory outside the working tree in which the command was typed, only recorded files move.
        is_recorded_file = self.has(path) and os.path.isfile(self.path_for(path))
        if not (is_under(self.absolute(path), self._original) or is_recorded_file) or self._is_interpreter(path):
            return path
        self._note_if_lacking(path)
        return self.path_for(path) + "/" * path.endswith("/")

    def _is_interpreter(self, path: str) -> bool:
        """Return whether a path is a program of a virtual environment, which works only where it was made."""
        is_in_bin = os.path.basename(os.path.dirname(path)) == "bin"
        return is_in_bin and os.path.exists(self.absolute(path)) and not self.has(path)

    def _note_if_lacking(self, path: str) -> None:
        if os.path.exists(self.absolute(path)) and not self.has(path):
            self.lacking[os.path.relpath(self.absolute(path), self._launched_in)] = None
