"""`muster run TASK.yaml`"""

import argparse
import os

from muster.cli import common
from muster.cli.parser import notice
from muster.cli.surroundings import WORKDIR
from muster.errors import UsageError
from muster.job.model import Job
from muster.launch import hosts, sync
from muster.tasks.build import task_job, with_file_mounts
from muster.tasks.parse import read_task


def run_task(job: Job, options: argparse.Namespace) -> int:
    path = job.program.target
    if job.program.args:
        raise UsageError(
            f"a task file takes no arguments, and {job.program.args[0]} follows it", hint="put flags first"
        )
    task = read_task(path)
    for text in task.notices:
        notice(text)
    if options.on != "sky":
        for text in task.passed_over:
            notice(text)
    if task.num_nodes and not options.on and not (job.allocation and options.nnodes):
        job = hosts.first_hosts(job, task.num_nodes, task.num_nodes, f"num_nodes in {path}")
    workdir = os.environ.pop(WORKDIR, task.workdir)
    job = task_job(job, task, gpus=options.ranks or task.gpus, workdir=workdir, with_setup=not options.no_setup)
    if (code := common.submit(job, options, task)) is not None:
        return code
    job = hosts.locate(with_file_mounts(job, task), notice)
    if task.workdir or options.sync:
        job = sync.with_folder(job)
    return common.run_here(job, options)
