"""Replaying a script's imports in the warm parent.

An import cannot be undone. So before each one a standby is forked, and if the import proves unsafe, or crashes, this
process ends and the standby takes its place, holding everything that came before.
"""

from __future__ import annotations

import os
import sys
import time

from .. import ipc
from ..paths import display, first_path_entry
from . import fork_safety

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from ..analysis.leading_imports import Step

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class _TookOver(Exception):
    """Raised in a standby when the process that it stood by for has ended."""


class Preloader:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = order
        self._watch = fork_safety.Watch(self._give_up)
        self._libraries: list[str] = []
        self._standby: tuple[int, int] | None = None  # its pid, and the pipe to it
        self._standby_modules = 0

    def run(self, plans: int) -> dict[str, Any]:
        began = time.monotonic()
        steps, stop = ipc.receive(plans) or ([], "the script could not be read")
        # With this, torch.cuda.is_available() asks NVML, and leaves CUDA alone.
        original = os.environ.get(_NVML_CHECK)
        os.environ[_NVML_CHECK] = "1"
        sys.path.insert(0, entry := first_path_entry(self._order["kind"], self._order["target"]))
        with self._watch:
            unsafe = self._replay(steps, forbidden=self._order["late"])
            wanted, extra_steps, written = ipc.receive(plans) or (["unknown"], [], [])
            if "torch" in sys.modules:
                self._replay(extra_steps, forbidden=[*self._order["late"], *written])
        sys.path.remove(entry)
        if _NVML_CHECK not in self._watch.written:
            del os.environ[_NVML_CHECK]
            os.environ.update({} if original is None else {_NVML_CHECK: original})
        missed = any(name not in sys.modules for name in wanted)
        return {
            "pid": os.getpid(),
            "libraries": self._libraries,
            "has_torch": "torch" in sys.modules,
            "asked": sorted(self._watch.asked),
            "seconds": time.monotonic() - began,
            "reason": unsafe or (stop if missed else None),
        }

    def _replay(self, steps: list[Step], forbidden: list[str]) -> str | None:
        """Returns why it stopped early, if it did."""
        self._watch.forbidden = set(forbidden)
        try:
            for step in steps:
                self._import(*step)
        except _TookOver as reason:
            return str(reason)
        self._dismiss_standby()
        return None

    def _import(self, statement: str, library: str | None, module: str, file: str, line: int) -> None:
        loaded = len(sys.modules)
        # The standard library is quick to import again, so it does not earn a standby of its own.
        if self._standby is None or (library and loaded != self._standby_modules):
            self._replace_standby()
        self._tell_standby("importing", f"`{statement}` ({display(file)}:{line})")
        try:
            # Warnings and their filters go by the importer's name, file and line.
            exec(compile("\n" * (line - 1) + statement, file, "exec"), {"__name__": module})
        except BaseException as error:
            self._give_up(f"fails with {type(error).__name__}")
        if len(sys.modules) != loaded and (hazard := fork_safety.hazard()):
            self._give_up(hazard)
        if library and library not in self._libraries:
            self._libraries.append(library)
        self._tell_standby("imported", self._libraries)

    def _replace_standby(self) -> None:
        self._dismiss_standby()
        reading, writing = os.pipe()
        pid = fork_safety.fork()
        if pid:
            os.close(reading)
            self._standby, self._standby_modules = (pid, writing), len(sys.modules)
            return
        os.close(writing)
        told: dict[str, Any] = {"importing": "an import", "why": "ends the interpreter"}
        while "done" not in told and (news := ipc.receive(reading)):
            told.update([news])
        os.close(reading)
        self._libraries = [name for name in told.get("imported", self._libraries) if name in sys.modules]
        raise _TookOver(f"{told['importing']} {told['why']}")

    def _dismiss_standby(self) -> None:
        if self._standby:
            pid, pipe = self._standby
            os.kill(pid, 9)  # before the pipe closes, which would tell it to take over
            os.close(pipe)
            self._standby = None

    def _tell_standby(self, key: str, value: Any) -> None:
        if self._standby:
            ipc.send(self._standby[1], (key, value))

    def _give_up(self, why: str) -> NoReturn:
        self._tell_standby("why", why)
        self._tell_standby("done", True)
        os._exit(0)
