"""Make a plan's imports in the warm parent, and leave out those that prove unsafe.

An import cannot be undone. So a standby process is forked now and then. If an import proves unsafe, or crashes, this
process ends and the standby takes its place. It goes on without the module at fault and those that were importing it,
but with the other libraries that they need.
"""

from __future__ import annotations

import os
import sys
import time

from .. import ipc
from ..import_hook import intercept_loads
from ..paths import display, is_installed
from . import fork_safety, profile, sources, variables
from .observer import ImportObserver
from .preloaded import PreloadedImport, module_names_in
from .side_effects import IMPORTER
from .trace import ImportTrace, home_of, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, NoReturn

    from .profile import Proven, Unsafe
    from .sources import Signature
    from .trace import Context, Entry

_MOST_WORK_AT_RISK = 2.0  # seconds of importing that a standby may have to repeat
_MOST_MODULES_FOR_A_CHEAP_FORK = 1000  # after a fork, this process faults on each of its pages again
_QUICK_IMPORT = 0.2
_RANDOM_MODULES = ("random", "numpy.random", "torch")


class Plan:
    """The imports that a launch is expected to make. A guessed `from module import a, b` is named `module:a,b`."""

    def __init__(
        self,
        trace: list[Entry],
        doubts: dict[str, str],
        unsafe: dict[str, Unsafe],
        proven: dict[str, Proven],
        edited: Iterable[str] = (),
    ) -> None:
        """`edited` are the doubtful variables that the script may now set at another place than the trace shows."""
        self.trace = list(trace)
        self.unsafe = unsafe
        self.proven = proven  # these were safe before and patched nothing, so they are checked once, at their end
        self._doubts = doubts
        self._placed = {name for _, _, context in trace for name, _, _ in context[0]}.difference(edited)

    def doubts_at(self, context: Context) -> dict[str, str]:
        """Return the variables whose values are not known when an import is made, each with the reason."""
        already_set = {name for name, _, _ in context[0]}
        return {name: why for name, why in self._doubts.items() if name in already_set or name not in self._placed}

    def fault_of(self, module: str) -> Unsafe | None:
        """Return why a module, or a package that holds it, cannot be preloaded."""
        parts = module.split(".")
        names = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
        return next((self.unsafe[name] for name in names if name in self.unsafe), None)

    def next_import(self, done: set[str]) -> int | None:
        """Return the index of the first entry that is safe, is not loaded, and is not part of one that is."""
        enclosing_depth = None
        for index, (name, depth, _) in enumerate(self.trace):
            if enclosing_depth is not None and depth > enclosing_depth:
                continue
            enclosing_depth = None if self.fault_of(name.partition(":")[0]) else depth
            if enclosing_depth is not None and name not in sys.modules and name not in done:
                return index
        return None

    def leave_out(self, index: int, finding: Unsafe, importers: list[str], reached: list[Entry]) -> None:
        """Replace an entry that proved unsafe by the imports that it had made until then."""
        name, depth, context = self.trace[index]
        module, _, members = name.partition(":")
        if self.proven.pop(name, None):  # try it again, and this time find the module at fault
            return
        self.unsafe.update(dict.fromkeys([finding[0], *importers], finding))
        if not members and not self.fault_of(module):
            self.unsafe[module] = finding
        reached = [(each, depth + inner_depth, its_context) for each, inner_depth, its_context in reached]
        self.trace[index : index + 1] = [*reached, (module, depth, context)]

    def explain(self) -> str | None:
        """Say which library each rank has to import for itself, and which module is at fault."""
        faults = {name: self.fault_of(name.partition(":")[0]) for name, depth, _ in self.trace if not depth}
        causes = {(fault[0], fault[1]): name.partition(":")[0] for name, fault in reversed(faults.items()) if fault}
        sentences = [
            f"each rank imports {name} itself, because {'it' if culprit == name else culprit} {why}"
            for (culprit, why), name in reversed(causes.items())
        ]
        return "; ".join(sentences[:3]) or None


class _LeftToRanks(BaseException):
    """Ends an import before any of the module has run, so that no standby is needed."""


