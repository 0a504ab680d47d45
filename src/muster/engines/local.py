"""Starts an agent on this machine. It is forked, which saves starting an interpreter, and its ranks share our stdin."""

import functools
import os
import socket

from muster.agent.keeper import run_keeper
from muster.agent.warm_start import keep_warm
from muster.engines import Client, TransportProcess
from muster.protocol.commands import Assign
from muster.system import processes, procfs
from muster.system.event_loop import Loop


def start(loop: Loop, client: Client, assign: Assign) -> None:
    """Start an agent for this assignment, or give it to one that `--keep-warm` kept."""
    job = assign.assignment.job
    ours, theirs = (end.detach() for end in socket.socketpair())
    errors, their_errors = os.pipe()
    is_warm_here = job.warm and job.program.kind != "executable" and job.container is None
    identity = (
        keep_warm.identity(assign.assignment, assign.terminal)
        if is_warm_here and (job.keep_warm or keep_warm.any_kept())
        else ""
    )
    stays = bool(identity and job.keep_warm)

    def main() -> None:
        os.dup2(their_errors, 2)
        os.close(their_errors)
        if job.container:
            from muster.engines.container_relay import ContainerRelay

            def relay(reading: int, writing: int, keeper: int, scratch: str) -> None:
                ContainerRelay(reading, writing, keeper, scratch).run()

            run_keeper(theirs, theirs, relay)
        elif stays:
            from muster.agent.warm_start.idle_agent import serve_and_stay

            run_keeper(theirs, theirs, functools.partial(serve_and_stay, identity))
        else:
            run_keeper(theirs, theirs)

    kept = keep_warm.hand_job_to_agent(identity, theirs, their_errors) if identity else None
    pid = kept or processes.fork(procfs.KEPT_WARM if stays else "muster-keeper", main, keep=(theirs, their_errors))
    os.close(theirs)
    os.close(their_errors)
    client.set_transport((_KeptWarmTransport if kept or stays else TransportProcess)(loop, pid, errors, client.ended))
    client.connected(ours, ours)


class _KeptWarmTransport(TransportProcess):
    """A keeper that may outlive the job, and need not be our child.

    Its agent reports when the job's processes are gone.
    """

    def _read(self) -> None:
        was_open = self._errors >= 0
        super()._read()
        if self.status is None and keep_warm.KEPT_MARKER in self._text:
            self._text = self._text.replace(keep_warm.KEPT_MARKER, b"")
            self._exited(0)
        elif was_open and self._errors < 0:
            self._await_keeper()

    def _await_keeper(self) -> None:
        """Poll until the keeper has exited. The agent has ended, and the keeper is killing what it left."""
        status = procfs.status(self._pid)
        if self.status is None and status and status.state != "Z":
            self._loop.after(0.01, self._await_keeper)
        elif self.status is None:
            self._exited(0)
