"""Follow the edits of `sys.path` that are built from `__file__` and constants."""

from __future__ import annotations

import ast
import os
import pathlib
import sys

from .modules import dotted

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


class _Unknown(Exception):
    pass


def edit_path(node: ast.stmt, names: dict[str, Any]) -> bool:
    """Apply the statement if it edits `sys.path` with known values, and say so. Known values are kept in `names`."""
    try:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = dotted(node.value.func)
            if method in ("sys.path.append", "sys.path.insert", "sys.path.extend"):
                getattr(sys.path, method[9:])(*(_value(arg, names) for arg in node.value.args))
                return True
        elif isinstance(node, ast.AugAssign) and dotted(node.target) == "sys.path":
            sys.path += _value(node.value, names)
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
                    names[target.id] = _value(node.value, earlier)
    except Exception:  # not known, or wrong in a way that the script will meet for itself
        pass
    return False


def _value(node: ast.AST, names: dict[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_value(item, names) for item in node.elts]
    if isinstance(node, ast.JoinedStr):
        return "".join(
            str(_value(getattr(part, "value", part), names))
            if isinstance(part, ast.FormattedValue)
            else _value(part, names)
            for part in node.values
        )
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
        left, right = _value(node.left, names), _value(node.right, names)
        return left + right if isinstance(node.op, ast.Add) else left / right
    if isinstance(node, ast.Subscript):
        return _value(node.value, names)[_value(node.slice, names)]
    owner, _, name = dotted(node.func if isinstance(node, ast.Call) else node).rpartition(".")
    from_library = (
        owner in ("", "os", "os.path", "osp", "op", "path", "pathlib", "Path", "pathlib.Path") and owner not in names
    )
    if isinstance(node, ast.Call) and not node.keywords:
        function = _FUNCTIONS[name] if name and from_library else _value(node.func, names)
        return function(*(_value(arg, names) for arg in node.args))
    if isinstance(node, ast.Attribute):
        if name and from_library:
            return _CONSTANTS[name]
        base = _value(node.value, names)
        if isinstance(base, pathlib.Path) and node.attr in _PATH_MEMBERS:
            return getattr(base, node.attr)
    raise _Unknown
