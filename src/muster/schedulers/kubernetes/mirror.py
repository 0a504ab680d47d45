"""Bringing the run on the user's machine up to date, from the first pod and from what the cluster says.

Any command that asks how the run stands comes here, until the run has its final verdict.
"""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from muster import formatting
from muster.diagnosis.verdict import Outcome, ended, revised, unexplained
from muster.errors import MusterError
from muster.protocol import codec, events
from muster.protocol.verdict import Cause, Verdict
from muster.runs import layout, writer
from muster.runs.reader import Run
from muster.schedulers.kubernetes import cluster, diagnose, notes, record
from muster.schedulers.kubernetes.diagnose import Pod
from muster.schedulers.kubernetes.kubectl import KubectlError, in_pod
from muster.schedulers.kubernetes.manifests import JOB_LABEL
from muster.schedulers.kubernetes.pod import settings

_FRESH_FOR = 0.5  # One command asks several times.
_MOST_REQUESTS = 8
_KUBELET_DELAY = 2.0  # A pod's status follows its container's end within about this many seconds.
_MAY_BE_A_PODS_END = ("host-lost", "preempted", "signal")


class Status(NamedTuple):
    """Implements `SchedulerStatus`. A job that has ended needs none, because its run then has a verdict."""

    waiting: str | None
    trouble: str | None  # Why the cluster could not be asked. The run is then as it was last seen.

    def is_alive(self, *, has_heartbeat: bool, requeued: bool) -> bool:
        return True

    def explain(self, recorded: Outcome, *, requeued: bool) -> Outcome:
        return recorded


def update(run: Run) -> Status:
    """Copy what is new, record the verdict if the job has ended, and refresh `run`."""
    with notes.locked(run.folder) as known:
        run.refresh()
        if not run.final_verdict and not 0 <= time.time() - known.updated_at < _FRESH_FOR:
            mirror = _Mirror(run, known)
            try:
                waiting, trouble = mirror.update(), None
            except MusterError as error:
                said = formatting.shorten((error.evidence or error.message).splitlines()[-1], 300)
                waiting, trouble = known.waiting, f"the cluster cannot be asked: {said}"
            known = mirror.notes._replace(waiting=waiting, trouble=trouble, updated_at=time.time())
            known.save(run.folder)
    return Status(known.waiting, known.trouble)


