"""Code that can change how modules are found, and the `sys.path` edits simple enough to follow."""

from __future__ import annotations

import ast
import os
import pathlib
import re
import sys

from .modules import Module, Unreadable, dotted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# They run other code or programs, make files, move the process, or end it well.
_RISKY_CALLS = re.compile(
    r"(os\.)?(exec[lv]p?e?|system|popen|spawn\w+|f?chdir|_exit|symlink|rename|replace_file)|exec|eval|exit|quit"
    r"|(sys\.)exit|(subprocess|runpy|shutil|pip|site|imp|pkgutil|zipfile|tarfile|ensurepip)\..*|os\.replace|__import__"
    r"|(.*\.)?(check_call|check_output|Popen|import_module|exec_module|load_module|addsitedir|SystemExit"
    r"|write_text|write_bytes|extractall|symlink_to|\w*install\w*|\w*download\w*|urlretrieve|load_inline)"
    r"|(.*\.)?(cpp_extension|hub)\.load|(py_compile|compileall|distutils|setuptools)\.(compile.*|.*setup)"
)
_PROVIDES = re.compile(
    rb"sys\.(path|meta_path|path_hooks)\b|sys\.modules\[[^\n]*\] ="
    rb"|from sys import|addsitedir|subprocess|os\.(system|exec)"
)
_HARMLESS = ("shutil.which", "shutil.get_terminal_size", "shutil.rmtree")
_READERS = ("list", "set", "len", "sorted", "tuple", "print", "format", "join", "getLogger", "version", "files")
_MOST_FILES = 300
_IMPORT_STATE = ("path", "modules", "meta_path", "path_hooks")
_MUTATORS = ("append", "insert", "extend", "remove", "pop", "update", "setdefault", "__setitem__")

_FUNCTIONS: dict[str, Any] = {
    name: getattr(os.path, name)
    for name in ("abspath", "realpath", "dirname", "join", "normpath", "expanduser", "split")
}
_FUNCTIONS.update(str=str, fspath=os.fspath, getcwd=os.getcwd, Path=pathlib.Path, cwd=pathlib.Path.cwd)
_CONSTANTS = {"pardir": os.pardir, "curdir": os.curdir, "sep": os.sep}
_PATH_MEMBERS = ("parent", "parents", "resolve", "absolute", "joinpath", "as_posix", "expanduser", "with_name")


def is_hazard(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        function = node.func
        if isinstance(function, ast.Attribute) and function.attr in _MUTATORS and _is_import_state(function.value):
            return True
        name = dotted(function) or f"_.{getattr(function, 'attr', '')}"
        if name.rpartition(".")[2] in ("open", "fdopen", "NamedTemporaryFile") and _may_write_code(node):
            return True
        harmless = name in _HARMLESS or (name in ("sys.exit", "exit", "SystemExit") and _is_failure(node.args))
        return (not harmless and bool(_RISKY_CALLS.fullmatch(name))) or (
            name.rpartition(".")[2] not in _READERS and any(map(_is_import_state, node.args))
        )
    # Under these names, later edits would pass unseen.
    if isinstance(node, ast.ImportFrom):
        return node.module == "sys" and any(alias.name in (*_IMPORT_STATE, "*") for alias in node.names)
    if isinstance(node, ast.Import):
        return any(alias.name == "sys" and not (alias.asname or "sys").endswith("sys") for alias in node.names)
    if isinstance(node, ast.Assign) and _is_import_state(node.value):  # an alias
        return True
    if isinstance(node, ast.Raise):
        return dotted(node.exc or node) == "SystemExit"
    if isinstance(node, (ast.Attribute, ast.Name, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return _is_import_state(node.value if isinstance(node, ast.Subscript) else node)
    return False


def _may_write_code(opening: ast.Call) -> bool:
    texts = [vars(arg).get("value") for arg in [*opening.args, *(keyword.value for keyword in opening.keywords)]]
    writes = any(isinstance(text, str) and re.fullmatch(r"[bt]?[wax][bt+]*", text) for text in texts)
    if not writes or (opening.args and dotted(opening.args[0]) == "os.devnull"):
        return False
    named = dotted(opening.func) == "open" and isinstance(texts[0], str)
    return not named or str(texts[0]).endswith((".py", ".pyc", ".so", ".zip", ".whl", ".egg"))


def _is_failure(args: list[ast.expr]) -> bool:
    """An exit with this status fails the job as surely as the import would."""
    status = args[0].operand if args and isinstance(args[0], ast.UnaryOp) else next(iter(args), None)
    return isinstance(status, ast.JoinedStr) or (isinstance(status, ast.Constant) and bool(status.value))


def _is_import_state(node: ast.AST) -> bool:
    owner, _, name = dotted(node).rpartition(".")
    if name in ("__path__", "__package__", "__import__"):
        return True
    return name in _IMPORT_STATE and owner.endswith("sys")  # also after `import sys as _sys`


def library_reaches_out(library: Module, missing: str) -> bool:
    """Whether importing this library, which we do not know, might make the missing module importable."""
    try:
        tree = library.tree()
    except Unreadable:
        return False
    for node in _run_on_import(tree):
        state = dotted(node)
        if state in ("sys.meta_path", "sys.path_hooks", "site.addsitedir") or state.startswith("sys.path."):
            return True
        if isinstance(node, ast.Subscript) and dotted(node.value) == "sys.modules":
            named = isinstance(node.slice, ast.Constant) or dotted(node.slice) == "__name__"
            if isinstance(node.ctx, ast.Store) and (not named or getattr(node.slice, "value", "") == missing):
                return True
    return False


def _run_on_import(tree: ast.Module) -> list[ast.AST]:
    """The top level, and whatever function or class it mentions by name, and so on."""
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    idle = {node.name: node for node in tree.body if isinstance(node, kinds) and not node.decorator_list}
    idle.update({node.name: node for node in tree.body if isinstance(node, ast.ClassDef)})
    reached: list[ast.AST] = [node for node in tree.body if node not in idle.values()]
    for node in reached:
        reached += ast.iter_child_nodes(node)
        if isinstance(node, ast.Name) and node.id in idle:
            reached.append(idle.pop(node.id))
    return reached


def library_may_provide(library: Module) -> bool:
    """Whether a call into this library, which we do not know, might make a module importable, as rootutils' do."""
    files = [] if library.folders else [library.file or ""]
    for folder, _, names in (level for top in library.folders or () for level in os.walk(top)):
        files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
        if len(files) > _MOST_FILES:
            return True
    try:
        return any(_PROVIDES.search(pathlib.Path(file).read_bytes()) for file in files)
    except OSError:
        return True


def is_inert_extension(module: Module) -> bool:
    """Native code reaches `sys.path` by name, as Cython's does, so the names would be among its strings."""
    try:
        if not (module.file or "").endswith(".so") or os.path.getsize(module.file or "") > 64 << 20:
            return False
        data = pathlib.Path(module.file or "").read_bytes()
    except OSError:
        return False
    return b"path\0" not in data or not (b"__pyx" in data or b"PySys_GetObject" in data)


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
