"""`muster run`: runs a script or a task file."""

import argparse

from muster.cli import hints, launching, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser
from muster.display.console import notice
from muster.launch.launchers import Launcher
from muster.launch.request import resolve

_EXAMPLES = """\
  muster run train.py                        one rank for each visible GPU, or else one
  muster run -n 2 train.py --lr 3e-4         everything after the script belongs to the script
  muster run --hosts a,b --sync -m my.train  on two hosts, with this directory copied to them
  muster run --hosts a,b task.yaml           a SkyPilot task file
  muster run --image pytorch/pytorch a.py    in a container
  muster run --on slurm --nnodes 2 train.py  submit it, and follow its log"""


def main(argv: list[str]) -> int:
    description = "Run a script on several ranks, with the environment variables of both torchrun and deepspeed."
    parsed = parse(LaunchParser("run", description, _EXAMPLES), argv)
    return launching.run(resolve(launching.to_options(parsed), Launcher(), notice))


def parse(parser: LaunchParser, argv: list[str]) -> argparse.Namespace:
    """Add the flags of `muster run` to the parser, and parse the arguments."""
    parser.flag("-m", "--module", action="store_true", help="SCRIPT is a module, as in `python -m`")
    parser.flag("--no-python", action="store_true", help="SCRIPT is a program to run as it is")
    parser.flag("--no-setup", action="store_true", help="skip a task file's `setup`")
    add_own_flags(parser)
    parsed = nested.parse(parser, argv)
    if parsed.module and parsed.ranks != 1:
        hints.check_not_launcher(parsed.script)
    return parsed
