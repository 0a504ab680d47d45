"""A launch command that runs inside `muster exec` or a task, whether the script typed `muster` or Muster took over."""

import argparse
import functools
import json
import os
import signal
import time
from typing import TYPE_CHECKING, NoReturn

from muster.cli import defaults
from muster.cli.parser import LaunchParser
from muster.display.console import notice
from muster.errors import MusterError, UsageError
from muster.job.environment import TASK_FOLDER
from muster.job.model import Parent
from muster.job.options import Outer
from muster.rank.takeover.env_vars import ORIGINAL, OWN_RANKS, REQUEST

if TYPE_CHECKING:
    from muster.launch.request import Request
    from muster.takeover.settings import Settings

# A one-host launch uses these for its rendezvous. On Muster's hosts they would name the wrong machine or host count.
_ONE_HOST_FLAGS = ("nnodes", "standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_conf", "master_addr", "num_nodes")
# Wrappers export these for their own launcher line. Muster gives each rank its own, as the original launcher would.
_RANK_VARIABLES = (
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
    parsed = parser.parse(argv, drop_separator=drop_separator)
    if nested:
        nested.apply_outer_flags(parser, parsed)
    defaults.apply(parser, parsed, is_nested=nested is not None)
    return parsed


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
    """The command or task inside which this process runs."""

    def __init__(self, folder: str, settings: "Settings", request: dict[str, object], env: dict[str, str]) -> None:
        self.parent = Parent(settings.run, folder, settings.is_command)
        self.launcher = str(request["launcher"]) if request else None
        self._settings, self._request, self._intercepted_env = settings, request, env

    @property
    def moves_ranks(self) -> bool:
        """Whether the command's flags put the ranks somewhere that the original launcher would not."""
        return self._names_hosts or any(map(self._has_flag, ("--image", "--include", "--exclude")))

    def describe(self) -> Outer:
        """Return what `launch/` needs to know of the command or task."""
        changed = self._settings.changed(os.environ) if self.parent.is_command else {}
        exported = {name: value for name, value in changed.items() if name not in _RANK_VARIABLES}
        return Outer(self.parent, self._settings.takeover.scheduler, self.launcher, self._python(), exported)

    def apply_outer_flags(self, parser: LaunchParser, parsed: argparse.Namespace) -> None:
        """Add the flags of the command or task to a launch's own.

        A command's flags override those of an original launcher, which often only restate defaults.
        """
        outer = parser.parse([*self._settings.takeover.flags, "script"])
        overrides = self.parent.is_command and self.launcher is not None
        if self._names_hosts and (overrides or (parsed.hosts is None and parsed.hostfile is None)):
            _drop_own_hosts(parser, parsed)
        for destination, spelling in outer.given.items():
            value = getattr(outer, destination)
            if isinstance(value, list):
                value = value + getattr(parsed, destination)
            elif destination in parsed.given and not overrides:
                continue
            setattr(parsed, destination, value)
            parsed.given[destination] = spelling
        if parsed.command == "exec":  # A nested command passes the flags on to its own launches.
            parsed.flags = outer.flags + parsed.flags
        if overrides:
            # The line was written for a launcher that has none of Muster's flags, so a late `--name` is the script's.
            parsed.late_flags = ()
            _override_rank_count(outer, parsed)
        # The command got these variables as it started, and may have changed or removed one since.
        parsed.env = [setting for setting in parsed.env if setting not in outer.env or setting in os.environ]

    def check_other_hosts(self, request: "Request") -> None:
        """Raise if this launch is one of several that srun or mpirun started, since the others are not taken over."""
        if self.launcher and request.hosts.rendezvous and self._settings.is_in_a_step(os.environ):
            raise UsageError(
                "it runs on several hosts under srun or mpirun, and Muster is only on this one",
                hint="write `muster` before the launcher, as in `srun muster torchrun`",
            )

    def run_original(self, error: UsageError, argv: list[str]) -> NoReturn:
        """Say why Muster cannot make this launch, and let the original launcher make it."""
        notice(f"leaving this launch to {self.launcher}: {error.message}")
        if isinstance(reply := self._request.get("reply"), int):  # The launcher's own process waits for this answer.
            os.write(reply, b"declined")
            raise SystemExit(0)
        original = self._request["original"]
        assert isinstance(original, list)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execve(original[0], [*original, *argv], self._intercepted_env | {ORIGINAL: "1"})

    def report_error(self, error: MusterError) -> None:
        """Tell a command that this launch failed before it had a run, so that `|| true` does not hide the failure."""
        from muster.diagnosis.verdict import Outcome, ended
        from muster.protocol.verdict import Cause
        from muster.takeover.nested_report import report_verdict

        if self.parent.is_command:
            cause = Cause("setup", f"a launch could not start: {error.message}", error.message, hint=error.hint or None)
            report_verdict(self.parent.folder, ended("", Outcome(cause, error.exit_code), 1, 0), time.time())

    @property
    def _names_hosts(self) -> bool:
        return bool(self._settings.takeover.scheduler) or self._has_flag("--hosts") or self._has_flag("--hostfile")

    def _has_flag(self, name: str) -> bool:
        return any(flag.partition("=")[0] == name for flag in self._settings.takeover.flags)

    def _python(self) -> str | None:
        """Return the ranks' interpreter, as the original launcher would have chosen it."""
        if not self.launcher:
            return None
        chosen = os.environ.get("PYTHON_EXEC") if self.launcher != "deepspeed" else None
        return chosen or str(self._request["python"])


def _drop_own_hosts(parser: LaunchParser, parsed: argparse.Namespace) -> None:
    """Forget where the launch itself meant to run, because the command's flags name the hosts."""
    dropped = ["hosts", "hostfile"]
    _, most_hosts = parsed.nnodes or (1, 1)
    if max(most_hosts, getattr(parsed, "num_nodes", 1)) == 1:
        dropped += _ONE_HOST_FLAGS
        # deepspeed's `--include localhost:0,1` now means those devices on every host.
        host, _, devices = parsed.include.partition(":")
        if host == "localhost" and "@" not in devices:
            parsed.include, parsed.devices_on_each_host = "", tuple(devices.split(",")) if devices else ()
    elif getattr(parsed, "master_addr", "").startswith(("localhost", "127.")):  # Scripts often give this by default.
        dropped.append("master_addr")
    for destination in dropped:
        if parsed.given.pop(destination, None):
            setattr(parsed, destination, parser.plain_default(destination))


def _override_rank_count(outer: argparse.Namespace, parsed: argparse.Namespace) -> None:
    if "ranks" in outer.given:
        parsed.nproc_per_node, parsed.num_gpus = None, -1
        parsed.given.pop("nproc_per_node", None)
    elif (outer.include or outer.exclude) and getattr(parsed, "num_gpus", -1) > 0:
        parsed.ranks, parsed.num_gpus = parsed.num_gpus, -1  # deepspeed takes a count or a filter, but not both.
