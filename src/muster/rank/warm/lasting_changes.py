"""Notice when a script has done something that must not be done twice, such as appending to a file."""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_EVENTS = frozenset(
    "os.mkdir os.remove os.rename os.rmdir os.link os.symlink os.truncate os.system os.fork os.posix_spawn "  # noqa: SIM905
    "subprocess.Popen builtins.input socket.connect sqlite3.connect".split()
)
_OWN_CODE = os.path.dirname(os.path.dirname(__file__))
_WRITES = os.O_WRONLY | os.O_RDWR


class LastingChanges:
    """Listens to Python's audit events until `stop`. What libraries do as they are imported does not count."""

    def __init__(self) -> None:
        self.any_made = False
        self.is_importing = False
        self._listener: Any = functools.partial(self._on_event)
        sys.addaudithook(self._listener)

    def stop(self) -> None:
        """An audit hook cannot be removed, so it is turned into a builtin that does nothing."""
        self._listener.__setstate__((slice, (), None, None))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event != "open" and event not in _EVENTS) or self.is_importing:
            return
        try:
            caller = sys._getframe().f_back
            file = caller.f_code.co_filename if caller else _OWN_CODE
            is_ours = file.startswith(_OWN_CODE) and not file.endswith("children.py")  # that wraps the script's calls
            self.any_made |= not is_ours and _is_lasting(event, arguments)
        except Exception:  # it would be raised in the script's call
            self.any_made = True
        if self.any_made:
            self.stop()


def _is_lasting(event: str, arguments: tuple[Any, ...]) -> bool:
    target = arguments[0] if arguments else None
    path = os.fsdecode(target) if isinstance(target, (str, bytes, os.PathLike)) else ""
    if "__pycache__" in path:
        return False
    if event == "open":  # a file that is written from its start can be written again
        return bool(path and arguments[2] & _WRITES) and not arguments[2] & os.O_TRUNC and not path.startswith("/dev/")
    return event != "os.mkdir" or not os.path.isdir(path)