class Preloader:
    """`path` is `sys.path` as the script will find it."""

    def __init__(self, path: list[str]) -> None:
        self._observer = ImportObserver()
        self.imports = self._observer.imports
        self.imported_anything = False  # in the last `run`
        self._path = path
        self._env: dict[str, str] = {}
        self._plan = Plan([], {}, {}, {})
        self._late_variables: list[str] = []
        self._doubts: dict[str, str] = {}  # of the current import
        self._trace = ImportTrace({}, [], (), [])
        self._spy = variables.EnvironmentSpy(self._on_read)
        self._current: PreloadedImport | None = None
        self._baseline = fork_safety.Baseline()
        self._began = 0.0
        self._probes: list[object] = []
        self._standby: tuple[int, int] | None = None  # its pid, and the pipe to it
        self._standby_due = 0.0
        self._dismissed: list[int] = []
        self._is_proven = False
        self._index = 0  # of the current import, in the plan
        self._signatures: dict[str, Signature] = {}  # of the imported files, and the folders that packages are in

    def outdated(self, plan: Plan, changed_variables: list[str]) -> str | None:
        """Return why what was imported earlier does not suit this plan, if it does not."""
        for name in changed_variables:
            if variables.is_read_at_start(name) or any(each.reads(name) for each in self.imports):
                return f"{name} has changed"
        for path, signature in self._signatures.items():
            if sources.signature(path) != signature:
                return f"{display(path)} has changed"
        own_folders = [entry for entry in self._path if not is_installed(entry + os.sep)]
        for name in sorted(module_names_in(own_folders) & sys.modules.keys() - {"__main__", "sitecustomize"}):
            for file in (os.path.join(folder, f"{name}.py") for folder in own_folders):
                if self.imports and os.path.isfile(file):
                    return f"{display(file)} may take the place of a module that was imported"
        contexts = {name: context for name, _, context in plan.trace}
        for each in self.imports:
            if problem := self._no_longer_planned(each, plan, contexts.get(each.name)):
                return f"{each.name} has to be imported again: {problem}"
        return None

    def _no_longer_planned(self, preloaded: PreloadedImport, plan: Plan, context: Context | None) -> str | None:
        if preloaded.arguments_read not in (None, sys.argv[1:]):
            return "it reads the script's arguments, which have changed"
        if problem := preloaded.changed_file():
            return f"it {problem}"
        if context is None:
            return None
        expected = self._environment_for(context, variables.environment(), before=preloaded)
        doubts = plan.doubts_at(context)
        for name in variables.differing(preloaded.effects.env_before, expected):
            if name not in doubts and preloaded.reads(name):
                return f"it reads {name}, which now has another value"
        for name, why in doubts.items():
            if preloaded.reads(name):
                return f"it reads {name}, which {why}"
        if culprit := next((name for name in plan.unsafe if name in preloaded.modules), None):
            return f"{plan.unsafe[culprit][0]} {plan.unsafe[culprit][1]}"
        return preloaded.uses_patch(context[4])

    def run(self, plan: Plan, late_variables: list[str], secrets: list[str]) -> None:
        """Import what the plan has and this process lacks. `plan.unsafe` gains what proves unsafe."""
        self._plan, self._env, self.imported_anything = plan, variables.environment(), False
        self._late_variables = late_variables
        self._trace = ImportTrace(self._env, self._path, late_variables, secrets)
        own_path, folder = list(sys.path), os.getcwd()
        done: set[str] = set()
        while (index := plan.next_import(done)) is not None:
            name, _, context = plan.trace[index]
            self._is_proven = name in plan.proven
            if self._became_standby(package_of(name.partition(":")[0])):
                done.clear()
            else:
                self._index = index
                self._import(name, context)
                done.add(name)
        self._dismiss_standby()
        while self._dismissed:
            os.waitpid(self._dismissed.pop(), 0)
        variables.apply(variables.changes_between(variables.environment(), self._env))
        sys.path[:] = own_path
        os.chdir(folder)
        for entry in [entry for entry in sys.path_importer_cache if not is_installed(os.path.join(str(entry), ""))]:
            del sys.path_importer_cache[entry]
        folders = [entry for entry in self._path if is_installed(entry + os.sep)]
        self._signatures.update({folder: sources.signature(folder) for folder in folders})

    def _environment_for(
        self, context: Context, env: dict[str, str], before: PreloadedImport | None = None
    ) -> dict[str, str]:
        """Return `env` with what earlier libraries set, and then what the script is expected to have set."""
        merged: dict[str, Any] = dict(env)
        for each in self.imports[: self.imports.index(before) if before else None]:
            merged.update(each.effects.variables)
        merged.update({name: value for name, _, value in context[0] if value is not ...})
        return {name: value for name, value in merged.items() if value is not None}

    def _enter_context(self, context: Context) -> None:
        _, front, back, folder, patches = context
        # With this, torch.cuda.is_available() asks NVML, and leaves CUDA alone.
        env = {**self._environment_for(context, self._env), variables.NVML_CHECK: "1"}
        variables.apply(variables.changes_between(variables.environment(), env))
        sys.path[:] = self._path
        for path in (each.effects.path for each in self.imports):
            if path.new != path.old:
                path.assign(path.new)
        sys.path[:] = dict.fromkeys([*front, *sys.path, *back])
        if os.path.isdir(folder):
            os.chdir(folder)
        self._trace.entries, self._trace.patches = [], patches
        self._doubts = self._plan.doubts_at(context)

    def _import(self, entry: str, context: Context) -> None:
        name, _, members = entry.partition(":")
        self._enter_context(context)
        self._current = preloaded = PreloadedImport(name, context[4])
        self._baseline, self._began = fork_safety.Baseline(), time.monotonic()
        code = compile(f"from {name} import {members}" if members else "__import__(name)", IMPORTER, "exec")
        self._tell_standby((name, "ends the interpreter", profile.for_a_day(), "", ()))
        is_new_library = package_of(name) not in sys.modules  # those are what patch others
        self._observer.begin(preloaded, may_patch=is_new_library and not self._is_proven)
        remove_hook = intercept_loads(self._before_load, self._after_load)
        self._spy.start()
        try:
            exec(code, {"__name__": "__main__", "name": name})
        except (Exception, _LeftToRanks):
            pass  # a module or name is not there; a library that fails as it runs never gets back here
        self._spy.stop()
        remove_hook()
        preloaded.trace, preloaded.scanned_variables = self._trace.entries, self._spy.scanned
        self._observer.end()
        # The script might install another version before it imports one. All of torch's files would take long to check.
        preloaded.files_read.update(
            {file: () for name, file in preloaded.files.items() if preloaded.is_repeatable or "." not in name}
        )
        preloaded.files_read = {path: sources.signature(path) for path in preloaded.files_read}  # it may write them too
        if preloaded.modules:
            self.imported_anything = True
            self._check(package_of(name))
            preloaded.effects.random_words = self._baseline.random_words_drawn()
            if preloaded.effects.random_words and preloaded.is_repeatable:  # it is cheap to give each rank its own
                self._give_up(fork_safety.USES_RANDOM)
            self._signatures.update({file: sources.signature(file) for file in preloaded.files.values()})
            self._note_proven(entry, preloaded)

    def _note_proven(self, entry: str, preloaded: PreloadedImport) -> None:
        if any(change.replaces_function for change in preloaded.effects.changes) and self._observer.looked_for_patches:
            return
        for name in [entry, *(name for name, depth, _ in preloaded.trace if not depth)]:
            if file := getattr(sys.modules.get(package_of(name.partition(":")[0])), "__file__", None):
                self._plan.proven[name] = file, sources.signature(file)

    def _before_load(self, spec: Any) -> None:
        home = home_of(spec)
        if home == "user" and not self._trace.depth:
            raise _LeftToRanks
        if home == "user" and spec.has_location:
            self._give_up(f"runs {display(spec.origin)}, which is not an installed library")
        if home != "installed":
            return
        finding = self._plan.unsafe.get(spec.name) or self._patch_finding(spec)
        if finding and not self._trace.depth:
            self._plan.unsafe[spec.name] = finding
            raise _LeftToRanks
        if finding:
            self._leave_out(finding)
        self._trace.enter(spec)
        self._probes.append(self._is_proven or fork_safety.quick_probe())
        if self._trace.depth == 1:
            self._tell_standby(profile.unsafe(spec, "ends the interpreter", profile.for_a_day()))

    def _patch_finding(self, spec: Any) -> Unsafe | None:
        if not self._trace.patches:
            return None
        importers = [spec, *self._trace.stack]
        is_small = all(sources.is_small_library(each.origin or "", package_of(each.name)) for each in importers)
        patch = sources.first_patch_used(spec.origin or "", spec.name, self._trace.patches, is_small=is_small)
        return patch and profile.unsafe(
            spec, f"uses {sources.describe_patch(patch)}, which the script changes first", patch
        )

    def _after_load(self, spec: Any, succeeded: bool) -> None:
        if spec.name in _RANDOM_MODULES:
            self._baseline.note_generators()
        if not self._trace.is_importing(spec):
            return
        has_new_binary = bool(self._doubts) and (spec.origin or "").endswith(".so")
        if self._probes.pop() != (self._is_proven or fork_safety.quick_probe()) or has_new_binary:
            self._check(package_of(spec.name))
            self._probes[:] = [self._is_proven or fork_safety.quick_probe()] * len(self._probes)
        if not succeeded and self._trace.depth == 1:
            self._give_up(f"fails with {getattr(sys.exc_info()[0], '__name__', 'an error')}", profile.for_a_day())
        self._trace.leave(succeeded=succeeded)

    def _check(self, package: str) -> None:
        assert self._current
        is_substantial = self._observer.looked_for_patches or time.monotonic() - self._began > _QUICK_IMPORT
        if hazard := self._baseline.hazard(package, may_fork=is_substantial and not self._is_proven):
            self._give_up(hazard)
        self._current.binaries += self._observer.new_binaries()
        for name, why in self._doubts.items():
            if self._current.reads(name):
                self._give_up(f"may read {name}, which {why}", name)

    def _on_read(self, name: str) -> None:
        assert self._current
        self._current.variables_read.add(name)
        if name in self._late_variables:
            self._give_up(f"reads {name}, which differs between ranks or attempts")
        if name in self._doubts:
            self._give_up(f"reads {name}, which {self._doubts[name]}", name)

    def _give_up(self, why: str, condition: Any = None) -> NoReturn:
        """Blame the module that is running or, once the import is over, the outermost one."""
        assert self._current
        names = [name for name, depth, _ in self._trace.entries if not depth] or [self._current.name]
        culprit = self._trace.stack[-1] if self._trace.depth else getattr(sys.modules.get(names[-1]), "__spec__", None)
        self._leave_out(profile.unsafe(culprit, why, condition) if culprit else (names[-1], why, condition, "", ()))

    def _leave_out(self, finding: Unsafe) -> NoReturn:
        self._tell_standby(finding)
        os._exit(0)

    def _became_standby(self, package: str) -> bool:
        """Renew the standby if that is due. In the standby itself, return True once it has had to take over."""
        is_cheap = len(sys.modules) < _MOST_MODULES_FOR_A_CHEAP_FORK
        is_due = (package not in sys.modules and is_cheap) or time.monotonic() > self._standby_due
        if self._standby and (self._is_proven or not is_due):
            return False
        self._dismiss_standby()
        reading, writing = os.pipe()
        if pid := fork_safety.fork():
            os.close(reading)
            self._standby, self._standby_due = (pid, writing), time.monotonic() + _MOST_WORK_AT_RISK
            return False
        os.close(writing)
        self._dismissed.clear()
        last = None
        while (news := ipc.receive(reading)) is not None:
            last = news
        os.close(reading)
        if last is None:  # the parent was killed between two imports
            os._exit(1)
        self._plan.leave_out(*last)
        ipc.send(ipc.CONTROL, {"standby": os.getpid()})
        return True

    def _dismiss_standby(self) -> None:
        if self._standby:
            pid, pipe = self._standby
            os.kill(pid, 9)  # before the pipe closes, which would tell it to take over
            os.close(pipe)
            self._dismissed.append(pid)
            self._standby = None

    def _tell_standby(self, finding: Unsafe) -> None:
        """Say what to leave out if this process ends now."""
        assert self._standby
        importers = [spec.name for spec in self._trace.stack]
        ipc.send(self._standby[1], (self._index, finding, importers, self._trace.entries))
