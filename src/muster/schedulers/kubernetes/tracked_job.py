"""A job on Kubernetes as the user's machine knows it, during one update of its run."""

import time
from typing import Any

from muster.diagnosis.verdict import Outcome, ended
from muster.protocol.verdict import Verdict
from muster.runs import writer
from muster.runs.reader import Run
from muster.schedulers.kubernetes import cluster
from muster.schedulers.kubernetes.diagnose import Pod
from muster.schedulers.kubernetes.kubectl import KubectlError
from muster.schedulers.kubernetes.notes import Notes
from muster.schedulers.kubernetes.pod import settings


class TrackedJob:
    """The run, the notes from earlier updates, and what the cluster last said."""

    def __init__(self, run: Run, notes: Notes) -> None:
        self.run, self.notes, self.kubectl = run, notes, notes.kubectl
        self.state = cluster.JobState(None, {})

    def note(self, **changes: Any) -> None:
        """Change fields of the notes, without saving them yet."""
        self.notes = self.notes._replace(**changes)

    def ask_cluster(self) -> cluster.JobState:
        """Read the Job and its pods again. A pod that is no longer listed stays in the notes."""
        self.state = state = cluster.read_job(self.kubectl, self.notes.job)
        gone = {uid: pod._replace(state="gone") for uid, pod in self.notes.pods.items() if uid not in state.pods}
        self.note(pods=gone | state.pods)
        return state

    def unread_log(self, uid: str, pod: Pod, lines: int) -> str | None:
        """Return the end of an ended pod's log, once. A log whose node has gone is tried again at each update."""
        if uid in self.notes.read_logs:
            return None
        try:
            log = self.kubectl.call("logs", pod.name, f"--container={settings.CONTAINER}", f"--tail={lines}")
        except KubectlError:
            return None
        self.note(read_logs=(*self.notes.read_logs, uid))
        return log.decode(errors="replace")

    def ended(self, outcome: Outcome | None) -> Verdict:
        """Return the verdict of a job that has just ended in this way."""
        run = self.run
        return ended(run.name, outcome, run.attempts, time.time() - run.began, tuple(run.failed_attempts.values()))

    def record(self, verdict: Verdict) -> None:
        """Add a verdict to the run."""
        writer.record_verdict(self.run.folder, verdict)
        self.run.refresh()
