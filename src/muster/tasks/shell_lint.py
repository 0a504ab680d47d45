"""The little that Muster reads out of a task's bash before running it."""

import re

_PIPE = r"(?<![|>])\|(?!\|)"
_QUOTED_OR_COMMENT = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?:(?<=\s)|^)#[^\n]*"""
_HERE_DOCUMENT = r"""((?<!<)<<-?[ ]*['"\\]?([A-Za-z_]\w*).*)((?:\n.*)*?\n\t*\2$)"""


def _bare(text: str) -> str:
    """With here-documents, quoted text and comments blanked, and every line where it was."""
    text = re.sub(_HERE_DOCUMENT, lambda m: m[1] + " \\\n" * m[3].count("\n"), text, flags=re.M)
    return re.sub(_QUOTED_OR_COMMENT, lambda m: m[0] if m[0] == "\\\n" else re.sub(r".", " ", m[0]), text, flags=re.S)


def _statements(text: str) -> list[tuple[range, str]]:
    """Each run of continued lines, and its line numbers."""
    found, first, held = [], 1, ""
    for number, line in enumerate(_bare(text).split("\n"), 1):
        held += line.removesuffix("\\") + " "
        if not line.rstrip().endswith(("\\", "|", "&&")):
            found.append((range(first, number + 1), held))
            first, held = number + 1, ""
    return found


def untested_pipelines(text: str) -> dict[int, int]:
    """Each line of a pipeline that is not a condition, and the first line of its statement.

    bash tells a trap whether a pipeline is a condition only when its last part fails.
    """
    tested = rf"(?:^|[;&\s])(?:if|elif|while|until|!)\s[^;]*{_PIPE}|{_PIPE}[^;]*\|\|(?!.*\b(exit|return|false)\b)"
    return {
        number: lines[0]
        for lines, statement in _statements(text)
        if re.search(_PIPE, statement) and not re.search(tested, statement)
        for number in lines
    }


def background_pipelines(text: str) -> list[int]:
    """The lines of `a | b &`. All that bash keeps of such a job is the status of its last part."""
    return [lines[0] for lines, statement in _statements(text) if re.search(_PIPE + r"[^;)}]*(?<!&)&\s*$", statement)]


def version_redirections(text: str) -> list[tuple[int, str]]:
    """Each unquoted `datasets>=2.8.0` in an install command, with its line. The shell takes it for a redirection."""
    lines = _bare(text).split("\n")
    return [
        (number, found[0])
        for numbers, statement in _statements(text)
        if re.search(r"\s(install|add|create)\s", statement)
        for number in numbers
        for found in re.finditer(r"(?<!\S)[A-Za-z][\w.,\[\]-]*(?:[<>]=?\d[\w.*,]*)+", lines[number - 1])
    ]
