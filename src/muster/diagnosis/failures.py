"""One rank's failure, and the words for it."""

import re
import signal
from typing import NamedTuple

from muster import words
from muster.agent.events import Cause, Error, Exited, Frame, Kind
from muster.diagnosis import signatures, tracebacks
from muster.rank.analysis.requirements import package_for

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_WIDTH = 300


class Failure(NamedTuple):
    """At least one of the two is known."""

    error: Error | None
    exited: Exited | None

    @property
    def exit_code(self) -> int:
        exited = self.exited
        if self.error and self.error.type == "KeyboardInterrupt":
            return 128 + signal.SIGINT
        if exited is None or exited.status == 0 or exited.signalled or (self.error and exited.status < 0):
            return 1  # what Python gives for an exception, whatever then happened to the process
        return exited.status if exited.status > 0 else 128 - exited.status

    @property
    def signature(self) -> signatures.Signature | None:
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
        return signatures.match("\n".join(tracebacks.lines_of(text)[-60 if self.exited.status < 0 else -8 :]))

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


def explain(failure: Failure, folder: str) -> Cause:
    """Its headline is a predicate, for the caller to put the ranks in front of."""
    error, exited = failure
    if error:
        cause = _exception(error, folder)
    else:
        assert exited
        cause = _signal(exited, folder) if exited.status < 0 else _exit(exited, folder)
    if (found := failure.signature) and found.role == "cause":
        cause = cause._replace(kind=found.kind or cause.kind, hint=found.hint or cause.hint)
    if not exited:
        return cause
    last = _last_lines(exited.tail, 1)
    if error and error.python is None and last and not last[0].endswith(cause.summary[-40:]):
        # Read from standard error, so the script may have handled it and then failed for another reason.
        cause = cause._replace(evidence=(*cause.evidence, "Its last words on standard error:", *last))
    if exited.command:
        cause = _in_task(cause, exited.command, exited.status, folder)
    killed = exited.status in (-signal.SIGKILL, 128 + signal.SIGKILL) and not exited.signalled
    worker_killed = error is not None and _lost_a_worker(error)
    if exited.memory and (killed or worker_killed):
        return _out_of_memory(cause, exited, "lost a DataLoader worker to" if worker_killed else "was killed by")
    if cause.kind == "out-of-memory" and exited.peak and "CUDA" not in cause.summary:
        peak = f"Its resident memory peaked at {words.size(exited.peak)}."
        return cause._replace(evidence=(*cause.evidence, peak, *_curve(exited)))
    return cause


def _lost_a_worker(error: Error) -> bool:
    """One that dies with a batch in flight shows only as a broken connection."""
    in_loader = any(frame.file.endswith("torch/utils/data/dataloader.py") for frame in error.frames)
    broken = in_loader and error.type in ("ConnectionResetError", "ConnectionRefusedError", "EOFError")
    return broken or bool(re.search(r"DataLoader worker .*(Killed|exited unexpectedly)", error.message))


def _exception(error: Error, folder: str) -> Cause:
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
        words.shorten(summary, 1000),
        where=place(frame, folder) if frame else None,
        hint=hint,
        evidence=tuple(words.shorten(line, 2 * _WIDTH) for line in evidence),
    )


def _in_task(cause: Cause, command: Frame, status: int, folder: str) -> Cause:
    where = place(command, folder) if command.line else command.file
    what = f"the command at {where} {words.ending(status)}" if command.line else f"it {words.ending(status)}"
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
    name = words.signal_name(number)
    if number in _CRASHES:
        return _with_crash(Cause("signal", f"crashed with {name}", f"crashed with {name}"), exited.tail, folder)
    evidence = ["Muster did not send that signal."]
    if number == signal.SIGKILL:
        evidence.append("The kernel reports no kill for lack of memory; an operator or a scheduler may have sent it.")
    return Cause("signal", f"was killed by {name}", f"killed by {name}", evidence=tuple(evidence))


def _exit(exited: Exited, folder: str) -> Cause:
    last = _last_lines(exited.tail, 5)
    ending = words.ending(exited.status)
    evidence = ("Its last words on standard error:", *last) if last else ("It wrote nothing to standard error.",)
    cause = Cause("exit", ending, ending, evidence=evidence)
    # A wrapper script passes on its program's crash as 128 + the signal.
    return _with_crash(cause, exited.tail, folder) if exited.status - 128 in _CRASHES else cause


def _with_crash(cause: Cause, tail: str, folder: str) -> Cause:
    frames = tracebacks.parse_crash(tail)
    frame = tracebacks.own_frame(frames)
    before = tail.rpartition("Fatal Python error:")[0] if frame else tail
    # What a native library said as it aborted. C++ follows the message with a long stack of its own.
    said = [line for line in _last_lines(before, 100) if not line.lstrip().startswith("frame #")][-4:]
    evidence = ["Its last words on standard error:", *said] if said and (not frame or "ABRT" in cause.summary) else []
    if frame is None:
        return cause._replace(evidence=tuple(evidence))
    shown = frames[frames.index(frame) :]
    shown = shown if len(shown) <= 8 else (frame, *shown[-7:])
    evidence += ["Python stack, innermost last:", *(f"    {place(f, folder)} in {f.function}" for f in shown)]
    return cause._replace(where=place(frame, folder), evidence=tuple(evidence))


def _out_of_memory(cause: Cause, exited: Exited, verb: str) -> Cause:
    memory = exited.memory
    assert memory
    limit = f"{'the cgroup limit is' if memory.scope == 'cgroup' else 'the host has'} {words.size(memory.limit)}"
    figures = f"its peak was {words.size(exited.peak)}, and {limit}"
    evidence = [f"The kernel counted a kill for lack of memory at that moment; {figures}."]
    evidence += _curve(exited)
    if memory.peak:
        evidence.append(f"All processes in the cgroup together peaked at {words.size(memory.peak)}.")
    kind: Kind = "out-of-memory"
    return cause._replace(
        kind=kind,
        headline=f"{verb} the kernel: out of memory",
        summary=f"out of memory: {figures}",
        evidence=tuple(evidence),
        hint="load less on each rank, use fewer ranks or DataLoader workers, or ask for more memory",
    )


def _curve(exited: Exited) -> list[str]:
    if not exited.footprint:
        return []
    first, peak, shared, seconds = exited.footprint
    rise = f"rose from {words.size(first)} in {words.duration(seconds)} to" if seconds else "had"
    shares = f"{words.size(shared)} was shared with other processes"
    return [f"As sampled, with its workers, it {rise} a peak of {words.size(peak)}, of which {shares}."]


def _last_lines(text: str, count: int) -> list[str]:
    lines = [line for line in tracebacks.lines_of(text) if line.strip()]
    return [f"    {words.shorten(line, _WIDTH)}" for line in lines[-count:]]


def place(frame: Frame, folder: str) -> str:
    file = frame.file.removeprefix(folder.rstrip("/") + "/").removeprefix("./")
    return f"{file.rpartition('-packages/')[2]}:{frame.line}"


def frame_lines(frame: Frame, folder: str) -> list[str]:
    return [f"{place(frame, folder)} in {frame.function}", *[f"    {frame.source}"] * bool(frame.source)]
