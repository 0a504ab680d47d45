"""Make a plan's imports in the warm parent, and leave out those that turn out to be unsafe.

An import cannot be undone, so the warm parent forks a backup of itself from time to time. If an import turns out to be
unsafe, or crashes the interpreter, the warm parent exits and the backup takes its place. The backup continues without
the module at fault and the modules that were importing it, but with the other libraries that those need.
"""

from __future__ import annotations

import os
import sys
import time

from .. import ipc
from ..import_hooks import intercept_loads
from ..paths import display_path, is_installed
from . import env_vars, fork_safety, profile, source_search
from .observer import ImportObserver
from .preloaded_import import PreloadedImport, module_names_in
from .side_effects import IMPORTER
from .trace import ENV_CHANGES, PATCHES, ImportTrace, location_of, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, NoReturn

    from .profile import SafeImport, UnsafeImport
    from .source_search import Signature
    from .trace import Context, TraceEntry

_MAX_SECONDS_PER_BACKUP = 2.0  # the most importing that a backup may have to repeat
_MAX_MODULES_FOR_CHEAP_FORK = 1000  # after a fork, this process takes a page fault on each of its pages again
_QUICK_IMPORT_SECONDS = 0.2
_RANDOM_MODULES = ("random", "numpy.random", "torch")


class PreloadPlan:
    """The imports that a launch is expected to make. A guessed `from module import a, b` is named `module:a,b`.

    `unpredictable` maps each environment variable whose value cannot be predicted to the reason. `edited` are those
    among them that the script may now set at another point than the trace shows.
    """

    def __init__(
        self,
        trace: list[TraceEntry],
        unpredictable: dict[str, str],
        unsafe: dict[str, UnsafeImport],
        proven: dict[str, SafeImport],
        edited: Iterable[str] = (),
    ) -> None:
        self.trace = list(trace)
        self.unsafe = unsafe
        self.proven = proven  # imports that were safe before and patched nothing; each is checked only at its end
        self._unpredictable = unpredictable
        self._traced_env_vars = {name for _, _, context in trace for name, _, _ in context[ENV_CHANGES]}.difference(
            edited
        )

    def unpredictable_at(self, context: Context) -> dict[str, str]:
        """Return the environment variables whose values are unknown when an import is made, each with the reason."""
        already_set = {name for name, _, _ in context[ENV_CHANGES]}
        return {
            name: why
            for name, why in self._unpredictable.items()
            if name in already_set or name not in self._traced_env_vars
        }

    def why_unsafe(self, module: str) -> UnsafeImport | None:
        """Return why a module or one of its parent packages cannot be preloaded, or None if it can."""
        parts = module.split(".")
        names = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
        return next((self.unsafe[name] for name in names if name in self.unsafe), None)

    def next_import(self, done: set[str]) -> int | None:
        """Return the index of the first entry that is safe, is not loaded, and is not nested in a safe entry."""
        enclosing_depth = None
        for index, (name, depth, _) in enumerate(self.trace):
            if enclosing_depth is not None and depth > enclosing_depth:
                continue
            enclosing_depth = None if self.why_unsafe(name.partition(":")[0]) else depth
            if enclosing_depth is not None and name not in sys.modules and name not in done:
                return index
        return None

    def leave_out(self, index: int, finding: UnsafeImport, importers: list[str], reached: list[TraceEntry]) -> None:
        """Replace an entry that proved unsafe by the imports that it had made until then."""
        name, depth, context = self.trace[index]
        module, _, members = name.partition(":")
        if self.proven.pop(name, None):  # import it again with every check on, to find the module at fault
            return
        culprit, *_ = finding
        self.unsafe.update(dict.fromkeys([culprit, *importers], finding))
        if not members and not self.why_unsafe(module):
            self.unsafe[module] = finding
        reached = [(each, depth + inner_depth, its_context) for each, inner_depth, its_context in reached]
        self.trace[index : index + 1] = [*reached, (module, depth, context)]

    def explain(self) -> str | None:
        """Return a message that says which libraries each rank has to import itself, and why."""
        libraries = dict.fromkeys(entry for entry, depth, _ in self.trace if not depth)
        first_affected: dict[tuple[str, str], str] = {}
        for entry in reversed(libraries):
            library = entry.partition(":")[0]
            if finding := self.why_unsafe(library):
                culprit, why, *_ = finding
                first_affected[culprit, why] = library
        sentences = [
            f"each rank imports {library} itself, because {'it' if culprit == library else culprit} {why}"
            for (culprit, why), library in reversed(first_affected.items())
        ]
        return "; ".join(sentences[:3]) or None


class _SkipImport(BaseException):
    """Aborts an import before any of the module has run, so that the backup process is not needed."""


