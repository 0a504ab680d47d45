"""Numbers and lists, as messages spell them."""

import re
import signal
from collections.abc import Iterable, Sequence


def spans(numbers: Iterable[int], most: int = 12) -> str:
    """`0-4, 6, 7`"""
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
    if len(items) <= most:
        return ", ".join(items)
    return f"{', '.join(items[: most - 1])} and {len(items) - most + 1} more"


def ranks(numbers: Sequence[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {spans(numbers)}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}{'es' if noun.endswith('s') else 's'}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def age(seconds: float) -> str:
    return (
        f"{seconds // 86400:.0f}d{seconds % 86400 // 3600:02.0f}h"
        if seconds >= 86400
        else duration(round(max(seconds, 0)))
    )


def size(nbytes: int) -> str:
    if nbytes < 2**20:
        return f"{nbytes / 2**10:.0f} KiB"
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


def install(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in a clone of Muster'


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(status: int) -> str:
    """How a process ended, given its exit code or its negated signal."""
    return f"was killed by {signal_name(-status)}" if status < 0 else f"exited with code {status}"


def printable(text: str) -> str:
    """Text from a rank or a peer must not be able to move the cursor, or clear what we print."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", re.sub(r"\x1b\[[0-9;]*m", "", text))


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
