"""Tells the command or task that launched this job how it is doing. `nested_jobs.py` reads these files."""

import contextlib
import os
import time

from muster.job.environment import TASK_JOB_FILES, TASK_VERDICT_FILE
from muster.protocol import codec, events
from muster.protocol.verdict import FailedAttempt, Verdict
from muster.runs.writer import replace_file

_LATEST_FILE = "latest"  # its time is the start of the latest launch that has ended by itself


class NestedJobReporter:
    def __init__(self, task_folder: str, opened: events.RunOpened) -> None:
        self._folder = task_folder
        self._job = events.NestedJob(opened.run, opened.folder, opened.pid, opened.endpoint, time.monotonic())
        self._written, self._written_at = self._job, 0.0
        self._began = time.time()

    def add(self, event: events.Event) -> None:
        job = self._job
        match event:
            case events.Planned(attempt, hosts):
                job = job._replace(hosts=hosts, stall=None, step=None, attempts=attempt)
            case FailedAttempt(attempt):
                job = job._replace(earlier=(*(each for each in job.earlier if each.attempt != attempt), event))
            case events.Stalled():
                job = job._replace(stall=event)
            case events.StallEnded():
                job = job._replace(stall=None)
            case events.Heartbeat(ranks):
                job = _reached(job, *(each.step for each in ranks))
                job = job._replace(listens=job.listens or any(each.listens for each in ranks))
            case events.Exited():
                job = _reached(job, event.step)
            case events.HostUsage(ranks) if ranks and ranks[0].rank == 0:
                job = job._replace(metrics=event.metrics)
            case Verdict():
                listens, saved = job.listens and event.status == "stopped", bool(event.cause and event.cause.saved)
                job = job._replace(live=False, stall=None, listens=listens, saved=saved, earlier=event.earlier)
                if event.status == "stopped":  # perhaps because the process that reports the verdict was killed
                    report_verdict(self._folder, event, self._began)
        self._job, now = job, time.monotonic()
        can_wait = isinstance(event, events.UnrecordedEvent) and now - self._written_at < 0.5
        if job.hosts and job != self._written and not can_wait:
            self._written, self._written_at = job, now
            replace_file(self._folder, f"{TASK_JOB_FILES}{job.endpoint}", codec.encode(job))


def report_verdict(folder: str, verdict: Verdict, since: float) -> None:
    """Leave a failure for the parent. A success clears one from before `since`, but not one that ran beside it."""
    path, latest = os.path.join(folder, TASK_VERDICT_FILE), os.path.join(folder, _LATEST_FILE)
    with contextlib.suppress(OSError):
        is_latest = not os.path.exists(latest) or os.stat(latest).st_mtime < since
        if verdict.status == "stopped" and not is_latest:  # as when a script kills a server once training has ended
            return
        if verdict.status != "stopped" and is_latest:
            with open(latest, "w"):
                os.utime(latest, (since, since))
        if verdict.cause:
            with open(path, "wb") as file:
                file.write(codec.encode(verdict))
        elif verdict.attempts and os.stat(path).st_mtime < since:
            os.unlink(path)


def _reached(job: events.NestedJob, *steps: int | None) -> events.NestedJob:
    return job._replace(step=max((step for step in (job.step, *steps) if step is not None), default=None))
