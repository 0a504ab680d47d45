"""Stands in for the agent on a host whose job runs in a container.

It starts the real agent inside, and relays messages.

The container's first process is a keeper whose stream is the runtime's stdin. However this process or the runtime's
client ends, the agent sees its stream close, ends its ranks and exits, and the container ends with it.
"""

import os
import signal
import sys
from collections.abc import Iterator

from muster import formatting
from muster.agent import preflight
from muster.agent.function import CallReceiver
from muster.engines import TransportProcess, bootstrap, spawn_transport, wait_notices
from muster.engines.container import HardwareError, Runtime
from muster.errors import MusterError
from muster.job.model import FAILURE_GRACE
from muster.job.plan import Assignment
from muster.protocol import codec, commands, events
from muster.protocol.channel import Channel
from muster.sync.receiver import SyncReceiver
from muster.system import processes
from muster.system.event_loop import Loop


class ContainerRelay:
    """Relays between the coordinator (`_outside`) and the agent in the container (`_inside`)."""

    def __init__(self, reading: int, writing: int, keeper: int, scratch: str) -> None:
        self._loop = loop = Loop()
        self._outside = Channel(loop, reading, writing, self._on_command, self._on_coordinator_gone)
        self._inside: Channel | None = None
        self._receiver: CallReceiver | SyncReceiver | None = None
        self._call: CallReceiver | None = None
        self._runtime: Runtime | None = None
        self._transport: TransportProcess | None = None
        self._may_be_saving = False
        self._save_grace = 0.0
        if reading != writing:
            self._outside.keep_alive()

    def run(self) -> None:
        """Serve until the coordinator or the container has gone, and then make sure that the container is removed."""
        self._loop.on_signals([signal.SIGCHLD, *processes.signals_to_handle(processes.STOP_SIGNALS)], self._on_signal)
        self._loop.run()
        if self._runtime and self._transport and self._transport.status != 0:
            self._transport.kill()
            self._runtime.remove()

    def _on_command(self, command: codec.Message) -> None:
        match command:
            case commands.Assign(assignment) if self._runtime and self._inside:  # The next stage of a task.
                self._inside.send(command._replace(assignment=self._runtime.assignment_inside(assignment)))
            case commands.Assign(assignment):
                if not assignment.host.local:
                    self._outside.expect_keepalives(assignment.job.host_timeout)
                if assignment.job.program.kind == "function":
                    self._receiver = self._call = CallReceiver(lambda: self._receive_files(command))
                else:
                    self._receive_files(command)
            case commands.FileChunk(data) if self._receiver:
                self._receiver.add_chunk(data)
            case _ if self._inside:
                if isinstance(command, commands.StopAtCall | commands.Start):
                    self._may_be_saving = isinstance(command, commands.StopAtCall)
                self._inside.send(command)
            case commands.Stop():
                self._outside.send(events.Cleared())

    def _receive_files(self, assign: commands.Assign) -> None:
        """Receive the shipped files on the host, and then start the container with them mounted."""
        assignment, job = assign.assignment, assign.assignment.job
        self._save_grace = job.save_grace

        def on_received(folder: str) -> None:
            try:
                self._start_container(assign, assignment.in_folder(folder))
            except MusterError as error:
                self._refuse(error)
            except HardwareError as error:
                self._outside.send(error.report)

        self._receiver = SyncReceiver(assignment, self._outside.send, on_received, self._refuse)

    def _start_container(self, assign: commands.Assign, assignment: Assignment) -> None:
        self._runtime = runtime = Runtime(
            assignment, dict(os.environ), lambda text: self._outside.send(events.Notice(text))
        )

        def on_ready(reading: int, writing: int) -> None:
            self._inside = Channel(self._loop, reading, writing, self._outside.send, lambda: None)
            self._inside.keep_alive()
            self._inside.send(assign._replace(assignment=runtime.assignment_inside(assignment)))
            if self._call:
                _send_all(self._inside, self._call.chunks())

        argv = runtime.command(["-I", "-S", "-c", bootstrap.code(relay=False)])
        self._transport, reading, writing = spawn_transport(self._loop, argv, runtime.env, self._on_transport_exit)
        bootstrap.Bootstrap(self._loop, reading, writing, on_ready)
        transport = self._transport

        def remind(waited: str) -> bool:
            if self._inside or transport.status is not None:
                return False
            # With several hosts, the screen puts the host's name in front, and shows equal notices only once.
            where = "" if assignment.sets_up_network else f" on {os.uname().nodename}"
            self._outside.send(events.Notice(f"still waiting{where}, after {waited}, for {runtime.awaited}"))
            return True

        wait_notices.remind(self._loop, remind)

    def _refuse(self, error: MusterError) -> None:
        self._outside.send(preflight.refusal(error))

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._loop.reap()
        else:
            self._outside.send(events.Interrupted(number))

    def _on_transport_exit(self) -> None:
        assert self._transport and self._runtime
        if self._outside.closed:
            self._loop.stop()
        elif self._inside is None:
            self._refuse(self._runtime.explain(self._transport.stderr))
        else:
            ending = formatting.ending(self._transport.status or 0)
            print(f"its container ended: {self._runtime.name} {ending}", file=sys.stderr, flush=True)
            self._loop.after(0.05, self._loop.stop)  # The agent's last messages are still to be relayed.

    def _on_coordinator_gone(self) -> None:
        if self._inside and self._transport and self._transport.status is None:
            self._inside.close()
            # A host that was only cut off must not write a checkpoint while the job restarts without it.
            for_saving = self._save_grace if self._may_be_saving and not self._outside.fell_silent else 0
            self._loop.after(for_saving + FAILURE_GRACE + processes.KILL_WAIT, self._loop.stop)
        else:
            self._loop.stop()


def _send_all(channel: Channel, chunks: Iterator[commands.FileChunk]) -> None:
    """Send the chunks as fast as the channel takes them."""
    chunk = next(chunks, None)
    if chunk is not None:
        channel.send(chunk)
        channel.when_drained(lambda: _send_all(channel, chunks))
