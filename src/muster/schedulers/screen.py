"""Showing a submitted job, whose `muster` command prints into files of its run."""

import os
from collections.abc import Mapping

from muster import formatting
from muster.display.line_buffer import LineBuffer
from muster.engines.wait_notices import next_notice
from muster.job.model import STDERR

_REMEMBERED = 1 << 16


class CopiedScreen:
    """Prints the job's stdout and stderr as their files grow, and notices about its wait for hosts."""

    def __init__(self, run_folder: str, files: Mapping[int, str]) -> None:
        self.lines = LineBuffer()
        self.lines.alone = True
        self._paths = {stream: os.path.join(run_folder, name) for stream, name in files.items()}
        self._offsets = dict.fromkeys(files, 0)
        self._end_of_stderr = b""
        self._reason: str | None = None
        self._reminder_due = 0.0

    def copy_logs(self) -> None:
        """Print what has been added to the files."""
        for stream, path in self._paths.items():
            if os.path.exists(path):
                with open(path, "rb") as log:
                    log.seek(self._offsets[stream])
                    while data := log.read(1 << 20):
                        self.lines.write(stream, stream, b"", data)
                        if stream == STDERR:
                            self._end_of_stderr = (self._end_of_stderr + data)[-_REMEMBERED:]
                    self._offsets[stream] = log.tell()

    def say_unless_shown(self, text: str) -> None:
        """Print a verdict, unless the job has just printed the same."""
        if f"{text}\n".encode(errors="replace") not in self._end_of_stderr:
            self.lines.say(text)

    def say_why_pending(self, reason: str | None, waited: float) -> None:
        """Print a new reason at once, and an unchanged one from time to time. Any job is pending for a moment."""
        if waited <= 1:
            return
        if reason and (reason != self._reason or waited > self._reminder_due):
            since = f"after {formatting.duration(waited)}, " if reason == self._reason else ""
            self.lines.say(f"muster: {since}{formatting.printable(reason)}")
            self._reminder_due = next_notice(waited)
        self._reason = reason
