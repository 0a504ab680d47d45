"""`muster check`: runs the preflight checks of a job and starts no rank or, with --hardware, tests the hosts."""

import argparse
import json

from muster.cli import foreground, launching
from muster.cli.commands import run
from muster.cli.parser import LaunchParser
from muster.display.console import notice, show
from muster.errors import UsageError
from muster.hardware_check import job, report
from muster.launch.launchers import Launcher
from muster.launch.request import resolve

_EXAMPLES = """\
  muster check --hosts a,b train.py
  muster check --hardware --hosts a,b,c   find a slow or faulty GPU, host or link"""


def main(argv: list[str]) -> int:
    description = "Do all that `muster run` does before it starts ranks, and print the findings and the plan."
    parser = LaunchParser("check", description, _EXAMPLES)
    text = "take no SCRIPT, and time a matmul on each device and an all-reduce between pairs of hosts"
    parser.flag("--hardware", action="store_true", replaces_target=True, help=text)
    parser.flag("--json", action="store_true", help="print the results of --hardware as JSON")
    parsed = run.parse(parser, argv)
    for line in parsed.defaults.describe():
        notice(line)
    if parsed.hardware:
        return _check_hardware(parsed)
    if parsed.json:
        raise UsageError("--json needs --hardware", hint="after a check of a script, run `muster why --json`")
    request = resolve(launching.to_options(parsed)._replace(check_only=True), Launcher(), notice)
    request.notices.unused("no_check", "checking is all that this command does")
    if parsed.sync:
        notice("--sync writes to the hosts, as it does for a launch: their copies are what is checked")
    return launching.run(request)


def _check_hardware(parsed: argparse.Namespace) -> int:
    if parsed.script:
        raise UsageError(f"--hardware takes no script, and {parsed.script} follows it", hint="check each separately")
    parsed.script, parsed.module = job.PROGRAM, True
    request = job.request_for(launching.to_options(parsed), notice)
    plan = job.plan_for(request)
    collector = job.Collector(plan)
    verdict = foreground.run(plan, request.allocation.hooks, screen=collector)
    if plan.rendezvous and not collector.matmuls and not verdict.cause:
        notice("the first host prints the results, and its exit code says whether the hardware passed")
        return 0
    results = report.as_json(collector, verdict)
    if parsed.json:
        show(json.dumps(results))
    elif collector.matmuls:  # Otherwise the verdict has said all that is known.
        show(report.as_text(results))
    return verdict.exit_code or (0 if results["passed"] else 1)
