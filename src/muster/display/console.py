"""Prints a command's result to stdout, and Muster's own notices to stderr."""

import sys


def show(text: str) -> None:
    """Print a line on stdout, whatever bytes the text stands for."""
    sys.stdout.buffer.write(f"{text}\n".encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def notice(text: str) -> None:
    """Print a line on stderr, marked as Muster's."""
    print(f"muster: {text}", file=sys.stderr, flush=True)
