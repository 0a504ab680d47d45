"""The part of `muster.run` that runs in the caller's process. It changes nothing there, and never forks it."""

import codecs
import inspect
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import muster
from muster.api import pickles
from muster.rank.function import pickling

# The launcher must import this very copy of Muster, and no file of the working directory in place of a library.
_LAUNCHER = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from muster.api.launcher import main; main(*map(int, sys.argv[2:]))"
)
_IMPORTABLE = os.path.join(os.path.dirname(os.path.abspath(muster.__file__)), "rank", "importable")
_EXIT_POLL = 0.2  # A process that the caller forks meanwhile keeps the pipes open, so their end may never come.


def run(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], options: dict[str, object]
) -> list[Any]:
    """Implement `muster.run`."""
    _check_call(function, args, kwargs)
    with _memory_file() as messages, _memory_file() as call_file, _memory_file() as outcomes_file:
        call = pickles.write_call(call_file, function, tuple(args), dict(kwargs))
        keywords = {name: _as_text(value) for name, value in options.items()}
        request = {"name": call.name, "outline": call.outline, "files": call.files, "keywords": keywords}
        messages.write(json.dumps(request).encode())
        messages.flush()
        request_size = messages.tell()
        status = _launch([file.fileno() for file in (messages, call_file, outcomes_file)])
        messages.seek(request_size)
        answer = json.loads(messages.read() or "{}")
        outcomes = pickles.read_outcomes(outcomes_file)
    if "error" in answer:
        raise {"TypeError": TypeError, "ValueError": ValueError}.get(answer["error"], RuntimeError)(answer["text"])
    if "verdict" not in answer:
        raise RuntimeError(f"Muster's launcher ended with status {status}, and gave no verdict; try `muster why`")
    verdict = answer["verdict"]
    if verdict["status"] != "succeeded":
        raise muster.JobFailed(answer["text"], verdict) from _culprits_exception(verdict, outcomes, call)
    return [_result(rank, outcomes, call, verdict["run"]) for rank in range(answer["ranks"])]


def _check_call(function: object, args: object, kwargs: object) -> None:
    if not callable(function):
        hint = "; a script is run with the command `muster run`" if isinstance(function, str | os.PathLike) else ""
        raise TypeError(f"muster.run takes a function, as in muster.run(train), not {type(function).__name__}{hint}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(config,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError("muster.run cannot take an async function or a generator, since calling one runs none of it")
    # Only a plain function's signature is sure to be true. A decorator may supply arguments itself.
    if inspect.isfunction(function) and not hasattr(function, "__signature__"):
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"muster.run cannot call {function.__name__}: {error}. It passes only args= and kwargs=; "
                'a rank finds its number in os.environ["RANK"]'
            ) from None


def _memory_file() -> IO[bytes]:
    """Return a file that has no name, and that is gone when the last process that holds it ends."""
    return open(os.memfd_create("muster-run"), "w+b")


def _as_text(value: object) -> object:
    """Convert an option's value to strings, keeping None, booleans, lists and dicts."""
    if isinstance(value, Mapping):
        return {str(key): None if item is None else str(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [str(item) for item in value]
    return value if value is None or isinstance(value, bool) else str(value)


def _launch(fds: list[int]) -> int:
    """Run the launcher, show its output, and return its exit status. An exception here ends the job first."""
    streams = {}
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):  # Ranks then see the terminal, if it is one.
            stream.flush()
        else:
            streams[name] = stream
    pipes: dict[str, Any] = dict.fromkeys(streams, subprocess.PIPE)
    argv = [sys.executable, "-c", _LAUNCHER, _IMPORTABLE, str(os.getpid()), *map(str, fds)]
    # In its own session, the launcher gets Ctrl-C only from here, and so only once.
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, pass_fds=fds, start_new_session=True, **pipes) as launcher:
        relays = [_Relay(getattr(launcher, name), stream) for name, stream in streams.items()]
        interruption: BaseException | None = None
        while True:
            try:
                _relay_until_exit(launcher, relays)
                break
            except BaseException as error:
                if interruption is None or isinstance(error, KeyboardInterrupt):
                    launcher.send_signal(signal.SIGINT)
                interruption = interruption or error
    if interruption:
        raise interruption
    return launcher.returncode


class _Relay:
    """Copies one of the launcher's streams to the object that a notebook or pytest has put in its place."""

    def __init__(self, pipe: IO[bytes], stream: IO[str] | None) -> None:
        self.fd, self._stream = pipe.fileno(), stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> bool:
        """Copy what has arrived, and return whether more may come."""
        data = os.read(self.fd, 1 << 16)
        if self._stream and (text := self._decoder.decode(data, final=not data)):
            try:
                self._stream.write(text)
                self._stream.flush()
            except (OSError, ValueError):  # As with the command, a closed stream does not end the job.
                self._stream = None
        return bool(data)


def _relay_until_exit(launcher: "subprocess.Popen[bytes]", relays: list[_Relay]) -> None:
    with selectors.PollSelector() as selector:
        for relay in relays:
            selector.register(relay.fd, selectors.EVENT_READ, relay)
        while selector.get_map():
            has_exited = launcher.poll() is not None
            ready = selector.select(0 if has_exited else _EXIT_POLL)
            if has_exited and not ready:
                break
            for key, _ in ready:
                if not key.data.copy():
                    selector.unregister(key.fd)
    launcher.wait()


def _result(rank: int, outcomes: dict[int, pickles.Outcome | None], call: pickles.PickledCall, run: str) -> Any:
    if rank not in outcomes:  # It left through `os._exit(0)`.
        return None
    outcome, lost = outcomes.pop(rank), f"the job {run} succeeded, but what rank {rank} returned"
    if outcome is None:
        raise pickle.UnpicklingError(f"{lost} did not arrive whole")
    if outcome.kind == pickling.UNPICKLABLE:
        raise pickle.PicklingError(f"{lost} cannot be pickled: {outcome.description}; save it to a file instead")
    if outcome.kind == pickling.RAISED:  # It called `sys.exit(0)`.
        return None
    try:
        return pickles.load(outcome, call)
    except Exception as error:
        raise pickle.UnpicklingError(f"{lost} cannot be unpickled here: {error}") from error


def _culprits_exception(
    verdict: dict[str, Any], outcomes: dict[int, pickles.Outcome | None], call: pickles.PickledCall
) -> BaseException | None:
    """Return the exception of the rank that the verdict blames or, if that cannot be rebuilt here, its description."""
    blamed = verdict["cause"]["ranks"] if verdict["cause"] and verdict["status"] == "failed" else ()
    for outcome in map(outcomes.get, blamed):
        if outcome and outcome.kind == pickling.RAISED:
            try:
                error = pickles.load(outcome, call)
            except Exception:
                error = None
            return error if isinstance(error, BaseException) else RuntimeError(outcome.description)
    return None
