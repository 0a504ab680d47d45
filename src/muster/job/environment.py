"""Which environment variables are forwarded to other hosts, and into containers."""

import os
import re
from collections.abc import Mapping, Sequence

from muster.errors import UsageError
from muster.job.model import Mount
from muster.job.plan import Assignment

# --megatron-helpers is passed as an environment variable, so that it also reaches the jobs that a task launches.
MEGATRON_HELPERS = "MUSTER_MEGATRON_HELPERS"
NO_AUTO_PROGRESS = "MUSTER_NO_AUTO_PROGRESS"  # The same goes for --no-auto-progress.
# The secret with which the hosts of a rendezvous prove to each other that they belong to one job.
TOKEN = "MUSTER_TOKEN"
# What a command or a task tells the jobs that it launches. `takeover/settings.py` has the rest.
TASK_RUN = "MUSTER_TASK_RUN"
TASK_SECRETS = "MUSTER_TASK_SECRETS"  # The names of the environment variables that are secret.
TASK_FOLDER = "MUSTER_TASK"  # The directory in which those jobs leave the following files.
TASK_VERDICT_FILE, TASK_JOB_FILES = "verdict", "job-"

_CARRIED_PREFIXES = (
    "ACCELERATE_", "CUBLAS", "CUDA_", "CUDNN_", "DEEPSPEED_", "DS_", "FI_", "GLOO_", "HF_", "HUGGING", "MKL_", "MLFLOW",
    "MV2", "NCCL", "NVSHMEM_", "NVTE_", "OMP_", "OPENBLAS_NUM", "PYTHON", "PYTORCH_", "RCCL_", "TOKENIZERS_", "TORCH",
    "TRANSFORMERS_", "TRITON_", "UCX", "WANDB_", "HIP_", "HSA_", "MIOPEN_", "OFI_NCCL_", "ROCM_",
)  # fmt: skip
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_DATA_SETTINGS = ("MUSTER_CACHE", "MUSTER_STREAM_CACHE", "MUSTER_MAX_ROW_MIB")
_CARRIED_NAMES = (*_SEARCH_PATHS, *_DATA_SETTINGS, MEGATRON_HELPERS, NO_AUTO_PROGRESS, "NO_COLOR", "TERM")
# These name one host's hardware, or one process's place in some other job.
_LEFT_BEHIND = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_MPS_",
    "NCCL_HOSTID",
    "NCCL_COMM_ID",
    "TORCHELASTIC_",
    "WANDB_SERVICE",
)
_LEFT_BEHIND_ON_AZURE = ("NCCL_IB_HCA", "UCX_NET_DEVICES")
_FOR_CONTAINERS = ("SLURM", "SKYPILOT_", "ROCR_VISIBLE", "HIP_VISIBLE", "http_proxy", "https_proxy", "no_proxy")
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD")
_THE_IMAGES_OWN = (*_SEARCH_PATHS, "PYTHONHOME", "PYTHON_EXEC", "CUDA_HOME", "CUDA_PATH")


