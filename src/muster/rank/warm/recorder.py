"""Record a rank's imports for the next launch, and which of them are plainly unsafe to preload."""

from __future__ import annotations

import _thread
import atexit
import os
import sys

from ..paths import display
from . import profile, variables
from .namespaces import contents
from .trace import ImportTrace, digest, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .preloaded import PreloadedImport
    from .profile import Source, Unsafe


class ImportRecorder:
    """Follows the main thread's imports. With a `path`, it writes them there as soon as they differ from the plan."""

    def __init__(self, path: str | None, settings: dict[str, Any]) -> None:
        env = variables.environment()
        secrets = [env.get(name, "") for name in settings["secrets"]]
        self.trace = ImportTrace(env, settings["path"], settings["late"], secrets)
        self.unsafe: dict[str, Unsafe] = dict(settings.get("unsafe", {}))
        self._path, self._late = path, set(settings["late"])
        self._arguments: list[str] = settings["args"]
        self._pid, self._thread = os.getpid(), _thread.get_ident()
        self._sources: dict[str, Source] = {}
        self._spy = variables.EnvironmentSpy(self._on_read)
        self._thread_counts: list[int] = []
        self._packages = {*sys.modules}  # those that were imported in the usual way
        self._has_news: bool = settings["guessed"]
        atexit.register(self._finish)

    @property
    def is_following(self) -> bool:
        """Whether the caller is the rank's main thread, and not another thread or a forked worker."""
        return _thread.get_ident() == self._thread and os.getpid() == self._pid

    def add_user_module(self, file: str, source: Source) -> None:
        self._sources[file] = source
        if self.trace.depth:
            self._blame(f"runs {display(file)}, which is not an installed library")

    def add_preloaded(self, preloaded: PreloadedImport) -> None:
        self.trace.extend(preloaded.trace)
        self._packages |= preloaded.packages
        if preloaded.trace and preloaded.trace[0][2] != self.trace.context():
            self._has_news = True

    def enter(self, spec: Any) -> None:
        if not self.trace.depth:
            self._spy.start()
        package = package_of(spec.name)
        if package not in self._packages and (lazy := contents(sys.modules.get(package)).get("__spec__")):
            self.unsafe[package] = profile.unsafe(lazy, "is loaded by a lazy loader")
        self._packages.add(package)
        self.trace.enter(spec)
        self._thread_counts.append(_thread._count())
        self._has_news = True

    def leave(self, *, succeeded: bool) -> None:
        if self._thread_counts.pop() < _thread._count():
            self._blame("starts a thread")
            self._thread_counts[:] = [_thread._count()] * len(self._thread_counts)
        self.trace.leave(succeeded=succeeded)
        if not self.trace.depth:
            self._spy.stop()

    def give_up(self) -> None:
        """Stop writing a record that may now be wrong."""
        self._path = None

    def save(self, *, complete: bool = False) -> None:
        """A rank may be killed at any time, so this is called after each import."""
        if not self._path or not (self._has_news or complete):
            return
        arguments = "\0".join(self._arguments)
        values = {each for _, _, context in self.trace.entries for each in context[0]}
        parts = {part for argument in self._arguments for part in argument.split("=", 1)}
        record = {
            "version": os.urandom(8),
            "trace": self.trace.entries,
            "unsafe": self.unsafe,
            "sources": self._sources,
            "arguments": digest(arguments),
            "from_arguments": {name for name, _, value in values if _is_made_of(value, parts)},
            "complete": complete,
        }
        profile.write(self._path, record)

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            self.save(complete=getattr(sys, "last_value", None) is None)

    def _on_read(self, name: str) -> None:
        if name in self._late and self.trace.depth and self.is_following:
            self._blame(f"reads {name}, which differs between ranks or attempts")

    def _blame(self, why: str) -> None:
        stack = self.trace.stack
        finding = profile.unsafe(stack[-1], why)
        for spec in stack:
            self.unsafe.setdefault(spec.name, finding)


def _is_made_of(value: object, arguments: set[str]) -> bool:
    """A short argument, such as a number, counts only at the end of the value or of a folder in it."""
    return isinstance(value, str) and any(
        each in value if len(each) > 3 else f"{each}/" in f"{value}/" for each in arguments if each
    )
