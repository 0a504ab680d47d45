"""Errors that a user can act on. They are shown without a traceback."""

from collections.abc import Callable


class MusterError(Exception):
    """An error that says what failed, gives the evidence for it, and suggests the next step."""

    exit_code = 1

    def __init__(self, message: str, *, evidence: str = "", hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.evidence = evidence
        self.hint = hint

    def render(self) -> str:
        """Return the lines to print."""
        lines = [f"muster: error: {self.message}", *(f"  {line}" for line in self.evidence.splitlines())]
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class UsageError(MusterError):
    """The command line, or a file that it names, is wrong. Nothing was started."""

    exit_code = 2


class LaunchedElsewhere(Exception):
    """Another copy of this command launches the job. This copy is to call `wait`, and then exit with 0."""

    def __init__(self, wait: Callable[[], None]) -> None:
        super().__init__()
        self.wait = wait
