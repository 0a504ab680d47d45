"""Pickling the call of `muster.run`, and unpickling the ranks' outcomes."""

import collections
import contextlib
import functools
import importlib.machinery
import inspect
import io
import linecache
import marshal
import os
import pickle
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import cloudpickle

from muster.protocol.channel import CHUNK, Decoder
from muster.protocol.events import Output
from muster.rank import ipc
from muster.rank.function import pickling
from muster.rank.paths import is_installed

_registry_lock = threading.Lock()  # cloudpickle has one list of the modules to pickle by value, for all threads.


class PickledCall(NamedTuple):
    """What the caller keeps of a call that it has written."""

    name: str
    outline: str  # See `Program.outline`.
    files: list[str]  # The calling script and the function's own file, for the run's record.
    own_objects: list[Any]  # The classes and functions that were sent by value. Ranks refer to them by their index.


class Outcome(NamedTuple):
    """What one rank's call ended with."""

    kind: str
    description: str
    data: bytes | memoryview


def write_call(
    file: IO[bytes], function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> PickledCall:
    """Write the call as `rank/function/call.py` reads it. Raise `pickle.PicklingError` if it cannot be sent."""
    inner = _innermost(function)
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    pickler = _Pickler(buffer := pickling.LimitedBuffer())
    try:
        with _unimportable_modules_by_value():
            pickler.dump((function, args, kwargs))
            pickler.dump(list(pickler.by_value))
    except Exception as error:
        raise pickle.PicklingError(
            f"muster.run cannot send {name} to the ranks: {error}. Its arguments, and the global and enclosing "
            "variables that it uses, are pickled with it; create or load that object inside the function instead"
        ) from error
    before, after = _own_path()
    files = {each.__code__.co_filename for each in pickler.by_value if isinstance(each, types.FunctionType)}
    header = {
        "python": tuple(sys.version_info[:2]),
        "cloudpickle": inspect.getsource(sys.modules["cloudpickle.cloudpickle"]),
        "argv": list(map(str, sys.argv)),  # It may hold secrets, so it stays off the ranks' command lines.
        "path_before": before,
        "path_after": after,
        "sources": {name: lines for name in files if (lines := linecache.getlines(name))},
    }
    file.write(ipc.pack(header))
    file.write(buffer.getbuffer())
    file.flush()
    outline = _outline(inner, before, after, list(pickler.imported))
    return PickledCall(name, outline, _own_files(inner), pickler.by_value)


def read_outcomes(file: IO[bytes]) -> dict[int, Outcome | None]:
    """Return the outcome of each rank that began to send one, or None where only a part of it arrived."""
    sent: dict[int, bytearray] = collections.defaultdict(bytearray)
    decoder = Decoder()
    file.seek(0)
    while data := file.read(16 * CHUNK):
        for output in decoder.feed(data):
            assert isinstance(output, Output)
            sent[output.rank] += output.data
    file.truncate(0)  # The results are about to take as much memory again.
    return {rank: _parse_outcome(memoryview(data)) for rank, data in sent.items()}


def load(outcome: Outcome, call: PickledCall) -> Any:
    """Unpickle a rank's result or exception."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("_muster_rank.function.pickling", "callers_own"):
                return call.own_objects.__getitem__
            is_cloudpickle = module == pickling.CLOUDPICKLE_IN_RANK
            return super().find_class("cloudpickle.cloudpickle" if is_cloudpickle else module, name)

    return Unpickler(io.BytesIO(outcome.data)).load()


def _parse_outcome(data: memoryview) -> Outcome | None:
    start = 4 + int.from_bytes(data[:4], "little")
    if len(data) < start:
        return None
    kind, description, size = marshal.loads(data[4:start])
    return Outcome(kind, description, data[start:]) if len(data) == start + size else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes which classes and functions it pickles by value, and which modules the pickle will import."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.by_value: list[Any] = []
        self.imported: dict[str, None] = {}

    def reducer_override(self, value: Any) -> Any:
        reduced = pickling.reduce_for_another_host(value, pickle.HIGHEST_PROTOCOL)
        if reduced is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if issubclass(type(value), types.ModuleType):
            self._note_import(value.__name__)
        elif issubclass(type(value), type | types.FunctionType) and reduced is NotImplemented:
            self._note_import(value.__module__)
        elif issubclass(type(value), type | types.FunctionType):
            self.by_value.append(value)
        return reduced

    def _note_import(self, name: str) -> None:
        spec = _spec_of(sys.modules.get(name))
        is_sent = name in cloudpickle.list_registry_pickle_by_value()
        is_name = all(part.isidentifier() for part in str(name).split("."))
        if spec and spec.has_location and spec.name == name and is_name and not is_sent:
            self.imported[name] = None
        self.imported.pop("cloudpickle.cloudpickle", None)  # It travels with the call.


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _own_files(function: object) -> list[str]:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    defined_in = function.__code__.co_filename if isinstance(function, types.FunctionType) else None
    paths = [os.path.abspath(path) for path in (script, defined_in) if isinstance(path, str)]
    return [path for path in paths if os.path.isfile(path) and not is_installed(path)]


def _spec_of(module: object) -> importlib.machinery.ModuleSpec | None:
    """Return a module's spec, without making a lazy module load."""
    spec = inspect.getattr_static(module, "__spec__", None)
    return spec if isinstance(spec, importlib.machinery.ModuleSpec) else None


@contextlib.contextmanager
def _unimportable_modules_by_value() -> Iterator[None]:
    """Have cloudpickle treat the modules that a rank must not import as it treats `__main__`."""
    with _registry_lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in sys.modules.copy().items()
            if name not in registered and _is_unimportable(name, _spec_of(module))
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _is_unimportable(name: str, spec: importlib.machinery.ModuleSpec | None) -> bool:
    """Return whether a module of the user's own is one that a rank must not, or could not, import by its name."""
    if not spec or spec.name != name or not spec.has_location or spec.submodule_search_locations is not None:
        return False
    if not (spec.origin or "").endswith(".py") or is_installed(spec.origin or ""):
        return False
    is_test = type(spec.loader).__name__ == "AssertionRewritingHook"
    would_call_again = getattr(spec, "_initializing", False)  # It is calling `muster.run` as it is being imported.
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    package = name.partition(".")[0]
    return is_test or would_call_again or not any(finder.find_spec(package, None) for finder in finders)


def _own_path() -> tuple[list[str], list[str]]:
    """Return what `sys.path` has besides the interpreter's own folders: the entries before those, and the others.

    An entry inside the working directory is made relative, because a host may keep that directory at another path.
    """
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    before: list[str] = []
    after: list[str] = []
    entries, folder = before, os.getcwd()
    for path in (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)):
        if any(_is_inside(path, each) for each in libraries):
            entries = after
        elif os.path.exists(path):
            entries.append(os.path.relpath(path, folder) if _is_inside(path, folder) else path)
    return before, after


def _is_inside(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _outline(function: Any, before: list[str], after: list[str], imported: list[str]) -> str:
    """Return a script that imports what the call does, and that defines the function if its source is at hand."""
    lines = ["import os, sys"]
    lines += [f"sys.path.insert(0, os.path.abspath({entry!a}))" for entry in reversed(before)]
    lines += [f"sys.path.append(os.path.abspath({entry!a}))" for entry in after]
    lines += [f"import {name}" for name in imported]
    with contextlib.suppress(OSError, TypeError, SyntaxError, ValueError):
        source = inspect.getsource(function)
        source = f"if True:\n{source}" if source[:1].isspace() else source
        if function.__name__ != "<lambda>":  # The source of a lambda is the whole line around it.
            compile(source, "<outline>", "exec", dont_inherit=True)
            lines.append(source)
    return "\n".join(lines)
