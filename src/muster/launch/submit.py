"""`--on SCHEDULER`: handing a request to a scheduler, in place of planning and starting it here."""

import os
from collections.abc import Callable, Sequence

from muster.errors import UsageError
from muster.launch.request import Request
from muster.provenance.capture import record_launch
from muster.schedulers import SCHEDULERS
from muster.schedulers.base import Submission


def submit(request: Request, in_background: Callable[[Callable[[Callable[[str], None]], int]], int]) -> int:
    """Submit the job and return the command's exit code. `Submission` describes `in_background`."""
    job, options, hosts = request.job, request.options, request.hosts
    assert options.on
    program = job.program
    # Preflight comes only after hours in a queue, or on machines that cost money. An absolute path may exist there.
    is_missing = program.kind == "script" and not os.path.isabs(program.target) and not os.path.exists(program.target)
    is_only_there = SCHEDULERS[options.on].has_own_disk and not options.sync
    if is_missing and not is_only_there and not options.dry_run and job.check != "never":
        hint = "check its name; --no-check submits it all the same"
        raise UsageError(f"there is no script {program.target} in {job.folder}", hint=hint)
    most = hosts.rendezvous.max_hosts if hosts.rendezvous else len(hosts.active)

    def record(run_folders: Sequence[str]) -> None:
        if invocation := options.invocation(os.getcwd()):
            record_launch(run_folders, invocation, job, with_code=not is_only_there)

    fewest = hosts.min_hosts or most
    submission = Submission(job, options, fewest, most, request.task, request.notices, in_background, record)
    return SCHEDULERS[options.on].submit(submission)
