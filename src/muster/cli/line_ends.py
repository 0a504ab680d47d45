"""Warns of arguments that point to a damaged launch script: Windows line ends, or a space after a backslash."""

import os
import re

from muster.display.console import notice

# Keeps a command's launches, which may get the same arguments, from warning again.
_WARNED = "_MUSTER_WARNED_OF_ARGUMENTS"


def warn(args: list[str], *, is_command: bool) -> None:
    """Warn of an argument that ends in a carriage return or is blank. No value is shown, since one may be a secret."""
    already_warned = os.environ.pop(_WARNED, "").split()
    with_return = [index for index, arg in enumerate(args) if arg.endswith("\r")]
    blanks = [index for index, arg in enumerate(args) if arg.isspace() and index not in with_return]
    if with_return and "return" not in already_warned:
        rest = ", and the lines after it are not part of this command" if args[with_return[0]].isspace() else ""
        notice(
            f"warning: {_which(args, with_return[0])} ends in a carriage return (\\r){rest}\n"
            "  hint: the launch script has Windows line ends (CRLF); convert it with `sed -i 's/\\r$//' FILE`"
        )
    if blanks and "blank" not in already_warned:
        notice(
            f"warning: {_which(args, blanks[0])} is only white space\n"
            "  hint: if a line of the launch script has a space after its backslash, the command ends there; "
            "remove the space"
        )
    kinds = [kind for kind, found in (("return", with_return), ("blank", blanks)) if found]
    if is_command and kinds:
        os.environ[_WARNED] = " ".join(kinds)


def _which(args: list[str], index: int) -> str:
    """Identify an argument without showing its value."""
    name, before = args[index].strip().partition("=")[0], args[index - 1] if index else ""
    if re.fullmatch(r"--[\w.-]+|[\w./-]+\.(py|sh|ya?ml)", name):
        return f"the argument {name}"
    if re.fullmatch(r"--[\w.-]+|[\w./-]+\.(py|sh|ya?ml)", before):
        return f"the argument after {before}"
    return "the last argument" if index == len(args) - 1 else f"argument {index + 1}"
