"""`muster run`"""

from muster.cli import common
from muster.cli.launch import launch
from muster.cli.parser import LaunchParser

_EXAMPLES = """\
  muster run train.py                  one rank per visible GPU, else one
  muster run -n 2 train.py --lr 3e-4   everything after the script belongs to the script
  muster run -n 2 -m package.train"""


def main(argv: list[str]) -> int:
    parser = LaunchParser("run", "Run a script on several ranks, with torchrun's and deepspeed's variables.", _EXAMPLES)
    parser.flag("-m", "--module", action="store_true", help="SCRIPT is a module, as in `python -m`")
    parser.flag("--no-python", action="store_true", help="SCRIPT is a program to run as it is")
    common.add_own_flags(parser)
    return launch(common.build_job("run", parser.parse(argv)))
