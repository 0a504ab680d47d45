"""Implements `--detach`: the job runs in a session of its own, and the command returns once the job has started."""

import os
import signal
import sys
from collections.abc import Callable

from muster.display.console import notice, show
from muster.errors import MusterError
from muster.job.model import STDERR, STDOUT


def detached(work: Callable[[Callable[[str], None]], int]) -> int:
    """Run `work` in a child process, and return an exit code once the job has started or failed to.

    `work` calls its argument with the run's name when the job has started. Until then, it prints to the terminal.
    """
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return _wait(pid, reading)
    os.close(reading)
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(STDERR, STDOUT)  # stdout is kept for the run's name alone.

    def release_terminal(run: str) -> None:
        sys.stdout.flush()
        for fd in (STDOUT, STDERR):
            os.dup2(null, fd)
        os.write(writing, os.fsencode(run))

    try:
        code = work(release_terminal)
    except MusterError as error:
        print(error.render(), file=sys.stderr)
        code = error.exit_code
    raise SystemExit(code)


def _wait(pid: int, reading: int) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    if not (run := os.fsdecode(os.read(reading, 4096))):
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return status if status >= 0 else 128 - status
    notice(f"the job goes on without this terminal: `muster logs -f {run}` follows it, and `muster stop {run}` ends it")
    show(run)
    return 0
