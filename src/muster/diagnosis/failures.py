"""Explains the failure of one rank: an exception, an exit code, a signal or a kill for lack of memory."""

import re
import signal
from collections.abc import Collection
from typing import NamedTuple

from muster import formatting
from muster.diagnosis import known_errors, tracebacks
from muster.diagnosis.tracebacks import frame_lines, location
from muster.protocol.events import Exited
from muster.protocol.stacks import Error, Frame, OomKill, Worker
from muster.protocol.verdict import Cause
from muster.rank.analysis.requirements import package_for

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_WIDTH = 300
_SOURCE_ERRORS = ("ModuleNotFoundError", "SyntaxError", "IndentationError", "TabError")
# These errors depend on the network or a disk, so a restart may cure them wherever they were raised.
_TRANSIENT = re.compile(r"Connection|Timeout|URLError|HTTPError|DistNetwork|DistStore|gaierror|Errno (5|116)\]")
# A rank raises these only to report that one of its child processes failed.
_CHILD_FAILED_ERRORS = ("BrokenProcessPool", "ProcessExitedException", "TerminatedWorkerError")
# A stack that begins in one of these is that of a separate program, not of a forked worker.
_PROGRAM_STARTS = ("<module>", "_run_module_as_main")
_RECENT_DEATH = 30.0  # A worker that died at most this many seconds before the rank is mentioned.
_JUST_DIED = 3.0  # A worker that died at most this many seconds before the rank's exit is blamed for it.
_STDERR_HEADING = "Its last lines on stderr:"
_MUSTER_ERRORS = ("MusterError", "UsageError", "DataError", "CheckpointError", "DirectoryError")


class Failure(NamedTuple):
    """What is known of one rank's failure. At least one of `error` and `exited` is set."""

    error: Error | None
    exited: Exited | None
    workers: tuple[Worker, ...] = ()  # The rank's child processes that had died.

    @property
    def exit_code(self) -> int:
        """The code with which the job exits if this failure is its cause."""
        exited = self.exited
        if self.error and self.error.type == "KeyboardInterrupt":
            return 128 + signal.SIGINT
        if exited is None or exited.status == 0 or exited.signalled or (self.error and exited.status < 0):
            return 1  # This is Python's code for an exception, whatever happened to the process afterwards.
        return exited.status if exited.status > 0 else 128 - exited.status

    @property
    def signature(self) -> known_errors.Signature | None:
        """The known error that matches the exception or, without one, the end of stderr."""
        if self.error:
            return tracebacks.signature(self.error)
        assert self.exited
        # Native libraries print their error and then abort. After any other signal, stderr explains nothing.
        if self.exited.status < 0 and -self.exited.status not in (signal.SIGABRT, signal.SIGBUS):
            return None
        before, fatal, dump = self.exited.tail.rpartition("Fatal Python error:")
        text = before + fatal + dump.partition("\n")[0] if fatal else dump
        if self.exited.old_tail and self.exited.status > 0:
            return None
        return known_errors.match("\n".join(tracebacks.lines_of(text)[-60 if self.exited.status < 0 else -8 :]))

    @property
    def text(self) -> str:
        """The exception's message or, without one, the end of stderr."""
        return self.error.message if self.error else self.exited.tail if self.exited else ""

    @property
    def known_line(self) -> str:
        """The last line of `text` that matches `signature`, or "" if there is none."""
        found = self.signature
        lines = reversed(tracebacks.lines_of(self.text)) if found else ()
        return next((line.strip() for line in lines if known_errors.match(line) is found), "")

    @property
    def is_symptom(self) -> bool:
        """Whether this is a lost connection or a timeout, which another rank probably caused."""
        if self.exited and self.exited.inner:
            return False
        found = self.signature
        return found is not None and found.role != "cause"

    @property
    def identity(self) -> object:
        """A key that is equal for the same failure on different ranks."""
        if self.error:
            return tracebacks.identity(self.error)
        return self.exited and (self.exited.status, self.exited.command)


