"""Compares command lines, without knowing which of a script's flags take values."""

import re
import shlex
from collections.abc import Sequence

_FLAG = re.compile(r"--?[A-Za-z]")
_OVERRIDE = re.compile(r"[+~]{0,2}[A-Za-z_][\w./@]*=")  # As Hydra takes them.


def groups(words: Sequence[str]) -> list[list[str]]:
    """Put each flag together with the words up to the next flag. Any other word, such as `key=value`, stands alone."""
    found: list[list[str]] = []
    for word in words:
        last = found[-1] if found else [""]
        follows_flag = _FLAG.match(last[0]) and "=" not in last[0]
        is_value = word != "--" and not _FLAG.match(word) and (len(last) == 1 or not _OVERRIDE.match(word))
        if follows_flag and is_value:
            last.append(word)
        else:
            found.append([word])
    return found


def settings(words: Sequence[str]) -> dict[str, str]:
    """Return the value of each flag and `key=value`. A repeated one's values are joined, and a switch has "given"."""
    values: dict[str, list[str]] = {}
    positions = 0
    for first, *rest in groups(words):
        if _FLAG.match(first) or _OVERRIDE.match(first):
            name, equals, value = first.partition("=")
            values.setdefault(name, []).extend([value] if equals else rest)
        elif first != "--":
            positions += 1
            values[f"argument {positions}"] = [first]
    return {name: shlex.join(value) or "given" for name, value in values.items()}


def variables(flags: Sequence[str]) -> dict[str, str]:
    """Return the environment variables to which the launcher's flags give a value, with `--env KEY=VALUE`."""
    found = {}
    for group in groups(flags):
        flag, _, setting = "=".join(group).partition("=")
        name, equals, value = setting.partition("=")
        if flag == "--env" and equals:
            found[name] = value
        elif flag == "--env":  # The shell's value wins over an earlier flag's.
            found.pop(name, None)
    return found


def distinguishing(commands: Sequence[Sequence[str]]) -> list[str]:
    """Return each command line without the flags that all of them share. If they are all alike, nothing is left out."""
    grouped = [list(map(shlex.join, groups(words))) for words in commands]
    shared = set.intersection(*map(set, grouped)) if grouped else set()
    if all(set(each) == shared for each in grouped):
        shared = set()
    return [" ".join(group for group in each if group not in shared) for each in grouped]
