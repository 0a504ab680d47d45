"""The agent's side of `rank/hook/debugger.py`: it knows which ranks are paused, and carries their prompts."""

import contextlib
import signal
import socket
from typing import Any

from muster.agent.connection import PacketReader, Uplink
from muster.protocol.debugger import DebuggerInput, DebuggerOutput, Paused, Resumed
from muster.rank import ipc
from muster.system import processes, procfs
from muster.system.event_loop import Loop

_HANDOVER_WAIT = 0.5  # seconds in which a process that is being stepped through keeps its rank's prompt


class _Pause:
    """One process at a debugger's prompt."""

    def __init__(self, connection: socket.socket, pid: int, event: Paused) -> None:
        self.connection, self.pid, self.event = connection, pid, event

    def send(self, value: object) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(ipc.pack(value), socket.MSG_DONTWAIT)


class Breakpoints:
    """The pauses of one attempt's ranks on this host.

    With `shares_stdin`, the ranks can read the stdin of the command that the user typed, and pdb is left to use it.
    Several processes of a rank may pause at once, as its DataLoader workers do. They get the prompt in turn.
    """

    def __init__(self, loop: Loop, uplink: Uplink, *, shares_stdin: bool) -> None:
        self._loop, self._uplink, self._shares_stdin = loop, uplink, shares_stdin
        self._pauses: dict[_Pause, PacketReader] = {}
        self._prompting: dict[int, _Pause] = {}  # by rank
        self._last_pids: dict[int, int] = {}  # by rank, the process that had the prompt last

    def add(self, rank: int, connection: socket.socket, pid: int, report: tuple[Any, ...]) -> None:
        """Take over the connection of a process that has just paused."""
        where, is_plain_pdb, has_stdin = report
        is_served = is_plain_pdb and not (has_stdin and self._shares_stdin)
        pause = _Pause(connection, pid, Paused(rank, self._uplink.secrets.hide(where), is_served))
        self._pauses[pause] = PacketReader(self._loop, connection, lambda packet: self._on_packet(pause, packet))
        if not is_served:
            self._uplink.send(pause.event)
            pause.send(False)
        elif self._last_pids.get(rank) == pid or not any(each is not pause for each in self._served(rank)):
            self._give_prompt(pause)

    def send(self, command: DebuggerInput) -> None:
        """Pass a line, or a request to show the prompt again, to the process that has the rank's prompt."""
        if (pause := self._prompting.get(command.rank)) and command.kind != "detach":
            pause.send((command.kind, command.text))

    def end_on(self, number: int) -> None:
        """End the paused processes now that this signal stops the job, since they can neither save nor exit."""
        for pause in self._pauses:
            is_ctrl_c_at_the_prompt = number == signal.SIGINT and not pause.event.is_served
            if ipc.is_live_descendant(pause.pid) and not is_ctrl_c_at_the_prompt:
                processes.send([pause.pid], signal.SIGKILL if procfs.catches(pause.pid, number) else number)

    def close(self) -> None:
        """Close every connection."""
        while self._pauses:
            self._pauses.popitem()[1].close()

    def _served(self, rank: int) -> list[_Pause]:
        return [pause for pause in self._pauses if pause.event.rank == rank and pause.event.is_served]

    def _give_prompt(self, pause: _Pause) -> None:
        rank = pause.event.rank
        if rank not in self._prompting:
            self._prompting[rank], self._last_pids[rank] = pause, pause.pid
            self._uplink.send(pause.event)
            pause.send(True)

    def _hand_over(self, rank: int) -> None:
        if waiting := self._served(rank):
            self._give_prompt(waiting[0])

    def _on_packet(self, pause: _Pause, packet: Any) -> None:
        rank = pause.event.rank
        if packet is not None:
            kind, text = packet
            self._uplink.send(DebuggerOutput(rank, kind, self._uplink.secrets.hide(text)))
            return
        del self._pauses[pause]
        if self._prompting.get(rank) is pause:
            del self._prompting[rank]
            self._loop.after(_HANDOVER_WAIT, lambda: self._hand_over(rank))
        if all(each.event.rank != rank for each in self._pauses):
            self._uplink.send(Resumed(rank))
