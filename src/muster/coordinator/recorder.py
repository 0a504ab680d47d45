"""Writes the coordinator's run without ever waiting for the disk.

A `DiskProcess` does the writing. If the disk stalls, requests queue in memory up to a limit. Past it, output is dropped
first and events later. When the job ends, the disk gets a bounded time to catch up, and then one last try for the
verdict.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from muster import formatting
from muster.coordinator.disk_process import STALLED_AFTER, DiskProcess, Request
from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.runs import layout, writer
from muster.system import open_files
from muster.system.event_loop import Loop

_MOST_QUEUED = 32 << 20  # The most bytes of logs that wait in memory. Events may take half as much again.
_NAME_WAIT = 2.0
_END_SILENCE = 10.0  # Once the job has ended, the disk is given up on after this many seconds without an answer.
_END_WAIT = 60.0  # It is also given up on after this many seconds in all.
_VERDICT_WAIT = 1.0
_EXIT_WAIT = 0.5


class Recorder:
    """The coordinator's handle on its run."""

    def __init__(
        self,
        loop: Loop,
        name: str,
        attempts: int | None,
        warn: Callable[[str], object],
        on_progress: Callable[[], object],
    ) -> None:
        """Make a new run for a job called `name` or, if `attempts` is given, reopen the run of that name."""
        self.name = name if attempts is not None else ""
        self.attempts = attempts or 0
        self.is_closed = False
        self._loop, self._warn, self._on_progress = loop, warn, on_progress
        self._endpoint = ""
        self._verdict: Request | None = None  # Kept until it is known to be on the disk.
        self._dropped_bytes = self._dropped_events = 0
        self._stalled_at: float | None = None
        self._closing_at: float | None = None
        self._is_last_try = self._is_ending = self._was_killed = False
        self._disk = DiskProcess(loop, _DiskServer(), self._on_answered)
        if not self.name:
            self._disk.ask(("make", name), self._on_made)
            self._disk.await_answer(_NAME_WAIT)
        self.answered_at_first = bool(self.name)
        # If the disk has not answered, the names in use are unknown, so this one ends in a random number.
        self.name = self.name or f"{writer.dated(name)}+{int.from_bytes(os.urandom(3), 'big')}"
        self.folder = os.path.join(layout.runs_folder(), self.name)
        self._request("open", self.folder, self.attempts)
        loop.every(layout.HEARTBEAT, self._touch_heartbeat)
        loop.every(1, self._review)

    @property
    def is_catching_up(self) -> bool:
        return self._disk.is_catching_up

    @property
    def is_readable(self) -> bool:
        """Whether the run's first event was written, so that readers can find it."""
        return bool(self._endpoint)

    def write(self, entry: events.Entry) -> None:
        """Queue an entry for the event log."""
        event, line = entry.event, codec.encode(entry)
        if isinstance(event, events.RunOpened):
            self._disk.ask(("confirm", "write_event", line), self._on_opened)
            self._endpoint = event.endpoint
            return
        if isinstance(event, events.Planned):
            self.attempts = event.attempt
            self._request("begin_attempt", event.attempt)
        elif isinstance(event, Verdict):
            self._verdict = "confirm", "write_verdict", line
            self._disk.ask(self._verdict, self._on_verdict_written)
            return
        elif self._disk.queued > 1.5 * _MOST_QUEUED:
            self._dropped_events += 1
            return
        self._request("write_event", line)

    def write_output(self, output: events.Output) -> None:
        """Queue a rank's output for its log, or drop it if the queue is full."""
        if self._dropped_bytes or self._disk.queued > _MOST_QUEUED:
            self._dropped_bytes += len(output.data)
        elif output.data:
            self._request("output", output.rank, output.stream, output.data)

    def write_history(self, line: bytes) -> None:
        """Queue a point for the history of measurements, unless the queue is full."""
        if self._disk.queued < _MOST_QUEUED:
            self._request("write_history", line)

    def write_latest(self, data: bytes) -> None:
        """Replace the latest measurements, unless the disk is behind."""
        if self._disk.silence < 1:  # Otherwise the next would replace it before anyone read it.
            self._request("replace", layout.LATEST, data)

    def note_submitted(self, submitted: events.Submitted) -> None:
        """Record which scheduler holds the job."""
        self._request("replace", layout.SUBMITTED, codec.encode(submitted))

    def close(self) -> None:
        """Finish the run, once the job's processes are gone. `is_closed` turns true within a bounded time."""
        if self._closing_at is None:
            self._closing_at = time.monotonic()
            self._request("leave")
            self._on_answered()

    def _request(self, *request: Any) -> None:
        self._disk.ask(request, self._on_warning)

    def _touch_heartbeat(self) -> None:
        if self._disk.silence < 1:
            self._request("beat")

    def _on_made(self, name: str) -> None:
        self.name = self.name or name

    def _on_warning(self, text: str | None) -> None:
        if text:
            self._warn(text)

    def _on_opened(self, warning: str | None) -> None:
        if warning is not None:  # No reader will find this run, so it needs no mark for a missing verdict.
            self._endpoint = ""
        self._on_warning(warning)

    def _on_verdict_written(self, warning: str | None) -> None:
        if warning is None:
            self._verdict = None
        self._on_warning(warning)

    def _on_answered(self) -> None:
        disk = self._disk
        is_answering = not (self._is_last_try or disk.has_ended or disk.silence > STALLED_AFTER)
        if is_answering and disk.queued < _MOST_QUEUED // 2:
            self._report_recovery()
        if self._is_ending:
            self.is_closed |= disk.has_ended
        elif self._closing_at is not None and disk.has_ended and not self._is_last_try:
            self._write_only_the_verdict("the process that wrote it was killed")
        elif self._closing_at is not None and disk.idle:
            self._loop.after(0, self._end_if_idle)  # A warning that was just given is still to be recorded.
        self._on_progress()

    def _end_if_idle(self) -> None:
        if self._disk.idle:
            self._end()

    def _report_recovery(self) -> None:
        if self._stalled_at is not None:
            stall, self._stalled_at = time.monotonic() - self._stalled_at, None
            self._warn(f"the disk of {self.folder} answers again, after {formatting.duration(stall)}")
        if self._dropped_bytes or self._dropped_events:
            lost = []
            if self._dropped_bytes:
                lost.append(f"{self._dropped_bytes:,} bytes of ranks' output")
            if self._dropped_events:
                lost.append(formatting.count(self._dropped_events, "event"))
            self._dropped_bytes = self._dropped_events = 0
            self._warn(f"the run lacks {' and '.join(lost)} from the time when its disk did not keep up")

    def _review(self) -> None:
        silence, now = self._disk.silence, time.monotonic()
        if self._is_last_try or self._is_ending:
            return
        if self._disk.has_ended:
            self._restart_disk_process()
            if not self._was_killed:
                self._warn(f"the process that writes {self.folder} was killed, so a little of the run may be missing")
            self._was_killed = True
        elif self._closing_at is not None and (silence > _END_SILENCE or now - self._closing_at > _END_WAIT):
            self._write_only_the_verdict(
                f"its disk has not answered for {formatting.duration(silence)}"
                if silence > STALLED_AFTER
                else "its disk did not keep up"
            )
        elif silence > STALLED_AFTER and self._stalled_at is None:
            self._stalled_at = now - silence
            held = f"up to {formatting.size(_MOST_QUEUED)} of logs wait in memory"
            next_step = f"the job goes on, and {held}" if self._closing_at is None else "waiting a little longer for it"
            self._warn(f"the disk of {self.folder} has not answered for {formatting.duration(silence)}; {next_step}")

    def _write_only_the_verdict(self, why: str) -> None:
        """Drop the queue, and try the verdict in a new process. The disk may be only slow, or stalled for one file."""
        lost = self._disk.queued + self._dropped_bytes
        self._is_last_try = True
        self._restart_disk_process()
        amount = f", about {formatting.size(lost)}," if lost > 1 << 20 else ""
        self._warn(f"the end of the run's logs and events{amount} may be missing from {self.folder}: {why}")
        self._request("leave")
        self._loop.after(_VERDICT_WAIT, self._end)

    def _restart_disk_process(self) -> None:
        self._disk.kill()
        self._disk = DiskProcess(self._loop, _DiskServer(), self._on_answered)
        self._request("open", self.folder, self.attempts)
        if self._verdict:
            self._disk.ask(self._verdict, self._on_verdict_written)

    def _end(self) -> None:
        if self._is_ending:
            return
        self._is_ending = True
        self._disk.kill()
        if self._verdict:
            self._warn("the verdict could not be written to the run, so `muster why` will not know how the job ended")
        if self._verdict and self.is_readable:
            with contextlib.suppress(OSError):
                os.close(os.open(layout.unrecorded_mark(self._endpoint), os.O_CREAT | os.O_EXCL, 0o600))
        # A process that waits in the kernel may outlast SIGKILL.
        self._loop.after(0 if self._disk.has_ended else _EXIT_WAIT, self._give_up)

    def _give_up(self) -> None:
        self.is_closed = True
        self._on_progress()


