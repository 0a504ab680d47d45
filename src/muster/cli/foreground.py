"""The process that the user started. It forks the coordinator, and then only prints and passes on signals."""

import contextlib
import gc
import os
import select
import signal
import time
from collections.abc import Callable

from muster import formatting
from muster.coordinator.scheduler_hooks import SchedulerHooks
from muster.coordinator.state.machine import STOP_MARGIN
from muster.display import messages
from muster.display.live import Screen
from muster.job.model import STDERR, STDOUT
from muster.job.plan import Plan
from muster.launch.start import RunningJob, start
from muster.protocol import commands, events
from muster.protocol.verdict import Verdict
from muster.system import processes


def run(
    plan: Plan,
    hooks: SchedulerHooks | None = None,
    *,
    screen: Screen | None = None,
    on_start: Callable[[str], object] | None = None,
    on_news: Callable[[events.Stalled | events.StallEnded | Verdict], object] = lambda _: None,
) -> Verdict:
    """Start the job, show it until it ends, and return its verdict.

    `on_start` gets the run's name when the ranks have started, for a caller that then lets go of the terminal.
    `on_news` gets each stall and the verdict before they are shown. `screen` replaces the usual one.
    """
    job, began = plan.job, time.monotonic()
    gc.freeze()  # The forked processes then share these pages, and this process exits sooner.
    stops = processes.signals_to_handle([*job.stop_signals, signal.SIGUSR1])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.become_subreaper()
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    running = start(plan, hooks, commands.Terminal() if on_start else _terminal(), keep_stderr=not on_start)
    _forward_signals(running, stops, patience=job.grace(failed=False) + STOP_MARGIN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)

    screen = screen or Screen(plan, on_start)
    was_asked_to_stop = False
    for batch in running.events(timeout=lambda: screen.lines.wait):
        for message in batch:
            event = message.event if isinstance(message, events.Entry) else None
            if isinstance(event, events.Stalled | events.StallEnded):
                on_news(event)
            was_asked_to_stop |= isinstance(event, events.Interrupted)
            screen.show(message)
        screen.lines.release_due()
    verdict = running.wait()
    if running.coordinator_died and not _await_clean_up(job.grace(failed=True) + STOP_MARGIN) and was_asked_to_stop:
        screen.lines.say(f"muster: waiting up to {formatting.duration(job.save_grace)} for ranks that may be saving")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        _await_clean_up(job.save_grace)
    if running.notify_failure:
        screen.lines.say(f"muster: {running.notify_failure}")
    screen.lines.release_all()
    on_news(verdict)
    leave_termination_message(messages.verdict(verdict))
    screen.finish(verdict)
    if job.parent:
        from muster.takeover.nested_report import report_verdict

        report_verdict(job.parent.folder, verdict, since=time.time() - (time.monotonic() - began))
    return verdict


def leave_termination_message(text: str) -> None:
    """Write the text to the file that Kubernetes makes in each container and shows in the pod's status."""
    path = os.environ.get("MUSTER_TERMINATION_LOG") or "/dev/termination-log"
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(f"{text}\n".encode(errors="replace")[:4096])


def _await_clean_up(patience: float) -> bool:
    """Wait for a dead coordinator's keeper and ssh clients to exit, so that an immediate retry finds the GPUs free."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        list(processes.reap())
        if not any(processes.describe(pid).startswith(("muster-", "ssh ", "srun ")) for pid in processes.descendants()):
            return True
        time.sleep(0.02)
    return False


def _forward_signals(running: RunningJob, stops: set[int], patience: float) -> None:
    def interrupt(number: int, _: object) -> None:
        running.stop(number)
        if number != signal.SIGUSR1 and not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, patience)

    def abandon_output(*_: object) -> None:
        """Drop output that nobody reads. The job has ended by now, and a full pipe must not keep this process alive."""
        for fd in (STDOUT, STDERR):
            if not select.select([], [fd], [], 0)[1]:
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # This stays if SIGINT is not among the signals to handle.
    signal.signal(signal.SIGALRM, abandon_output)
    signal.signal(signal.SIGWINCH, lambda *_: running.resize(_terminal()))
    for number in stops:
        signal.signal(number, interrupt)


def _terminal() -> commands.Terminal:
    streams = tuple(filter(os.isatty, (STDOUT, STDERR)))
    columns, rows = os.get_terminal_size(streams[0]) if streams else (0, 0)
    return commands.Terminal(streams, rows, columns)
