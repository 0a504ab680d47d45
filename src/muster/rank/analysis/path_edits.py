"""Evaluate a program's edits of `sys.path`, where they are built from `__file__` and constants."""

from __future__ import annotations

import ast
import os
import pathlib
import sys

from .modules import dotted_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FUNCTIONS: dict[str, Any] = {
    name: getattr(os.path, name)
    for name in ("abspath", "realpath", "dirname", "join", "normpath", "expanduser", "split")
}
_FUNCTIONS.update(str=str, fspath=os.fspath, getcwd=os.getcwd, Path=pathlib.Path, cwd=pathlib.Path.cwd)
_CONSTANTS = {"pardir": os.pardir, "curdir": os.curdir, "sep": os.sep}
_PATH_MEMBERS = ("parent", "parents", "resolve", "absolute", "joinpath", "as_posix", "expanduser", "with_name")


class _UnknownValue(Exception):
    """An expression cannot be evaluated without running the user's code."""


def apply_path_edit(node: ast.stmt, names: dict[str, Any]) -> bool:
    """Apply the statement if it edits `sys.path` with known values, and return whether it does.

    `names` holds the variables whose values are known. An assignment updates it.
    """
    try:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = dotted_name(node.value.func)
            if method in ("sys.path.append", "sys.path.insert", "sys.path.extend"):
                getattr(sys.path, method.rpartition(".")[2])(*(_evaluate(arg, names) for arg in node.value.args))
                return True
        elif isinstance(node, ast.AugAssign) and dotted_name(node.target) == "sys.path":
            sys.path += _evaluate(node.value, names)
            return True
        else:
            stored = [
                part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
            ]
            earlier = {**names}
            for name in stored:
                names.pop(name, None)
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and len(stored) == 1 and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if isinstance(target, ast.Name):
                    names[target.id] = _evaluate(node.value, earlier)
    except Exception:  # the value is unknown, or the statement is wrong and will fail in the script too
        pass
    return False


def _evaluate(node: ast.AST, names: dict[str, Any]) -> Any:
    """Return the value of an expression that builds a path. Raise an exception if the value is not known."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_evaluate(item, names) for item in node.elts]
    if isinstance(node, ast.JoinedStr):
        return "".join(
            str(_evaluate(getattr(part, "value", part), names))
            if isinstance(part, ast.FormattedValue)
            else _evaluate(part, names)
            for part in node.values
        )
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
        left, right = _evaluate(node.left, names), _evaluate(node.right, names)
        return left + right if isinstance(node.op, ast.Add) else left / right
    if isinstance(node, ast.Subscript):
        return _evaluate(node.value, names)[_evaluate(node.slice, names)]
    return _evaluate_call_or_attribute(node, names)


def _evaluate_call_or_attribute(node: ast.AST, names: dict[str, Any]) -> Any:
    """Return the value of a call or attribute, if it belongs to `os.path` or `pathlib` and has no side effect."""
    owner, _, name = dotted_name(node.func if isinstance(node, ast.Call) else node).rpartition(".")
    from_library = (
        owner in ("", "os", "os.path", "osp", "op", "path", "pathlib", "Path", "pathlib.Path") and owner not in names
    )
    if isinstance(node, ast.Call) and not node.keywords:
        function = _FUNCTIONS[name] if name and from_library else _evaluate(node.func, names)
        return function(*(_evaluate(arg, names) for arg in node.args))
    if isinstance(node, ast.Attribute):
        if name and from_library:
            return _CONSTANTS[name]
        base = _evaluate(node.value, names)
        if isinstance(base, pathlib.Path) and node.attr in _PATH_MEMBERS:
            return getattr(base, node.attr)
    raise _UnknownValue
