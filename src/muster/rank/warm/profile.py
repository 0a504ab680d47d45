"""The import profile: what a program's ranks imported, stored on disk for its next launch or restart.

The first two ranks of a host each write a record of their imports. The warm parent merges those into the profile, and
adds the imports that it found unsafe. All three files are caches, and one that is missing or unreadable is simply
recorded again.
"""

from __future__ import annotations

import marshal
import os
import time

from . import source_search
from .trace import ENV_CHANGES, PATCHES, digest, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .source_search import Signature
    from .trace import TraceEntry

    # Why a module cannot be preloaded: (module at fault, what it does, condition, its file, that file's signature). The
    # condition says how long this holds: while the environment variable of that name is unpredictable, while the script
    # makes that patch, until that time, or always if it is None.
    UnsafeImport = tuple[str, str, Any, str, Signature]
    # An import that the warm parent has made safely: its library's file, with the signature that it had then.
    SafeImport = tuple[str, Signature]
    # One of the user's files: (its signature, the environment variables that it sets with a digest of each such line,
    # the packages that it imports).
    SourceSummary = tuple[Signature, set[tuple[str, int]], set[str]]

FORMAT = 1
RECORDING_RANKS = 2  # the second rank shows which environment variables differ between ranks
_CHANGES_UNTIL_UNPREDICTABLE = 2


def write(path: str, record: dict[str, Any]) -> None:
    """Write a record atomically. Errors are ignored, since the file is only a cache."""
    temporary = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(marshal.dumps({**record, "format": FORMAT}, 4))
        os.rename(temporary, path)
    except (OSError, ValueError):
        try:
            os.unlink(temporary)
        except OSError:
            pass


def read(path: str) -> dict[str, Any]:
    """Return a stored record, or {} if the file is missing, damaged, in another format or another user's."""
    try:
        with open(path, "rb") as file:
            record = marshal.loads(file.read()) if os.fstat(file.fileno()).st_uid == os.geteuid() else None
    except (OSError, ValueError, EOFError, TypeError):
        return {}
    return record if isinstance(record, dict) and record.get("format") == FORMAT else {}


def summarize_source(path: str, text: str) -> SourceSummary:
    """Return what is needed to tell later whether an edit of this file affects the preloading."""
    writes = {(name, digest(code)) for name, code in source_search.env_writes(text)}
    return source_search.signature(path), writes, source_search.imported_packages(text)


def unsafe(culprit: Any, why: str, condition: Any = None) -> UnsafeImport:
    """Return the record that the module with the spec `culprit` cannot be preloaded."""
    file = culprit.origin or ""
    return culprit.name, why, condition, file, source_search.signature(file)


def expiry_in_one_day() -> float:
    """Return the condition for a problem that may go away by itself, such as a failed import."""
    return time.time() + 86400


