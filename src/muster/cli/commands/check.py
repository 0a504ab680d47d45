"""`muster check`"""

from muster.cli import common
from muster.cli.commands import run
from muster.cli.parser import LaunchParser, notice, notice_unused

_EXAMPLES = "  muster check --hosts a,b train.py"


def main(argv: list[str]) -> int:
    description = "Do all that `muster run` does before the start, and print the findings and the plan."
    options = run.parse(LaunchParser("check", description, _EXAMPLES), argv)
    notice_unused(options, "no_check", "checking is all that this command does")
    if options.sync:
        notice("--sync writes to the hosts, as it does for a launch: their copies are what is checked")
    return run.start(common.build_job("run", options)._replace(check="only", warm=False), options)
