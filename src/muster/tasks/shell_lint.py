"""Finds pipelines and common mistakes in a task's bash script, with regular expressions."""

import re

_PIPE = r"(?<![|>])\|(?!\|)"
_QUOTED_OR_COMMENT = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?:(?<=\s)|^)#[^\n]*"""
_HERE_DOCUMENT = r"""((?<!<)<<-?[ ]*['"\\]?([A-Za-z_]\w*).*)((?:\n.*)*?\n\t*\2$)"""


def _without_quoted_text(text: str) -> str:
    """Blank out here-documents, quoted text and comments, keeping the line numbers."""
    text = re.sub(_HERE_DOCUMENT, lambda m: m[1] + " \\\n" * m[3].count("\n"), text, flags=re.M)
    return re.sub(_QUOTED_OR_COMMENT, lambda m: m[0] if m[0] == "\\\n" else re.sub(r".", " ", m[0]), text, flags=re.S)


def _statements(text: str) -> list[tuple[range, str]]:
    """Return each statement, with its continuation lines joined, and its line numbers."""
    found, first, statement = [], 1, ""
    for number, line in enumerate(_without_quoted_text(text).split("\n"), 1):
        statement += line.removesuffix("\\") + " "
        if not line.rstrip().endswith(("\\", "|", "&&")):
            found.append((range(first, number + 1), statement))
            first, statement = number + 1, ""
    return found


def untested_pipelines(text: str) -> dict[int, int]:
    """Map each line of a pipeline that is not a condition to the first line of its statement.

    `strict.bash` needs this, because bash tells a trap whether a pipeline is a condition only when its last part fails.
    """
    tested = rf"(?:^|[;&\s])(?:if|elif|while|until|!)\s[^;]*{_PIPE}|{_PIPE}[^;]*\|\|(?!.*\b(exit|return|false)\b)"
    return {
        number: lines[0]
        for lines, statement in _statements(text)
        if re.search(_PIPE, statement) and not re.search(tested, statement)
        for number in lines
    }


def background_pipelines(text: str) -> list[int]:
    """Return the lines that have `a | b &`. bash keeps only the status of the last part of such a job."""
    return [lines[0] for lines, statement in _statements(text) if re.search(_PIPE + r"[^;)}]*(?<!&)&\s*$", statement)]


def version_redirections(text: str) -> list[tuple[int, str]]:
    """Return the line and the text of each unquoted `datasets>=2.8.0`, which the shell reads as a redirection."""
    lines = _without_quoted_text(text).split("\n")
    return [
        (number, found[0])
        for numbers, statement in _statements(text)
        if re.search(r"\s(install|add|create)\s", statement)
        for number in numbers
        for found in re.finditer(r"(?<!\S)[A-Za-z][\w.,\[\]-]*(?:[<>]=?\d[\w.*,]*)+", lines[number - 1])
    ]
