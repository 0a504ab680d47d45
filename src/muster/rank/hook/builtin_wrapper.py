"""Replace a built-in function with one that a script can use in all the same ways."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _BuiltinWrapper:
    """A callable that behaves like the built-in function that it replaces.

    A plain function would not do. It would become a method when stored in a class, and `pool.map(os.system, ...)` could
    not pickle it.
    """

    def __init__(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        self.__wrapped__ = real = getattr(module, name)
        self.__module__, self.__doc__ = module.__name__, real.__doc__
        self.__name__ = self.__qualname__ = name
        self._function = function

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def replace(module: Any, *functions: Callable[..., Any]) -> None:
    """Replace the module's built-in functions with the given functions of the same names."""
    for function in functions:
        wrapper = _BuiltinWrapper(module, function.__name__, function)
        if wrapper.__wrapped__ in getattr(module, "supports_fd", ()):
            module.supports_fd.add(wrapper)
        setattr(module, function.__name__, wrapper)
