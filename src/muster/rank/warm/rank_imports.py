"""Serve a rank's imports from the warm parent's preloaded modules, wherever a real import would give the same."""

from __future__ import annotations

import _thread
import functools
import marshal
import os
import sys
import time

from .. import ipc
from ..import_hooks import intercept_loads
from . import env_vars, profile, source_search
from .patches import PatchDetector
from .recorder import ImportRecorder
from .trace import location_of, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .preloaded_import import PreloadedImport

RERUN_SETTINGS = "MUSTER_STARTED_OVER"  # the environment variable that carries a rank's settings across `exec`
_RERUN_WITHIN_SECONDS = 10.0  # after this, the script may have done work that must not be repeated

_IRREVERSIBLE_EVENTS = frozenset(
    "os.mkdir os.remove os.rename os.rmdir os.link os.symlink os.truncate os.system os.fork os.posix_spawn "  # noqa: SIM905
    "subprocess.Popen builtins.input socket.connect sqlite3.connect".split()
)
_MUSTER_FOLDER = os.path.dirname(os.path.dirname(__file__))
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR


class RankImports:
    """Hides the preloaded modules in a rank, and reveals each one when the script imports it.

    If an import would now behave differently than it did in the parent, a small library is simply imported again. A
    large library cannot be loaded twice in one process, so the rank reruns the script from the top with nothing
    preloaded. When it is too late for that, the script gets the preloaded library and a warning.
    """

    def __init__(self, imports: list[PreloadedImport], settings: dict[str, Any]) -> None:
        self._settings = settings
        self._unrevealed = list(imports)
        self._hidden = {name: preloaded for preloaded in imports for name in preloaded.modules}
        for preloaded in reversed(imports):
            preloaded.hide()
        self._lock = _thread.RLock()
        self._start_time, self._env, self._streams = time.monotonic(), env_vars.environment(), _streams()
        self._folder = os.getcwd()
        self._recorder = ImportRecorder(settings["record"], settings)
        self._patch_detector = PatchDetector()
        self._unsafe_count_before = 0
        self._cpus = os.sched_getaffinity(0)
        self._irreversible = _IrreversibleActions() if any(not each.can_reimport for each in imports) else None
        if main := _main_file(settings["kind"], settings["target"], settings["path"]):
            self._add_user_module("__main__", main)

    def install(self) -> None:
        """Start intercepting the script's imports."""
        intercept_loads(self._before_load, self._after_load)

    def _before_load(self, spec: Any) -> Any:
        if spec.name in self._hidden:
            with self._lock:
                if (module := self._use_preloaded(spec)) is not None:
                    return module
        if not spec.name.startswith("_muster_rank"):
            self._record_safely(self._record_load, spec)
        self._update_audit_hook()
        return None

    def _after_load(self, spec: Any, succeeded: bool) -> None:
        self._record_safely(self._record_loaded, spec, succeeded)
        self._update_audit_hook()

    def _update_audit_hook(self) -> None:
        """Stop listening to audit events, which costs time, once the rank can no longer rerun or has no reason to."""
        if self._irreversible:
            self._irreversible.is_importing = bool(self._recorder.trace.depth)
            if not self._unrevealed or self._is_too_late_to_rerun():
                self._irreversible.stop()
                self._irreversible = None

    def _record_safely(self, step: Callable[..., None], *args: Any) -> None:
        """Run a step of recording. It inspects arbitrary libraries' objects, and an error must not fail the import."""
        try:
            step(*args)
        except Exception:
            self._recorder.disable()

    def _record_load(self, spec: Any) -> None:
        location = location_of(spec)
        if location == "user" and spec.has_location:
            self._add_user_module(spec.name, spec.origin)
        elif location == "installed" and self._recorder.is_main_thread:
            if not self._recorder.trace.depth:
                self._record_patches()
                self._unsafe_count_before = len(self._recorder.unsafe)
            self._recorder.enter(spec)

    def _record_loaded(self, spec: Any, succeeded: bool) -> None:
        if self._recorder.trace.is_importing(spec):
            self._recorder.leave(succeeded=succeeded)
            self._finish_import(spec.name, len(self._recorder.unsafe) == self._unsafe_count_before)
        elif not self._recorder.trace.depth and location_of(spec) == "standard":
            with self._lock:
                self._patch_detector.add_standard_module(spec.name)

    def _finish_import(self, name: str, was_trusted: bool) -> None:
        if self._recorder.is_main_thread and not self._recorder.trace.depth:
            with self._lock:
                self._patch_detector.after_import(was_trusted=was_trusted)
                self._patch_detector.add_named_packages({package_of(name)})
            self._recorder.save()

    def _add_user_module(self, name: str, file: str) -> None:
        text = source_search.read(file) if file.endswith(".py") or name == "__main__" else ""
        if self._irreversible and "sys.stdin" in text:  # reading it raises no audit event
            self._irreversible.detected = True
        source = _, _, imported = profile.summarize_source(file, text)
        with self._lock:
            self._patch_detector.add_user_module(name, text, imported=imported)
        if self._recorder.is_main_thread:
            self._recorder.add_user_module(file, source)

    def _record_patches(self) -> None:
        trace = self._recorder.trace
        with self._lock:
            trace.patches = self._patch_detector.patches(with_stubs=not trace.depth)

    def _use_preloaded(self, spec: Any) -> Any:
        """Return the preloaded module, or None if it has to be imported afresh."""
        wanted = self._hidden.get(spec.name)
        if wanted is None:  # another thread was quicker
            return sys.modules.get(spec.name)
        self._record_safely(self._record_patches)
        for preloaded in self._with_needs(wanted):
            if preloaded in self._unrevealed:
                origin = (spec.name, spec.origin) if preloaded is wanted and spec.has_location else None
                self._check(preloaded, origin)
            if preloaded in self._unrevealed:
                self._reveal(preloaded)
        self._record_safely(self._finish_import, spec.name, True)
        return sys.modules.get(spec.name)

    def _with_needs(self, wanted: PreloadedImport) -> list[PreloadedImport]:
        """Return `wanted` and the hidden imports that it depends on, in the order in which they were made."""
        needed = {wanted}
        for preloaded in reversed(self._unrevealed):
            if preloaded in needed:
                needed.update(preloaded.needs)
        return [preloaded for preloaded in self._unrevealed if preloaded in needed]

    def _with_dependents(self, stale: PreloadedImport) -> list[PreloadedImport]:
        """Return `stale` and the hidden imports that depend on it."""
        found = [stale]
        for preloaded in self._unrevealed:
            if any(each in found for each in preloaded.needs):
                found.append(preloaded)
        return found

    def _check(self, preloaded: PreloadedImport, origin: tuple[str, str] | None) -> None:
        """Check that a preloaded import is still valid. If it is not, drop it, rerun the script, or warn."""
        reason = preloaded.context_difference(self._recorder.trace.patches, origin)
        if not reason and (difference := preloaded.other_difference(self._cpus)):
            reason = f"it {difference}"
            self._recorder.unsafe[preloaded.name] = preloaded.name, difference, profile.expiry_in_one_day(), "", ()
        if not reason:
            return
        affected = self._with_dependents(preloaded)
        can_reimport = all(each.can_reimport for each in affected)
        # A library that builds on a large one may have registered something there, which cannot be done twice.
        is_isolated = all(need.can_reimport for each in affected for need in each.needs)
        if not (can_reimport and is_isolated) and self._can_rerun():
            self._rerun_script(f"the preloaded {preloaded.name} cannot be used: {reason}")
        if can_reimport:
            for each in affected:
                self._forget(each)
        else:
            text = f"the warm start imported {preloaded.name} before the script started, but {reason}"
            advice = "It is too late to import it again. If that matters, run the job again, or use --cold"
            os.write(2, os.fsencode(f"muster: warning: {text}. {advice}.\n"))

    def _forget(self, preloaded: PreloadedImport) -> None:
        self._unrevealed.remove(preloaded)
        for name in preloaded.modules:
            self._hidden.pop(name, None)

    def _reveal(self, preloaded: PreloadedImport) -> None:
        if self._recorder.is_main_thread:
            self._recorder.add_preloaded(preloaded)
        if preloaded.effects.warnings:
            preloaded.effects.warn_again({file: name for name, file in preloaded.files.items()})
        preloaded.reveal()
        self._forget(preloaded)

    def _is_too_late_to_rerun(self) -> bool:
        distributed = sys.modules.get("torch.distributed.distributed_c10d")
        has_joined = getattr(getattr(distributed, "_world", None), "_default_pg", None) is not None
        has_optimizer = "torch._dynamo" in sys.modules  # creating an optimizer imports this
        return has_joined or has_optimizer or time.monotonic() - self._start_time > _RERUN_WITHIN_SECONDS

    def _can_rerun(self) -> bool:
        if not self._irreversible or self._irreversible.detected or self._is_too_late_to_rerun():
            return False
        return self._recorder.is_main_thread and self._streams == _streams()

    def _rerun_script(self, reason: str) -> NoReturn:
        """Replace this process with a fresh Python that runs the script with nothing preloaded."""
        for stream in (sys.stdout, sys.stderr):
            getattr(stream, "flush", int)()
        if not os.path.sameopenfile(1, 2):
            os.write(1, ipc.RERUN_MARKER + b"\n")
        os.write(2, ipc.RERUN_MARKER + os.fsencode(reason.replace("\n", " ")) + b"\n")
        settings = {**self._settings, "unsafe": self._recorder.unsafe, "guessed": True}
        env = {**self._env, **settings["hook_variables"], RERUN_SETTINGS: marshal.dumps(settings).hex()}
        os.chdir(self._folder)
        os.execve(sys.executable, settings["argv"], env)


