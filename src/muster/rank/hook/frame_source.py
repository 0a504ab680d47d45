"""Find out what a frame is doing from the syntax tree of its source file."""

from __future__ import annotations

import ast
import builtins
import functools
import itertools
import linecache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any


@functools.lru_cache(maxsize=32)
def _tree(file: str) -> ast.AST | None:
    try:
        text = "".join(linecache.getlines(file))
        return ast.parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def _spans(node: Any, line: int) -> bool:
    return bool(getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line))


def _nodes_at(frame: FrameType) -> Iterator[Any]:
    """Yield the syntax nodes that span the frame's current line, outermost first."""
    pending = [tree] if (tree := _tree(frame.f_code.co_filename)) else []
    for node in pending:
        yield node
        pending += [child for child in ast.iter_child_nodes(node) if _spans(child, frame.f_lineno)]


def _in_own_function(frame: FrameType) -> list[Any]:
    """Return the nodes that span the frame's current line, from the frame's own function inwards."""
    nodes = list(_nodes_at(frame))
    starts = [index for index, node in enumerate(nodes) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    return nodes[starts[-1] :] if starts and frame.f_code.co_name != "<module>" else nodes


def current_call(frame: FrameType) -> ast.Call | None:
    """Return the call that the frame is making. Before Python 3.11, that is known only on a line with one call."""
    calls = [node for node in _nodes_at(frame) if isinstance(node, ast.Call)]
    if not hasattr(frame.f_code, "co_positions"):
        return calls[0] if len(calls) == 1 else None
    _, end_line, _, end_column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return next((call for call in calls if (call.end_lineno, call.end_col_offset) == (end_line, end_column)), None)


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """Return the value of a name, attribute or subscript without running the script's code, or None if unknown."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return next((scope[node.id] for scope in (frame.f_locals, frame.f_globals) if node.id in scope), None)
    try:
        if isinstance(node, ast.Attribute):
            return object.__getattribute__(value_of(node.value, frame), "__dict__")[node.attr]
        if isinstance(node, ast.Subscript) and type(owner := value_of(node.value, frame)) in (list, tuple, dict):
            return owner[value_of(node.slice, frame)]
    except (AttributeError, LookupError, TypeError):
        pass
    return None


def may_catch_runtime_error(frame: FrameType) -> bool:
    """Return whether the frame's current line is in a `try` or `suppress` that could catch a RuntimeError."""
    if _tree(frame.f_code.co_filename) is None:
        return not frame.f_code.co_filename.startswith("<frozen")
    for node in _in_own_function(frame):
        if isinstance(node, ast.With) and any("suppress" in ast.dump(item) for item in node.items):
            return True
        is_tried = hasattr(node, "handlers") and any(_spans(each, frame.f_lineno) for each in node.body)
        if is_tried and not all(map(_catches_only_other_errors, node.handlers)):
            return True
    return False


def _catches_only_other_errors(handler: ast.ExceptHandler) -> bool:
    named = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    kinds = [getattr(builtins, getattr(node, "id", ""), None) for node in named]
    return all(isinstance(kind, type) and not issubclass(RuntimeError, kind) for kind in kinds)


def is_in_except_block(frame: FrameType) -> bool:
    """Return whether the frame is in an `except` block. `finally` and `__exit__` do not count, since they re-raise."""
    is_handler = False
    for node in _in_own_function(frame):
        if any(_spans(each, frame.f_lineno) for each in getattr(node, "finalbody", ())):
            is_handler = False
        is_handler = is_handler or isinstance(node, ast.ExceptHandler)
    return is_handler
