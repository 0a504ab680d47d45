"""The live screen. It reads a job's events as they happen, and decides nothing."""

import bisect
import collections
import os
import re
from collections.abc import Callable

from muster import formatting
from muster.agent.output.forward import OWN_ERROR
from muster.diagnosis import tracebacks
from muster.display import messages
from muster.display.line_buffer import Lines
from muster.job.model import STDOUT
from muster.job.plan import Plan
from muster.job.ranks import Route, output_route
from muster.protocol import codec, events
from muster.protocol.stacks import Error
from muster.protocol.verdict import Cause, Verdict

_MOST_FROM_HOSTS = 12
_FLAGS_FOR_ANY_COMMAND = ("--env", "--hang-warn", "--hang-timeout", "--shutdown-timeout", "--megatron-helpers")


class Screen:
    def __init__(self, plan: Plan, on_start: Callable[[str], object] | None = None) -> None:
        """`on_start` gets the run's name, once the first ranks have started."""
        self._on_start = on_start
        self.lines = Lines()
        self.opened: events.RunOpened | None = None
        self.attempt = 1
        self._plan = plan
        self._job = job = plan.job
        self._first_ranks: list[int] = []
        self._routes: dict[tuple[int, int], Route] = {}
        self._errors: dict[int, Error] = {}
        self._shown_errors: set[object] = set()
        self._tracebacks: collections.deque[bytes] = collections.deque(maxlen=16)
        self._own_errors: dict[str, None] = {}  # of recipes, held back for the verdict to show
        self._holds_own_errors = not (
            job.parent or job.supervision.takes_over_launches
        )  # else the verdict may be hours away
        self._said: set[str] = set()
        self._names = dict(enumerate(host.name for host in plan.hosts))
        self._from_hosts = 0
        self._started = False
        self._quiet = job.quiet
        self._leader_concludes = False  # on this same screen
        self._in_command = bool(job.parent and job.parent.is_command)
        self._has_launched = False
        self._launch_is_stalled = False
        self._hosts: tuple[events.PlannedHost, ...] = ()

    def show(self, message: codec.Message) -> None:
        if isinstance(message, events.Output):
            self._output(message)
        elif isinstance(message, Verdict):
            self._leader_concludes = True
        elif isinstance(message, events.Entry):
            self._event(message.host, message.event)
            if self._on_start and self.opened and isinstance(message.event, events.Started):
                self._on_start(self.opened.run)
                self._on_start = None

    def finish(self, verdict: Verdict) -> None:
        self.lines.release_all()
        self._show_own_errors(messages.verdict(verdict))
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
        if self._job.supervision.defers_to_launches and not self._has_launched and not could_not_start:
            self._say_unused_flags()
        if verdict.cause and self._job.parent:  # the task will end with this verdict, and show it whole
            verdict = verdict._replace(cause=Cause(verdict.cause.kind, verdict.cause.headline, verdict.cause.summary))
        if (verdict.cause or not self._quiet) and not self._leader_concludes:
            self.lines.say(messages.verdict(verdict))

    def _event(self, host: int | None, event: events.Event) -> None:
        match event:
            case events.RunOpened():
                self.opened = event
            case events.Planned(attempt, hosts):
                self._quiet |= self._plan.shares_screen and bool(event.leader)
                if self.opened and (not self._first_ranks or not self.attempt):
                    self._banner(self.opened, event)
                self._names |= {each.stream: each.name for each in hosts if each.stream is not None}
                self._hosts = hosts
                self._routes.clear()
                self._errors.clear()
                self.attempt, self._first_ranks = attempt, [host.first_rank for host in hosts]
                self.lines.alone = sum(host.ranks for host in hosts) == 1
            case events.Started() if not self._quiet and not self._job.supervision.takes_over_launches:
                self._say_once(
                    messages.start(event), host if self._started else None, key=repr((event.preloaded, event.reason))
                )
                self._started = True
            case events.Notice(text) if host is not None:
                self._say_once(f"muster: {text}", host, key=text)
            case events.NestedJob():
                self._has_launched = True
                self._launch_is_stalled |= event.stall is not None
            case events.Stalled() | events.StallEnded() if self._job.script or self._launch_is_stalled:
                self._launch_is_stalled = isinstance(event, events.Stalled)  # the launch has said so itself
            case _ if isinstance(event, events.Announcement):
                if isinstance(event, events.Retrying):
                    self._show_own_errors(messages.news(event, self.attempt))
                self.lines.say(messages.news(event, self.attempt))
            case events.Raised(rank, error):
                self._errors[rank] = error

    def _banner(self, opened: events.RunOpened, planned: events.Planned) -> None:
        job = self._job
        if self._plan.shares_screen and planned.leader:
            return
        if job.check == "only":
            self.lines.say(messages.plan(self._plan, planned), STDOUT)
        elif self._quiet:
            return
        elif job.script:
            self.lines.say(messages.task_banner(opened, planned, "run" if planned.attempt else "setup"))
        elif job.supervision.defers_to_launches:
            self.lines.say(messages.command_banner(opened))
        else:
            self.lines.say(messages.banner(opened, planned, in_command=self._in_command))

    def _say_unused_flags(self) -> None:
        names = dict.fromkeys(flag.partition("=")[0] for flag in self._job.takeover.flags)
        if unused := [name for name in names if name not in _FLAGS_FOR_ANY_COMMAND]:
            self.lines.say(
                f"muster: {formatting.listing(unused)} had no effect: the command made no launch that "
                "Muster could take over"
            )

    def _say_once(self, text: str, host: int | None, key: str) -> None:
        """What many hosts have to say is said for the first, and only so much of that, to keep to one screen."""
        if key in self._said or (host is not None and self._from_hosts >= _MOST_FROM_HOSTS):
            return
        self._said.add(key)
        if host is not None and len(self._names) > 1 and self._plan.rendezvous is None:
            self._from_hosts += 1
            text = text.replace("muster: ", f"muster: {self._names[host]}: ", 1)
        self.lines.say(formatting.printable(text))

    def _output(self, output: events.Output) -> None:
        rank, stream, data, is_traceback = output
        key = rank, stream
        if key not in self._routes:
            host = self._hosts[bisect.bisect_right(self._first_ranks, rank) - 1]
            self._routes[key] = output_route(self._job, rank, rank - host.first_rank, stream, host=host.name)
        route = self._routes[key]
        if route.shown and is_traceback and data.startswith(OWN_ERROR) and self._holds_own_errors:
            self._own_errors[data.decode(errors="replace").replace("\r\n", "\n").rstrip()] = None
            return
        if route.shown and stream != STDOUT and self._repeats_a_traceback(data):
            return
        if route.shown and not (is_traceback and self._adds_nothing(rank, data)):
            self.lines.write(key, stream, os.fsencode(route.prefix), data)

    def _show_own_errors(self, told: str) -> None:
        """Those that `told`, which is said next, does not give."""
        for text in self._own_errors:
            if formatting.printable(text.partition("\n")[0][len(OWN_ERROR) :][:200]) not in told:
                self.lines.say(formatting.printable(text))
        self._own_errors.clear()

    def _repeats_a_traceback(self, data: bytes) -> bool:
        """A rank may print the error and then be too slow to report it, or be stopped first, even in mid-line."""
        if b"Traceback (most recent call last):" not in data[:64]:
            return False
        text = re.sub(rb"(?m)^\[rank\d+\]: ", b"", data)
        if self._errors and any(earlier.startswith(text) for earlier in self._tracebacks):
            return True
        self._tracebacks.append(text)
        return False

    def _adds_nothing(self, rank: int, text: bytes) -> bool:
        """An error is shown once, and a lost connection not at all. The rank's log keeps both."""
        error = self._errors.get(rank) or tracebacks.parse_traceback(text.decode(errors="replace"))
        if error is None:
            return False
        if tracebacks.is_symptom(error) and not self.lines.alone:
            return True
        seen = (identity := tracebacks.identity(error)) in self._shown_errors
        self._shown_errors.add(identity)
        return seen
