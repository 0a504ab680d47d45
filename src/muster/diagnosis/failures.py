"""One rank's failure, and the words for it."""

import re
import signal
from collections.abc import Collection
from typing import NamedTuple

from muster import formatting
from muster.diagnosis import known_errors, tracebacks
from muster.protocol.events import Exited
from muster.protocol.stacks import Error, Frame, OomKill, Worker
from muster.protocol.verdict import Cause
from muster.rank.analysis.requirements import package_for

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_WIDTH = 300
_IN_SOURCE = ("ModuleNotFoundError", "SyntaxError", "IndentationError", "TabError")
# These come and go with the world outside, wherever they are raised.
_PASSING = re.compile(r"Connection|Timeout|URLError|HTTPError|DistNetwork|DistStore|gaierror|Errno (5|116)\]")
# A rank raises these only to say that a child has failed.
_RELAYS = ("BrokenProcessPool", "ProcessExitedException", "TerminatedWorkerError")
_PROGRAM_STARTS = ("<module>", "_run_module_as_main")
_RECENT_DEATH, _JUST_DIED = 30.0, 3.0
_OWN_ERRORS = ("MusterError", "UsageError", "DataError")


class Failure(NamedTuple):
    """At least one of the first two is known."""

    error: Error | None
    exited: Exited | None
    workers: tuple[Worker, ...] = ()  # those that had died

    @property
    def exit_code(self) -> int:
        exited = self.exited
        if self.error and self.error.type == "KeyboardInterrupt":
            return 128 + signal.SIGINT
        if exited is None or exited.status == 0 or exited.signalled or (self.error and exited.status < 0):
            return 1  # what Python gives for an exception, whatever then happened to the process
        return exited.status if exited.status > 0 else 128 - exited.status

    @property
    def signature(self) -> known_errors.Signature | None:
        if self.error:
            return tracebacks.signature(self.error)
        assert self.exited
        # Native libraries print their error and abort. After any other signal, the last words explain nothing.
        if self.exited.status < 0 and -self.exited.status not in (signal.SIGABRT, signal.SIGBUS):
            return None
        before, fatal, dump = self.exited.tail.rpartition("Fatal Python error:")
        text = before + fatal + dump.partition("\n")[0] if fatal else dump
        if self.exited.old_tail and self.exited.status > 0:
            return None
        return known_errors.match("\n".join(tracebacks.lines_of(text)[-60 if self.exited.status < 0 else -8 :]))

    @property
    def is_symptom(self) -> bool:
        if self.exited and self.exited.inner:
            return False
        found = self.signature
        return found is not None and found.role != "cause"

    @property
    def identity(self) -> object:
        if self.error:
            return tracebacks.identity(self.error)
        return self.exited and (self.exited.status, self.exited.command)


def explain(failure: Failure, folder: str, settings: Collection[str] = ()) -> Cause:
    """Its headline is a predicate, for the caller to put the ranks in front of."""
    error, exited, _ = failure
    if error:
        cause = _exception(error, folder)
    else:
        assert exited
        cause = _signal(exited, folder) if exited.status < 0 else _exit(exited, folder)
    if (found := failure.signature) and found.role == "cause":
        hint = found.hint_given({*settings, *(error.settings if error else ())}) if found.hint else cause.hint
        cause = cause._replace(kind=found.kind or cause.kind, hint=hint, host_fault=found.host_fault)
    if failure.workers:
        cause = _with_dead_worker(cause, failure, folder)
    if not exited:
        return cause
    last = _last_lines(exited.tail, 1)
    if error and error.python is None and last and not last[0].endswith(cause.summary[-40:]):
        # Read from standard error, so the script may have handled it and then failed for another reason.
        cause = cause._replace(evidence=(*cause.evidence, "Its last words on standard error:", *last))
    if exited.command:
        cause = _in_task(cause, exited.command, exited.status, folder)
    killed = exited.status in (-signal.SIGKILL, 128 + signal.SIGKILL) and not exited.signalled
    if exited.memory and killed:
        return _out_of_memory(cause, exited.memory, exited, "was killed by")
    if exited.memory and error and _lost_a_loader_worker(error) and not failure.workers:
        return _out_of_memory(cause, exited.memory, exited, "lost a DataLoader worker to")
    if cause.kind == "out-of-memory" and exited.peak and (found := failure.signature) and found.is_host_memory:
        peak = f"Its resident memory peaked at {formatting.size(exited.peak)}."
        return cause._replace(evidence=(*cause.evidence, peak, *_curve(exited)))
    return cause


