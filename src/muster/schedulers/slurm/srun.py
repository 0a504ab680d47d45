"""The engine that starts an agent on each node of an allocation, through srun."""

import contextlib
import os

from muster.engines import Client, TransportProcess, spawn_transport
from muster.engines.bootstrap import SHELL_SCRIPT, Bootstrap
from muster.job.model import Job
from muster.job.plan import Host
from muster.schedulers.slurm import client as slurm
from muster.schedulers.slurm.requeue import SlurmJob
from muster.system.event_loop import Loop


class Srun:
    """Starts one step for each node. A single step would copy its stdin to every task, and mix their output."""

    waiting_for = "srun has not started its step there"

    def __init__(self, loop: Loop, job: Job, slurm_job: SlurmJob) -> None:
        self.steps: list[TransportProcess] = []
        self._loop, self._job, self._id = loop, job, slurm_job.id
        self._gpus: dict[str, int] = {}
        # A step would inherit the job's --gpus, which counts all nodes and is refused, or one task's --gpus-per-task.
        self._gpu_option = "--gres=gpu:" if "SLURM_GPUS_PER_TASK" in os.environ else "--gpus="
        if os.environ.keys() & {"SLURM_GPUS", "SLURM_GPUS_PER_TASK"}:
            with contextlib.suppress(slurm.Unanswered):
                record = slurm.show_job(self._id, slurm_job.array_task)
                self._gpus = record.gpus if record else {}

    def start(self, host: Host, client: Client) -> None:
        """Start a step on the node, and turn its shell into an agent."""
        options = ["--whole", "--unbuffered", "--quiet", "--chdir=/"]
        if gpus := self._gpus.get(host.name):
            options.append(f"{self._gpu_option}{gpus}")
        argv, env = slurm.step_command(self._id, host.name, options)
        step, reading, writing = spawn_transport(self._loop, [*argv, "sh", "-c", SHELL_SCRIPT], env, client.ended)
        self.steps.append(step)
        client.set_transport(step)
        Bootstrap.of_shell(self._loop, reading, writing, self._job, host, client.connected)

    def cancel(self) -> None:
        """Do nothing, because every step was started at once and none is waiting for its turn."""
