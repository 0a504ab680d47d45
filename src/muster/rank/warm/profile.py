"""The import profile: what a program's ranks imported, kept on disk for its next launch or restart.

The first two ranks of a host each write what they saw. The warm parent merges that into the profile, and adds the
imports that it found unsafe. All three files are caches: if one is missing or unreadable, it is learned again.
"""

from __future__ import annotations

import marshal
import os
import time

from . import sources
from .trace import digest, package_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .sources import Signature
    from .trace import Entry

    # Why a module cannot be preloaded: the module at fault, what that does, how long this holds, and that module's file
    # with its signature. It holds while a variable is in doubt, while a patch is made, until a time, or (None) always.
    Unsafe = tuple[str, str, Any, str, Signature]
    # An import that the warm parent has made safely: its library's file, with the signature that it had then.
    Proven = tuple[str, Signature]
    # One of the user's files: its signature, each variable that it sets with a digest of that line, and its imports.
    Source = tuple[Signature, set[tuple[str, int]], set[str]]

FORMAT = 1
RECORDING_RANKS = 2  # a second one shows which variables differ between ranks
_CHANGES_UNTIL_UNPREDICTABLE = 2


def write(path: str, record: dict[str, Any]) -> None:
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
    try:
        with open(path, "rb") as file:
            record = marshal.loads(file.read()) if os.fstat(file.fileno()).st_uid == os.geteuid() else None
    except (OSError, ValueError, EOFError, TypeError):
        return {}
    return record if isinstance(record, dict) and record.get("format") == FORMAT else {}


def summarize_source(path: str, text: str) -> Source:
    writes = {(name, digest(code)) for name, code in sources.variable_writes(text)}
    return sources.signature(path), writes, sources.imported_packages(text)


def unsafe(culprit: Any, why: str, condition: Any = None) -> Unsafe:
    """Describe the fault of the module with the spec `culprit`."""
    file = culprit.origin or ""
    return culprit.name, why, condition, file, sources.signature(file)


def for_a_day() -> float:
    """Return the condition for a fault that may pass by itself, such as a failed import."""
    return time.time() + 86400


