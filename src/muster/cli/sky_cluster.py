"""Takes a task through SkyPilot's SDK: launch, follow, bring the verdict back, and say what became of the machines."""

import argparse
import collections
import contextlib
import io
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from muster import formatting
from muster.cli.foreground import exit_code
from muster.cli.parser import notice
from muster.diagnosis.sky import conclude
from muster.display import messages
from muster.errors import MusterError, UsageError
from muster.job.model import STDOUT, Job
from muster.job.sky import VERDICT_MARK, split_line
from muster.protocol import codec, control_socket, events
from muster.protocol.verdict import Cause, Verdict
from muster.runs import layout, notify, writer
from muster.system import network
from muster.system.event_loop import Loop

# With --down, the cluster ends itself after this long idle, should this process not live to end it.
_DOWN_ANYWAY = 10


class Cluster:
    def __init__(self, job: Job, options: argparse.Namespace, config: dict[str, Any]) -> None:
        self._job, self._options, self._config = job, options, config
        self._name = options.cluster or f"muster-{os.urandom(3).hex()}"
        self._number: int | None = None
        self._sky: Any = None
        self._is_to_stop = False

    def rehearse(self) -> int:
        """SkyPilot's choice of machines and their price, with none started."""
        task = self._task()
        try:
            self._launch(task, dryrun=True)
        except Exception as error:
            raise MusterError("SkyPilot would not launch this task", evidence=_told(error)) from None
        notice("a dry run: no machine was started")
        return 0

    def run(self, on_start: Callable[[str], None]) -> int:
        task, began = self._task(), time.monotonic()
        run = self._open_run()
        notice(f"run {run.name}: {self._job.program.target} on the SkyPilot cluster {self._name}")
        signal.signal(signal.SIGTERM, signal.default_int_handler)

        def on_stall(stall: events.Stalled) -> None:
            self._notify(Verdict(run.name, "running", None, 1, time.monotonic() - began, messages.stall(stall)))

        log = _Log(run, self._config.get("num_nodes", 1), on_stall)
        blank = Verdict(run.name, "failed", 1, 1, 0)
        try:
            self._number = self._launch(task, dryrun=False)
            if self._is_to_stop:  # it was asked while there was no job to cancel
                self._cancel()
            on_start(run.name)
            verdict = conclude(blank, self._follow(log), log.verdicts, log.last_lines)
        except KeyboardInterrupt:
            notice(f"stopped following. The job was NOT cancelled: `sky logs {self._name}` follows it again")
            notice(self._machines(ending=self._options.down))
            return 130
        except Exception as error:
            text = f"SkyPilot failed {'while following' if self._number else 'to launch'} the job"
            told = _told(error)
            cause = Cause("setup", text, f"{text}: {told[:300]}", evidence=tuple(told.splitlines()))
            verdict = blank._replace(cause=cause._replace(kind="unknown") if self._number else cause)
        verdict = verdict._replace(seconds=time.monotonic() - began)
        # A job that we only lost sight of may be healthy. The cluster ends itself once that is done.
        has_ended = log.is_whole or not self._number
        machines = self._tear_down() if self._options.down and has_ended else self._machines(ending=self._options.down)
        run.write(events.Entry(time.time(), None, events.Notice(machines)))
        run.write(events.Entry(time.time(), None, verdict))
        run.leave()
        print(messages.verdict(verdict), file=sys.stderr)
        notice(machines)
        self._notify(verdict)
        return exit_code(verdict)

    def _notify(self, verdict: Verdict) -> None:
        if self._job.notify and (failure := notify.run(self._job.notify, verdict)):
            notice(failure)

    def _cancel(self) -> None:
        self._is_to_stop = True
        try:
            if self._number:
                self._sky.get(self._sky.cancel(self._name, job_ids=[self._number]))
        except Exception as error:
            notice(f"SkyPilot would not cancel the job: {_told(error)}")

    def _task(self) -> Any:
        try:
            import sky
        except ImportError:
            raise UsageError("--on sky needs SkyPilot", hint=formatting.install("sky")) from None
        self._sky = sky
        try:
            return sky.Task.from_yaml_config(dict(self._config))
        except Exception as error:
            raise UsageError("SkyPilot does not accept the task", evidence=_told(error)) from None

    def _launch(self, task: Any, *, dryrun: bool) -> int | None:
        options, idle = self._options, self._options.idle_minutes
        idle = max(idle or _DOWN_ANYWAY, 1) if options.down else idle
        with contextlib.redirect_stdout(sys.stderr):
            request = self._sky.launch(
                task, cluster_name=self._name, idle_minutes_to_autostop=idle, down=options.down, dryrun=dryrun
            )
            number: int | None = self._sky.stream_and_get(request, output_stream=sys.stderr)[0]
        return number

    def _follow(self, log: "_Log") -> str:
        while True:
            log.rewind()
            self._sky.tail_logs(self._name, self._number, follow=True, output_stream=log)
            status = self._sky.get(self._sky.job_status(self._name, [self._number]))[self._number]
            if status is None or status.is_terminal():
                log.write("\n")
                log.is_whole = True
                return str(status.value) if status else "unknown"
            time.sleep(2)

    def _open_run(self) -> writer.RunWriter:
        job = self._job
        run = writer.RunWriter(writer.new_folder(job.name or layout.default_name(job.program)), notice)
        writer.note_queued(run.folder, events.Submitted("sky", self._name, job.program.target))

        def on_request(request: codec.Message, _: object) -> None:
            if isinstance(request, events.Interrupted):
                threading.Thread(target=self._cancel, daemon=True).start()

        loop = Loop()
        loop.every(layout.HEARTBEAT, run.beat)
        where = network.machine_id(), os.getpid(), control_socket.serve(loop, on_request), socket.gethostname()
        threading.Thread(target=loop.run, daemon=True).start()
        opened = events.RunOpened(layout.FORMAT, run.name, job.program.target, job.folder, *where)
        nodes = tuple(events.PlannedHost(f"node {n}", n, 1) for n in range(self._config.get("num_nodes", 1)))
        for event in (opened, events.Planned(1, nodes)):
            run.write(events.Entry(time.time(), None, event))
        return run

    def _tear_down(self) -> str:
        try:
            if self._sky.get(self._sky.status([self._name])):
                notice(f"ending the cluster {self._name}")
                self._sky.get(self._sky.down(self._name))
        except (Exception, KeyboardInterrupt) as error:
            notice(f"the cluster could not be ended: {_told(error)}")
        return self._machines(ending=False)

    def _machines(self, *, ending: bool) -> str:
        """As SkyPilot has it now, and not as we meant it to be."""
        how = f"`sky down {self._name}` ends them"
        try:
            found = self._sky.get(self._sky.status([self._name]))
        except (Exception, KeyboardInterrupt):
            return f"the machines of {self._name} MAY STILL BE RUNNING: SkyPilot did not answer. {how}"
        if not found:
            return f"no machine is running: SkyPilot has no cluster {self._name}"
        state, idle = found[0]["status"].value, found[0]["autostop"]
        if state == "STOPPED":
            return f"the machines of {self._name} are stopped, and their disks are still billed. {how}"
        later = f" until {formatting.count(idle, 'idle minute')} have passed" if idle is not None and idle >= 0 else ""
        later = later or " until the job has ended" * ending
        return f"the machines of {self._name} {'ARE' if state == 'UP' else 'MAY BE'} STILL RUNNING{later}. {how}"


