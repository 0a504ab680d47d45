"""A pod's first process. Its arguments are those of the `muster` command that it runs, once or after each lost pod."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

from muster.coordinator.state.restarts import RunHistory
from muster.diagnosis.verdict import Outcome, ended, exit_code
from muster.display import messages
from muster.errors import MusterError
from muster.job.model import STDERR, STDOUT
from muster.protocol import codec
from muster.protocol.verdict import Cause, FailedAttempt, Verdict
from muster.runs import layout, writer
from muster.runs.reader import Run
from muster.schedulers.base import SUBMITTED
from muster.schedulers.history import read_history
from muster.schedulers.kubernetes import record
from muster.schedulers.kubernetes.pod import meeting, settings, workdir
from muster.schedulers.kubernetes.pod.settings import Settings
from muster.system import processes

_READER_PATIENCE = 20.0
_FIRST_POD_EXITS_WITHIN = 3.0


class Supervisor:
    """Runs the job's part in this pod."""

    def __init__(self, arguments: list[str]) -> None:
        self._job, self._index = Settings.of_this_pod(), settings.own_index()
        self._arguments = arguments
        # The second pod has a verdict of its own to send only if the first is lost.
        if (notify := os.environ.pop(settings.NOTIFY, "")) and self._index < 2:
            self._arguments = [arguments[0], f"--notify={notify}", *arguments[1:]]
        self._folder = Path(self._job.run_folder)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / layout.CREATED).touch()
        self._screen_files = {
            stream: os.open(self._folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            for stream, name in record.SCREEN_FILES.items()
        }
        self._command: int | None = None
        self._was_signalled = self._is_ending = False

    def run(self) -> int:
        """Return the pod's exit code."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        try:
            while (verdict := self._meet_and_run()).requeued and not self._must_be_replaced(verdict):
                self._say("waiting for all pods, to start again")
        except meeting.Superseded as error:
            self._say(error.message)
            return 1
        except MusterError as error:
            history = self._history()
            cause = Cause("setup", error.message, error.message, hint=error.hint or None, source="muster")
            outcome = Outcome(cause, error.exit_code)
            verdict = ended(self._job.run, outcome, max(history.attempts, 1), history.seconds, history.failed_attempts)
            writer.record_verdict(self._job.run_folder, verdict)
        self._is_ending = True
        self._leave_record(verdict)
        if verdict.requeued or (self._was_signalled and verdict.cause):
            return settings.SIGNALLED
        # The Job's policy for a single pod takes these codes for an eviction or for the end of the container's memory.
        return 1 if self._job.pods == 1 and exit_code(verdict) in (137, settings.SIGNALLED) else exit_code(verdict)

    def _on_signal(self, number: int, _: object) -> None:
        self._was_signalled |= number != signal.SIGUSR1
        if self._command:
            processes.send([self._command], number)
        elif self._was_signalled and not self._is_ending:
            sys.exit(settings.SIGNALLED)

    def _must_be_replaced(self, verdict: Verdict) -> bool:
        cause = verdict.cause
        is_faulty = cause is not None and cause.kind == "hardware" and socket.gethostname() in cause.hosts
        return is_faulty or self._was_signalled

    def _history(self) -> RunHistory:
        run, cause = Run(self._job.run_folder), Cause("preempted", "its pod was replaced", "its pod was replaced")
        history = read_history(run, (run.recorded and run.recorded.cause) or cause)
        if history.attempts or self._job.pods > 1 or not (count := settings.times_replaced()):
            return history
        # No other pod has kept the history of a job that has only one.
        return RunHistory(count, failed_attempts=tuple(FailedAttempt(n, cause, 0) for n in range(1, count + 1)))

    def _meet_and_run(self) -> Verdict:
        own = meeting.Member(self._index, settings.times_replaced(), self._history())
        met = meeting.meet(self._job, own, self._say)
        Path(settings.MEETING_RESULT).write_text(json.dumps(codec.plain(met)))
        try:
            if self._job.workdir_digest:
                workdir.unpack()
                os.chdir(settings.WORKDIR)
        except OSError as error:
            raise MusterError(f"cannot unpack the working directory: {error}") from None
        verdicts_before = len(Run(self._job.run_folder).verdicts)
        status, last_line = self._run_command()
        if not (verdicts := Run(self._job.run_folder).verdicts[verdicts_before:]):
            raise MusterError(f"Muster ended in the pod with code {status}: {last_line}")
        return verdicts[-1]

    def _run_command(self) -> tuple[int, str]:
        """Run the `muster` command, and pass on what it prints. Return its exit code and its last error."""
        pipes = {stream: os.pipe() for stream in (STDOUT, STDERR)}
        argv = settings.command(sys.executable, "muster", *self._arguments)
        Path(settings.COMMAND_RUNS).touch()
        fds = {stream: writing for stream, (_, writing) in pipes.items()}
        self._command = command = processes.spawn(argv, os.environ | {SUBMITTED: "kubernetes"}, fds)
        for fd in fds.values():
            os.close(fd)
        streams, last_error = {reading: stream for stream, (reading, _) in pipes.items()}, b""
        while streams:
            for fd in select.select(list(streams), [], [])[0]:
                if data := os.read(fd, 1 << 16):
                    self._show(streams[fd], data)
                    last_error = data if streams[fd] == STDERR else last_error
                else:
                    os.close(fd)
                    del streams[fd]
        status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
        self._command = None
        os.unlink(settings.COMMAND_RUNS)
        return status, " ".join(last_error[-400:].decode(errors="replace").split())

    def _say(self, text: str) -> None:
        self._show(STDERR, f"muster: {text}\n".encode(errors="replace"))

    def _show(self, stream: int, data: bytes) -> None:
        """Write to the container's log and, in the first pod, to the run, from which the user's machine shows it."""
        with open(stream, "wb", closefd=False) as log:
            log.write(data)
        with contextlib.suppress(OSError):
            if self._index == 0 and writer.has_room(self._screen_files[stream]):
                os.write(self._screen_files[stream], data)

    def _leave_record(self, verdict: Verdict) -> None:
        """Write the run into the container's log, which is all that can be read of a pod once it has ended."""
        lines = [codec.to_log_line(verdict), messages.verdict(verdict)]
        if self._index == 0:
            self._wait_for_reader()
            lines[:0] = record.to_log_lines(self._job.run_folder)
        print("", *lines, sep="\n", file=sys.stderr, flush=True)
        if self._index and verdict.cause and not self._was_signalled:
            # Once enough pods have failed, the Job deletes those that still run, and the first must not be among them.
            time.sleep(_FIRST_POD_EXITS_WITHIN)

    def _wait_for_reader(self) -> None:
        """Give a machine that is following the job time to copy the rest, since the log holds only the run's end."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(settings.ALL_COPIED)
        with contextlib.suppress(FileNotFoundError):
            if record.size(self._job.run_folder) > record.MOST_IN_LOG:
                while time.time() - os.stat(settings.LAST_COPIED).st_mtime < _READER_PATIENCE:
                    if os.path.exists(settings.ALL_COPIED):
                        return
                    time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(Supervisor(sys.argv[1:]).run())
