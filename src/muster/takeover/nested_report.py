"""Reports a nested job's state to the command or task that launched it. `nested_jobs.py` reads these files."""

import contextlib
import os
import time

from muster.diagnosis.lasting_warnings import LastingWarnings
from muster.job.environment import TASK_JOB_FILES, TASK_VERDICT_FILE
from muster.protocol import codec, events
from muster.protocol.debugger import Paused, Resumed
from muster.protocol.verdict import FailedAttempt, Verdict
from muster.runs.metrics import Point
from muster.runs.writer import replace_file

_LATEST_FILE = "latest"  # Its modification time is the start of the latest launch that has ended by itself.


class NestedJobReporter:
    """Runs in a nested job's coordinator, and keeps a file of its state in the parent's private directory."""

    def __init__(self, task_folder: str, opened: events.RunOpened) -> None:
        self._folder = task_folder
        self._job = events.NestedJob(opened.run, opened.folder, opened.pid, opened.endpoint, time.monotonic())
        self._written, self._written_at = self._job, 0.0
        self._began = time.time()
        self._warnings = LastingWarnings()

    def add(self, event: events.Event, latest: Point) -> None:
        """Take in one of the job's events and its latest measurements, and rewrite the file if need be."""
        self._warnings.add(event, self._job.attempts)
        job = self._job = _updated(self._job, event)._replace(
            step=latest.step,
            metrics=latest.metrics,
            total=latest.total,
            is_counted=latest.is_counted,
            warnings=self._warnings.texts,
        )
        # The process that usually reports the verdict may be the one that was killed.
        if isinstance(event, Verdict) and event.status == "stopped":
            report_verdict(self._folder, event, self._began)
        now = time.monotonic()
        can_wait = isinstance(event, events.UnrecordedEvent) and now - self._written_at < 0.5
        if job.hosts and job != self._written and not can_wait:
            self._written, self._written_at = job, now
            replace_file(self._folder, f"{TASK_JOB_FILES}{job.endpoint}", codec.encode(job))


def _updated(job: events.NestedJob, event: events.Event) -> events.NestedJob:
    match event:
        case events.Planned(attempt, hosts):
            return job._replace(hosts=hosts, stall=None, paused=(), attempts=attempt)
        case FailedAttempt(attempt):
            return job._replace(earlier=(*(each for each in job.earlier if each.attempt != attempt), event))
        case Paused(rank) | Resumed(rank):
            others = tuple(each for each in job.paused if each.rank != rank)
            return job._replace(paused=(*others, event) if isinstance(event, Paused) else others)
        case events.Stalled():
            return job._replace(stall=event)
        case events.StallEnded():
            return job._replace(stall=None)
        case events.Heartbeat(ranks):
            listens = job.listens or any(each.listens for each in ranks)
            return job._replace(
                listens=listens, trainer_saves=job.trainer_saves or any(each.trainer_saves for each in ranks)
            )
        case Verdict(cause=cause):
            job = job._replace(saved=bool(cause and cause.saved), trainer_saved=bool(cause and cause.trainer_saved))
            listens = job.listens and event.status == "stopped"
            return job._replace(live=False, stall=None, listens=listens, trainer_saves=False, earlier=event.earlier)
    return job


def report_verdict(folder: str, verdict: Verdict, since: float) -> None:
    """Write the verdict of a launch that began at `since` for its parent, if it did not succeed.

    A success removes the failure of an earlier launch, but not that of one which ran at the same time.
    """
    path, latest = os.path.join(folder, TASK_VERDICT_FILE), os.path.join(folder, _LATEST_FILE)
    with contextlib.suppress(OSError):
        is_latest = not os.path.exists(latest) or os.stat(latest).st_mtime < since
        # For example, a script kills a server once training has ended.
        if verdict.status == "stopped" and not is_latest:
            return
        if verdict.status != "stopped" and is_latest:
            with open(latest, "w"):
                os.utime(latest, (since, since))
        if verdict.cause:
            with open(path, "wb") as file:
                file.write(codec.encode(verdict))
        elif verdict.attempts and os.stat(path).st_mtime < since:
            os.unlink(path)