class _Log(io.TextIOBase):
    """Shows SkyPilot's log, keeps it in the run with a rank for each node, and picks out stalls and verdicts."""

    def __init__(self, run: writer.RunWriter, nodes: int, on_stall: Callable[[events.Stalled], object]) -> None:
        self.verdicts: list[Verdict] = []
        self.last_lines: collections.deque[str] = collections.deque(maxlen=8)
        self.is_whole = False
        self._run, self._nodes, self._on_stall = run, nodes, on_stall
        self._concluded: set[str] = set()  # what these still write is their own telling of the verdict
        self._rest = ""
        self._seen = self._skip = 0

    def rewind(self) -> None:
        """A log that is asked for again comes from its start."""
        self._rest, self._skip = "", self._seen

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            if self._skip:
                self._skip -= 1
            else:
                self._seen += 1
                self._take(line)
        return len(text)

    def _take(self, line: str) -> None:
        label, node, text = split_line(line)
        if text.startswith(VERDICT_MARK):
            with contextlib.suppress(codec.Malformed):
                news = codec.decode(text.removeprefix(VERDICT_MARK).encode())
                if isinstance(news, Verdict):
                    self.verdicts.append(news)
                    self._concluded.add(label)
                elif isinstance(news, events.Stalled | events.StallEnded):
                    self._run.write(events.Entry(time.time(), None, news))
                if isinstance(news, events.Stalled):
                    self._on_stall(news)
                return
        self._run.write_output(events.Output(min(node, self._nodes - 1), STDOUT, f"{text}\n".encode(errors="replace")))
        if text.strip() and not (label and label in self._concluded):
            self.last_lines.append(formatting.printable(text))
            with contextlib.suppress(OSError):
                print(line, file=sys.stdout if label else sys.stderr, flush=True)


def _told(error: BaseException) -> str:
    return formatting.printable(formatting.shorten(str(error).strip() or type(error).__name__, 2000))