class Profile:
    """The profile at `path`, brought up to date with what ranks have written since it was saved."""

    def __init__(self, path: str) -> None:
        self._path = path
        first, second = (read(f"{path}.rank{rank}") for rank in range(RECORDING_RANKS))
        saved = read(path)
        self.trace: list[Entry] = saved.get("trace", [])
        self.sources: dict[str, Source] = saved.get("sources", {})
        self.unsafe: dict[str, Unsafe] = saved.get("unsafe", {})
        self.proven: dict[str, Proven] = saved.get("proven", {})
        self._proven_under: set[object] = saved.get("proven_under", set())
        self._arguments: int = saved.get("arguments", 0)
        self._from_arguments: set[str] = saved.get("from_arguments", set())
        self._per_rank: set[str] = saved.get("per_rank", set())
        self._changes: dict[str, int] = saved.get("changes", {})  # in how many launches in a row each one changed
        self._merged: list[bytes | None] = saved.get("merged", [None, None])
        if (versions := [first.get("version"), second.get("version")]) != self._merged:
            self._merge(
                first if versions[0] != self._merged[0] else {}, second if versions[1] != self._merged[1] else {}
            )
            self._merged = versions
            self.save()

    def save(self) -> None:
        fields = {name.lstrip("_"): value for name, value in vars(self).items() if name != "_path"}
        write(self._path, fields)

    def doubts(self, env: dict[str, str], arguments: int) -> dict[str, str]:
        """Return the variables that the script sets to a value that cannot be predicted, each with the reason."""
        doubts = dict.fromkeys(self._per_rank, "differs between ranks")
        for name, count in self._changes.items():
            if count >= _CHANGES_UNTIL_UNPREDICTABLE:
                doubts[name] = "has another value at each launch"
        if arguments != self._arguments:
            doubts.update(dict.fromkeys(self._from_arguments, "may come from the arguments, which have changed"))
        for name, first_value, value in {each for _, _, context in self.trace for each in context[0]}:
            if value is ...:
                doubts[name] = "may be a secret, and so was not stored"
            elif first_value != digest(env.get(name)):
                doubts[name] = "has changed since the last launch"
        return doubts

    def apply_edits(self) -> dict[str, str]:
        """Leave out the libraries that edited files no longer import. Return the variables whose lines were edited."""
        doubts: dict[str, str] = {}
        removed: set[str] = set()
        imported: set[str] = set()
        for path, old in self.sources.items():
            new = old if sources.signature(path) == old[0] else summarize_source(path, sources.read(path))
            doubts.update({name: "is set by a line that was edited" for name, _ in old[1] ^ new[1] if name})
            removed |= old[2] - new[2]
            imported |= new[2]
        self.trace = _subtrees(self.trace, lambda name: package_of(name) not in removed - imported)
        return doubts

    def unsafe_modules(self, doubts: dict[str, str]) -> dict[str, Unsafe]:
        """Return the findings that still hold. An upgraded module is tried again."""
        conditions = self._conditions(doubts)
        return {
            name: finding
            for name, finding in self.unsafe.items()
            if (finding[2] in conditions or (isinstance(finding[2], float) and finding[2] > time.time()))
            and sources.signature(finding[3]) == finding[4]
        }

    def proven_imports(self, doubts: dict[str, str]) -> dict[str, Proven]:
        """Return the imports that need no close watch. An upgrade, a new doubt or a new patch ends that."""
        conditions, self._proven_under = self._proven_under, self._conditions(doubts)
        if not self._proven_under <= conditions:
            return {}
        return {name: proven for name, proven in self.proven.items() if sources.signature(proven[0]) == proven[1]}

    def _conditions(self, doubts: dict[str, str]) -> set[object]:
        return {None, *doubts, *(patch for _, _, context in self.trace for patch in context[4])}

    def _merge(self, first: dict[str, Any], second: dict[str, Any]) -> None:
        if first:
            changed = _differing_variables(first["trace"], self.trace)
            self._changes = {name: self._changes.get(name, 0) + 1 for name in changed}
            self._arguments, self._from_arguments = first["arguments"], first["from_arguments"]
            self.unsafe.update(first["unsafe"])
            if first["complete"]:
                self.trace, self.sources = first["trace"], first["sources"]
            else:  # it may have ended before it came to the rest
                reached = {name for name, _, _ in first["trace"]}
                self.trace = first["trace"] + _subtrees(self.trace, lambda name: name not in reached)
                self.sources.update(first["sources"])
        if second:
            differing = _differing_variables(self.trace, second["trace"])
            self._per_rank = differing if second["complete"] else self._per_rank | differing
            self._add_patches(second["trace"])

    def _add_patches(self, other: list[Entry]) -> None:
        """Add those that only the other rank makes, as when it silences `print`."""
        theirs = {name: context[4] for name, _, context in other if context[4]}
        for index, (name, depth, context) in enumerate(self.trace):
            if extra := [patch for patch in theirs.get(name, ()) if patch not in context[4]]:
                self.trace[index] = name, depth, (*context[:4], (*context[4], *extra))


def _differing_variables(first: list[Entry], second: list[Entry]) -> set[str]:
    """Return the variables that had other values when the same module was imported."""
    theirs = {name: context[0] for name, _, context in second}
    pairs = {(context[0], theirs[name]) for name, _, context in first if name in theirs}
    return {name for ours, other in pairs for name, _, _ in set(ours) ^ set(other)}


def _subtrees(trace: list[Entry], wanted: Any) -> list[Entry]:
    """Return the outermost imports whose names are `wanted`, with all that they enclose."""
    kept, is_kept = [], False
    for entry in trace:
        is_kept = is_kept if entry[1] else wanted(entry[0])
        if is_kept:
            kept.append(entry)
    return kept
