"""Fetch the call of `muster.run` from the agent, make it, and send back what it returned or raised."""

from __future__ import annotations

import _socket
import linecache
import os
import pickle
import sys

from .. import ipc
from ..hook import exceptions
from ..hook.hook import is_own_user
from . import pickling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MAX_DESCRIPTION = 16_000


def main() -> None:
    """Run the function as this rank's script. The arguments are the agent's address and the rank's number."""
    address, rank = sys.argv[1], int(sys.argv[2])
    pid, exchange = os.getpid(), _Exchange(address, rank)
    try:
        function, args, kwargs = exchange.load_call()
        result = function(*args, **kwargs)
    except BaseException as error:
        if os.getpid() == pid:  # a process that the function forked has no outcome to send
            exchange.send(pickling.RAISED, error)
        raise
    if os.getpid() == pid:
        exchange.send(pickling.RETURNED, result)


class _Unpickler(pickle.Unpickler):
    """Loads the caller's pickle with the caller's version of cloudpickle."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(pickling.CLOUDPICKLE_IN_RANK if module == "cloudpickle.cloudpickle" else module, name)


class _Exchange:
    """One rank's dealings with `agent/function.py`."""

    def __init__(self, address: str, rank: int) -> None:
        self._address, self._rank = address, rank
        self._cloudpickle: Any = None
        self._callers_objects: list[object] = []

    def load_call(self) -> Any:
        """Give this process the caller's `sys.argv` and `sys.path`, and return the function and its arguments."""
        connection, path = self._connect()
        connection.close()
        with open(path, "rb") as file:
            header = ipc.receive(file.fileno())
            _check_version(header["python"])
            self._cloudpickle = _load_cloudpickle(header["cloudpickle"])
            sys.argv[:] = header["argv"]  # unpickling imports modules, which may parse it
            sys.path[:0] = map(os.path.abspath, header["path_before"])
            sys.path += map(os.path.abspath, header["path_after"])
            for name, lines in header["sources"].items():  # a notebook's cells are in no file
                linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
            unpickler = _Unpickler(file)
            call, self._callers_objects = unpickler.load(), unpickler.load()
        _define_in_main(self._callers_objects)
        return call

    def send(self, kind: str, value: Any) -> None:
        """Send the outcome, and wait until the agent has read all of it."""
        description = _describe(value) if kind == pickling.RAISED else ""
        try:
            data = self._pickle(value)
        except Exception as error:
            # This must not fail the rank: its training is done, and a restart would only repeat it.
            data = memoryview(b"")
            if kind == pickling.RETURNED:
                kind, description = pickling.UNPICKLABLE, str(error)[:_MAX_DESCRIPTION]
        try:
            self._transmit(ipc.pack((kind, description, len(data))), data)
        except OSError:
            if kind != pickling.RAISED:  # otherwise the function's own exception says more
                raise

    def _transmit(self, header: bytes, data: memoryview) -> None:
        connection, _ = self._connect()
        try:
            connection.sendall(header)
            connection.sendall(data)
            connection.shutdown(_socket.SHUT_WR)
            connection.recv(1)
        finally:
            connection.close()

    def _pickle(self, value: Any) -> memoryview:
        indexes = {id(each): index for index, each in enumerate(self._callers_objects)}
        base: Any = self._cloudpickle.Pickler if self._cloudpickle else pickle.Pickler

        class Pickler(base):  # type: ignore[misc]
            def reducer_override(self, each: Any) -> Any:
                if id(each) in indexes:
                    return pickling.callers_own, (indexes[id(each)],)
                reduced = pickling.reduce_for_another_host(each, pickle.HIGHEST_PROTOCOL)
                if reduced is NotImplemented and base is not pickle.Pickler:
                    return super().reducer_override(each)
                return reduced

        buffer = pickling.LimitedBuffer()
        Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
        return buffer.getbuffer()

    def _connect(self) -> tuple[Any, str]:
        """Return a new connection to the agent, and the path of the call."""
        connection = _socket.socket(_socket.AF_UNIX)
        connection.settimeout(None)  # the function may have set a default
        connection.connect(f"\0{self._address}")
        if not is_own_user(connection):
            raise PermissionError("another user's process has taken the address of Muster's agent")
        ipc.send(connection.fileno(), self._rank)
        return connection, ipc.receive(connection.fileno())


def _check_version(callers: tuple[int, int]) -> None:
    """A function travels as bytecode, which another version of Python would misread."""
    if sys.version_info[:2] != callers:
        raise RuntimeError(
            f"muster.run was called from Python {callers[0]}.{callers[1]}, and the ranks' {sys.executable} is Python "
            f"{sys.version_info[0]}.{sys.version_info[1]}; name one of the same version with python="
        )


def _load_cloudpickle(source: str) -> Any:
    module = sys.modules[pickling.CLOUDPICKLE_IN_RANK] = type(sys)(pickling.CLOUDPICKLE_IN_RANK)
    exec(compile(source, "<cloudpickle>", "exec"), vars(module))
    return module


def _define_in_main(objects: list[Any]) -> None:
    """Put the caller's classes and functions where pickle looks for them, as in `torch.save` or `all_gather_object`."""
    for each in objects:
        if each.__module__ == "__main__" and each.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], each.__qualname__, each)


def _describe(error: BaseException) -> str:
    message = exceptions.call_or_default(lambda: str(error), "")
    return f"{type(error).__name__}: {message}"[:_MAX_DESCRIPTION]
