"""Copying the run's files from the first pod to the user's machine."""

import contextlib
import json
import signal
from collections.abc import Iterator
from pathlib import Path

from muster import formatting
from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.runs import layout, writer
from muster.schedulers.kubernetes import notes, record
from muster.schedulers.kubernetes.diagnose import Pod
from muster.schedulers.kubernetes.kubectl import KubectlError, in_pod
from muster.schedulers.kubernetes.pod import settings
from muster.schedulers.kubernetes.tracked_job import TrackedJob
from muster.schedulers.kubernetes.verdicts import Verdicts

_MOST_REQUESTS = 8


class Copier:
    """Appends what the first pod has recorded to the run, with the cluster's reasons added to each verdict."""

    def __init__(self, job: TrackedJob, verdicts: Verdicts) -> None:
        self._job, self._verdicts = job, verdicts

    def copy_from_running(self, uid: str, pod: Pod) -> str | None:
        """Copy what is new in a running pod. Return why nothing could be copied, if that is so."""
        command = in_pod(pod.name, self._job.notes.python, settings.REQUESTS, "copy")
        try:
            for _ in range(_MOST_REQUESTS):
                have = json.dumps(self._job.notes.copied.get(uid, {})).encode() + b"\n"
                update = record.unpack(self._job.kubectl.call(*command, stdin=have))
                self._apply(uid, update)
                if update.is_whole:
                    break
            Path(self._job.run.folder, layout.ALIVE).touch()
            if update.needs_workdir:
                self._send_workdir(pod)
        except (KubectlError, ValueError) as error:
            # A pod that has just ended can still be listed as running.
            said = error.evidence if isinstance(error, KubectlError) else ""
            return f"the pod {pod.host} runs, but `kubectl exec` is refused: {said}" if "orbidden" in said else None
        self._job.note(has_shipped=True)
        return None

    def _send_workdir(self, pod: Pod) -> None:
        path = Path(self._job.run.folder, notes.WORKDIR_ARCHIVE)
        command = in_pod(pod.name, self._job.notes.python, settings.REQUESTS, "receive", str(path.stat().st_size))
        with path.open("rb") as archive:
            self._job.kubectl.call(*command, stdin=archive, timeout=None)

    def copy_from_log(self, uid: str, pod: Pod) -> None:
        """Copy what a pod that has ended left in its log."""
        if (log := self._job.unread_log(uid, pod, lines=2000)) is None:
            return
        if update := record.from_log(log):
            self._apply(uid, update)
        elif verdict := record.verdict_in_log(log):
            self._job.record(self._verdicts.explained(verdict))
        elif uid not in self._job.notes.copied and log:  # It was killed, and this is all that is left of its output.
            self._append(record.SCREEN_FILES[2], log.encode(errors="replace"))
            if not self._job.run.plans:
                self._append(layout.log_file(1, 0, 1), log.encode(errors="replace"))

    def _apply(self, uid: str, update: record.Update) -> None:
        have, additions = dict(self._job.notes.copied.get(uid, {})), []
        for name, offset, data in update.pieces:
            known = 0 if name == layout.LATEST else have.get(name, 0)
            new, have[name] = data[max(known - offset, 0) :], max(known, offset + len(data))
            if offset > known:
                new = f"\nmuster: {formatting.size(offset - known)} ended with the pod, uncopied\n".encode() + new
            additions.append((name, self._with_explanations(new) if name == layout.EVENTS else new))
        with _no_interruption():
            for name, data in additions:
                if name == layout.LATEST:
                    writer.replace_file(self._job.run.folder, name, data)
                else:
                    self._append(name, data)
            self._job.note(copied=self._job.notes.copied | {uid: have})
            self._job.notes.save(self._job.run.folder)
        self._job.run.refresh()

    def _append(self, name: str, data: bytes) -> None:
        path = Path(self._job.run.folder, name)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)

    def _with_explanations(self, lines: bytes) -> bytes:
        result = []
        for line in lines.splitlines():
            with contextlib.suppress(codec.Malformed):
                if isinstance(entry := codec.decode(line), events.Entry) and isinstance(entry.event, Verdict):
                    line = codec.encode(entry._replace(event=self._verdicts.explained(entry.event)))
            result.append(line + b"\n")
        return b"".join(result)


@contextlib.contextmanager
def _no_interruption() -> Iterator[None]:
    """Hold back Ctrl-C, after which the same bytes would be appended twice."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
