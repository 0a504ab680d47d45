"""`--on sky`: the task that a job becomes for SkyPilot."""

import argparse
import os
import shlex
from typing import TYPE_CHECKING, Any

import yaml

from muster.cli.detach import detached
from muster.cli.parser import command_again, notice_unused, show
from muster.cli.surroundings import SUBMITTED
from muster.engines import bootstrap
from muster.engines.rendezvous import TOKEN
from muster.errors import UsageError
from muster.job.environment import TASK_SECRETS
from muster.job.model import Job, Script
from muster.job.sky import overridden, strict_script
from muster.runs import layout

if TYPE_CHECKING:
    from muster.tasks.parse import Task

_SUBMISSIONS_OWN = "on dry_run gpus cluster cloud spot idle_minutes down detach notify nnodes sync env image"
_NOT_FOR_A_TASK = "ranks python cold max_restarts hang_warn hang_timeout shutdown_timeout host_timeout include exclude"


def submit(job: Job, options: argparse.Namespace, task: "Task | None") -> int:
    if job.dialect not in ("run", "task", "command") or job.check == "only":
        raise UsageError(
            "--on sky is for `muster run` and `muster exec`", hint="put this command in a task file's `run`"
        )
    if job.spares or job.host_range[0] < job.host_range[1]:
        raise UsageError("a SkyPilot cluster has a fixed size", hint="leave out --spares, and give --nnodes one number")
    notice_unused(options, "mount container_runtime", "SkyPilot starts the container; use a task file's file_mounts")
    if task:
        notice_unused(options, _NOT_FOR_A_TASK, "SkyPilot runs the task; give it to the launcher in the task's `run`")
    config = _config(job, options, task)
    if options.dry_run:
        show(_as_yaml(config | {"secrets": dict.fromkeys(config["secrets"])}))
    from muster.cli.sky_cluster import Cluster

    cluster = Cluster(job, options, config)
    if options.dry_run:
        return cluster.rehearse()
    return detached(cluster.run) if options.detach else cluster.run(lambda _: None)


def _config(job: Job, options: argparse.Namespace, task: "Task | None") -> dict[str, Any]:
    config: dict[str, Any] = {"workdir": job.folder}
    # SkyPilot sets its own on the nodes.
    env = {name: value for name, value in job.env.items() if not name.startswith("SKYPILOT_")}
    # What `--env KEY` takes from this shell is as likely as not a token.
    secrets = {TOKEN, *job.secrets, *(setting for setting in options.env if "=" not in setting)}
    env = {TOKEN: os.urandom(16).hex()} | env
    if task:
        with open(job.program.target, "rb") as file:
            config = next(filter(None, yaml.safe_load_all(file)))
        config |= {"workdir": job.folder} if task.workdir or options.sync else {}
        stages = [stage for stage in (job.setup, job.script) if stage]
    else:
        inside = options.script.startswith(job.folder + os.sep)
        if job.program.kind == "script" and os.path.normpath(options.script).startswith("../"):
            hint = "start from a folder that holds it"
            raise UsageError(f"{options.script} is outside this folder, which is all that is shipped", hint=hint)
        command = command_again(options, _SUBMISSIONS_OWN, os.path.relpath(options.script) if inside else None)
        stages = [Script("run", f"{SUBMITTED}=sky muster {shlex.join(command)}")]
    if options.nnodes:
        config["num_nodes"] = options.nnodes[0]
    image = options.image and "docker:" + options.image.removeprefix("docker:")
    chosen = {"accelerators": options.gpus, "infra": options.cloud, "use_spot": options.spot, "image_id": image}
    digest, folder = bootstrap.unpacked_package()
    package = f"~/.muster/{digest}"
    config.pop("setup", None)
    # A verdict cites lines of this file, and the line that we generate is not one of the user's script.
    file_name = os.path.basename(job.program.target) if task else "sky-task"
    config |= {stage.stage: strict_script(stage, file_name, package) for stage in stages}
    return config | {
        "name": layout.safe_name(job.name or layout.default_name(job.program)).strip("_.-") or "job",
        "resources": overridden(config.get("resources") or {}, {key: value for key, value in chosen.items() if value}),
        "envs": {name: value for name, value in env.items() if name not in secrets}
        | {TASK_SECRETS: " ".join(sorted(secrets))},
        "secrets": {name: value for name, value in env.items() if name in secrets},
        "file_mounts": (config.get("file_mounts") or {}) | {package: folder},
    }


def _as_yaml(config: dict[str, Any]) -> str:
    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: Dumper, value: str) -> yaml.ScalarNode:
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style="|" if "\n" in value else None)

    Dumper.add_representer(str, text)
    return yaml.dump(config, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1000).rstrip()
