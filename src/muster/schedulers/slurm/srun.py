"""The engine that starts an agent on each node of an allocation, through srun."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence

from muster import formatting
from muster.engines import Client, Transport, spawn_transport
from muster.engines.bootstrap import SHELL_SCRIPT, Bootstrap
from muster.job.plan import Host, Plan
from muster.protocol import events
from muster.schedulers.slurm import client as slurm
from muster.schedulers.slurm import parse, pyxis
from muster.schedulers.slurm.parse import Record
from muster.schedulers.slurm.requeue import SlurmJob
from muster.schedulers.slurm.shared_step import SharedStep
from muster.system.event_loop import Loop

# The agent shares out the node's CPUs. Without --cpu-bind=none, a --hint or a site's default binds it to one thread.
_WHOLE_NODE = ("--whole", "--cpu-bind=none", "--quiet", "--chdir=/")
# Neither a node's failure nor one agent's exit may end the agents on the other nodes.
_INDEPENDENT_TASKS = ("--no-kill", "--kill-on-bad-exit=0", "--wait=0")


class Srun:
    """Starts one step for all nodes. If that fails, it starts a step for each, whose streams are srun's own."""

    def __init__(
        self, loop: Loop, plan: Plan, job: SlurmJob, announce: Callable[[events.Event], object], *, uses_pyxis: bool
    ) -> None:
        self.steps: list[Transport] = []
        self._loop, self._job, self._id, self._announce = loop, plan.job, job.id, announce
        self._uses_pyxis = uses_pyxis
        self._hosts: dict[str, tuple[Host, Client]] = {}
        self._nodes = set(parse.expand(os.environ.get("SLURM_JOB_NODELIST", "")))
        self._count = len(plan.hosts)
        self._shared: SharedStep | None = None
        self._record: Record | None = None
        with contextlib.suppress(slurm.Unanswered):
            self._record = slurm.show_job(job.id, job.array_task)

    @property
    def waiting_for(self) -> str:
        awaited = self._shared.awaited if self._shared else []
        where = f"on {formatting.listing(awaited)}" if 0 < len(awaited) < len(self._hosts) else "there"
        return f"srun has not started {'the image' if self._uses_pyxis else 'its step'} {where}"

    def start(self, host: Host, client: Client) -> None:
        """Add the node to the step, and start the step with the last of the plan's nodes."""
        name = host.name.rpartition("@")[2]  # A hostfile may give a user and a domain.
        self._hosts[name if name in self._nodes else name.partition(".")[0]] = host, client
        self._count -= 1
        if self._count:
            return
        nodes = list(self._hosts)
        if self._record and len({self._record.gpus.get(node) for node in nodes}) > 1:
            self._loop.after(0, lambda: self._start_a_step_each("the nodes have different numbers of GPUs"))
            return
        argv, env = self._command(nodes, _INDEPENDENT_TASKS)
        pythons = [self._job.program.python, sys.executable]
        if not self._uses_pyxis:  # The ranks' Python may be in an image, or too old.
            pythons.reverse()
        self._shared = SharedStep(self._loop, argv, env, nodes, pythons, self._on_task, self._on_failure)
        self.steps.append(self._shared.srun)

    def cancel(self) -> None:
        """End the step if it is still starting."""
        if self._shared:
            self._shared.cancel()

    def _command(self, nodes: Sequence[str], options: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        argv, env = slurm.step_command(self._id, nodes, [*_WHOLE_NODE, *_gpu_options(self._record, nodes), *options])
        if self._uses_pyxis:
            argv, env = argv + pyxis.options(self._job, env), pyxis.environment(self._job, env)
        return argv, env

    def _on_task(self, node: str, stream: int, errors: int) -> None:
        assert self._shared
        host, client = self._hosts[node]
        client.set_transport(self._shared.transport(node, errors, client.ended))
        self._bootstrap(stream, os.dup(stream), host, client)

    def _on_failure(self) -> None:
        """Give each node a step of its own. That passes a firewall, and tells a dead node from the healthy ones."""
        assert self._shared
        if self._uses_pyxis and (error := pyxis.explain(self._job, self._shared.srun.stderr)):
            self._announce(error)
            return
        said = formatting.printable(self._shared.why_it_failed)
        self._start_a_step_each(f"one step for all did not start: {formatting.shorten(said, 300)}")

    def _start_a_step_each(self, why: str) -> None:
        if len(self._hosts) > 1:
            self._announce(events.Notice(f"each node gets its own step, which a Slingshot fabric cannot join: {why}"))
        for node, (host, client) in self._hosts.items():
            argv, env = self._command([node], ["--unbuffered"])
            step, reading, writing = spawn_transport(self._loop, [*argv, "sh", "-c", SHELL_SCRIPT], env, client.ended)
            self.steps.append(step)
            client.set_transport(step)
            self._bootstrap(reading, writing, host, client)

    def _bootstrap(self, reading: int, writing: int, host: Host, client: Client) -> None:
        Bootstrap.of_shell(self._loop, reading, writing, self._job, host, client.connected, in_image=self._uses_pyxis)


def _gpu_options(record: Record | None, nodes: Sequence[str]) -> list[str]:
    """Return the options that give a step all of the job's GPUs on these nodes, which have the same number.

    A step that names none inherits the job's request, which may be for one task, or for more nodes than the step has.
    """
    count = record.gpus.get(nodes[0], 0) if record else 0
    if not record or count in (0, record.asked_gpus_per_node):
        return []  # An inherited request keeps the job's other generic resources too, such as network cards.
    # Slurm 22.05 refuses a --gres that any of the job's nodes falls short of, even one outside the step.
    return [f"--gpus={count}" if len(nodes) == 1 and count > min(record.gpus.values()) else f"--gres=gpu:{count}"]