class _Mirror:
    """One update of a run."""

    def __init__(self, run: Run, known: notes.Notes) -> None:
        self.notes = known
        self._run, self._kubectl = run, known.kubectl
        self._state = cluster.JobState(None, {})
        self._has_asked_again = False

    def update(self) -> str | None:
        """Return why no rank is running, if the job has not ended and none is."""
        run, state = self._run, self._ask_cluster()
        trouble = None
        for uid, pod in state.pods.items():
            if pod.number == 0 and not run.final_verdict:
                if pod.state == "ended":
                    self._copy_from_log(uid, pod)
                elif pod.state == "running":
                    trouble = self._copy_from_running(uid, pod)
        if not run.final_verdict:
            self._take_another_pods_verdict()
        if not run.final_verdict and state.is_over:
            self._record(self._verdict_from_cluster())
        has_ranks = run.opened is not None and run.recorded is None and state.first_pod is not None
        if not run.final_verdict and self.notes.is_stopping:
            self._stop(state.first_pod if has_ranks else None)
        if not run.final_verdict and not has_ranks and not trouble:
            self._end_if_a_pod_never_comes()
        if run.final_verdict:
            self._finish(run.final_verdict)
            return None
        if has_ranks:
            return None
        return trouble or (cluster.why_waiting(self._kubectl, self.notes.job, state) if state.job else None)

    def _ask_cluster(self) -> cluster.JobState:
        self._state = state = cluster.read_job(self._kubectl, self.notes.job)
        gone = {uid: pod._replace(state="gone") for uid, pod in self.notes.pods.items() if uid not in state.pods}
        self.notes = self.notes._replace(pods=gone | state.pods)
        return state

    def _stop(self, first_pod: Pod | None) -> None:
        """Ask the coordinator in that pod to stop the job. A job that has none is deleted."""
        if first_pod is None:
            self._delete_job()
            text = "`muster stop` was run while the job had no ranks"
            self._record(self._ended(Outcome(Cause("interrupted", text, text, source="request"), 143)))
        elif not self.notes.has_passed_on_stop:
            self._kubectl.call(*in_pod(first_pod.name, self.notes.python, "muster", "stop", "--no-wait"))
            self.notes = self.notes._replace(has_passed_on_stop=True)

    def _end_if_a_pod_never_comes(self) -> None:
        """End a job that has lost a pod for good before its start, as the others would hold their GPUs for an hour."""
        job = self._state.job
        if not job or self._run.opened or not job.get("status", {}).get("failedIndexes"):
            return
        for pod in reversed(self.notes.pods.values()):
            # Without a first pod to say otherwise, a pod that has run may have been part of an attempt. The other
            # pods then give a better verdict.
            if pod.ending and (self._state.first_pod or pod.exit_code is None or pod.ending.kind == "setup"):
                self._delete_job()
                self._record(self._ended(diagnose.explain(pod)))
                return

    def _delete_job(self) -> None:
        self._kubectl.call("delete", "jobs", f"--selector={JOB_LABEL}={self.notes.job}", "--wait=false")

    # Copying files

    def _copy_from_running(self, uid: str, pod: Pod) -> str | None:
        """Return why nothing could be copied, if that is so."""
        command = in_pod(pod.name, self.notes.python, settings.REQUESTS, "copy")
        try:
            for _ in range(_MOST_REQUESTS):
                have = json.dumps(self.notes.copied.get(uid, {})).encode() + b"\n"
                update = record.unpack(self._kubectl.call(*command, stdin=have))
                self._apply(uid, update)
                if update.is_whole:
                    break
            Path(self._run.folder, layout.ALIVE).touch()
            if update.needs_workdir:
                self._send_workdir(pod)
        except (KubectlError, ValueError) as error:
            # A pod that has just ended can still be listed as running.
            said = error.evidence if isinstance(error, KubectlError) else ""
            return f"the pod {pod.host} runs, but `kubectl exec` is refused: {said}" if "orbidden" in said else None
        self.notes = self.notes._replace(has_shipped=True)
        return None

    def _send_workdir(self, pod: Pod) -> None:
        path = Path(self._run.folder, notes.WORKDIR_ARCHIVE)
        command = in_pod(pod.name, self.notes.python, settings.REQUESTS, "receive", str(path.stat().st_size))
        with path.open("rb") as archive:
            self._kubectl.call(*command, stdin=archive, timeout=None)

    def _copy_from_log(self, uid: str, pod: Pod) -> None:
        if (log := self._unread_log(uid, pod, lines=2000)) is None:
            return
        if update := record.from_log(log):
            self._apply(uid, update)
        elif verdict := record.verdict_in_log(log):
            self._record(self._explained(verdict))
        elif uid not in self.notes.copied and log:  # It was killed, and this is all that is left of its output.
            self._append(record.SCREEN_FILES[2], log.encode(errors="replace"))
            if not self._run.plans:
                self._append(layout.log_file(1, 0, 1), log.encode(errors="replace"))

    def _unread_log(self, uid: str, pod: Pod, lines: int) -> str | None:
        """Return the end of an ended pod's log, once. A log whose node has gone is tried again at each update."""
        if uid in self.notes.read_logs:
            return None
        try:
            log = self._kubectl.call("logs", pod.name, f"--container={settings.CONTAINER}", f"--tail={lines}")
        except KubectlError:
            return None
        self.notes = self.notes._replace(read_logs=(*self.notes.read_logs, uid))
        return log.decode(errors="replace")

    def _apply(self, uid: str, update: record.Update) -> None:
        have, additions = dict(self.notes.copied.get(uid, {})), []
        for name, offset, data in update.pieces:
            known = 0 if name == layout.LATEST else have.get(name, 0)
            new, have[name] = data[max(known - offset, 0) :], max(known, offset + len(data))
            if offset > known:
                new = f"\nmuster: {formatting.size(offset - known)} ended with the pod, uncopied\n".encode() + new
            additions.append((name, self._with_explanations(new) if name == layout.EVENTS else new))
        with _no_interruption():
            for name, data in additions:
                if name == layout.LATEST:
                    writer.replace_file(self._run.folder, name, data)
                else:
                    self._append(name, data)
            self.notes = self.notes._replace(copied=self.notes.copied | {uid: have})
            self.notes.save(self._run.folder)
        self._run.refresh()

    def _append(self, name: str, data: bytes) -> None:
        path = Path(self._run.folder, name)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)

    # Verdicts

    def _with_explanations(self, lines: bytes) -> bytes:
        result = []
        for line in lines.splitlines():
            with contextlib.suppress(codec.Malformed):
                if isinstance(entry := codec.decode(line), events.Entry) and isinstance(entry.event, Verdict):
                    line = codec.encode(entry._replace(event=self._explained(entry.event)))
            result.append(line + b"\n")
        return b"".join(result)

    def _explained(self, verdict: Verdict) -> Verdict:
        """Return the verdict with the cluster's reasons. Inside the job, a pod's end is only a signal or a silence."""
        earlier = []
        for each in verdict.earlier:
            pod = self._pod_to_blame(each.attempt, each.cause)
            earlier.append(each._replace(cause=diagnose.explain(pod, each.cause).cause) if pod else each)
        verdict, cause = verdict._replace(earlier=tuple(earlier)), verdict.cause
        if cause and cause.kind in ("preempted", "host-lost") and self._is_suspended():
            text = f"the Job {self.notes.job} was suspended"
            cause = cause._replace(kind="preempted", headline=text, summary=text, source="scheduler")
            return verdict._replace(cause=cause, requeued=True, no_retry=None)  # It starts again when it is resumed.
        if cause and (pod := self._pod_to_blame(verdict.attempts, cause)):
            return revised(verdict, diagnose.explain(pod, cause))
        if cause and cause.kind == "host-lost":  # The cluster takes longer than Muster to miss a node.
            nodes = {pod.host: pod.node for pod in self.notes.pods.values() if pod.host in cause.hosts and pod.node}
            lines = (f"The pod {host} is on the node {node}." for host, node in nodes.items())
            return verdict._replace(cause=cause._replace(evidence=(*cause.evidence, *lines)))
        return verdict

    def _is_suspended(self) -> bool:
        job = self._ask_cluster().job  # That may have happened since this update began.
        return job is not None and bool(job["spec"].get("suspend"))

    def _pod_to_blame(self, attempt: int, cause: Cause) -> Pod | None:
        """Return the earliest pod whose end fits the cause, and has not been blamed for another attempt."""
        if cause.kind in _MAY_BE_A_PODS_END and str(attempt) not in self.notes.blamed:
            uid = self._unblamed(cause)
            if uid is None and not self._has_asked_again:
                self._has_asked_again = True
                time.sleep(_KUBELET_DELAY)
                self._ask_cluster()
                preempted = cluster.preempted_pods(self._kubectl, self.notes.job)
                explained = {uid: pod for uid, pod in self.notes.pods.items() if pod.ending or uid not in preempted}
                self.notes = self.notes._replace(pods=preempted | explained)
                uid = self._unblamed(cause)
            if uid:
                self.notes = self.notes._replace(blamed=self.notes.blamed | {str(attempt): uid})
        return self.notes.pods.get(self.notes.blamed.get(str(attempt), ""))

    def _unblamed(self, cause: Cause) -> str | None:
        pods = {uid: pod for uid, pod in self.notes.pods.items() if uid not in self.notes.blamed.values()}
        return next((uid for uid, pod in pods.items() if diagnose.could_explain(pod, cause)), None)

    def _take_another_pods_verdict(self) -> None:
        """Use the verdict of a pod that is not the first, if the first has none to give."""
        pods = self._state.pods
        first_may_answer = any(pod.number == 0 and pod.state == "running" for pod in pods.values())
        for uid, pod in [(uid, pod) for uid, pod in pods.items() if pod.number and pod.state == "ended"][-3:]:
            if first_may_answer or (log := self._unread_log(uid, pod, lines=500)) is None:
                continue
            if (verdict := record.verdict_in_log(log)) and not verdict.requeued:
                self._record(self._explained(verdict))
                return

    def _verdict_from_cluster(self) -> Verdict:
        """Return the verdict of a job that has ended with no pod left to give one."""
        run, job, name = self._run, self._state.job, self.notes.job
        if run.recorded:  # It was to go on.
            why = f"the Job {name} " + (f"ended, as {diagnose.job_ending(job)}" if job else "was deleted")
            return run.recorded._replace(requeued=False, no_retry=why)
        if job is None and self._was_deleted_under_its_pods():
            text = f"the Job {name} was deleted"
            return self._ended(Outcome(Cause("interrupted", text, text, source="scheduler"), 143))
        if job is None:
            text = f"the Job {name} was deleted, or its time to live passed, before its verdict was copied"
            return self._ended(unexplained(text, exit_code=None))
        if (ending := diagnose.job_ending(job) or "").startswith("Complete"):
            return self._ended(None)
        if uid := self._unblamed(Cause("unknown", "", "")):
            return self._ended(diagnose.explain(self.notes.pods[uid]))
        cause, code = unexplained(f"no pod left a verdict, and the Job {name} ended as {ending}")[:2]
        screen = Path(run.folder, record.SCREEN_FILES[2])
        last_lines = screen.read_bytes()[-2000:].decode(errors="replace").splitlines()[-6:] if screen.exists() else []
        return self._ended(Outcome(cause._replace(evidence=tuple(map(formatting.printable, last_lines))), code))

    def _was_deleted_under_its_pods(self) -> bool:
        """Return whether all pods were seen to be told to end. At the end of a time to live, they had exited."""
        pods = self.notes.pods.values()
        return bool(pods) and all(pod.ending and pod.exit_code in (None, settings.SIGNALLED) for pod in pods)

    def _ended(self, outcome: Outcome | None) -> Verdict:
        run = self._run
        return ended(run.name, outcome, run.attempts, time.time() - run.began, tuple(run.failed_attempts.values()))

    def _record(self, verdict: Verdict) -> None:
        writer.record_verdict(self._run.folder, verdict)
        self._run.refresh()

    def _finish(self, verdict: Verdict) -> None:
        for name in (layout.ALIVE, notes.WORKDIR_ARCHIVE):
            Path(self._run.folder, name).unlink(missing_ok=True)
        job = self._state.job
        if verdict.cause and job and job["spec"]["backoffLimitPerIndex"] and not diagnose.job_ending(job):
            with contextlib.suppress(KubectlError):  # Pods that replaced these would only find that the job has ended.
                patch = json.dumps({"spec": {"backoffLimit": 0}})
                self._kubectl.call("patch", "job", self.notes.job, "--type=merge", f"--patch={patch}")


@contextlib.contextmanager
def _no_interruption() -> Iterator[None]:
    """Hold back Ctrl-C, after which the same bytes would be appended twice."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
