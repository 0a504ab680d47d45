"""Formats numbers, lists, durations and tables for messages."""

import re
import signal
from collections.abc import Iterable, Sequence


def spans(numbers: Iterable[int], most: int = 12) -> str:
    """Format numbers with consecutive ones as ranges, as in "0-4, 6, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts: list[str] = []
    for first, last in runs:
        parts += [f"{first}-{last}"] if last - first > 1 else map(str, range(first, last + 1))
    return listing(parts, most)


def listing(items: Sequence[str], most: int = 6) -> str:
    """Join items with commas. Past `most` of them, end with "and N more"."""
    if len(items) <= most:
        return ", ".join(items)
    return f"{', '.join(items[: most - 1])} and {len(items) - most + 1} more"


def ranks(numbers: Sequence[int]) -> str:
    """Format rank numbers, as in "rank 5" or "ranks 0-4, 6"."""
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {spans(numbers)}"


def count(number: int, noun: str) -> str:
    """Format a number with its noun, as in "1 host" or "2 hosts"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}{'es' if noun.endswith('s') else 's'}"


def duration(seconds: float) -> str:
    """Format seconds, as in "0.4s", "4m12s" or "2h05m"."""
    if seconds < 9.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def age(seconds: float) -> str:
    """Format seconds like `duration`, but in whole seconds, and in days from one day on."""
    return (
        f"{seconds // 86400:.0f}d{seconds % 86400 // 3600:02.0f}h"
        if seconds >= 86400
        else duration(round(max(seconds, 0)))
    )


def size(nbytes: int) -> str:
    """Format bytes in KiB, MiB or GiB."""
    if nbytes < 2**20:
        return f"{nbytes / 2**10:.0f} KiB"
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


def metric(value: str) -> str:
    """Round a value that a script reported to four digits. One that is not a number is returned unchanged."""
    try:
        return f"{float(value):.4g}"
    except ValueError:
        return value


def sentences(clauses: Iterable[str]) -> str:
    """Join clauses into a paragraph, giving each a capital letter and a full stop."""
    return " ".join(f"{clause[0].upper()}{clause[1:]}." for clause in clauses)


def install(extra: str) -> str:
    """Return the hint for installing one of Muster's extras."""
    return f'run `pip install ".[{extra}]"` in a clone of Muster'


def signal_name(number: int) -> str:
    """Return a signal's name, as in "SIGTERM"."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(status: int) -> str:
    """Say how a process ended, given its exit code or its negated signal."""
    return f"was killed by {signal_name(-status)}" if status < 0 else f"exited with code {status}"


def printable(text: str) -> str:
    """Remove colours and control characters, so that a rank's text cannot move the cursor or clear the screen."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", re.sub(r"\x1b\[[0-9;]*m", "", text))


def shorten(text: str, most: int) -> str:
    """Cut text to `most` characters, ending with "..." if anything was cut."""
    return text if len(text) <= most else text[: most - 3] + "..."


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), width: int | None = None) -> list[str]:
    """Lay out rows in columns, and return the lines. The columns whose indices are in `right` are right-aligned.

    Lines are cut at `width`. If the last column holds numbers, the gaps are narrowed first.
    """
    cells = [[" ".join(printable(cell).split("\n")) for cell in row] for row in rows]
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    gap = " " if width and sum(sizes) + 2 * (len(sizes) - 1) > width and len(sizes) - 1 in right else "  "
    lines = [
        gap.join(cell.rjust(sizes[i]) if i in right else cell.ljust(sizes[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    ]
    return [shorten(line, width) for line in lines] if width else lines
