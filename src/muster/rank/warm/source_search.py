"""Search Python source for lines that set environment variables, patch libraries or import them.

These are text searches, because parsing a large checkout would take longer than the warm start saves. Their results
only say what to watch. What the code really did is checked in the rank.
"""

from __future__ import annotations

import functools
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    Signature = tuple[int, ...]
    # A top-level package, and what was replaced in it. Where the two are equal, anything in it may have changed.
    Patch = tuple[str, str]

_MAX_BYTES = 8 << 20
_MAX_FILES_IN_SMALL_LIBRARY = 30
_READ_THROUGH = {"tempdir": ["gettempdir"]}  # attributes that libraries read through a function of another name

_SETS_ENV_VAR = re.compile(
    r"""environ\[\s*(?:['"](\w+)['"]\s*|[^'"][^=]*?)\]\s*\+?=(?!=)"""
    r"""|(?:environ\.(?:setdefault|pop)|putenv)\(\s*(?:['"](\w+)['"])?"""
)
_SETS_SEVERAL_ENV_VARS = re.compile(r"(?:environ\.update\(|environ \|=|load_dotenv\()(.*)")
_KEYS = re.compile(r"""['"]?\b([A-Z][A-Z0-9_]+)['"]?\s*[:=]""")
_IMPORTS = re.compile(r"\n[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., ]+))")
_IMPORT_STATEMENTS = re.compile(r"\n[ \t]*((?:from|import)[ \t][^\n(]*(?:\([^)]*\))?)")
# A statement may follow a block's colon on the same line. Any other colon starts an annotation: `x: torch.Tensor = y`.
_BEFORE_STATEMENT = (
    r"[\n;]|\)(?: *->[^\n:]*)?:|\n[ \t]*(?:if|elif|else|for|while|try|except|finally|with|case|class)\b[^\n]*:"
)
_SETS_ATTRIBUTE = re.compile(rf"(?:{_BEFORE_STATEMENT})[ \t]*(?!self\.)(\w+(?:\.\w+)+)[ \t]*=[^=]")
_CALLS_SETATTR = re.compile(r"(?:setattr|delattr|patch|patch\.object)\((?!self\b)([^\n),]*(?:,\s*['\"]\w+)?)")


def read(path: str) -> str:
    """Return a file's text after a leading newline, or "" if it is not a regular file.

    Reading a pipe would empty it.
    """
    try:
        if not os.path.isfile(path):
            return ""
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            return "\n" + file.read(_MAX_BYTES).decode(errors="replace")
    except OSError:
        return ""


def signature(path: str) -> Signature:
    """Return numbers that change whenever the file does, even if its modification time is put back."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def env_writes(text: str) -> list[tuple[str, str]]:
    """Return (name, line) for each line that may set an environment variable. The name is "" if it is computed."""
    writes = []
    for line in text.split("\n") if "env" in text else ():
        if "env" in line and not line.lstrip().startswith("#"):
            writes += [(assigned or called, line) for assigned, called in _SETS_ENV_VAR.findall(line)]
            for rest in _SETS_SEVERAL_ENV_VARS.findall(line):
                writes += [(name, line) for name in _KEYS.findall(rest) or [""]]
    return writes


def imported_packages(text: str) -> set[str]:
    """Return the top-level packages that the source imports."""
    names = (name for found in _IMPORTS.findall(text) for part in found for name in part.split(","))
    return {name.split()[0].partition(".")[0] for name in names if name.strip()}


def attribute_writes(text: str) -> list[list[str]]:
    """Return the names in each assignment to an attribute of something imported.

    For `F.relu = ...` after `import torch.nn.functional as F`, those are `["functional", "relu"]`.
    """
    found = [re.findall(r"\w+", code) for code in _SETS_ATTRIBUTE.findall(text) + _CALLS_SETATTR.findall(text)]
    statements = " ".join(_IMPORT_STATEMENTS.findall(text)) if found else ""
    imported = {name: name for name in re.findall(r"\w+", statements)}
    imported.update({alias: name for name, alias in re.findall(r"(\w+) as (\w+)", statements)})
    return [[imported[names[0]], *names[1:]] for names in found if len(names) > 1 and names[0] in imported]


def first_patch_used(path: str, module: str, patches: Iterable[Patch], *, is_small: bool) -> Patch | None:
    """Return a patch that could affect this module's import, judging by the names in its source.

    Large libraries use small ones all the time, so a change to a small library's state counts only if `is_small`.
    """
    package = module.partition(".")[0]
    patches = [patch for patch in patches if is_small or patch[0] != patch[1]]
    text = read(path) if patches and path.endswith(".py") else ""
    for owner, name in patches:
        knows_owner = owner in ("builtins", "", package) or _mentions(text, owner)
        if knows_owner and (owner == name or any(_mentions(text, each) for each in _READ_THROUGH.get(name, [name]))):
            return owner, name
    return None


def describe_patch(patch: Patch) -> str:
    """Return the name of the patched thing, for use in a message."""
    owner, name = patch
    if not owner:
        return f"sys.modules[{name!r}]"
    return f"the state of {owner}" if owner == name else f"{name} in {owner}"


def _mentions(text: str, word: str) -> bool:
    return word in text and re.search(rf"{re.escape(word)}\b(?<!\w{re.escape(word)})", text) is not None


def is_small_library(path: str, package: str) -> bool:
    """Return whether the package that holds this file is a few files of pure Python.

    Such a library is cheap to watch closely, and can be imported a second time in one process.
    """
    folder, separator, _ = path.rpartition(f"-packages/{package}/")
    if not separator:
        folder, separator, _ = path.rpartition(f"/{package}/")
    return _is_small_folder(folder + separator) if separator else path.endswith(".py")


@functools.lru_cache(maxsize=None)  # noqa: UP033  (ranks may run Python 3.8)
def _is_small_folder(folder: str) -> bool:
    count = 0
    for _, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        count += sum(name.endswith(".py") for name in files)
        if count > _MAX_FILES_IN_SMALL_LIBRARY or any(name.endswith(".so") for name in files):
            return False
    return True