def explain(failure: Failure, folder: str, settings: Collection[str] = ()) -> Cause:
    """Return the cause for one rank's failure.

    The headline has no subject, as in "raised ValueError", so that the caller can put the ranks in front of it.
    `settings` names what the job has already set, so that no hint recommends it.
    """
    error, exited = failure.error, failure.exited
    if error:
        cause = _explain_exception(error, folder)
    else:
        assert exited
        cause = _explain_signal(exited, folder) if exited.status < 0 else _explain_exit(exited, folder)
    if (known := failure.signature) and known.role == "cause":
        hint = known.choose_hint({*settings, *(error.settings if error else ())}) if known.hint else cause.hint
        cause = cause._replace(kind=known.kind or cause.kind, hint=hint, host_fault=known.host_fault)
        if known.kind == "hardware":
            cause = _with_proof(cause, failure)
    if failure.workers:
        cause = _with_dead_worker(cause, failure, folder)
    if not exited:
        return cause
    last = _last_lines(exited.tail, 1)
    if error and error.python is None and last and not last[0].endswith(cause.summary[-40:]):
        # The exception was parsed from stderr, so the script may have handled it and then failed for another reason.
        cause = cause._replace(evidence=(*cause.evidence, _STDERR_HEADING, *last))
    if exited.command:
        cause = _with_task_command(cause, exited.command, exited.status, folder)
    return _with_memory_evidence(cause, failure, exited)


def _with_proof(cause: Cause, failure: Failure) -> Cause:
    """Quote the line that shows a hardware fault, which may be far from the end of a long message."""
    line = formatting.shorten(failure.known_line, _WIDTH)
    if not line or line[:80] in cause.summary:
        return cause
    is_shown = any(line[:80] in each for each in cause.evidence)
    return cause._replace(summary=line, evidence=cause.evidence if is_shown else (*cause.evidence, line))


def _with_memory_evidence(cause: Cause, failure: Failure, exited: Exited) -> Cause:
    """Blame the kernel's out-of-memory killer if it acted, or add the rank's memory use if an allocation failed."""
    killed = exited.status in (-signal.SIGKILL, 128 + signal.SIGKILL) and not exited.signalled
    if exited.memory and killed:
        return _out_of_memory(cause, exited.memory, exited, "was killed by")
    if exited.memory and failure.error and _lost_a_loader_worker(failure.error) and not failure.workers:
        return _out_of_memory(cause, exited.memory, exited, "lost a DataLoader worker to")
    if cause.kind == "out-of-memory" and exited.peak and (known := failure.signature) and known.is_host_memory:
        peak = f"Its resident memory peaked at {formatting.size(exited.peak)}."
        return cause._replace(evidence=(*cause.evidence, peak, *_memory_history(exited)))
    return cause


def _with_dead_worker(cause: Cause, failure: Failure, folder: str) -> Cause:
    """Blame a worker that died if the rank failed because of it. Otherwise only mention the worker."""
    error, exited, workers = failure
    worker = next((each for each in workers if each.memory), workers[-1])
    is_in_loader = error is not None and _lost_a_loader_worker(error)
    name = worker_name(worker, is_loader=is_in_loader)
    if error and tracebacks.unwrap(error)[1]:  # The rank's exception already quotes the worker's.
        return cause
    if not _failed_because_of(failure, worker):
        line = f"{formatting.duration(worker.age)} before that, its {name} {worker_ending(worker)}."
        return cause._replace(evidence=(*cause.evidence, line)) if worker.age < _RECENT_DEATH else cause
    if worker.memory:
        return _out_of_memory(cause, worker.memory, exited, f"lost its {name} to")
    return _blame_worker(cause, worker, name, exited, folder)


def _blame_worker(cause: Cause, worker: Worker, name: str, exited: Exited | None, folder: str) -> Cause:
    """Put the worker's own exception or crash first, and the rank's failure after it."""
    own = _explain_exception(worker.error, folder) if worker.error else Cause("signal", "", worker_ending(worker))
    if not worker.error and exited and -(worker.status or 0) in _CRASHES:
        own = _with_crash_stack(own, exited.tail, folder, -(worker.status or 0))
    return cause._replace(
        kind="exception" if worker.error else cause.kind,
        headline=f"lost its {name}, which {worker_ending(worker)}",
        summary=own.summary if worker.error else f"its {name} {own.summary}",
        where=own.where or cause.where,
        hint=own.hint or cause.hint,
        transient=own.transient if own.where else True,  # The rank's line says nothing about why the worker died.
        evidence=(*own.evidence, f"The rank then {cause.headline}" + (f" at {cause.where}." if cause.where else ".")),
    )


def _failed_because_of(failure: Failure, worker: Worker) -> bool:
    """Return whether the rank failed only because this child process did.

    A script may run a command that is allowed to fail, such as a trial import, and then fail for another reason.
    """
    error, exited, _ = failure
    frames = worker.error.frames if worker.error else ()
    is_command = bool(frames) and frames[0].function in _PROGRAM_STARTS and not _is_in_multiprocessing(frames)
    if not error:
        assert exited
        last = "".join(_last_lines(exited.tail, 5))
        printed_another_error = is_command and bool(last) and worker.error is not None and worker.error.type not in last
        return exited.status > 0 and worker.age < _JUST_DIED and not printed_another_error
    if error.type == "CalledProcessError":
        return any(name in error.message for name in (worker.name, ".py", ".sh"))
    return not is_command and (
        _lost_a_loader_worker(error) or error.type in _CHILD_FAILED_ERRORS or _is_in_multiprocessing(error.frames)
    )