def carried(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that are forwarded to other hosts without being asked for."""
    behind = _LEFT_BEHIND + (_LEFT_BEHIND_ON_AZURE if "AISC_JOB_NAME" in environ else ())
    return {
        name: value
        for name, value in environ.items()
        if (name.startswith(_CARRIED_PREFIXES) or name in _CARRIED_NAMES) and not name.startswith(behind)
    }


def exported_for_ranks(exported: Mapping[str, str], *, has_container: bool) -> dict[str, str]:
    """Choose which of the environment variables that a command set before a launch must be sent to the ranks."""
    handled = {*_SHELLS_OWN, *_SEARCH_PATHS, "PYTHONPATH", *(_THE_IMAGES_OWN if has_container else ())}
    return {name: value for name, value in exported.items() if name not in handled and name.isidentifier()}


def with_forwarded(assignment: Assignment, own: dict[str, str]) -> dict[str, str]:
    """Return a host's `own` environment variables, with those of the launching shell if the host is remote."""
    if assignment.host.local:
        return dict(own)
    forwarded = assignment.forwarded.values
    env = own | forwarded | {"PWD": assignment.job.folder}
    for name in forwarded.keys() & _SEARCH_PATHS:  # The host's own entries still count, after the launcher's.
        env[name] = _joined(forwarded[name], own.get(name, ""))
    return env


def on_host(assignment: Assignment, own: dict[str, str]) -> dict[str, str]:
    """Return the environment variables from which the job starts, on a host whose agent has `own`."""
    job, remote = assignment.job, not assignment.host.local
    env = with_forwarded(assignment, own)
    if remote or job.script:  # `python`, and the tools that are installed beside it, are then the ranks' own.
        env["PATH"] = _joined(os.path.dirname(assignment.python), env.get("PATH", os.defpath))
    if job.conventions.folder_on_pythonpath and assignment.sets_up_network:
        env["PYTHONPATH"] = _joined(job.folder, env.get("PYTHONPATH", ""))
    before = env | own if remote else dict(env)

    def expand(found: re.Match[str]) -> str:
        return "$" if found[0] == "$$" else before.get(found[1] or found[2], "")

    for name, template in assignment.forwarded.templates.items():
        env[name] = re.sub(r"\$\$|\$(\w+)|\$\{(\w+)\}", expand, template)
    return env | job.env | assignment.host.env


def hub_mounts(env: Mapping[str, str], asked: Sequence[Mount]) -> list[Mount]:
    """Return a mount for the user's HF_HOME, which holds the Hub's login and cache, unless it has one."""
    home = env.get("HF_HOME", "")
    _, unmounted = into_container({"HF_HOME": home}, asked)
    return [Mount(path := os.path.normpath(home), path)] if unmounted and os.path.isdir(home) else []


def into_container(env: Mapping[str, str], mounts: Sequence[Mount]) -> tuple[dict[str, str], list[str]]:
    """Return a container's environment variables, and the names of those left out as their paths are not mounted."""

    def moved(path: str) -> str | None:
        for source, target, _ in sorted(mounts, key=lambda mount: -len(mount.source)):
            if (path + "/").startswith(source.rstrip("/") + "/"):
                return target + path[len(source) :]
        return None if path.startswith("/") else path

    wanted = carried(env) | {name: value for name, value in env.items() if name.startswith(_FOR_CONTAINERS)}
    kept, dropped = {}, []
    for name, value in sorted(wanted.items()):
        paths = [moved(path) for path in value.split(os.pathsep)] if value.startswith(("/", ".")) else [value]
        if name in _THE_IMAGES_OWN:
            continue
        if None not in paths or name.startswith("SLURM"):
            kept[name] = os.pathsep.join(filter(None, paths)) if None not in paths else value
        else:
            dropped.append(name)
    return kept, dropped


def _joined(*paths: str) -> str:
    return os.pathsep.join(dict.fromkeys(entry for path in paths for entry in path.split(os.pathsep) if entry))


def read_deepspeed_env(path: str) -> dict[str, str]:
    """Read a .deepspeed_env file as `ForwardedEnvironment.templates`.

    Under deepspeed, pdsh's remote shell removes quotes and expands `$NAME`, and users' files rely on both.
    """
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = file.read(1 << 20).split("\n")
    except (FileNotFoundError, IsADirectoryError):
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    templates = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        found = re.fullmatch(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*([^\0]*)", line)
        if not found:  # The line itself is not shown, because it may be part of a secret.
            raise UsageError(
                f"{path}:{number} does not set an environment variable", hint="write it as KEY=VALUE, in a UTF-8 file"
            )
        name, value = found.groups()
        value = re.sub(r"""^("[^"]*"|'[^']*'|[^\s'"]*)\s+#.*""", r"\1", value)
        quote = value[0] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else ""
        value = value[1:-1] if quote else value
        templates[name] = (
            value.replace("$", "$$") if quote == "'" else re.sub(r"\$\$", "$$$$", value).replace("\\$", "$$")
        )
    return templates
