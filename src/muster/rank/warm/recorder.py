"""Record a rank's imports for the next launch, including which of them are clearly unsafe to preload."""

from __future__ import annotations

import _thread
import atexit
import os
import sys

from ..paths import display_path
from . import env_vars, profile
from .namespaces import namespace_of
from .trace import ENV_CHANGES, ImportTrace, digest, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .preloaded_import import PreloadedImport
    from .profile import SourceSummary, UnsafeImport


class ImportRecorder:
    """Records the main thread's imports. Given a `path`, it writes them there as soon as they differ from the plan."""

    def __init__(self, path: str | None, settings: dict[str, Any]) -> None:
        env = env_vars.environment()
        secrets = [env.get(name, "") for name in settings["secrets"]]
        self.trace = ImportTrace(env, settings["path"], settings["late"], secrets)
        self.unsafe: dict[str, UnsafeImport] = dict(settings.get("unsafe", {}))
        self._path, self._per_rank_env_vars = path, set(settings["late"])
        self._arguments: list[str] = settings["args"]
        self._pid, self._thread = os.getpid(), _thread.get_ident()
        self._sources: dict[str, SourceSummary] = {}
        self._env_reads = env_vars.ReadTracker(self._on_read)
        self._thread_counts: list[int] = []
        self._packages = {*sys.modules}  # the packages that were imported normally, and not by a lazy loader
        self._differs_from_plan: bool = settings["guessed"]
        atexit.register(self._finish)

    @property
    def is_main_thread(self) -> bool:
        """Whether the caller is the rank's main thread, and not another thread or a forked worker."""
        return _thread.get_ident() == self._thread and os.getpid() == self._pid

    def add_user_module(self, file: str, source: SourceSummary) -> None:
        """Record one of the user's files. A library that imports such a file cannot be preloaded."""
        self._sources[file] = source
        if self.trace.depth:
            self._mark_unsafe(f"runs {display_path(file)}, which is not an installed library")

    def add_preloaded(self, preloaded: PreloadedImport) -> None:
        """Record an import that was served from the warm parent's modules."""
        self.trace.extend(preloaded.trace)
        self._packages |= preloaded.packages
        if preloaded.trace:
            _, _, planned_context = preloaded.trace[0]
            self._differs_from_plan |= planned_context != self.trace.context()

    def enter(self, spec: Any) -> None:
        """Record that a library module starts to load."""
        if not self.trace.depth:
            self._env_reads.start()
        package = package_of(spec.name)
        by_hand = package not in self._packages and namespace_of(sys.modules.get(package)).get("__spec__")
        # A library may also load a package by hand but at once, as torch's `try_import` does. Preloading that library
        # repeats this exactly. `LazyLoader` is known by its `loader_state`.
        if by_hand and (not self.trace.depth or by_hand.loader_state is not None):
            self.unsafe[package] = profile.unsafe(by_hand, "is loaded by a lazy loader")
        self._packages.add(package)
        self.trace.enter(spec)
        self._thread_counts.append(_thread._count())
        self._differs_from_plan = True

    def leave(self, *, succeeded: bool) -> None:
        """Record that the innermost module has finished loading."""
        if self._thread_counts.pop() < _thread._count():
            self._mark_unsafe("starts a thread")
            self._thread_counts[:] = [_thread._count()] * len(self._thread_counts)
        self.trace.leave(succeeded=succeeded)
        if not self.trace.depth:
            self._env_reads.stop()

    def disable(self) -> None:
        """Stop writing the record, because it may now be wrong."""
        self._path = None

    def save(self, *, complete: bool = False) -> None:
        """Write the record if it has anything new.

        This is called after each import, since a rank may be killed any time.
        """
        if not self._path or not (self._differs_from_plan or complete):
            return
        arguments = "\0".join(self._arguments)
        values = {each for _, _, context in self.trace.entries for each in context[ENV_CHANGES]}
        parts = {part for argument in self._arguments for part in argument.split("=", 1)}
        record = {
            "version": os.urandom(8),
            "trace": self.trace.entries,
            "unsafe": self.unsafe,
            "sources": self._sources,
            "arguments": digest(arguments),
            "from_arguments": {name for name, _, value in values if _contains_argument(value, parts)},
            "complete": complete,
        }
        profile.write(self._path, record)

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            self.save(complete=getattr(sys, "last_value", None) is None)

    def _on_read(self, name: str) -> None:
        if name in self._per_rank_env_vars and self.trace.depth and self.is_main_thread:
            self._mark_unsafe(f"reads the environment variable {name}, which differs between ranks or attempts")

    def _mark_unsafe(self, why: str) -> None:
        """Mark the module that is loading as unsafe to preload, along with the modules that are importing it."""
        stack = self.trace.stack
        finding = profile.unsafe(stack[-1], why)
        for spec in stack:
            self.unsafe.setdefault(spec.name, finding)


def _contains_argument(value: object, arguments: set[str]) -> bool:
    """Return whether a value contains one of the script's arguments.

    A short argument, such as a number, counts only at the end of the value or of a folder name in it.
    """
    return isinstance(value, str) and any(
        each in value if len(each) > 3 else f"{each}/" in f"{value}/" for each in arguments if each
    )