def _with_dead_worker(cause: Cause, failure: Failure, folder: str) -> Cause:
    """Blame the worker if the rank only passed on its death. Else just name it."""
    error, exited, workers = failure
    worker = next((each for each in workers if each.memory), workers[-1])
    is_in_loader = error is not None and _lost_a_loader_worker(error)
    name = worker_name(worker, is_loader=is_in_loader)
    if error and tracebacks.unwrap(error)[1]:  # the rank's error quotes the worker's
        return cause
    if not _only_passes_on(failure, worker):
        line = f"{formatting.duration(worker.age)} before that, its {name} {worker_ending(worker)}."
        return cause._replace(evidence=(*cause.evidence, line)) if worker.age < _RECENT_DEATH else cause
    if worker.memory:
        return _out_of_memory(cause, worker.memory, exited, f"lost its {name} to")
    own = _exception(worker.error, folder) if worker.error else Cause("signal", "", worker_ending(worker))
    if not worker.error and exited and -(worker.status or 0) in _CRASHES:
        own = _with_crash(own, exited.tail, folder, -(worker.status or 0))
    return cause._replace(
        kind="exception" if worker.error else cause.kind,
        headline=f"lost its {name}, which {worker_ending(worker)}",
        summary=own.summary if worker.error else f"its {name} {own.summary}",
        where=own.where or cause.where,
        hint=own.hint or cause.hint,
        transient=own.transient if own.where else True,  # the rank's line says nothing of why the worker died
        evidence=(*own.evidence, f"The rank then {cause.headline}" + (f" at {cause.where}." if cause.where else ".")),
    )


def _only_passes_on(failure: Failure, worker: Worker) -> bool:
    """A script may run a command that is allowed to fail, such as a trial import, and then fail for its own reason."""
    error, exited, _ = failure
    frames = worker.error.frames if worker.error else ()
    is_command = bool(frames) and frames[0].function in _PROGRAM_STARTS and not _is_in_multiprocessing(frames)
    if not error:
        assert exited
        last = "".join(_last_lines(exited.tail, 5))
        has_own_words = is_command and bool(last) and worker.error is not None and worker.error.type not in last
        return exited.status > 0 and worker.age < _JUST_DIED and not has_own_words
    if error.type == "CalledProcessError":
        return any(name in error.message for name in (worker.name, ".py", ".sh"))
    return not is_command and (
        _lost_a_loader_worker(error) or error.type in _RELAYS or _is_in_multiprocessing(error.frames)
    )


def _is_in_multiprocessing(frames: tuple[Frame, ...]) -> bool:
    return any("/multiprocessing/" in frame.file for frame in frames)


def worker_name(worker: Worker, *, is_loader: bool) -> str:
    return f"{'DataLoader worker' if is_loader else f'worker {worker.name}'} (pid {worker.pid})"


def worker_ending(worker: Worker) -> str:
    if worker.error:
        return f"raised {worker.error.type}"
    if worker.memory:
        return "was killed by the kernel for lack of memory"
    status = worker.status or 0
    return f"crashed with {formatting.signal_name(-status)}" if -status in _CRASHES else formatting.ending(status)


def _lost_a_loader_worker(error: Error) -> bool:
    """One that dies with a batch in flight shows only as a broken connection."""
    in_loader = any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in error.frames)
    broken = in_loader and error.type in ("ConnectionResetError", "ConnectionRefusedError", "EOFError")
    return broken or bool(re.search(r"DataLoader worker .*(killed by signal|exited unexpectedly)", error.message))


def _recipes_error(error: Error, folder: str) -> Cause:
    """Its message is written for the user, as a first line, indented evidence and a hint."""
    text, _, hint = error.message.partition("\n  hint: ")
    message, *evidence = (formatting.shorten(line.removeprefix("  "), 1000) for line in text.split("\n"))
    where = place(error.frames[-1], folder)
    return Cause("exception", f"gave up: {message}", message, where=where, hint=hint or None, evidence=tuple(evidence))


def _exception(error: Error, folder: str) -> Cause:
    is_in_a_recipe = any(frame.file.endswith("/muster/training/distributed.py") for frame in error.frames)
    if is_in_a_recipe and error.type in _OWN_ERRORS and "/muster/" in error.frames[-1].file:
        return _recipes_error(error, folder)
    error, worker = tracebacks.unwrap(error)
    frame = tracebacks.own_frame(error.frames)
    evidence = frame_lines(frame, folder) if frame else []
    if frame and frame != error.frames[-1]:
        inner = error.frames[-1]
        evidence.append(f"raised at {place(inner, folder)} in {inner.function}")
    message = [line for line in error.message.strip().split("\n")[1:] if line.strip()]
    evidence += [tracebacks.summary(error), *message[:5], *["..."] * (len(message) > 5)]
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
        summary += f" (fetching {error.address})" * (error.address not in summary)
        evidence.append(f"It was fetching {error.address}")
        hint = "check that address from this host, or download the file by hand and give the script its path"
    return Cause(
        "exception",
        f"raised {error.type}" + (f" in {worker}" if worker else ""),
        formatting.shorten(summary, 1000),
        where=place(frame, folder) if frame else None,
        hint=hint,
        evidence=tuple(formatting.shorten(line, 2 * _WIDTH) for line in evidence),
        transient=_may_pass(error),
    )


