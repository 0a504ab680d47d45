"""`muster run`"""

import argparse

from muster.cli import common, hints, nested
from muster.cli.flags import add_own_flags
from muster.cli.parser import LaunchParser, notice_unused
from muster.job.model import Job

_EXAMPLES = """\
  muster run train.py                        one rank per visible GPU, else one
  muster run -n 2 train.py --lr 3e-4         everything after the script belongs to the script
  muster run --hosts a,b --sync -m my.train  on two hosts, with this folder shipped to them
  muster run --hosts a,b task.yaml           a SkyPilot task file
  muster run --image pytorch/pytorch a.py    in a container
  muster run --on slurm --nnodes 2 train.py  submit it, and follow its log"""


def main(argv: list[str]) -> int:
    description = "Run a script on several ranks, with torchrun's and deepspeed's variables."
    options = parse(LaunchParser("run", description, _EXAMPLES), argv)
    return start(common.build_job("run", options), options)


def parse(parser: LaunchParser, argv: list[str]) -> argparse.Namespace:
    parser.flag("-m", "--module", action="store_true", help="SCRIPT is a module, as in `python -m`")
    parser.flag("--no-python", action="store_true", help="SCRIPT is a program to run as it is")
    parser.flag("--no-setup", action="store_true", help="skip a task file's `setup`")
    add_own_flags(parser)
    options = nested.parse(parser, argv)
    if options.module and options.ranks != 1:
        hints.check_not_launcher(options.script)
    return options


def start(job: Job, options: argparse.Namespace) -> int:
    if job.program.kind == "script" and job.program.target.lower().endswith((".yaml", ".yml")):
        from muster.cli.task import run_task

        return run_task(job, options)
    notice_unused(options, "no_setup", "only a task file has a setup")
    return common.start(job, options)
