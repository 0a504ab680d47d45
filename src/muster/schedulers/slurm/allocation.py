"""What the coordinator does inside a Slurm job: ask for a checkpoint before the time limit, and learn why it ended."""

import contextlib
import os
from collections.abc import Callable

from muster import formatting
from muster.coordinator.scheduler_hooks import Reopened, SchedulerHooks
from muster.diagnosis.verdict import revised
from muster.engines import Engine, spawn_transport
from muster.job.plan import Plan
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.runs import layout
from muster.runs.reader import read_submitted
from muster.schedulers.slurm import client, diagnose, lost_nodes, parse, pyxis, requeue, sibling_tasks
from muster.schedulers.slurm.parse import Record
from muster.schedulers.slurm.requeue import SlurmJob
from muster.schedulers.slurm.srun import Srun
from muster.schedulers.slurm.watcher import JobWatcher
from muster.system.event_loop import Loop


class SlurmHooks(SchedulerHooks):
    """The coordinator's hooks inside a Slurm job."""

    signals_every_process = True  # Slurm does so on a requeue, and under `srun --kill-on-bad-exit`.

    def __init__(
        self,
        job: SlurmJob,
        *,
        uses_srun: bool = False,
        uses_pyxis: bool = False,
        has_whole_job: bool = False,  # Neither srun nor another of Muster's commands started this command.
        siblings_key: str | None = None,
    ) -> None:
        self._job, self._siblings_key = job, siblings_key
        self._uses_srun, self._uses_pyxis, self._has_whole_job = uses_srun, uses_pyxis, has_whole_job
        self._notices: list[str] = []
        self._announce: Callable[[events.Event], object] = lambda _: None
        self._is_recorded = False  # The run says which Slurm job holds it.
        self._srun: Srun | None = None
        self._batch_host_watch: lost_nodes.BatchHostWatch | None = None
        self._screen = os.getpid()
        self._watcher: JobWatcher | None = None  # Only the leader has one.
        self._max_restarts = self._earlier_attempts = 0
        self._calls_should_stop = False

    def prepare(self, plan: Plan) -> Reopened | None:
        if self._siblings_key:
            sibling_tasks.act_for_all_tasks(self._siblings_key)
        if self._uses_pyxis and plan.job.container:
            self._notices += pyxis.check(plan.job)
        if self._has_whole_job:
            self._notices += _idle_nodes(plan, self._job)
        if self._job.run:  # sbatch may have given up before it learnt the job's id.
            self._is_recorded = bool(read_submitted(os.path.join(layout.runs_folder(), self._job.run)))
        reopened = requeue.reopen_run(plan, self._job)
        self._max_restarts = reopened.restarts_left if reopened else plan.job.max_restarts
        self._earlier_attempts = reopened.history.attempts if reopened else 0
        return reopened

    def host_name(self) -> str:
        return os.environ.get("SLURMD_NODENAME") or super().host_name()

    def submission(self, plan: Plan) -> events.Submitted | None:
        return None if self._is_recorded else events.Submitted("slurm", self._job.id, plan.job.program.target)

    def on_run_opened(self, folder: str) -> None:
        if self._job.max_requeues and (self._max_restarts or self._job.may_start_over):
            lost_nodes.exit_when_claimed(folder, self._job.requeues, self._screen)

    def engine(self, loop: Loop, plan: Plan) -> Engine | None:
        if self._uses_srun:
            self._srun = Srun(loop, plan, self._job, lambda event: self._announce(event), uses_pyxis=self._uses_pyxis)
        return self._srun

    def lead(self, loop: Loop, plan: Plan, announce: Callable[[events.Event], object]) -> None:
        self._announce = announce
        self._watcher = JobWatcher(loop, self._job, announce, lambda record: self._on_batch_job(loop, plan, record))
        for text in self._notices:
            announce(events.Notice(text))

    def _on_batch_job(self, loop: Loop, plan: Plan, record: Record) -> None:
        job, (fewest, _) = self._job, plan.host_range
        if self._watcher and self._has_whole_job and not self._srun:
            self._watcher.relay_sigterm()
        elif self._srun and fewest < len(plan.hosts):
            nodes, may_requeue = parse.expand(record.nodes), record.may_requeue and job.requeues < job.max_requeues
            self._batch_host_watch = lost_nodes.BatchHostWatch(
                loop, job.id, job.name, nodes, plan.job.host_timeout, requeue=may_requeue
            )

    def on_heartbeat(self, heartbeat: events.Heartbeat) -> None:
        """Allow requeueing once the script is seen to call `should_stop()`. Slurm refuses that while it ends a job."""
        job = self._job
        if self._calls_should_stop or not any(rank.listens for rank in heartbeat.ranks):
            return
        self._calls_should_stop = True
        if self._watcher and job.submitted and job.requeues < job.max_requeues:
            argv = client.permit_requeue_command(job.name)
            _, reading, writing = spawn_transport(self._watcher.loop, argv, client.environment(), lambda: None)
            os.close(reading)
            os.close(writing)

    def conclude(self, verdict: Verdict) -> Verdict:
        job, watcher, cause = self._job, self._watcher, verdict.cause
        if self._batch_host_watch:
            self._batch_host_watch.end()
        if not watcher or not cause or cause.kind not in (*diagnose.SYMPTOMS, "hardware"):
            return verdict
        record = None
        with contextlib.suppress(client.Unanswered):
            record = client.show_job(job.id, job.array_task)
        messages = [step.stderr for step in self._srun.steps] if self._srun else []
        messages.append(watcher.log_since_start(record) if record else "")
        ending = diagnose.ending(job.id, record, "\n".join(messages), job.requeues)
        if not ending and watcher.near_limit and cause.kind == "preempted":
            ending = diagnose.time_limit(job.id, watcher.near_limit, ahead=True)
        if ending and cause.kind != "hardware":
            verdict = revised(verdict, diagnose.combined(cause, verdict.exit_code, ending))
        used = sum(each.attempt > self._earlier_attempts for each in verdict.earlier)
        known = watcher.first_record
        if not record and cause.kind == "host-lost" and known and known.is_batch and known.may_requeue:
            # It may be this node that is cut off. Slurm then requeues the job, and readers of the run must ask it.
            return verdict._replace(requeued=True, no_retry=None) if self._max_restarts > used else verdict
        if not (record and record.is_batch):
            return verdict
        return requeue.requeue_if_right(verdict, job, record, self._max_restarts, self._max_restarts - used)


def _idle_nodes(plan: Plan, job: SlurmJob) -> list[str]:
    """Return a warning if the plan leaves out some of the job's nodes. A command or a rendezvous may yet use them."""
    nodes, used = len(parse.expand(os.environ.get("SLURM_JOB_NODELIST", ""))), len(plan.hosts)
    if used >= nodes or plan.rendezvous or plan.job.supervision.defers_to_launches:
        return []
    return [f"warning: Slurm job {job.id} has {formatting.count(nodes, 'node')}, and this command uses only {used}"]
