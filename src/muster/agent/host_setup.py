"""Set a job up on this host: enter its folder, and find its interpreter, GPUs and environment variables."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from muster.agent.gpus import Hardware
from muster.agent.output.log_files import LogFolders
from muster.errors import MusterError, UsageError
from muster.job import devices, environment
from muster.job.model import Program
from muster.job.plan import Placement
from muster.job.ranks import host_environment, output_route
from muster.protocol.commands import Assign, Terminal
from muster.protocol.hardware import HealthReport
from muster.system import network, open_files, processes
from muster.system.event_loop import Loop

if TYPE_CHECKING:
    from muster.agent.health.monitor import HealthMonitor
    from muster.takeover.runner import CommandRunner

RANK_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "rank")
_FUNCTION_SCRIPT = os.path.join(RANK_FOLDER, "function", "script", "run_function.py")


class HostSetup:
    """An assignment, as set up on this host. Creating one raises `MusterError` if the job cannot start here.

    `on_step` is called before each step that a stalled disk or GPU driver could block for ever.
    """

    def __init__(
        self,
        assign: Assign,
        scratch: str,
        snapshots_key: int,
        notify: Callable[[str], None],
        on_step: Callable[[str], object],
    ) -> None:
        open_files.raise_limit()  # each rank needs several file descriptors
        self.assignment = assignment = assign.assignment
        self.terminal = assign.terminal
        self.scratch, self.snapshots_key = scratch, snapshots_key
        job, host = assignment.job, assignment.host
        on_step(f"entering the folder {job.folder}, and looking for {job.program.target} and its Python")
        try:
            os.chdir(job.folder)
        except OSError as error:
            hint = "copy it to this host with --sync, or start from a folder that the hosts share"
            raise MusterError(f"cannot enter the folder {job.folder}: {error.strerror}", hint=hint) from None
        self.inherited = environment.on_host(assignment, dict(os.environ))
        program = job.program._replace(python=assignment.python)
        if not job.supervision.takes_over_launches:
            program = _resolve_program(program, self.inherited)
        self.job = job = job._replace(program=program)
        on_step("asking the GPU driver for its devices")
        self.hardware = Hardware(job.program.python, self.inherited)
        self.monitor: HealthMonitor | None = None
        self.task: CommandRunner | None = None  # for a task or a command
        self.call_path = ""  # for a function, where ranks read the pickled call

        ranks = None if job.ranks_per_host in ("gpu", "auto") and (host.include or host.exclude) else job.ranks_per_host
        self.share = devices.choose_share(
            host,
            self.hardware.count(ranks) if isinstance(ranks, str) else ranks,
            self.inherited.get(self.hardware.mask_variable),
            self.hardware.gpus,
            narrow=job.conventions.narrows_visible_devices,
        )._replace(variable=self.hardware.mask_variable)
        self._check_share()
        self.cpus = self._bind(notify)
        if job.logs.folder or job.logs.each_rank_folder:
            on_step("making the folder for the ranks' logs")
        self.folders = LogFolders(job, assignment.master.run_id, scratch, notify)
        self.expected = assignment.expected.guess(self.share.ranks)
        if job.script:
            from muster.tasks.runner import TaskRunner

            self.task = TaskRunner(job, job.script, scratch, self.share, self.gpus())
        elif job.supervision.takes_over_launches:
            from muster.takeover import runner

            self.task = runner.CommandRunner(job, scratch)

    def environment(self, place: Placement) -> dict[str, str]:
        """Return the environment variables that every rank on this host gets."""
        if self.task:
            return self.inherited | self.task.environment(place)
        env = host_environment(self.job, self.assignment.master.run_id, self.share, place, self.inherited)
        env = network.interface_variables(place.own_address, env, joined=not self.assignment.sets_up_network) | env
        if self.job.binding and self.job.binding.mode == "cores":
            env["OMP_NUM_THREADS"] = str(len(self.cpus[0]))
        if env.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1" and self.job.conventions.torchrun_variables:
            env.setdefault("TORCHELASTIC_TIMER_FILE", os.path.join(self.scratch, "timers"))
        return env

    def terminal_for(self, local_rank: int, stream: int) -> Terminal | None:
        """Return the terminal that a rank's stream should appear to be, or None for a pipe.

        A rank sees a terminal wherever it would under torchrun or deepspeed: when its output goes straight to one.
        """
        route = output_route(self.job, local_rank, local_rank, stream, folder=self.scratch)
        return self.terminal if stream in self.terminal.streams and route.shown and not route.file else None

    def gpus(self) -> tuple[str, ...]:
        """Return the GPUs that the ranks can see, in the order of their device numbers."""
        return tuple(devices.visible(self.share.visible_devices, self.hardware.gpus)) if self.hardware.gpus() else ()

    def watch_hardware(self, loop: Loop, send: Callable[[HealthReport], object]) -> "HealthMonitor | None":
        """Start sampling the GPUs, if the host has hardware that can be read."""
        if not (probe := self.hardware.probe):
            return None
        from muster.agent.health.monitor import HealthMonitor

        indexes = [self.hardware.index_of(gpu) for gpu in self.gpus()]
        assigned: dict[int, tuple[int, ...]] = {}
        # A task or a command is not a rank, and may use any of the GPUs that it can see.
        for local_rank, index in enumerate(indexes if self.task else indexes[: self.share.ranks]):
            if index is not None:
                assigned[index] = (*assigned.get(index, ()), local_rank)
        visible = sorted({index for index in indexes if index is not None})
        wants_gpus = self.share.visible_devices not in ("", "-1")
        self.monitor = HealthMonitor(loop, probe, self.hardware.listing, visible, assigned, send, wants_gpus=wants_gpus)
        return self.monitor

    def gpu_load(self, local_rank: int) -> tuple[int | None, int]:
        """Return the utilisation in percent, if it is known, and the bytes in use of the GPU of a local rank."""
        gpus = self.gpus()
        index = self.hardware.index_of(gpus[local_rank]) if local_rank < len(gpus) else None
        return self.monitor.load(index) if self.monitor and index is not None else (None, 0)

    def is_gpu_busy(self) -> bool:
        """Return whether a GPU of the job has just run a kernel. GPUs that cannot be asked count as busy."""
        return self.monitor.is_any_busy() if self.monitor and self.hardware.listing.gpus else bool(self.gpus())

    def _check_share(self) -> None:
        ranks, mask, variable = self.share
        if not ranks:
            raise UsageError("--exclude leaves no slot to run on", hint="exclude fewer GPUs or hosts")
        if self.job.virtual_local_rank and mask is not None and ranks > len(mask.split(",")):
            raise UsageError(
                f"--virtual-local-rank needs a device for each of {ranks} ranks, but {variable}={mask}",
                hint=f"start fewer ranks, or list more GPUs in {variable}",
            )

    def _bind(self, notify: Callable[[str], None]) -> list[list[int]]:
        """Return the CPUs of each local rank. An empty list means that the rank is not bound."""
        try:
            if self.job.binding:
                return self.hardware.bind(self.job.binding, self.share.ranks)
        except UsageError:
            raise
        except MusterError as error:
            notify(f"--numa-binding has no effect here: {error.evidence}")
        return [[] for _ in range(self.share.ranks)]


def _resolve_program(program: Program, env: Mapping[str, str]) -> Program:
    """Check that the program can be started, and find its interpreter."""
    python = processes.which(program.python, env)
    if program.kind == "function":
        program = program._replace(kind="script", target=_FUNCTION_SCRIPT)
    if program.kind == "executable":
        if not processes.which(program.target, env):
            if not os.path.isfile(program.target):
                raise UsageError(f"cannot run {program.target}: no such program", hint="check its name")
            raise UsageError(
                f"cannot run {program.target}: not an executable on PATH",
                hint=f"make it executable, and write {os.path.join('.', program.target)}",
            )
        return program._replace(python=python or sys.executable)
    if python is None:
        raise UsageError(
            f"no such interpreter: {program.python}", hint="name the ranks' Python with --python [HOST=]PATH"
        )
    if program.kind == "script" and not os.access(program.target, os.R_OK):
        raise UsageError(
            f"cannot read the script {program.target} in {os.getcwd()}",
            hint="check its name; for a module use -m, and for another program --no-python",
        )
    return program._replace(python=_behind_shim(python, env))


def _behind_shim(python: str, env: Mapping[str, str]) -> str:
    """Return the real interpreter if `python` is a shim, the script that pyenv and similar tools put on PATH."""
    if os.path.basename(os.path.dirname(python)) != "shims":
        return python
    import subprocess

    argv = [python, "-c", "import sys; print(sys.executable)"]
    result = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    return os.fsdecode(result.stdout).strip().rpartition("\n")[2] or python


def is_interpreter(python: str) -> bool:
    """Return whether `python` is a real interpreter.

    A wrapper script may do work for each rank, or disable the hook.
    """
    try:
        with open(python, "rb") as file:
            return file.read(4) == b"\x7fELF" and os.path.basename(os.path.realpath(python)).startswith("python3")
    except OSError:
        return False
