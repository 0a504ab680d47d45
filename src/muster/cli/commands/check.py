"""`muster check`: runs the preflight checks of a job, and starts no rank."""

from muster.cli import launching
from muster.cli.commands import run
from muster.cli.parser import LaunchParser
from muster.display.console import notice
from muster.launch.launchers import Launcher
from muster.launch.request import resolve

_EXAMPLES = "  muster check --hosts a,b train.py"


def main(argv: list[str]) -> int:
    description = "Do all that `muster run` does before it starts ranks, and print the findings and the plan."
    parsed = run.parse(LaunchParser("check", description, _EXAMPLES), argv)
    request = resolve(launching.to_options(parsed)._replace(check_only=True), Launcher(), notice)
    request.notices.unused("no_check", "checking is all that this command does")
    if parsed.sync:
        notice("--sync writes to the hosts, as it does for a launch: their copies are what is checked")
    return launching.run(request)
