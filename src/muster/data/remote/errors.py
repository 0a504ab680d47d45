"""Failures of remote calls: explaining them, and waiting out those that may pass.

A URL may hold a password or a token. So it enters cache keys only as a hash, and messages only through `redact`.
Libraries repeat URLs in their exceptions, so the text of those is never shown.
"""

import contextlib
import errno
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from muster import formatting
from muster.data.errors import DataError, notice

TIMEOUT_SECONDS = 8.0
MANUAL_DOWNLOAD_HINT = "download it by other means, and pass its local path instead of the URL"
_CREDENTIALS_HINT = "log in as the store's own tools do, or for a public bucket set FSSPEC_S3_ANON=true"
_NOTICE_AFTER, _NOTICE_EVERY = 5.0, 60.0

# Users paste passwords without escaping them. So after a colon that does not start a port, match anything up to the @.
_CREDENTIALS = re.compile(r"://(?:[^/?#:\[]*:(?!\d*(?:[/?]|$))[^@]*@)?(?:[^/?#]*@)?")

_Result = TypeVar("_Result")


class RemoteError(DataError):
    """A failure to list or download. `refused` is true if the server answered, as with a 404."""

    def __init__(self, name: str, error: BaseException, hint: str, verb: str = "fetch") -> None:
        reason, self.refused = diagnose(error)
        hint = _CREDENTIALS_HINT if reason == "no credentials were found" else hint
        super().__init__(f"cannot {verb} {name}: {reason}", hint=hint)

    def __reduce__(self) -> tuple[object, ...]:
        return partial(DataError, evidence=self.evidence, hint=self.hint), (self.message,)


def redact(address: str) -> str:
    """Return a URL without its user name, password, query and fragment."""
    links = re.split(r"::(?=\w+://)", address)
    return "::".join(re.split(r"[?#]", _CREDENTIALS.sub("://", link, count=1))[0] for link in links)


def diagnose(error: BaseException) -> tuple[str, bool]:
    """Return the reason for a failure, and whether the reason is a definite answer from the server."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for link in chain:
        status = getattr(getattr(link, "response", None), "status_code", None) or getattr(link, "status", None)
        if isinstance(status, int) and status >= 400:
            meaning = {401: " (no access)", 403: " (no access)", 404: " (not found)"}.get(status, "")
            return f"the server answered {status}{meaning}", status < 500 and status not in (408, 429)
    for link in reversed(chain):
        if type(link).__name__ == "NoCredentialsError":
            return "no credentials were found", True
        if isinstance(link, FileNotFoundError | PermissionError):
            return "it does not exist" if isinstance(link, FileNotFoundError) else "no access", True
        if "Timeout" in type(link).__name__:
            return "the request timed out", False
        if isinstance(link, OSError) and link.strerror and "://" not in link.strerror:
            return os.strerror(link.errno) if link.errno == errno.ECONNREFUSED else link.strerror, False
    return f"the transfer failed ({type(error).__name__})", False


@contextlib.contextmanager
def remote_errors(name: str, hint: str = MANUAL_DOWNLOAD_HINT, verb: str = "fetch") -> Iterator[None]:
    """Turn any exception in the block, except a full disk, into a `RemoteError`.

    Each fsspec backend has its own exceptions, with no common base class.
    """
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise
        raise RemoteError(name, error, hint, verb) from None


def call_with_timeout(function: Callable[[], _Result]) -> _Result:
    """Call a function, and raise `TimeoutError` if it takes longer than `TIMEOUT_SECONDS`.

    The backends retry for minutes, and have no common setting that would stop them.
    """
    answers: queue.SimpleQueue[tuple[_Result] | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            answers.put((function(),))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        answer = answers.get(timeout=TIMEOUT_SECONDS)
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(answer, Exception):
        raise answer
    return answer[0]


def patiently(
    function: Callable[[], _Result], name: str, limit: float, hint: str = MANUAL_DOWNLOAD_HINT, verb: str = "fetch"
) -> _Result:
    """Call a function until it succeeds, the server refuses, or it has kept failing for `limit` seconds."""
    first_failure, pause, has_noticed = None, 0.1, False
    while True:
        try:
            with remote_errors(name, hint, verb):
                result = function()
            if has_noticed:
                notice(f"{name} answers again")
            return result
        except RemoteError as error:
            first_failure = first_failure or time.monotonic()
            waited = time.monotonic() - first_failure
            if error.refused or waited >= limit:
                raise
            if waited > _NOTICE_AFTER:
                left = formatting.duration(limit - waited)
                has_noticed |= notice_of_outage(f"{error.message}; trying again for up to {left}")
        time.sleep(pause := min(2 * pause, 5.0, limit))


_noticed_at = [-_NOTICE_EVERY]


def notice_of_outage(text: str) -> bool:
    """Print a notice unless another thread has just printed one, and return whether this one was printed."""
    if is_due := time.monotonic() - _noticed_at[0] >= _NOTICE_EVERY:
        _noticed_at[0] = time.monotonic()
        notice(text)
    return is_due