def _is_in_multiprocessing(frames: tuple[Frame, ...]) -> bool:
    return any("/multiprocessing/" in frame.file for frame in frames)


def worker_name(worker: Worker, *, is_loader: bool) -> str:
    """Return how messages name a rank's child process."""
    return f"{'DataLoader worker' if is_loader else f'worker {worker.name}'} (pid {worker.pid})"


def worker_ending(worker: Worker) -> str:
    """Say how a worker died, as in "raised KeyError"."""
    if worker.error:
        return f"raised {worker.error.type}"
    if worker.memory:
        return "was killed by the kernel for lack of memory"
    status = worker.status or 0
    return f"crashed with {formatting.signal_name(-status)}" if -status in _CRASHES else formatting.ending(status)


def _lost_a_loader_worker(error: Error) -> bool:
    """Return whether the exception means that a DataLoader worker died.

    A worker that dies while it sends a batch shows only as a broken connection.
    """
    in_loader = any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in error.frames)
    broken = in_loader and error.type in ("ConnectionResetError", "ConnectionRefusedError", "EOFError")
    return broken or bool(re.search(r"DataLoader worker .*(killed by signal|exited unexpectedly)", error.message))


def _explain_recipe_error(error: Error, folder: str) -> Cause:
    """Explain an error of one of Muster's recipes, whose message has a first line, indented evidence and a hint."""
    text, _, hint = error.message.partition("\n  hint: ")
    message, *evidence = (formatting.shorten(line.removeprefix("  "), 1000) for line in text.split("\n"))
    where = location(error.frames[-1], folder)
    return Cause("exception", f"gave up: {message}", message, where=where, hint=hint or None, evidence=tuple(evidence))


def _explain_exception(error: Error, folder: str) -> Cause:
    is_in_a_recipe = any(frame.file.endswith("/muster/training/distributed.py") for frame in error.frames)
    if is_in_a_recipe and error.type in _MUSTER_ERRORS and "/muster/" in error.frames[-1].file:
        return _explain_recipe_error(error, folder)
    error, worker = tracebacks.unwrap(error)
    frame = tracebacks.user_frame(error.frames)
    evidence = frame_lines(frame, folder) if frame else []
    if frame and frame != error.frames[-1]:
        innermost = error.frames[-1]
        evidence.append(f"raised at {location(innermost, folder)} in {innermost.function}")
    message = [line for line in error.message.strip().split("\n")[1:] if line.strip()]
    evidence += [tracebacks.summary(error), *message[:5]]
    if len(message) > 5:
        evidence.append("...")
    summary, hint = tracebacks.summary(error), None
    if missing := re.match(r"No module named '([\w.]+)'", error.message):
        summary += f" in {error.python}" if error.python else ""
        evidence[-1] = summary
        hint = _install_hint(missing[1], error)
    elif devices := re.match(r"You set `devices=(\d+)`.* in Lightning, but", error.message):
        hint = (
            f"Lightning needs one rank for each device: write `muster run -n {devices[1]}`, "
            "or `muster python` in place of `muster run` to let Lightning start them"
        )
    elif error.address:
        if error.address not in summary:
            summary += f" (fetching {error.address})"
        evidence.append(f"It was fetching {error.address}")
        hint = "check that address from this host, or download the file by hand and give the script its path"
    return Cause(
        "exception",
        f"raised {error.type}" + (f" in {worker}" if worker else ""),
        formatting.shorten(summary, 1000),
        where=location(frame, folder) if frame else None,
        hint=hint,
        evidence=tuple(formatting.shorten(line, 2 * _WIDTH) for line in evidence),
        transient=_is_transient(error),
    )


def _is_transient(error: Error) -> bool | None:
    """Return whether a restart may cure the exception, or None if nothing shows that."""
    # A SyntaxError about `<unknown>` or `<string>` is about data, which may be different next time.
    if error.type in _SOURCE_ERRORS and not (error.frames and error.frames[-1].file.startswith(("<unk", "<str"))):
        return False
    return True if error.address or _TRANSIENT.search(tracebacks.summary(error)) else None