class Profile:
    """The profile at `path`, brought up to date with what ranks have written since it was saved."""

    def __init__(self, path: str) -> None:
        self._path = path
        first, second = (read(f"{path}.rank{rank}") for rank in range(RECORDING_RANKS))
        saved = read(path)
        self.trace: list[TraceEntry] = saved.get("trace", [])
        self.sources: dict[str, SourceSummary] = saved.get("sources", {})
        self.unsafe: dict[str, UnsafeImport] = saved.get("unsafe", {})
        self.proven: dict[str, SafeImport] = saved.get("proven", {})
        self._proven_under: set[object] = saved.get("proven_under", set())
        self._arguments: int = saved.get("arguments", 0)
        self._from_arguments: set[str] = saved.get("from_arguments", set())
        self._per_rank: set[str] = saved.get("per_rank", set())
        # For each environment variable, in how many launches in a row its value changed.
        self._changes: dict[str, int] = saved.get("changes", {})
        self._merged: list[bytes | None] = saved.get("merged", [None, None])
        if (versions := [first.get("version"), second.get("version")]) != self._merged:
            self._merge(
                first if versions[0] != self._merged[0] else {}, second if versions[1] != self._merged[1] else {}
            )
            self._merged = versions
            self.save()

    def save(self) -> None:
        """Write the profile to its file."""
        record = {
            "trace": self.trace,
            "sources": self.sources,
            "unsafe": self.unsafe,
            "proven": self.proven,
            "proven_under": self._proven_under,
            "arguments": self._arguments,
            "from_arguments": self._from_arguments,
            "per_rank": self._per_rank,
            "changes": self._changes,
            "merged": self._merged,
        }
        write(self._path, record)

    def unpredictable(self, env: dict[str, str], arguments: int) -> dict[str, str]:
        """Return the environment variables that the script sets to an unpredictable value, each with the reason."""
        unpredictable = dict.fromkeys(self._per_rank, "differs between ranks")
        for name, count in self._changes.items():
            if count >= _CHANGES_UNTIL_UNPREDICTABLE:
                unpredictable[name] = "has another value at each launch"
        if arguments != self._arguments:
            unpredictable.update(dict.fromkeys(self._from_arguments, "may come from the arguments, which have changed"))
        for name, first_value, value in {each for _, _, context in self.trace for each in context[ENV_CHANGES]}:
            if value is ...:
                unpredictable[name] = "may be a secret, and so was not stored"
            elif first_value != digest(env.get(name)):
                unpredictable[name] = "has changed since the last launch"
        return unpredictable

    def apply_edits(self) -> dict[str, str]:
        """Drop the libraries that edited files no longer import.

        Return the environment variables set by edited lines.
        """
        unpredictable: dict[str, str] = {}
        removed: set[str] = set()
        imported: set[str] = set()
        for path, old in self.sources.items():
            old_signature, old_writes, old_imports = old
            is_edited = source_search.signature(path) != old_signature
            _, writes, imports = summarize_source(path, source_search.read(path)) if is_edited else old
            unpredictable.update({name: "is set by a line that was edited" for name, _ in old_writes ^ writes if name})
            removed |= old_imports - imports
            imported |= imports
        self.trace = _filter_top_level(self.trace, lambda name: package_of(name) not in removed - imported)
        return unpredictable

    def unsafe_modules(self, unpredictable: dict[str, str]) -> dict[str, UnsafeImport]:
        """Return the findings that still hold. An upgraded module is tried again."""
        conditions = self._conditions(unpredictable)
        still_unsafe = {}
        for name, finding in self.unsafe.items():
            _, _, condition, file, signature = finding
            holds = condition in conditions or (isinstance(condition, float) and condition > time.time())
            if holds and source_search.signature(file) == signature:
                still_unsafe[name] = finding
        return still_unsafe

    def proven_imports(self, unpredictable: dict[str, str]) -> dict[str, SafeImport]:
        """Return the imports that were safe before, and so need fewer checks.

        An upgrade, a new unpredictable environment variable or a new patch cancels that.
        """
        conditions, self._proven_under = self._proven_under, self._conditions(unpredictable)
        if not self._proven_under <= conditions:
            return {}
        return {
            name: (file, signature)
            for name, (file, signature) in self.proven.items()
            if source_search.signature(file) == signature
        }

    def _conditions(self, unpredictable: dict[str, str]) -> set[object]:
        return {None, *unpredictable, *(patch for _, _, context in self.trace for patch in context[PATCHES])}

    def _merge(self, first: dict[str, Any], second: dict[str, Any]) -> None:
        """Merge in the new records of the first two ranks. A record that has not changed is passed as {}."""
        if first:
            changed = _differing_env_vars(first["trace"], self.trace)
            self._changes = {name: self._changes.get(name, 0) + 1 for name in changed}
            self._arguments, self._from_arguments = first["arguments"], first["from_arguments"]
            self.unsafe.update(first["unsafe"])
            if first["complete"]:
                self.trace, self.sources = first["trace"], first["sources"]
            else:  # the rank may have ended before it reached the remaining imports
                reached = {name for name, _, _ in first["trace"]}
                self.trace = first["trace"] + _filter_top_level(self.trace, lambda name: name not in reached)
                self.sources.update(first["sources"])
        if second:
            differing = _differing_env_vars(self.trace, second["trace"])
            self._per_rank = differing if second["complete"] else self._per_rank | differing
            self._add_patches(second["trace"])

    def _add_patches(self, other: list[TraceEntry]) -> None:
        """Add the patches that only the second rank makes, as when it silences `print`."""
        theirs = {name: context[PATCHES] for name, _, context in other if context[PATCHES]}
        for index, (name, depth, context) in enumerate(self.trace):
            if extra := [patch for patch in theirs.get(name, ()) if patch not in context[PATCHES]]:
                env_changes, front, back, folder, patches = context
                self.trace[index] = name, depth, (env_changes, front, back, folder, (*patches, *extra))


def _differing_env_vars(first: list[TraceEntry], second: list[TraceEntry]) -> set[str]:
    """Return the environment variables that had different values in two traces when the same module was imported."""
    theirs = {name: context[ENV_CHANGES] for name, _, context in second}
    pairs = {(context[ENV_CHANGES], theirs[name]) for name, _, context in first if name in theirs}
    return {name for ours, other in pairs for name, _, _ in set(ours) ^ set(other)}


def _filter_top_level(trace: list[TraceEntry], wanted: Any) -> list[TraceEntry]:
    """Return the top-level imports for which `wanted(name)` is true, with the imports nested in them."""
    kept, is_kept = [], False
    for entry in trace:
        name, depth, _ = entry
        if not depth:
            is_kept = wanted(name)
        if is_kept:
            kept.append(entry)
    return kept