def _streams() -> list[object]:
    try:
        return [os.fstat(fd)[1:3] for fd in (1, 2)]
    except OSError:
        return []


def _main_file(kind: str, target: str, path: list[str]) -> str | None:
    """Return the source file of the program's `__main__`, if it can be found."""
    stems = [os.path.join(entry, *target.split(".")) for entry in path] if kind == "module" else [target]
    endings = (f"{os.sep}__main__.py", ".py" if kind == "module" else "")
    return next((os.path.abspath(stem + end) for stem in stems for end in endings if os.path.isfile(stem + end)), None)


class _IrreversibleActions:
    """Detects that the script has done something that must not be done twice, such as appending to a file.

    It listens to Python's audit events until `stop` is called. What libraries do while being imported does not count.
    """

    def __init__(self) -> None:
        self.detected = False
        self.is_importing = False
        self._listener: Any = functools.partial(self._on_event)
        sys.addaudithook(self._listener)

    def stop(self) -> None:
        """Stop listening. An audit hook cannot be removed, so the hook is turned into a builtin that does nothing."""
        self._listener.__setstate__((slice, (), None, None))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (event != "open" and event not in _IRREVERSIBLE_EVENTS) or self.is_importing:
            return
        try:
            caller = sys._getframe().f_back
            file = caller.f_code.co_filename if caller else _MUSTER_FOLDER
            # Hook/children.py wraps the script's own calls.
            is_ours = file.startswith(_MUSTER_FOLDER) and not file.endswith("children.py")
            self.detected |= not is_ours and _is_irreversible(event, arguments)
        except Exception:  # an exception here would surface in the script's call
            self.detected = True
        if self.detected:
            self.stop()


def _is_irreversible(event: str, arguments: tuple[Any, ...]) -> bool:
    target = arguments[0] if arguments else None
    path = os.fsdecode(target) if isinstance(target, (str, bytes, os.PathLike)) else ""
    if "__pycache__" in path:
        return False
    if event == "open":  # a file that is truncated first can safely be written again
        return (
            bool(path and arguments[2] & _WRITE_FLAGS)
            and not arguments[2] & os.O_TRUNC
            and not path.startswith("/dev/")
        )
    return event != "os.mkdir" or not os.path.isdir(path)