def _with_task_command(cause: Cause, command: Frame, status: int, folder: str) -> Cause:
    """Add the line of a task's script whose command failed."""
    where = location(command, folder) if command.line else command.file
    what = f"the command at {where} {formatting.ending(status)}" if command.line else f"it {formatting.ending(status)}"
    detail = f" ({cause.summary})" if cause.kind != "exit" and status > 0 else ""
    return cause._replace(
        kind="setup" if command.function == "setup" else cause.kind,
        headline=f"failed in `{command.function}`: {what}",
        summary=f"{what}: {command.source}{detail}" if command.source else what + detail,
        where=where,
        hint=cause.hint or ("if this command may fail, add `|| true` to it" if cause.kind == "exit" else None),
        evidence=(*frame_lines(command, folder), *cause.evidence) if command.line else cause.evidence,
    )


def _install_hint(module: str, error: Error) -> str:
    command = f"{error.installer or 'python -m pip install'} {package_for(module)}"
    if "." in module and package_for(module) == package_for(module.partition(".")[0]):
        top = module.partition(".")[0]
        return f"the {top} that Python found has no {module}: another version may ({command}==VERSION)"
    return f"if it is a library, install it there: {command}"


def _explain_signal(exited: Exited, folder: str) -> Cause:
    number = -exited.status
    name = formatting.signal_name(number)
    if number in _CRASHES:
        return _with_crash_stack(
            Cause("signal", f"crashed with {name}", f"crashed with {name}"), exited.tail, folder, number
        )
    evidence = ["Muster did not send that signal."]
    if number == signal.SIGKILL:
        evidence.append("The kernel reports no kill for lack of memory; an operator or a scheduler may have sent it.")
    return Cause("signal", f"was killed by {name}", f"killed by {name}", evidence=tuple(evidence))


def _explain_exit(exited: Exited, folder: str) -> Cause:
    last = _last_lines(exited.tail, 5)
    ending = formatting.ending(exited.status)
    evidence = (_STDERR_HEADING, *last) if last else ("It wrote nothing to stderr.",)
    cause = Cause("exit", ending, ending, evidence=evidence)
    # A wrapper script passes on its program's crash as 128 + the signal.
    number = exited.status - 128
    return _with_crash_stack(cause, exited.tail, folder, number) if number in _CRASHES else cause


def _with_crash_stack(cause: Cause, tail: str, folder: str, number: int) -> Cause:
    """Add the Python stack from faulthandler's dump in `tail`, and what was printed just before the crash."""
    frames = tracebacks.parse_crash(tail)
    frame = tracebacks.user_frame(frames)
    before = tail.rpartition("Fatal Python error:")[0] if frame else tail
    # This is what a native library printed as it aborted. C++ follows the message with a long stack of its own.
    native_lines = [line for line in _last_lines(before, 100) if not line.lstrip().startswith("frame #")][-4:]
    shows_stderr = bool(native_lines) and (not frame or number == signal.SIGABRT)
    evidence = [_STDERR_HEADING, *native_lines] if shows_stderr else []
    if frame is None:
        return cause._replace(evidence=tuple(evidence))
    shown = frames[frames.index(frame) :]
    shown = shown if len(shown) <= 8 else (frame, *shown[-7:])
    evidence += ["Python stack, innermost last:", *(f"    {location(f, folder)} in {f.function}" for f in shown)]
    return cause._replace(where=location(frame, folder), evidence=tuple(evidence))


def _out_of_memory(cause: Cause, memory: OomKill, exited: Exited | None, verb: str) -> Cause:
    figures = f"{'the cgroup limit is' if memory.scope == 'cgroup' else 'the host has'} {formatting.size(memory.limit)}"
    figures = f"its peak was {formatting.size(exited.peak)}, and {figures}" if exited else figures
    evidence = [f"The kernel counted a kill for lack of memory at that moment; {figures}."]
    evidence += _memory_history(exited) if exited else []
    if memory.peak:
        evidence.append(f"All processes in the cgroup together peaked at {formatting.size(memory.peak)}.")
    return cause._replace(
        kind="out-of-memory",
        headline=f"{verb} the kernel: out of memory",
        summary=f"out of memory: {figures}",
        evidence=tuple(evidence),
        hint="load less on each rank, use fewer ranks or DataLoader workers, or ask for more memory",
        transient=None,
    )


def _memory_history(exited: Exited) -> list[str]:
    """Say how the rank's memory grew, if it was sampled."""
    if not (growth := exited.footprint):
        return []
    rise = "had"
    if growth.seconds:
        rise = f"rose from {formatting.size(growth.first)} in {formatting.duration(growth.seconds)} to"
    shared = f"{formatting.size(growth.shared)} was shared with other processes"
    return [f"As sampled, with its workers, it {rise} a peak of {formatting.size(growth.peak)}, of which {shared}."]


def _last_lines(text: str, count: int) -> list[str]:
    lines = [line for line in tracebacks.lines_of(text) if line.strip()]
    return [f"    {formatting.shorten(line, _WIDTH)}" for line in lines[-count:]]
