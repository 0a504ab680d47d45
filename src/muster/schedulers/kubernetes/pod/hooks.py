"""The job as the `muster` command in a pod sees it: its rendezvous, and whether it goes on after a pod is lost."""

import json
import os

from muster import formatting
from muster.coordinator.scheduler_hooks import Reopened, SchedulerHooks
from muster.coordinator.state.restarts import RunHistory
from muster.job.plan import Master, Plan, Rendezvous
from muster.protocol import codec
from muster.protocol.verdict import Verdict
from muster.schedulers.base import Allocation, Detection
from muster.schedulers.kubernetes.pod import settings
from muster.schedulers.kubernetes.pod.meeting import Meeting
from muster.schedulers.kubernetes.pod.settings import Settings

_RENDEZVOUS_TIMEOUT = 120.0  # The pods have met a moment before.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/accel", "/dev/dri")


def allocation(detection: Detection) -> Allocation:
    """Return the allocation that the supervisor's meeting has arranged."""
    job, index = Settings.of_this_pod(), settings.own_index()
    with open(settings.MEETING_RESULT) as file:
        meeting: Meeting = codec.build(Meeting, json.load(file))
    if job.gpus and not any(map(os.path.exists, _GPU_DEVICES)):
        gpus = formatting.count(job.gpus, "GPU")
        detection.notices.say(f"warning: {job.pod_name(index)} was given {gpus} and sees none; check runtimeClassName")
    ranks = None if detection.options.ranks else job.gpus or None
    alone = Allocation("kubernetes", f"the Job {job.job}", ranks_per_host=ranks, hooks=PodHooks(job, meeting.history))
    if job.pods == 1:
        return alone
    rendezvous = Rendezvous(
        job.pods, job.pods, job.meeting_port + 1, index, _RENDEZVOUS_TIMEOUT, gathers_output=True, is_restarted=True
    )
    # The TCPStore takes a free port, where the ranks of an old attempt do not find it.
    return alone._replace(master=Master(meeting.first_address, 0, job.job), rendezvous=rendezvous)


class PodHooks(SchedulerHooks):
    """Implements the coordinator's hooks in a pod."""

    def __init__(self, job: Settings, history: RunHistory) -> None:
        self._job, self._history = job, history

    def prepare(self, plan: Plan) -> Reopened:
        return Reopened(self._job.run, self._history, max(self._job.max_restarts - self._history.attempts, 0))

    def conclude(self, verdict: Verdict) -> Verdict:
        """Let the job go on if another pod can cure its failure. Each pod comes to the same answer by itself."""
        cause, restarts = verdict.cause, self._job.max_restarts
        if not (cause and restarts and cause.kind in ("host-lost", "preempted", "hardware")):
            return verdict
        if verdict.attempts > restarts:
            return verdict._replace(no_retry="no restart was left")
        return verdict._replace(requeued=True, no_retry=None)
