"""The live screen, which prints a job's events and output as they arrive. It makes no decisions about the job."""

import bisect
import collections
import os
import re
from collections.abc import Callable

from muster import formatting
from muster.agent.output.forward import OWN_ERROR
from muster.diagnosis import tracebacks
from muster.display import messages
from muster.display.line_buffer import LineBuffer
from muster.job.model import STDOUT
from muster.job.plan import Plan
from muster.job.ranks import Route, output_route
from muster.protocol import codec, events
from muster.protocol.stacks import Error
from muster.protocol.verdict import Cause, Verdict

_MOST_HOST_NOTICES = 12
_FLAGS_FOR_ANY_COMMAND = (
    "--env",
    "--hang-warn",
    "--hang-timeout",
    "--shutdown-timeout",
    "--megatron-helpers",
    "--fail-on-nan",
    "--no-auto-progress",
)


class Screen:
    """Shows one job. `on_start` is called with the run's name once the first ranks have started."""

    def __init__(self, plan: Plan, on_start: Callable[[str], object] | None = None) -> None:
        self._on_start = on_start
        self.lines = LineBuffer()
        self.opened: events.RunOpened | None = None
        self.attempt = 1
        self._plan = plan
        self._job = job = plan.job
        self._description = messages.description_of(job)
        self._first_ranks: list[int] = []
        self._routes: dict[tuple[int, int], Route] = {}
        self._errors: dict[int, Error] = {}
        self._shown_errors: set[object] = set()
        self._tracebacks: collections.deque[bytes] = collections.deque(maxlen=16)
        self._recipe_errors: dict[str, None] = {}  # Held back, since the verdict will probably show them.
        # A task or a command may go on for hours after a launch has failed, so nothing is held back for its verdict.
        self._holds_recipe_errors = not (job.parent or self._description.launches_jobs)
        self._notices_given: set[str] = set()
        self._names = dict(enumerate(host.name for host in plan.hosts))
        self._host_notices = 0
        self._started = False
        self._quiet = job.quiet
        self._leader_shows_verdict = False  # The leader of the rendezvous prints to this same screen.
        self._in_command = bool(job.parent and job.parent.is_command)
        self._has_launched = False
        self._launch_is_stalled = False
        self._hosts: tuple[events.PlannedHost, ...] = ()

    def show(self, message: codec.Message) -> None:
        """Show one message from the coordinator."""
        if isinstance(message, events.Output):
            self._on_output(message)
        elif isinstance(message, Verdict):
            self._leader_shows_verdict = True
        elif isinstance(message, events.Entry):
            self._on_event(message.host, message.event)
            if self._on_start and self.opened and isinstance(message.event, events.Started):
                self._on_start(self.opened.run)
                self._on_start = None

    def finish(self, verdict: Verdict) -> None:
        """Write the output that is still held, and then the verdict."""
        self.lines.release_all()
        self._show_recipe_errors(messages.verdict(verdict))
        if self.lines.failure:
            self.lines.say(
                f"muster: some output could not be shown ({self.lines.failure.strerror}); `muster logs` has it"
            )
        if self._in_command:
            # The command ends with the whole verdict, but only if this is its last launch.
            if verdict.cause and verdict.status == "failed":
                text = verdict.cause.summary if verdict.cause.kind == "check" else verdict.cause.headline
                self.lines.say(formatting.printable(f"muster: {self._job.program.target}: {text}"))
            return
        could_not_start = verdict.cause is not None and verdict.cause.kind in ("check", "setup")
        if self._description.names_unused_flags and not self._has_launched and not could_not_start:
            self._say_unused_flags()
        if verdict.cause and self._job.parent:  # The task will end with this verdict, and show it in full.
            verdict = verdict._replace(cause=Cause(verdict.cause.kind, verdict.cause.headline, verdict.cause.summary))
        if (verdict.cause or not self._quiet) and not self._leader_shows_verdict:
            self.lines.say(messages.verdict(verdict))

    def _on_event(self, host: int | None, event: events.Event) -> None:
        match event:
            case events.RunOpened():
                self.opened = event
            case events.Planned():
                self._on_planned(event)
            case events.Started() if not self._quiet and not self._description.launches_jobs:
                key = repr((event.preloaded, event.reason))
                self._say_once(messages.start(event), host if self._started else None, key=key)
                self._started = True
            case events.Notice(text) if host is not None:
                self._say_once(f"muster: {text}", host, key=text)
            case events.NestedJob():
                self._has_launched = True
                self._launch_is_stalled |= event.stall is not None
            case events.Stalled() | events.StallEnded() if (
                self._launch_is_stalled or not self._description.shows_stalls
            ):
                self._launch_is_stalled = isinstance(event, events.Stalled)  # The launch has printed this itself.
            case _ if isinstance(event, events.Announcement):
                text = messages.announcement(event, self.attempt)
                if isinstance(event, events.Retrying):
                    self._show_recipe_errors(text)
                self.lines.say(text)
            case events.Raised(rank, error):
                self._errors[rank] = error

    def _on_planned(self, planned: events.Planned) -> None:
        hosts = planned.hosts
        self._quiet |= self._plan.shares_screen and bool(planned.leader)
        if self.opened and (not self._first_ranks or not self.attempt):  # The first attempt, or the one after a setup.
            self._show_banner(self.opened, planned)
        self._names |= {host.stream: host.name for host in hosts if host.stream is not None}
        self._hosts = hosts
        self._routes.clear()
        self._errors.clear()
        self.attempt, self._first_ranks = planned.attempt, [host.first_rank for host in hosts]
        self.lines.alone = sum(host.ranks for host in hosts) == 1

    def _show_banner(self, opened: events.RunOpened, planned: events.Planned) -> None:
        if self._plan.shares_screen and planned.leader:
            return
        if self._job.check == "only":
            self.lines.say(self._description.plan(self._plan, planned), STDOUT)
        elif not self._quiet:
            self.lines.say(self._description.banner(opened, planned))

    def _say_unused_flags(self) -> None:
        names = dict.fromkeys(flag.partition("=")[0] for flag in self._job.takeover.flags)
        if unused := [name for name in names if name not in _FLAGS_FOR_ANY_COMMAND]:
            self.lines.say(
                f"muster: {formatting.listing(unused)} had no effect: the command made no launch that "
                "Muster could take over"
            )

    def _say_once(self, text: str, host: int | None, key: str) -> None:
        """Print a notice only for the first host that sends it, and only a screenful of such notices in all."""
        if key in self._notices_given or (host is not None and self._host_notices >= _MOST_HOST_NOTICES):
            return
        self._notices_given.add(key)
        if host is not None and len(self._names) > 1 and self._plan.rendezvous is None:
            self._host_notices += 1
            text = text.replace("muster: ", f"muster: {self._names[host]}: ", 1)
        self.lines.say(formatting.printable(text))

    def _on_output(self, output: events.Output) -> None:
        rank, stream, data, is_traceback = output
        key = rank, stream
        if key not in self._routes:
            host = self._hosts[bisect.bisect_right(self._first_ranks, rank) - 1]
            self._routes[key] = output_route(self._job, rank, rank - host.first_rank, stream, host=host.name)
        route = self._routes[key]
        if route.shown and is_traceback and data.startswith(OWN_ERROR) and self._holds_recipe_errors:
            self._recipe_errors[data.decode(errors="replace").replace("\r\n", "\n").rstrip()] = None
            return
        if route.shown and stream != STDOUT and self._repeats_a_traceback(data):
            return
        if route.shown and not (is_traceback and self._is_redundant(rank, data)):
            self.lines.write(key, stream, os.fsencode(route.prefix), data)

    def _show_recipe_errors(self, next_text: str) -> None:
        """Print the errors that were held back, except those that `next_text` is about to show."""
        for text in self._recipe_errors:
            if formatting.printable(text.partition("\n")[0][len(OWN_ERROR) :][:200]) not in next_text:
                self.lines.say(formatting.printable(text))
        self._recipe_errors.clear()

    def _repeats_a_traceback(self, data: bytes) -> bool:
        """Return whether this is a traceback, or the start of one, that has been shown already.

        A rank may print its exception and then be too slow to report it, or be stopped first, even in the middle of a
        line.
        """
        if b"Traceback (most recent call last):" not in data[:64]:
            return False
        text = re.sub(rb"(?m)^\[rank\d+\]: ", b"", data)
        if self._errors and any(earlier.startswith(text) for earlier in self._tracebacks):
            return True
        self._tracebacks.append(text)
        return False

    def _is_redundant(self, rank: int, text: bytes) -> bool:
        """Return whether a traceback repeats one that was shown, or is only a lost connection. The log keeps both."""
        error = self._errors.get(rank) or tracebacks.parse_traceback(text.decode(errors="replace"))
        if error is None:
            return False
        if tracebacks.is_symptom(error) and not self.lines.alone:
            return True
        seen = (identity := tracebacks.identity(error)) in self._shown_errors
        self._shown_errors.add(identity)
        return seen