class _DiskServer:
    """Serves the recorder's requests in the disk process. The answer to each is a warning, or None."""

    def __init__(self) -> None:
        self._made: str | None = None
        self._warning: str | None = None

    def __call__(self, requests: list[Request]) -> list[str | None]:
        answers: list[str | None] = []
        for is_output, group in itertools.groupby(requests, lambda request: request[0] == "output"):
            if is_output:
                outputs = [events.Output(rank, stream, data) for _, rank, stream, data in group]
                self._run.write_outputs(outputs)
                answers += [self._take_warning(), *[None] * (len(outputs) - 1)]
            else:
                answers += [self._serve(*request) for request in group]
        return answers

    def _serve(self, action: str, *arguments: Any) -> str | None:
        if action == "make":
            self._made = writer.new_folder(*arguments)
            return os.path.basename(self._made)
        if action == "open":
            self._open(*arguments)
        elif action == "replace":
            writer.replace_file(self._run.folder, *arguments)
        elif action == "confirm":  # The answer is None only if the line was written.
            return None if getattr(self._run, arguments[0])(arguments[1]) else self._take_warning() or ""
        else:
            getattr(self._run, action)(*arguments)
        return self._take_warning()

    def _open(self, folder: str, attempts: int) -> None:
        open_files.raise_limit()
        if self._made not in (None, folder):  # The coordinator timed out, and chose another name.
            with contextlib.suppress(OSError):
                os.rename(str(self._made), folder)
        self._run = writer.RunWriter(folder, self._note_warning, attempts)

    def _note_warning(self, text: str) -> None:
        self._warning = text

    def _take_warning(self) -> str | None:
        warning, self._warning = self._warning, None
        return warning
