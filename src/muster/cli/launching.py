"""What every launch command does: turn its parsed flags into options, and run the request that they resolve to."""

import argparse
import os
import signal
from typing import NoReturn

from muster import paths
from muster.cli import foreground, hints, nested
from muster.diagnosis.verdict import exit_code
from muster.errors import UsageError
from muster.job.options import CommandLine, Options
from muster.launch import build
from muster.launch.plan import make_plan
from muster.launch.request import Request
from muster.schedulers import SCHEDULERS


def to_options(parsed: argparse.Namespace) -> Options:
    """Return the options that Muster's own flags give. A command adds those of its launcher's flags."""
    for name in parsed.given.keys() & {"log_dir", "enable_each_rank_log"}:
        paths.for_output(getattr(parsed, name), parsed.given[name])
    if parsed.module:
        hints.check_module(parsed.script)
    elif not parsed.no_python:
        hints.check_script(parsed.script, is_run=parsed.command in ("run", "check"))
    values = {name: value for name, value in vars(parsed).items() if name in Options._fields}
    scheduler_flags = (flag.option for scheduler in SCHEDULERS.values() for flag in scheduler.flags)
    outer = nested.current()
    typed = CommandLine(parsed.command, tuple(parsed.flags), parsed.given, parsed.words, parsed.program_at)
    return Options(**values)._replace(
        # torchrun's --nnodes has a default, which must not limit a list of hosts.
        nnodes=parsed.nnodes if "nnodes" in parsed.given else None,
        scheduler_flags={name: getattr(parsed, name) for name in scheduler_flags},
        typed=typed._replace(defaults=parsed.defaults.flags),
        outer=outer.describe() if outer else None,
    )


def run(request: Request) -> int:
    """Submit the job or start it here, wait for it unless --detach was given, and return the exit code."""
    if request.options.on:
        from muster.cli.detach import detached
        from muster.launch.submit import submit

        return submit(request, detached)
    plan, allocation = make_plan(request), request.allocation
    if allocation.hooks:
        title = SCHEDULERS[allocation.scheduler].title
        why = f"the job would end with its {title} allocation; submit it with --on {allocation.scheduler}"
        request.notices.unused("detach", why)
        return exit_code(foreground.run(plan, allocation.hooks))
    if request.options.detach:
        from muster.cli.detach import detached

        return detached(lambda on_start: exit_code(foreground.run(plan, on_start=on_start)))
    code, parent = exit_code(foreground.run(plan)), plan.job.parent
    if code == 128 + signal.SIGINT and parent and parent.is_command:
        # A shell goes on to its next command, such as the next launch of a sweep, unless this one dies of Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return code


def hand_over(module: str, argv: list[str], python: str | None = None) -> NoReturn:
    """Replace this process with an original launcher."""
    python = python or build.default_python()
    try:
        os.execvp(python, [python, "-m", module, *argv])
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error.strerror}") from None
