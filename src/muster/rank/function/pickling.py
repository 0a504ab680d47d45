"""What the caller of `muster.run` and the ranks have in common when they pickle."""

from __future__ import annotations

import copyreg
import io
import marshal
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_BYTES = 2 << 30  # of the function with its arguments, and of each rank's result
# A rank loads the caller's cloudpickle under this name, so that it neither needs nor replaces an installed one.
CLOUDPICKLE_IN_RANK = "_muster_rank.function.cloudpickle"
# The kinds of outcome. A rank sends an `ipc` packet of the kind, a description and a size, and then a pickle that long.
RETURNED, RAISED, UNPICKLABLE = "returned", "raised", "unpicklable"


class TooLarge(Exception):
    """A pickle has grown past `MAX_BYTES`."""


class LimitedBuffer(io.BytesIO):
    """A file in memory that refuses to grow past `MAX_BYTES`."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise TooLarge(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
        return super().write(data)


def callers_own(index: int) -> Any:
    """Stand, in a rank's pickle, for a class or function that came from the caller, which puts its own in place.

    cloudpickle would send a copy back, and on loading it would replace the methods of the caller's class.
    """
    raise NotImplementedError("only the caller of muster.run can load this pickle")


def reduce_for_another_host(value: Any, protocol: int) -> Any:
    """Return how to pickle a value that would otherwise arrive broken, or `NotImplemented` for any other."""
    kind = type(value)
    if kind is types.CodeType:  # cloudpickle drops its file name, which tracebacks and debuggers need
        return marshal.loads, (marshal.dumps(value),)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None) and value.device.type not in ("cpu", "meta"):
        # It would be loaded onto the same device number, which the receiver may not have, or may not be meant to use.
        return value.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(protocol)
    if (
        issubclass(kind, BaseException)
        and hasattr(kind.__init__, "__code__")
        and kind.__reduce__ is BaseException.__reduce__
        and kind.__reduce_ex__ is object.__reduce_ex__
    ):
        # pickle would call the class with `args`, which are often not what its own `__init__` takes.
        return vars(copyreg)["__newobj__"], (kind, *value.args), vars(value)
    return NotImplemented
