"""A launch command that runs inside `muster exec` or a task, whether the script typed `muster` or Muster took over."""

import argparse
import functools
import json
import os
import signal
import time
from typing import TYPE_CHECKING, NoReturn

from muster.cli.parser import LaunchParser, notice
from muster.errors import MusterError, UsageError
from muster.job.environment import TASK_FOLDER, to_carry
from muster.job.model import Job, Parent
from muster.rank.takeover.env_vars import ORIGINAL, OWN_RANKS, REQUEST

if TYPE_CHECKING:
    from muster.takeover.settings import Settings

# How a one-host launch met itself. On Muster's hosts these would name the wrong machine, or the wrong number of them.
_ONE_HOST_FLAGS = ("nnodes", "standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_conf", "master_addr", "num_nodes")
# Wrappers export these for their own launcher line. Muster gives each rank its own, as the original launcher would.
_RANKS_PLACE = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT", "LOCAL_SIZE",
)  # fmt: skip


@functools.cache
def current() -> "Nested | None":
    """Return what launched this process, if anything. This takes the interception out of the environment."""
    if TASK_FOLDER not in os.environ and OWN_RANKS not in os.environ:
        return None
    from muster.takeover import environment, settings

    request = json.loads(os.environ.pop(REQUEST, "{}"))
    intercepted = dict(os.environ)
    folder = os.environ.get(TASK_FOLDER)
    environment.remove_interception(os.environ)
    found = settings.read(folder) if folder else None
    return Nested(folder, found, request, intercepted) if folder and found else None


def parse(parser: LaunchParser, argv: list[str], *, drop_separator: bool = False) -> argparse.Namespace:
    """Parse a launch command's arguments, together with the flags of the command or task around it."""
    nested = current()
    options = parser.parse(argv, drop_separator=drop_separator)
    if nested:
        nested.hand_down(parser, options)
    return options


def launcher() -> str | None:
    """Return the launcher that Muster stands in for, if the script did not ask for Muster by name."""
    nested = current()
    return nested.launcher if nested else None


def decline(error: UsageError, argv: list[str]) -> NoReturn:
    """Leave a launch that Muster cannot make to the original launcher. If the user asked for Muster, raise."""
    nested = current()
    if nested and nested.launcher and not nested.moves_ranks:
        nested.run_original(error, argv)
    raise error


class Nested:
    def __init__(self, folder: str, settings: "Settings", request: dict[str, object], env: dict[str, str]) -> None:
        self.parent = Parent(settings.run, folder, settings.is_command)
        self.scheduler = settings.takeover.scheduler
        self.launcher = str(request["launcher"]) if request else None
        self._settings, self._request, self._intercepted_env = settings, request, env

    @property
    def python(self) -> str | None:
        """The ranks' interpreter, as the original launcher would have chosen it."""
        if not self.launcher:
            return None
        chosen = os.environ.get("PYTHON_EXEC") if self.launcher != "deepspeed" else None
        return chosen or str(self._request["python"])

    @property
    def moves_ranks(self) -> bool:
        """Whether the command's flags put the ranks somewhere that the original launcher would not."""
        return self._spreads or any(map(self._has_flag, ("--image", "--include", "--exclude")))

    @property
    def _spreads(self) -> bool:
        return bool(self.scheduler) or self._has_flag("--hosts") or self._has_flag("--hostfile")

    def _has_flag(self, name: str) -> bool:
        return any(flag.partition("=")[0] == name for flag in self._settings.takeover.flags)

    def hand_down(self, parser: LaunchParser, options: argparse.Namespace) -> None:
        """Apply the parent's flags. A command's win over an original launcher's, which often only restate defaults."""
        outer = parser.parse([*self._settings.takeover.flags, "script"])
        overrides = self.parent.is_command and self.launcher is not None
        options.is_taken_over = overrides
        if overrides:  # the line was written for a launcher that has none of Muster's flags, so `--name` is no slip
            options.late_flags = ()
        if self._spreads and (overrides or (options.hosts is None and options.hostfile is None)):
            dropped = ["hosts", "hostfile"]
            if max((options.nnodes or (1, 1))[1], getattr(options, "num_nodes", 1)) == 1:
                dropped += _ONE_HOST_FLAGS
                _count_own_slots(options)
            elif getattr(options, "master_addr", "").startswith(("localhost", "127.")):  # the usual default
                dropped.append("master_addr")
            for destination in dropped:
                if options.given.pop(destination, None):
                    setattr(options, destination, parser.plain_default(destination))
        for destination, name in outer.given.items():
            value = getattr(outer, destination)
            if isinstance(value, list):
                value = value + getattr(options, destination)
            elif destination in options.given and not overrides:
                continue
            setattr(options, destination, value)
            options.given[destination] = name
        if options.command == "exec":  # it hands them on to its own launches
            options.typed = outer.typed + options.typed
        if overrides and "ranks" in outer.given:
            options.nproc_per_node, options.num_gpus = None, -1
            options.given.pop("nproc_per_node", None)
        elif overrides and (outer.include or outer.exclude) and getattr(options, "num_gpus", -1) > 0:
            options.ranks, options.num_gpus = options.num_gpus, -1  # deepspeed takes a count or a filter, not both
        # The command got these as it started, and may have changed or removed one since.
        options.env = [setting for setting in options.env if setting not in outer.env or setting in os.environ]

    def complete(self, job: Job) -> Job:
        """Name the job's parent, and send what the command has exported to ranks that would not inherit it."""
        job = job._replace(parent=self.parent)
        if self.parent.is_command and (job.hosts[0].source or job.container):
            changed = self._settings.changed(os.environ)
            exported = {name: value for name, value in changed.items() if name not in _RANKS_PLACE}
            job = job._replace(env=to_carry(job, exported) | job.env)
        return job

    def check_other_hosts(self, job: Job) -> None:
        """Raise if this launch is one of several that srun or mpirun started, since the others are not taken over."""
        if self.launcher and job.join and self._settings.is_in_a_step(os.environ):
            raise UsageError(
                "it runs on several hosts under srun or mpirun, and Muster is only on this one",
                hint="write `muster` before the launcher, as in `srun muster torchrun`",
            )

    def run_original(self, error: UsageError, argv: list[str]) -> NoReturn:
        notice(f"leaving this launch to {self.launcher}: {error.message}")
        if isinstance(reply := self._request.get("reply"), int):  # the launcher's own process waits for this answer
            os.write(reply, b"declined")
            raise SystemExit(0)
        original = self._request["original"]
        assert isinstance(original, list)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execve(original[0], [*original, *argv], self._intercepted_env | {ORIGINAL: "1"})

    def report_error(self, error: MusterError) -> None:
        """Tell a command that this launch failed before it had a run, so that `|| true` does not hide it."""
        from muster.protocol.verdict import Cause, Verdict
        from muster.takeover.nested_report import report_verdict

        if self.parent.is_command:
            cause = Cause("setup", f"a launch could not start: {error.message}", error.message, hint=error.hint or None)
            report_verdict(self.parent.folder, Verdict("", "failed", error.exit_code, 1, 0, cause), time.time())


def _count_own_slots(options: argparse.Namespace) -> None:
    """Make deepspeed's `--include localhost:0,1` mean those devices on every host."""
    host, _, slots = options.include.partition(":")
    if host == "localhost" and "@" not in slots:
        options.include, options.slots_on_each = "", tuple(slots.split(",")) if slots else ()
