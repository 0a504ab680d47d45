"""Going on as the same run after the loss of any node, the batch host included.

Slurm requeues the job, and a new coordinator reopens the run. A node that was only cut off may still be running ranks:

- An agent ends its ranks once its coordinator has been silent for --host-timeout.
- A coordinator exits once the run shows that a later one has claimed it, which takes only the shared disk.

The new coordinator waits for both before it starts any rank.
"""

import _thread
import contextlib
import os
import signal
import time

from muster import formatting
from muster.display.console import notice
from muster.engines import spawn_transport
from muster.job.model import Job
from muster.runs import layout, writer
from muster.runs.reader import Run
from muster.schedulers.slurm import client
from muster.system import processes
from muster.system.event_loop import Loop

_CLAIM_INTERVAL = 2.0
_WATCHERS = 2
# It acts once Slurm has taken the batch host out of the job. The end of stdin alone may mean that the host is lost.
_WATCH_BATCH_HOST = """
host=$1 job=$2 interval=$3; shift 3
trap '' HUP INT USR1 USR2 PIPE
{
  trap 'kill $!; exit' TERM
  while sleep "$interval" & wait $!; do
    nodes=$(squeue -h -t running -j "$job" -o %N) && nodes=$(scontrol show hostnames "$nodes") && [ -n "$nodes" ] &&
      ! echo "$nodes" | grep -qxF "$host" && "$@" "$job"
  done
} >/dev/null 2>&1 &
read -r _ && kill $!
wait
"""


def claim_run(run: Run, job: Job, requeues: int) -> None:
    """Take the run from any earlier coordinator, and wait until the ranks on a node that was cut off have ended."""
    if not run.opened:
        return
    writer.replace_file(run.folder, layout.CLAIM, str(requeues).encode())
    wait = _CLAIM_INTERVAL + job.host_timeout + job.grace(failed=True) + processes.KILL_WAIT
    if run.recorded:  # That coordinator has ended, and has seen the end of every rank that it could reach.
        has_lost_a_node = run.recorded.cause is not None and run.recorded.cause.kind == "host-lost"
        wait = min(wait, run.last + wait - time.time()) if has_lost_a_node else 0
    if wait > 0:
        notice(f"waiting {formatting.duration(wait)}, by when a node that was cut off will have ended its ranks")
        time.sleep(wait)
        run.refresh()


def exit_when_claimed(folder: str, requeues: int, screen: int) -> None:
    """Kill this coordinator and its screen if a later one claims the run. Agents then end their ranks.

    Neither may write a verdict, or act on a job that is no longer theirs. A thread looks, because the disk may stall.
    """

    def watch() -> None:
        while True:
            time.sleep(_CLAIM_INTERVAL)
            with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, layout.CLAIM)) as claim:
                if int(claim.read()) > requeues:
                    processes.send([screen] if os.getppid() == screen else [], signal.SIGKILL)
                    os.kill(os.getpid(), signal.SIGKILL)

    _thread.start_new_thread(watch, ())


class BatchHostWatch:
    """Has other nodes requeue the job, or cancel it if that is not allowed, when the batch host is lost.

    A job that can do without a node has sbatch's --no-kill. Slurm then keeps it running even without its batch script.
    """

    def __init__(self, loop: Loop, job_id: str, name: str, nodes: list[str], interval: float, *, requeue: bool) -> None:
        here = os.environ.get("SLURMD_NODENAME", "")
        options = ["--quiet", "--gres=none", "--chdir=/", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        argv, env = client.step_command(job_id, [node for node in nodes if node != here][-_WATCHERS:], options)
        action = ["scontrol", "requeue"] if requeue else ["scancel"]
        argv += ["sh", "-c", _WATCH_BATCH_HOST, "sh", here, name, str(interval), *action]
        _, self._reading, self._writing = spawn_transport(loop, argv, env, lambda: None)

    def end(self) -> None:
        """End the watch, because the job has its verdict."""
        with contextlib.suppress(OSError):
            os.write(self._writing, b"\n")
