"""Warns of arguments that only a damaged launch script gives."""

import os
import re

from muster.display.console import notice

_WARNED = "_MUSTER_WARNED_OF_ARGUMENTS"  # tells the launches of a command, which may be given the same arguments


def warn(args: list[str], *, is_command: bool) -> None:
    """No value is shown, since one may be a secret."""
    said = os.environ.pop(_WARNED, "").split()
    returns = [index for index, arg in enumerate(args) if arg.endswith("\r")]
    blanks = [index for index, arg in enumerate(args) if arg.isspace() and index not in returns]
    if returns and "return" not in said:
        rest = ", and the lines after it are not part of this command" * args[returns[0]].isspace()
        notice(
            f"warning: {_which(args, returns[0])} ends in a carriage return (\\r){rest}\n"
            "  hint: the launch script has Windows line ends (CRLF); convert it with `sed -i 's/\\r$//' FILE`"
        )
    if blanks and "blank" not in said:
        notice(
            f"warning: {_which(args, blanks[0])} is only white space\n"
            "  hint: if a line of the launch script has a space after its backslash, the command ends there; "
            "remove the space"
        )
    if is_command and (kinds := ["return"] * bool(returns) + ["blank"] * bool(blanks)):
        os.environ[_WARNED] = " ".join(kinds)


def _which(args: list[str], index: int) -> str:
    name, before = args[index].strip().partition("=")[0], args[index - 1] if index else ""
    if re.fullmatch(r"--[\w.-]+|[\w./-]+\.(py|sh|ya?ml)", name):
        return f"the argument {name}"
    if re.fullmatch(r"--[\w.-]+|[\w./-]+\.(py|sh|ya?ml)", before):
        return f"the argument after {before}"
    return "the last argument" if index == len(args) - 1 else f"argument {index + 1}"
