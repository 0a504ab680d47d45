"""Turning a job into the task that SkyPilot is given."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from muster.engines import bootstrap
from muster.errors import UsageError
from muster.job.environment import TASK_SECRETS, TOKEN
from muster.job.model import Script
from muster.provenance.redaction import secret_variables
from muster.runs import layout
from muster.schedulers.base import SUBMITTED, Submission
from muster.tasks.parse import SECRET_REFERENCE
from muster.tasks.resolve import STAND_INS

# These options are used up by the submission, and the command on the nodes does not get them.
_ONLY_FOR_SUBMITTING = (
    "on", "dry_run", "gpus", "cluster", "cloud", "spot", "idle_minutes", "down", "detach", "notify", "nnodes", "sync",
    "env", "image",
)  # fmt: skip
_REGISTRY_LOGIN = ("SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER")

# SkyPilot puts a Python on every node for its own use, and records its path.
_FIND_PYTHON = """\
set -euo pipefail
for name in $(compgen -A function); do export -f "$name"; done
runtime=${SKY_RUNTIME_DIR:-$HOME}
python=$(cat "$runtime/.sky/python_path" 2>/dev/null || command -v python3)
"""
_ENTRY = "import sys; sys.path.insert(0, sys.argv.pop(1)); from muster.cli.task_stage import main; main()"


def task_config(submission: Submission) -> dict[str, Any]:
    """Return the task, in the form of SkyPilot's YAML. Muster's own package travels with it as a file mount."""
    job, options = submission.job, submission.options
    if submission.task:
        config, stages = _read_task_file(submission), [stage for stage in (job.setup, job.script) if stage]
        file_name = os.path.basename(job.program.target)
    else:
        config, stages = {"workdir": job.folder}, [_script_that_runs_muster(submission)]
        file_name = "sky-task"  # A verdict cites lines of this file, and the generated line is not the user's.
    if options.nnodes:
        config["num_nodes"] = options.nnodes[0]
    digest, folder = bootstrap.unpacked_package()
    package = f"~/.muster/{digest}"
    config.pop("setup", None)
    config |= {stage.stage: _run_strictly(stage, file_name, package) for stage in stages}
    config["name"] = layout.safe_name(job.name or layout.default_name(job.program)).strip("_.-") or "job"
    config["resources"] = _overridden(config.get("resources") or {}, _resources_from_flags(submission))
    config["envs"], config["secrets"] = _environment(submission, config.get("secrets"))
    config["file_mounts"] = (config.get("file_mounts") or {}) | {package: folder}
    return config


def as_yaml(config: dict[str, Any]) -> str:
    """Return the task as text, with scripts as literal blocks and without the values of its secrets."""

    class Dumper(yaml.SafeDumper):
        pass

    def represent(dumper: Dumper, value: str) -> yaml.ScalarNode:
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style="|" if "\n" in value else None)

    Dumper.add_representer(str, represent)
    shown = config | {"secrets": dict.fromkeys(config["secrets"])}
    return yaml.dump(shown, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=1000).rstrip()


def _read_task_file(submission: Submission) -> dict[str, Any]:
    assert submission.task
    with open(submission.job.program.target, "rb") as file:
        config: dict[str, Any] = next(filter(None, yaml.safe_load_all(file)))
    if submission.task.workdir or submission.options.sync:
        config["workdir"] = submission.job.folder
    return config


def _script_that_runs_muster(submission: Submission) -> Script:
    job, script = submission.job, submission.options.script
    if job.program.kind == "script" and os.path.normpath(script).startswith("../"):
        hint = "start from a directory that holds it"
        raise UsageError(f"{script} is outside this directory, which is all that is shipped", hint=hint)
    if script.startswith(job.folder + os.sep):
        script = os.path.relpath(script)
    arguments = submission.options.arguments(_ONLY_FOR_SUBMITTING, script)
    return Script("run", f"{SUBMITTED}=sky muster {shlex.join(arguments)}")


def _run_strictly(script: Script, file_name: str, package: str) -> str:
    """Wrap the user's script so that Muster runs it, because SkyPilot's own shell goes on after a failed command."""
    text = script.text.lstrip("\n")
    first_line = len(script.text) - len(text) + 1
    end = "MUSTER_END"
    while end in text:
        end += "_"
    arguments = shlex.join([script.stage, file_name, str(first_line)])
    return f"""{_FIND_PYTHON}"$python" -I -c '{_ENTRY}' {package} {arguments} 3<<'{end}'\n{text.rstrip()}\n{end}\n"""


def _environment(submission: Submission, files_secrets: object) -> tuple[dict[str, str], dict[str, str | None]]:
    """Return the task's `envs` and its `secrets`, which keep the file's references to SkyPilot's own secrets."""
    job = submission.job
    env = {TOKEN: os.urandom(16).hex()} | {name: value for name, value in job.env.items() if name not in STAND_INS}
    # A value that `--env KEY` takes from this shell is often a token, but it is hidden only if it looks like one.
    from_shell = env.keys() & submission.options.env
    secret = {TOKEN, *job.secrets, *(from_shell & secret_variables(env))}
    if "SKYPILOT_DOCKER_PASSWORD" in env:  # SkyPilot wants the whole login in one of the two.
        secret |= env.keys() & _REGISTRY_LOGIN
    listed = list(map(str, files_secrets)) if isinstance(files_secrets, list | dict) else []
    references = [name for name in listed if name.startswith(SECRET_REFERENCE)]
    if isinstance(files_secrets, list) and references != listed:
        raise UsageError("a list of `secrets` holds only references", hint="write each as secrets:NAME")
    private = secret | from_shell
    plain = {name: value for name, value in env.items() if name not in private}
    # A reference may name a scope, as in `secrets:workspace.NAME`.
    plain[TASK_SECRETS] = " ".join(sorted(secret | {re.split("[:.]", each)[-1] for each in references}))
    return plain, dict.fromkeys(references) | {name: value for name, value in env.items() if name in private}


def _resources_from_flags(submission: Submission) -> dict[str, Any]:
    options, flags = submission.options, submission.options.scheduler_flags
    image = options.image and "docker:" + options.image.removeprefix("docker:")
    resources = {"accelerators": options.gpus, "infra": flags["cloud"], "use_spot": flags["spot"], "image_id": image}
    return {key: value for key, value in resources.items() if value}


def _overridden(resources: Mapping[str, Any], from_flags: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the flags to the file's resources and to each of their alternatives, as SkyPilot's own command does."""
    replaced = set(from_flags)
    if "infra" in from_flags:
        replaced |= {"cloud", "region", "zone"}
    result = {key: value for key, value in resources.items() if key not in replaced}
    for key in result.keys() & {"any_of", "ordered"}:
        result[key] = [{name: value for name, value in each.items() if name not in replaced} for each in result[key]]
    return result | dict(from_flags)
