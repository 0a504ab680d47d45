"""Serve a rank's imports from what the warm parent preloaded, wherever that gives what a real import would."""

from __future__ import annotations

import _thread
import marshal
import os
import sys
import time

from .. import ipc
from ..import_hook import intercept_loads
from . import profile, sources, variables
from .lasting_changes import LastingChanges
from .patches import PatchWatch
from .recorder import ImportRecorder
from .trace import home_of, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .preloaded import PreloadedImport

STARTED_OVER = "MUSTER_STARTED_OVER"  # carries a rank's settings into the process that replaces it
_START_OVER_WITHIN = 10.0  # seconds; later, the script may have done work that must not be repeated


class RankImports:
    """Hides the preloaded modules, and reveals each when the script imports it.

    If an import would now go otherwise than it went in the parent, a small library is simply imported again. A large
    one cannot be loaded twice in one process, so the rank starts over with nothing preloaded. When it is too late
    for that, the script gets the preloaded library and a warning.
    """

    def __init__(self, imports: list[PreloadedImport], settings: dict[str, Any]) -> None:
        self._settings = settings
        self._waiting = list(imports)
        self._hidden = {name: preloaded for preloaded in imports for name in preloaded.modules}
        for preloaded in reversed(imports):
            preloaded.hide()
        self._lock = _thread.RLock()
        self._began, self._env, self._streams = time.monotonic(), variables.environment(), _streams()
        self._folder = os.getcwd()
        self._recorder = ImportRecorder(settings["record"], settings)
        self._watch = PatchWatch()
        self._faults_before = 0
        self._cpus = os.sched_getaffinity(0)
        self._changes = LastingChanges() if any(not each.is_repeatable for each in imports) else None
        if main := _main_file(settings["kind"], settings["target"], settings["path"]):
            self._add_user_module("__main__", main)

    def install(self) -> None:
        intercept_loads(self._before_load, self._after_load)

    def _before_load(self, spec: Any) -> Any:
        if spec.name in self._hidden:
            with self._lock:
                if (module := self._take(spec)) is not None:
                    return module
        if not spec.name.startswith("_muster_rank"):
            self._learn(self._note_load, spec)
        self._review_changes()
        return None

    def _after_load(self, spec: Any, succeeded: bool) -> None:
        self._learn(self._note_loaded, spec, succeeded)
        self._review_changes()

    def _review_changes(self) -> None:
        """Listening costs time, so it ends once the rank could not start over, or has no reason left to."""
        if self._changes:
            self._changes.is_importing = bool(self._recorder.trace.depth)
            if not self._waiting or self._is_too_late():
                self._changes.stop()
                self._changes = None

    def _learn(self, step: Callable[..., None], *args: Any) -> None:
        """Learning looks into any library's objects, and a fault there must not fail the script's import."""
        try:
            step(*args)
        except Exception:
            self._recorder.give_up()

    def _note_load(self, spec: Any) -> None:
        home = home_of(spec)
        if home == "user" and spec.has_location:
            self._add_user_module(spec.name, spec.origin)
        elif home == "installed" and self._recorder.is_following:
            if not self._recorder.trace.depth:
                self._note_patches()
                self._faults_before = len(self._recorder.unsafe)
            self._recorder.enter(spec)

    def _note_loaded(self, spec: Any, succeeded: bool) -> None:
        if self._recorder.trace.is_importing(spec):
            self._recorder.leave(succeeded=succeeded)
            self._finish_import(spec.name, len(self._recorder.unsafe) == self._faults_before)
        elif not self._recorder.trace.depth and home_of(spec) == "standard":
            with self._lock:
                self._watch.add_standard_module(spec.name)

    def _finish_import(self, name: str, was_trusted: bool) -> None:
        if self._recorder.is_following and not self._recorder.trace.depth:
            with self._lock:
                self._watch.after_import(was_trusted=was_trusted)
                self._watch.add_named_packages({package_of(name)})
            self._recorder.save()

    def _add_user_module(self, name: str, file: str) -> None:
        text = sources.read(file) if file.endswith(".py") or name == "__main__" else ""
        if self._changes and "sys.stdin" in text:  # reading it raises no audit event
            self._changes.any_made = True
        source = profile.summarize_source(file, text)
        with self._lock:
            self._watch.add_user_module(name, text, imported=source[2])
        if self._recorder.is_following:
            self._recorder.add_user_module(file, source)

    def _note_patches(self) -> None:
        trace = self._recorder.trace
        with self._lock:
            trace.patches = self._watch.patches(with_stubs=not trace.depth)

    def _take(self, spec: Any) -> Any:
        """Return the preloaded module, or None if it has to be imported afresh."""
        wanted = self._hidden.get(spec.name)
        if wanted is None:  # another thread was quicker
            return sys.modules.get(spec.name)
        self._learn(self._note_patches)
        for preloaded in self._with_needs(wanted):
            if preloaded in self._waiting:
                origin = (spec.name, spec.origin) if preloaded is wanted and spec.has_location else None
                self._check(preloaded, origin)
            if preloaded in self._waiting:
                self._reveal(preloaded)
        self._learn(self._finish_import, spec.name, True)
        return sys.modules.get(spec.name)

    def _with_needs(self, wanted: PreloadedImport) -> list[PreloadedImport]:
        needed = {wanted}
        for preloaded in reversed(self._waiting):
            if preloaded in needed:
                needed.update(preloaded.needs)
        return [preloaded for preloaded in self._waiting if preloaded in needed]

    def _with_dependents(self, stale: PreloadedImport) -> list[PreloadedImport]:
        found = [stale]
        for preloaded in self._waiting:
            if any(each in found for each in preloaded.needs):
                found.append(preloaded)
        return found

    def _check(self, preloaded: PreloadedImport, origin: tuple[str, str] | None) -> None:
        """Forget the import, or start over, if it is stale."""
        reason = preloaded.context_difference(self._recorder.trace.patches, origin)
        if not reason and (fault := preloaded.other_difference(self._cpus)):
            reason = f"it {fault}"
            self._recorder.unsafe[preloaded.name] = preloaded.name, fault, profile.for_a_day(), "", ()
        if not reason:
            return
        affected = self._with_dependents(preloaded)
        is_repeatable = all(each.is_repeatable for each in affected)
        # A library that builds on a large one may have registered something there, which cannot be done twice.
        is_isolated = all(need.is_repeatable for each in affected for need in each.needs)
        if not (is_repeatable and is_isolated) and self._can_start_over():
            self._start_over(f"the preloaded {preloaded.name} cannot be used: {reason}")
        if is_repeatable:
            for each in affected:
                self._forget(each)
        else:
            text = f"{preloaded.name} was imported before the script started, and {reason}"
            advice = "It is too late to import it again. If that matters, run the job again, or use --cold"
            os.write(2, os.fsencode(f"muster: warning: {text}. {advice}.\n"))

    def _forget(self, preloaded: PreloadedImport) -> None:
        self._waiting.remove(preloaded)
        for name in preloaded.modules:
            self._hidden.pop(name, None)

    def _reveal(self, preloaded: PreloadedImport) -> None:
        if self._recorder.is_following:
            self._recorder.add_preloaded(preloaded)
        if preloaded.effects.warnings:
            preloaded.effects.warn_again({file: name for name, file in preloaded.files.items()})
        preloaded.reveal()
        self._forget(preloaded)

    def _is_too_late(self) -> bool:
        distributed = sys.modules.get("torch.distributed.distributed_c10d")
        has_joined = getattr(getattr(distributed, "_world", None), "_default_pg", None) is not None
        has_optimizer = "torch._dynamo" in sys.modules  # making one imports this
        return has_joined or has_optimizer or time.monotonic() - self._began > _START_OVER_WITHIN

    def _can_start_over(self) -> bool:
        if not self._changes or self._changes.any_made or self._is_too_late():
            return False
        return self._recorder.is_following and self._streams == _streams()

    def _start_over(self, reason: str) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            getattr(stream, "flush", int)()
        if not os.path.sameopenfile(1, 2):
            os.write(1, ipc.STARTING_OVER + b"\n")
        os.write(2, ipc.STARTING_OVER + os.fsencode(reason.replace("\n", " ")) + b"\n")
        settings = {**self._settings, "unsafe": self._recorder.unsafe, "guessed": True}
        env = {**self._env, **settings["hook_variables"], STARTED_OVER: marshal.dumps(settings).hex()}
        os.chdir(self._folder)
        os.execve(sys.executable, settings["argv"], env)


def _streams() -> list[object]:
    try:
        return [os.fstat(fd)[1:3] for fd in (1, 2)]
    except OSError:
        return []


def _main_file(kind: str, target: str, path: list[str]) -> str | None:
    stems = [os.path.join(entry, *target.split(".")) for entry in path] if kind == "module" else [target]
    endings = (f"{os.sep}__main__.py", ".py" if kind == "module" else "")
    return next((os.path.abspath(stem + end) for stem in stems for end in endings if os.path.isfile(stem + end)), None)
