"""Running `--image` through Pyxis, the plugin with which srun starts its tasks in an enroot container."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping

from muster import formatting
from muster.errors import UsageError
from muster.job import environment as job_environment
from muster.job.model import Job, Mount
from muster.job.options import Options
from muster.protocol.events import InternalError
from muster.schedulers.slurm import client

# Pyxis passes on the whole environment. These name the host's libraries, and would break the image's Python.
_THE_HOSTS_OWN = ("PYTHONHOME", "PYTHON_EXEC", "CUDA_HOME", "CUDA_PATH")
_SCHEMES = ("docker://", "dockerd://")


@functools.cache
def _srun_help() -> str:
    with contextlib.suppress(client.Unanswered):
        return client.call("srun", "--help").stdout
    return ""


def is_chosen(options: Options) -> bool:
    """Return whether the job's image is to run through Pyxis, which is the default where srun has it."""
    image, runtime = options.image, options.container_runtime
    if not image or runtime not in (None, "pyxis"):
        return False
    is_apptainers = (
        image.endswith(".sif") or os.path.isdir(image) or ("://" in image and not image.startswith(_SCHEMES))
    )
    if is_apptainers and not runtime:
        return False
    has_pyxis = "--container-image" in _srun_help()
    if runtime and not has_pyxis:
        raise UsageError("this cluster's srun does not have Pyxis", hint="name another --container-runtime")
    return has_pyxis


def check(job: Job) -> list[str]:
    """Raise if Pyxis cannot make one of the job's mounts. Return the notices about the container."""
    for mount in _mounts(job):
        for path in mount.source, mount.target:
            # Pyxis splits its list at the first two, and writes the paths into a shell script.
            if found := re.search(r'[,:"$`\\\n]', path):
                hint = "use a path without it, such as a symbolic link"
                raise UsageError(f"Pyxis cannot mount {path}, because of the {found[0]!r} in it", hint=hint)
    _, dropped = job_environment.into_container(os.environ, _mounts(job))
    text = f"not set in the container, since their paths are not mounted: {formatting.listing(dropped, 12)}"
    return [text] if dropped else []


def options(job: Job, env: Mapping[str, str]) -> list[str]:
    """Return srun's options for the job's container."""
    assert job.container
    mounts = [f"{each.source}:{each.target}{':ro' if each.read_only else ''}" for each in _mounts(job)]
    chosen = [f"--container-image={image_name(job.container.image, job.folder)}"]
    if mounts:
        chosen.append(f"--container-mounts={','.join(mounts)}")
    if "--container-writable" in _srun_help():  # Muster unpacks itself there.
        chosen.append("--container-writable")
    # An image's own value of a variable such as NCCL_DEBUG would otherwise replace the user's.
    kept, _ = job_environment.into_container(job_environment.carried(env), _mounts(job))
    if (names := list(filter(str.isidentifier, kept))) and "--container-env" in _srun_help():
        chosen.append(f"--container-env={','.join(names)}")
    return chosen


def environment(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """Return srun's environment, in which paths such as HF_HOME are those of the container."""
    kept, dropped = job_environment.into_container(job_environment.carried(env), _mounts(job))
    return {name: value for name, value in env.items() if name not in (*dropped, *_THE_HOSTS_OWN)} | kept


def image_name(image: str, folder: str) -> str:
    """Return the image as Pyxis takes it: a file's absolute path, or a name with `#` after its registry."""
    if image.startswith(("/", "./", "../")) or image.endswith((".sqsh", ".squashfs")):
        return os.path.normpath(os.path.join(folder, image))
    name = image.removeprefix("docker://")
    registry, slash, rest = name.partition("/")
    if "#" in name or "://" in name or not slash or not re.search(r"[.:]|^localhost$", registry):
        return name
    return rest if registry == "docker.io" else f"{registry}#{rest}"


def explain(job: Job, stderr: str) -> InternalError | None:
    """Return the error for a step that Pyxis could not start, given what srun said."""
    assert job.container
    if "it has no Python" in stderr:
        text = f"the image {job.container.image} has no {job.program.python}"
        return InternalError(text, "name the image's interpreter with --python")
    said = dict.fromkeys(re.findall(r"error: pyxis: +(.*)", formatting.printable(stderr)))
    lines = [formatting.shorten(line, 300) for line in said if not line.startswith(("printing enroot", "child "))]
    if not lines:
        return None
    hint = "give a registry's image, or the path of a .sqsh file that `enroot import` has made"
    return InternalError(f"Pyxis could not start the image {job.container.image}: {'; '.join(lines[:3])}", hint)


def _mounts(job: Job) -> list[Mount]:
    assert job.container
    own = [] if job.folder == "/" else [Mount(job.folder, job.folder)]
    hub = job_environment.hub_mounts(os.environ, [*own, *job.container.mounts])
    by_target = {mount.target: mount for mount in [*own, *hub, *job.container.mounts]}
    return [by_target[target] for target in sorted(by_target)]
