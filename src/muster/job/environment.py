"""Which variables travel to other hosts."""

import os
import re
from collections.abc import Mapping, Sequence

from muster.errors import UsageError
from muster.job.model import Job, Mount

# --megatron-helpers travels as a variable, and so reaches the jobs that a task launches too.
MEGATRON_HELPERS = "MUSTER_MEGATRON_HELPERS"
# What a command or a task tells the jobs that it launches. `takeover/settings.py` has the rest.
TASK_RUN = "MUSTER_TASK_RUN"
TASK_SECRETS = "MUSTER_TASK_SECRETS"  # the names of the variables that are secret
TASK_FOLDER = "MUSTER_TASK"  # in which they leave these:
TASK_VERDICT_FILE, TASK_JOB_FILES = "verdict", "job-"

_CARRIED_PREFIXES = (
    "ACCELERATE_", "CUBLAS", "CUDA_", "CUDNN_", "DEEPSPEED_", "DS_", "FI_", "GLOO_", "HF_", "HUGGING", "MKL_", "MLFLOW",
    "MV2", "NCCL", "NVSHMEM_", "NVTE_", "OMP_", "OPENBLAS_NUM", "PYTHON", "PYTORCH_", "RCCL_", "TOKENIZERS_", "TORCH",
    "TRANSFORMERS_", "TRITON_", "UCX", "WANDB_",
)  # fmt: skip
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
_CARRIED_NAMES = (*_SEARCH_PATHS, "MUSTER_CACHE", MEGATRON_HELPERS, "NO_COLOR", "TERM")
# These name one host's hardware, or one process's place in some other job.
_LEFT_BEHIND = ("CUDA_VISIBLE_DEVICES", "CUDA_MPS_", "NCCL_HOSTID", "NCCL_COMM_ID", "TORCHELASTIC_", "WANDB_SERVICE")
_LEFT_BEHIND_ON_AZURE = ("NCCL_IB_HCA", "UCX_NET_DEVICES")
_FOR_CONTAINERS = ("SLURM", "SKYPILOT_", "ROCR_VISIBLE", "HIP_VISIBLE", "http_proxy", "https_proxy", "no_proxy")
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD")
_THE_IMAGES_OWN = (*_SEARCH_PATHS, "PYTHONHOME", "PYTHON_EXEC", "CUDA_HOME", "CUDA_PATH")


def carried(environ: Mapping[str, str]) -> dict[str, str]:
    behind = _LEFT_BEHIND + (_LEFT_BEHIND_ON_AZURE if "AISC_JOB_NAME" in environ else ())
    return {
        name: value
        for name, value in environ.items()
        if (name.startswith(_CARRIED_PREFIXES) or name in _CARRIED_NAMES) and not name.startswith(behind)
    }


def to_carry(job: Job, changed: Mapping[str, str]) -> dict[str, str]:
    """Of the variables that a command set before a launch, choose those that must be sent to the ranks by name."""
    handled = {*_SHELLS_OWN, *_SEARCH_PATHS, "PYTHONPATH", *(_THE_IMAGES_OWN if job.container else ())}
    return {name: value for name, value in changed.items() if name not in handled and name.isidentifier()}


def on_host(job: Job, python: str, own: dict[str, str], *, many: bool) -> dict[str, str]:
    """The variables that a job starts from on a host whose agent has `own`."""
    env = dict(own)
    remote = not job.hosts[0].local
    if remote:
        env |= job.carried
        env["PWD"] = job.folder
        for name in job.carried.keys() & _SEARCH_PATHS:  # a host's own entries still count, after the launcher's
            env[name] = _joined(job.carried[name], own.get(name, ""))
    if remote or job.script:  # `python`, and the tools installed beside it, are then the ranks' own
        env["PATH"] = _joined(os.path.dirname(python), env.get("PATH", os.defpath))
    if job.dialect == "deepspeed" and many and not job.join:
        env["PYTHONPATH"] = _joined(job.folder, env.get("PYTHONPATH", ""))
    before = env | own if remote else dict(env)

    def expand(found: re.Match[str]) -> str:
        return "$" if found[0] == "$$" else before.get(found[1] or found[2], "")

    env |= {name: re.sub(r"\$\$|\$(\w+)|\$\{(\w+)\}", expand, value) for name, value in job.templates.items()}
    return env | job.env


def into_container(env: Mapping[str, str], mounts: Sequence[Mount]) -> tuple[dict[str, str], list[str]]:
    """What a container gets of a host's variables, and the names of those whose paths would mean nothing inside."""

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
    """As `Job.templates`. pdsh's remote shell removed quotes and expanded `$NAME`, and files are written for that."""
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
        if not found:  # the line itself is not shown: it may be part of a secret
            raise UsageError(f"{path}:{number} is not a variable", hint="write it as KEY=VALUE, in a UTF-8 file")
        name, value = found.groups()
        value = re.sub(r"""^("[^"]*"|'[^']*'|[^\s'"]*)\s+#.*""", r"\1", value)
        quote = value[0] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else ""
        value = value[1:-1] if quote else value
        templates[name] = (
            value.replace("$", "$$") if quote == "'" else re.sub(r"\$\$", "$$$$", value).replace("\\$", "$$")
        )
    return templates