def _may_pass(error: Error) -> bool | None:
    # A SyntaxError about `<unknown>` or `<string>` is about data, which may be different next time.
    if error.type in _IN_SOURCE and not (error.frames and error.frames[-1].file.startswith(("<unk", "<str"))):
        return False
    return True if error.address or _PASSING.search(tracebacks.summary(error)) else None


def _in_task(cause: Cause, command: Frame, status: int, folder: str) -> Cause:
    where = place(command, folder) if command.line else command.file
    what = f"the command at {where} {formatting.ending(status)}" if command.line else f"it {formatting.ending(status)}"
    said = f" ({cause.summary})" if cause.kind != "exit" and status > 0 else ""
    return cause._replace(
        kind="setup" if command.function == "setup" else cause.kind,
        headline=f"failed in `{command.function}`: {what}",
        summary=f"{what}: {command.source}{said}" if command.source else what + said,
        where=where,
        hint=cause.hint or ("if this command may fail, add `|| true` to it" if cause.kind == "exit" else None),
        evidence=(*frame_lines(command, folder)[: 2 * bool(command.line)], *cause.evidence),
    )


def _install_hint(module: str, error: Error) -> str:
    command = f"{error.installer or 'python -m pip install'} {package_for(module)}"
    if "." in module and package_for(module) == package_for(module.partition(".")[0]):
        top = module.partition(".")[0]
        return f"the {top} that Python found has no {module}: another version may ({command}==VERSION)"
    return f"if it is a library, install it there: {command}"


def _signal(exited: Exited, folder: str) -> Cause:
    number = -exited.status
    name = formatting.signal_name(number)
    if number in _CRASHES:
        return _with_crash(Cause("signal", f"crashed with {name}", f"crashed with {name}"), exited.tail, folder, number)
    evidence = ["Muster did not send that signal."]
    if number == signal.SIGKILL:
        evidence.append("The kernel reports no kill for lack of memory; an operator or a scheduler may have sent it.")
    return Cause("signal", f"was killed by {name}", f"killed by {name}", evidence=tuple(evidence))


def _exit(exited: Exited, folder: str) -> Cause:
    last = _last_lines(exited.tail, 5)
    ending = formatting.ending(exited.status)
    evidence = ("Its last words on standard error:", *last) if last else ("It wrote nothing to standard error.",)
    cause = Cause("exit", ending, ending, evidence=evidence)
    # A wrapper script passes on its program's crash as 128 + the signal.
    number = exited.status - 128
    return _with_crash(cause, exited.tail, folder, number) if number in _CRASHES else cause


def _with_crash(cause: Cause, tail: str, folder: str, number: int) -> Cause:
    frames = tracebacks.parse_crash(tail)
    frame = tracebacks.own_frame(frames)
    before = tail.rpartition("Fatal Python error:")[0] if frame else tail
    # What a native library said as it aborted. C++ follows the message with a long stack of its own.
    said = [line for line in _last_lines(before, 100) if not line.lstrip().startswith("frame #")][-4:]
    is_telling = bool(said) and (not frame or number == signal.SIGABRT)
    evidence = ["Its last words on standard error:", *said] if is_telling else []
    if frame is None:
        return cause._replace(evidence=tuple(evidence))
    shown = frames[frames.index(frame) :]
    shown = shown if len(shown) <= 8 else (frame, *shown[-7:])
    evidence += ["Python stack, innermost last:", *(f"    {place(f, folder)} in {f.function}" for f in shown)]
    return cause._replace(where=place(frame, folder), evidence=tuple(evidence))


def _out_of_memory(cause: Cause, memory: OomKill, exited: Exited | None, verb: str) -> Cause:
    figures = f"{'the cgroup limit is' if memory.scope == 'cgroup' else 'the host has'} {formatting.size(memory.limit)}"
    figures = f"its peak was {formatting.size(exited.peak)}, and {figures}" if exited else figures
    evidence = [f"The kernel counted a kill for lack of memory at that moment; {figures}."]
    evidence += _curve(exited) if exited else []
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


def _curve(exited: Exited) -> list[str]:
    if not exited.footprint:
        return []
    first, peak, shared, seconds = exited.footprint
    rise = f"rose from {formatting.size(first)} in {formatting.duration(seconds)} to" if seconds else "had"
    shares = f"{formatting.size(shared)} was shared with other processes"
    return [f"As sampled, with its workers, it {rise} a peak of {formatting.size(peak)}, of which {shares}."]


def _last_lines(text: str, count: int) -> list[str]:
    lines = [line for line in tracebacks.lines_of(text) if line.strip()]
    return [f"    {formatting.shorten(line, _WIDTH)}" for line in lines[-count:]]


def place(frame: Frame, folder: str) -> str:
    file = frame.file.removeprefix(folder.rstrip("/") + "/").removeprefix("./")
    return f"{re.split(r'-packages/|/lib(?:64)?/python3[.0-9]*/', file)[-1]}:{frame.line}"


def frame_lines(frame: Frame, folder: str) -> list[str]:
    return [f"{place(frame, folder)} in {frame.function}", *[f"    {frame.source}"] * bool(frame.source)]