class Preloader:
    """Makes the imports of a `PreloadPlan` in this process. `path` is `sys.path` as the script will find it."""

    def __init__(self, path: list[str]) -> None:
        self._observer = ImportObserver()
        self.imports = self._observer.imports
        self.imported_anything = False  # in the last `run`
        self._path = path
        self._env: dict[str, str] = {}
        self._plan = PreloadPlan([], {}, {}, {})
        self._per_rank_env_vars: list[str] = []
        self._unpredictable: dict[str, str] = {}  # for the current import
        self._trace = ImportTrace({}, [], (), [])
        self._env_reads = env_vars.ReadTracker(self._on_read)
        self._current: PreloadedImport | None = None
        self._baseline = fork_safety.ProcessBaseline()
        self._start_time = 0.0
        self._probes: list[object] = []
        self._backup: tuple[int, int] | None = None  # its pid, and the pipe to it
        self._backup_due = 0.0
        self._killed_backups: list[int] = []
        self._is_proven_safe = False
        self._index = 0  # the current import's position in the plan
        self._signatures: dict[str, Signature] = {}  # of the imported files, and the folders that packages are in

    def outdated(self, plan: PreloadPlan, changed_env_vars: list[str]) -> str | None:
        """Return why the earlier imports do not suit this plan, or None if they do."""
        for name in changed_env_vars:
            if env_vars.is_read_at_start(name) or any(each.reads(name) for each in self.imports):
                return f"the environment variable {name} has changed"
        for path, signature in self._signatures.items():
            if source_search.signature(path) != signature:
                return f"{display_path(path)} has changed"
        own_folders = [entry for entry in self._path if not is_installed(entry + os.sep)]
        for name in sorted(module_names_in(own_folders) & sys.modules.keys() - {"__main__", "sitecustomize"}):
            for file in (os.path.join(folder, f"{name}.py") for folder in own_folders):
                if self.imports and os.path.isfile(file):
                    return f"{display_path(file)} may take the place of a module that was imported"
        contexts = {name: context for name, _, context in plan.trace}
        for each in self.imports:
            if problem := self._why_stale(each, plan, contexts.get(each.name)):
                return f"{each.name} has to be imported again: {problem}"
        return None

    def _why_stale(self, preloaded: PreloadedImport, plan: PreloadPlan, context: Context | None) -> str | None:
        """Return why one earlier import would go differently under this plan, or None."""
        if preloaded.arguments_read not in (None, sys.argv[1:]):
            return "it reads the script's arguments, which have changed"
        if problem := preloaded.changed_file():
            return f"it {problem}"
        if context is None:
            return None
        expected = self._environment_for(context, env_vars.environment(), before=preloaded)
        unpredictable = plan.unpredictable_at(context)
        for name in env_vars.differing(preloaded.effects.env_before, expected):
            if name not in unpredictable and preloaded.reads(name):
                return f"it reads the environment variable {name}, which now has another value"
        for name, why in unpredictable.items():
            if preloaded.reads(name):
                return f"it reads the environment variable {name}, which {why}"
        if culprit := next((name for name in plan.unsafe if name in preloaded.modules), None):
            module, why, *_ = plan.unsafe[culprit]
            return f"{module} {why}"
        return preloaded.uses_patch(context[PATCHES])

    def run(self, plan: PreloadPlan, per_rank_env_vars: list[str], secrets: list[str]) -> None:
        """Make the plan's imports that this process has not made yet. Add those that prove unsafe to `plan.unsafe`."""
        self._plan, self._env, self.imported_anything = plan, env_vars.environment(), False
        self._per_rank_env_vars = per_rank_env_vars
        self._trace = ImportTrace(self._env, self._path, per_rank_env_vars, secrets)
        own_path, folder = list(sys.path), os.getcwd()
        done: set[str] = set()
        while (index := plan.next_import(done)) is not None:
            name, _, context = plan.trace[index]
            self._is_proven_safe = name in plan.proven
            if self._renew_backup(package_of(name.partition(":")[0])):
                done.clear()
            else:
                self._index = index
                self._import(name, context)
                done.add(name)
        self._kill_backup()
        while self._killed_backups:
            os.waitpid(self._killed_backups.pop(), 0)
        env_vars.apply(env_vars.changes_between(env_vars.environment(), self._env))
        sys.path[:] = own_path
        os.chdir(folder)
        for entry in [entry for entry in sys.path_importer_cache if not is_installed(os.path.join(str(entry), ""))]:
            del sys.path_importer_cache[entry]
        folders = [entry for entry in self._path if is_installed(entry + os.sep)]
        self._signatures.update({folder: source_search.signature(folder) for folder in folders})

    def _environment_for(
        self, context: Context, env: dict[str, str], before: PreloadedImport | None = None
    ) -> dict[str, str]:
        """Return `env` with what earlier libraries set, and then what the script is expected to have set."""
        merged: dict[str, Any] = dict(env)
        for each in self.imports[: self.imports.index(before) if before else None]:
            merged.update(each.effects.variables)
        merged.update({name: value for name, _, value in context[ENV_CHANGES] if value is not ...})
        return {name: value for name, value in merged.items() if value is not None}

    def _enter_context(self, context: Context) -> None:
        """Set the environment, `sys.path` and the working directory as the script will have them at this import."""
        _, front, back, folder, patches = context
        # This makes torch.cuda.is_available() ask NVML, which does not initialise CUDA.
        env = {**self._environment_for(context, self._env), env_vars.NVML_CHECK: "1"}
        env_vars.apply(env_vars.changes_between(env_vars.environment(), env))
        sys.path[:] = self._path
        for path in (each.effects.path for each in self.imports):
            if path.new != path.old:
                path.assign(path.new)
        sys.path[:] = dict.fromkeys([*front, *sys.path, *back])
        if os.path.isdir(folder):
            os.chdir(folder)
        self._trace.entries, self._trace.patches = [], patches
        self._unpredictable = self._plan.unpredictable_at(context)

    def _import(self, entry: str, context: Context) -> None:
        """Make one import of the plan under observation. If it proves unsafe, exit so that the backup takes over."""
        name, _, members = entry.partition(":")
        self._enter_context(context)
        self._current = preloaded = PreloadedImport(name, context[PATCHES])
        self._baseline, self._start_time = fork_safety.ProcessBaseline(), time.monotonic()
        code = compile(f"from {name} import {members}" if members else "__import__(name)", IMPORTER, "exec")
        self._send_to_backup((name, "crashes or exits the interpreter", profile.expiry_in_one_day(), "", ()))
        is_new_library = package_of(name) not in sys.modules  # a library patches others when it is first imported
        self._observer.begin(preloaded, may_patch=is_new_library and not self._is_proven_safe)
        remove_hook = intercept_loads(self._before_load, self._after_load)
        self._env_reads.start()
        try:
            exec(code, {"__name__": "__main__", "name": name})
        except (Exception, _SkipImport):
            pass  # a module or name does not exist; if a library itself fails, this process has already exited
        self._env_reads.stop()
        remove_hook()
        preloaded.trace, preloaded.scanned_env = self._trace.entries, self._env_reads.scanned
        self._observer.end()
        # The script might install another version before it imports the library. For a large library only the top-level
        # file is checked, because checking all of torch's files would be slow.
        preloaded.files_read.update(
            {file: () for name, file in preloaded.files.items() if preloaded.can_reimport or "." not in name}
        )
        # Taken only now, because the import may also have written these files.
        preloaded.files_read = {path: source_search.signature(path) for path in preloaded.files_read}
        if preloaded.modules:
            self.imported_anything = True
            self._check(package_of(name))
            preloaded.effects.random_words = self._baseline.random_words_drawn()
            # A small library is cheap to import in each rank.
            if preloaded.effects.random_words and preloaded.can_reimport:
                self._reject_import(fork_safety.USES_RANDOM)
            self._signatures.update({file: source_search.signature(file) for file in preloaded.files.values()})
            self._record_proven(entry, preloaded)

    def _record_proven(self, entry: str, preloaded: PreloadedImport) -> None:
        """Record that an import was safe, so that the next launch can skip the costly checks.

        A patching import is not.
        """
        if any(change.replaces_function for change in preloaded.effects.changes) and self._observer.checks_for_patches:
            return
        for name in [entry, *(name for name, depth, _ in preloaded.trace if not depth)]:
            if file := getattr(sys.modules.get(package_of(name.partition(":")[0])), "__file__", None):
                self._plan.proven[name] = file, source_search.signature(file)

    def _before_load(self, spec: Any) -> None:
        location = location_of(spec)
        if location == "user" and not self._trace.depth:
            raise _SkipImport
        if location == "user" and spec.has_location:
            self._reject_import(f"runs {display_path(spec.origin)}, which is not an installed library")
        if location != "installed":
            return
        finding = self._plan.unsafe.get(spec.name) or self._patch_finding(spec)
        if finding and not self._trace.depth:
            self._plan.unsafe[spec.name] = finding
            raise _SkipImport
        if finding:
            self._exit_to_backup(finding)
        self._trace.enter(spec)
        self._probes.append(self._is_proven_safe or fork_safety.quick_probe())
        if self._trace.depth == 1:
            self._send_to_backup(profile.unsafe(spec, "crashes or exits the interpreter", profile.expiry_in_one_day()))

    def _patch_finding(self, spec: Any) -> UnsafeImport | None:
        """Return why a module is unsafe if it uses something that the script patches before importing it."""
        if not self._trace.patches:
            return None
        importers = [spec, *self._trace.stack]
        is_small = all(source_search.is_small_library(each.origin or "", package_of(each.name)) for each in importers)
        patch = source_search.first_patch_used(spec.origin or "", spec.name, self._trace.patches, is_small=is_small)
        return patch and profile.unsafe(
            spec, f"uses {source_search.describe_patch(patch)}, which the script changes first", patch
        )

    def _after_load(self, spec: Any, succeeded: bool) -> None:
        if spec.name in _RANDOM_MODULES:
            self._baseline.record_generators()
        if not self._trace.is_importing(spec):
            return
        has_new_binary = bool(self._unpredictable) and (spec.origin or "").endswith(".so")
        if self._probes.pop() != (self._is_proven_safe or fork_safety.quick_probe()) or has_new_binary:
            self._check(package_of(spec.name))
            self._probes[:] = [self._is_proven_safe or fork_safety.quick_probe()] * len(self._probes)
        if not succeeded and self._trace.depth == 1:
            self._reject_import(
                f"fails with {getattr(sys.exc_info()[0], '__name__', 'an error')}", profile.expiry_in_one_day()
            )
        self._trace.leave(succeeded=succeeded)

    def _check(self, package: str) -> None:
        """Reject the import if it has made forking unsafe, or may have read an unpredictable environment variable."""
        assert self._current
        is_substantial = (
            self._observer.checks_for_patches or time.monotonic() - self._start_time > _QUICK_IMPORT_SECONDS
        )
        if hazard := self._baseline.hazard(package, may_fork=is_substantial and not self._is_proven_safe):
            self._reject_import(hazard)
        self._current.binaries += self._observer.new_binaries()
        for name, why in self._unpredictable.items():
            if self._current.reads(name):
                self._reject_import(f"may read the environment variable {name}, which {why}", name)

    def _on_read(self, name: str) -> None:
        assert self._current
        self._current.env_vars_read.add(name)
        if name in self._per_rank_env_vars:
            self._reject_import(f"reads the environment variable {name}, which differs between ranks or attempts")
        if name in self._unpredictable:
            self._reject_import(f"reads the environment variable {name}, which {self._unpredictable[name]}", name)

    def _reject_import(self, why: str, condition: Any = None) -> NoReturn:
        """Mark the running module as unsafe, or the outermost one if the import is over, and exit to the backup."""
        assert self._current
        names = [name for name, depth, _ in self._trace.entries if not depth] or [self._current.name]
        culprit = self._trace.stack[-1] if self._trace.depth else getattr(sys.modules.get(names[-1]), "__spec__", None)
        self._exit_to_backup(
            profile.unsafe(culprit, why, condition) if culprit else (names[-1], why, condition, "", ())
        )

    def _exit_to_backup(self, finding: UnsafeImport) -> NoReturn:
        self._send_to_backup(finding)
        os._exit(0)

    def _renew_backup(self, package: str) -> bool:
        """Fork a new backup process if one is due.

        Return False here, and True in a backup that has had to take over.
        """
        is_cheap = len(sys.modules) < _MAX_MODULES_FOR_CHEAP_FORK
        is_due = (package not in sys.modules and is_cheap) or time.monotonic() > self._backup_due
        if self._backup and (self._is_proven_safe or not is_due):
            return False
        self._kill_backup()
        reading, writing = os.pipe()
        if pid := fork_safety.fork():
            os.close(reading)
            self._backup, self._backup_due = (pid, writing), time.monotonic() + _MAX_SECONDS_PER_BACKUP
            return False
        os.close(writing)
        self._killed_backups.clear()
        last = None
        while (message := ipc.receive(reading)) is not None:
            last = message
        os.close(reading)
        if last is None:  # the parent was killed between two imports
            os._exit(1)
        self._plan.leave_out(*last)
        ipc.send(ipc.CONTROL_FD, {"backup": os.getpid()})
        return True

    def _kill_backup(self) -> None:
        if self._backup:
            pid, pipe = self._backup
            os.kill(pid, 9)  # kill it first, since closing the pipe would tell it to take over
            os.close(pipe)
            self._killed_backups.append(pid)
            self._backup = None

    def _send_to_backup(self, finding: UnsafeImport) -> None:
        """Tell the backup which import to leave out if this process ends now."""
        assert self._backup
        importers = [spec.name for spec in self._trace.stack]
        ipc.send(self._backup[1], (self._index, finding, importers, self._trace.entries))
