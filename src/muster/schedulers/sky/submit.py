"""`--on sky`: launching the task, following its log, and saying what became of the machines.

The job's coordinator runs on the cluster, as it does under any scheduler. This side decides nothing. It copies the log
and the nodes' verdict into a local run, which outlives the machines.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from muster.coordinator.notify import run_notify_command
from muster.diagnosis.verdict import ended, exit_code, stall_cause, still_running
from muster.display import messages
from muster.display.console import notice, show
from muster.errors import MusterError, UsageError
from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.runs.reader import Run
from muster.runs.relayed import RelayedRun
from muster.schedulers.base import Submission
from muster.schedulers.sky import diagnose
from muster.schedulers.sky.cluster import Cluster, describe
from muster.schedulers.sky.log import JobLog
from muster.schedulers.sky.task import as_yaml, task_config

_NOT_FOR_A_TASK = "ranks python cold max_restarts hang_warn hang_timeout shutdown_timeout host_timeout include exclude"
_STOP_REQUEST = "stop-requested"  # `muster stop` makes this file in the run, and the follower acts on it.
_STOP_POLL_INTERVAL = 0.2


def submit(submission: Submission) -> int:
    """Run the job on SkyPilot's machines, and return the command's exit code."""
    options, flags = submission.options, submission.options.scheduler_flags
    _check(submission)
    config = task_config(submission)
    if options.dry_run:
        show(as_yaml(config))
        return _dry_run(config, submission)

    def launch_and_follow(on_start: Callable[[str], None]) -> int:
        return _Follower(submission, _cluster(flags["cluster"]), config).run(on_start)

    return submission.in_background(launch_and_follow) if options.detach else launch_and_follow(lambda _: None)


def cancel(run: Run) -> None:
    """Ask the process that follows the run to cancel its job. This one may lack SkyPilot, or use another API server."""
    try:
        with open(os.path.join(run.folder, _STOP_REQUEST), "w"):
            pass
    except OSError as error:
        hint = "cancel the job with `sky cancel`"
        raise MusterError(f"cannot write in {run.folder}: {error.strerror}", hint=hint) from None


def _check(submission: Submission) -> None:
    if submission.options.typed.command not in ("run", "exec"):
        hint = "put this command in a task file's `run`"
        raise UsageError("--on sky is for `muster run` and `muster exec`", hint=hint)
    if submission.options.spares or submission.min_hosts < submission.max_hosts:
        raise UsageError("a SkyPilot cluster has a fixed size", hint="leave out --spares, and give --nnodes one number")
    notices = submission.notices
    notices.unused("mount container_runtime", "SkyPilot starts the container; use a task file's file_mounts")
    if submission.task:
        notices.unused(_NOT_FOR_A_TASK, "SkyPilot runs the task; give it to the launcher in the task's `run`")


def _cluster(name: str | None) -> Cluster:
    return Cluster(name or f"muster-{os.urandom(3).hex()}")


def _dry_run(config: dict[str, Any], submission: Submission) -> int:
    """Print SkyPilot's choice of machines and their price, and start none."""
    flags = submission.options.scheduler_flags
    cluster = _cluster(flags["cluster"])
    task = cluster.parse_task(config)
    try:
        cluster.launch(task, idle_minutes=flags["idle_minutes"], down=flags["down"], dry_run=True)
    except Exception as error:
        raise MusterError("SkyPilot would not launch this task", evidence=describe(error)) from None
    notice("a dry run: no machine was started")
    return 0


class _Follower:
    """Launches one task, and follows it to its end."""

    def __init__(self, submission: Submission, cluster: Cluster, config: dict[str, Any]) -> None:
        self._job, self._flags, self._cluster = submission.job, submission.options.scheduler_flags, cluster
        self._task = cluster.parse_task(config)
        self._began = time.monotonic()
        submitted = events.Submitted("sky", cluster.name, self._job.program.target)
        nodes = config.get("num_nodes", 1)
        self._run = RelayedRun(self._job, submitted, [f"node {index}" for index in range(nodes)], notice)
        threading.Thread(target=submission.record, args=([self._run.folder],)).start()
        self._log = JobLog(self._run, nodes, self._on_stall)
        self._job_id: int | None = None

    def run(self, on_start: Callable[[str], None]) -> int:
        """Return the command's exit code."""
        cluster, down = self._cluster, self._flags["down"]
        notice(f"run {self._run.name}: {self._job.program.target} on the SkyPilot cluster {cluster.name}")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._launch()
            on_start(self._run.name)
            status = self._follow()
        except KeyboardInterrupt:
            notice(f"stopped following. The job was NOT cancelled: `sky logs {cluster.name}` follows it again")
            notice(cluster.describe_machines(end_with_job=down))
            return 130
        except Exception as error:
            outcome = diagnose.sdk_failure(describe(error), has_started=bool(self._job_id))
            # A job that Muster has only lost sight of may be healthy. The cluster terminates itself after that job.
            return self._finish(ended(self._run.name, outcome, 1, self._seconds), has_ended=not self._job_id)
        verdict = diagnose.conclude(self._run.name, self._seconds, status, self._log.verdicts, self._log.last_lines)
        return self._finish(verdict, has_ended=True)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _launch(self) -> None:
        flags = self._flags
        self._job_id = self._cluster.launch(self._task, idle_minutes=flags["idle_minutes"], down=flags["down"])
        if self._job_id:
            threading.Thread(target=self._cancel_on_request, args=(self._job_id,), daemon=True).start()

    def _cancel_on_request(self, job_id: int) -> None:
        while True:
            try:
                os.remove(os.path.join(self._run.folder, _STOP_REQUEST))
            except OSError:
                time.sleep(_STOP_POLL_INTERVAL)
                continue
            try:
                self._cluster.cancel(job_id)
            except Exception as error:
                notice(f"SkyPilot would not cancel the job: {describe(error)}")

    def _follow(self) -> str:
        while (status := self._cluster.tail_log(self._job_id, self._log)) is None:
            self._log.rewind()
        self._log.write("\n")
        return status

    def _finish(self, verdict: Verdict, *, has_ended: bool) -> int:
        down = self._flags["down"]
        if down and has_ended:
            self._cluster.tear_down()
        machines = self._cluster.describe_machines(end_with_job=down and not has_ended)
        self._run.record(events.Notice(machines))
        self._run.finish(verdict)
        print(messages.verdict(verdict), file=sys.stderr)
        notice(machines)
        self._notify(verdict)
        return exit_code(verdict)

    def _on_stall(self, stall: events.Stalled) -> None:
        self._notify(still_running(self._run.name, 1, self._seconds, stall=stall_cause(stall)))

    def _notify(self, verdict: Verdict) -> None:
        if self._job.notify and (failure := run_notify_command(self._job.notify, verdict)):
            notice(failure)
