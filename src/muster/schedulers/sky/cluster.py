"""The calls that Muster makes to SkyPilot's SDK."""

import contextlib
import io
import sys
import time
from typing import Any

from muster import formatting
from muster.display.console import notice
from muster.errors import UsageError

# With --down, the cluster terminates itself after this many idle minutes, in case this process is not there to do it.
_DOWN_AFTER_MINUTES = 10


class Cluster:
    """One SkyPilot cluster, which need not exist yet."""

    def __init__(self, name: str) -> None:
        try:
            import sky
        except ImportError:
            raise UsageError("--on sky needs SkyPilot", hint=formatting.install("sky")) from None
        self.name = name
        self._sky = sky

    def parse_task(self, config: dict[str, Any]) -> Any:
        """Return SkyPilot's object for the task."""
        try:
            return self._sky.Task.from_yaml_config(dict(config))
        except Exception as error:
            raise UsageError("SkyPilot does not accept the task", evidence=describe(error)) from None

    def launch(self, task: Any, *, idle_minutes: int | None, down: bool, dry_run: bool = False) -> int | None:
        """Start the machines if need be, submit the task to them, and return SkyPilot's job id."""
        if down:
            idle_minutes = max(idle_minutes or _DOWN_AFTER_MINUTES, 1)
        with contextlib.redirect_stdout(sys.stderr):
            request = self._sky.launch(
                task, cluster_name=self.name, idle_minutes_to_autostop=idle_minutes, down=down, dryrun=dry_run
            )
            job_id: int | None = self._sky.stream_and_get(request, output_stream=sys.stderr)[0]
        return job_id

    def tail_log(self, job_id: int | None, log: io.TextIOBase) -> str | None:
        """Write the job's log, from its start. Return the job's final status, or None if the stream ended first."""
        self._sky.tail_logs(self.name, job_id, follow=True, output_stream=log)
        status = self._sky.get(self._sky.job_status(self.name, [job_id]))[job_id]
        if status is None:
            return "unknown"
        if status.is_terminal():
            return str(status.value)
        time.sleep(2)
        return None

    def cancel(self, job_id: int) -> None:
        """Cancel the job, and leave the machines as they are."""
        self._sky.get(self._sky.cancel(self.name, job_ids=[job_id]))

    def tear_down(self) -> None:
        """Terminate the machines. A failure is only reported, since `describe_machines` tells what is left."""
        try:
            if self._sky.get(self._sky.status([self.name])):
                notice(f"ending the cluster {self.name}")
                self._sky.get(self._sky.down(self.name))
        except (Exception, KeyboardInterrupt) as error:
            notice(f"the cluster could not be ended: {describe(error)}")

    def describe_machines(self, *, end_with_job: bool) -> str:
        """Say whether machines are still running, going by SkyPilot's answer and not by what Muster asked for."""
        how = f"`sky down {self.name}` ends them"
        try:
            found = self._sky.get(self._sky.status([self.name]))
        except (Exception, KeyboardInterrupt):
            return f"the machines of {self.name} MAY STILL BE RUNNING: SkyPilot did not answer. {how}"
        if not found:
            return f"no machine is running: SkyPilot has no cluster {self.name}"
        state, idle_minutes = found[0]["status"].value, found[0]["autostop"]
        if state == "STOPPED":
            return f"the machines of {self.name} are stopped, and their disks are still billed. {how}"
        if idle_minutes is not None and idle_minutes >= 0:
            until = f" until {formatting.count(idle_minutes, 'idle minute')} have passed"
        else:
            until = " until the job has ended" if end_with_job else ""
        return f"the machines of {self.name} {'ARE' if state == 'UP' else 'MAY BE'} STILL RUNNING{until}. {how}"


def describe(error: BaseException) -> str:
    """Return the message of one of the SDK's exceptions, fit to be printed."""
    return formatting.printable(formatting.shorten(str(error).strip() or type(error).__name__, 2000))
