"""Suggests what to type instead of an unknown command, a flag of another launcher, or a script that is not Python."""

import os
import re
from collections.abc import Collection, Iterable

from muster.errors import UsageError

_RANK_COUNTS = ("nproc_per_node", "num_gpus", "num_processes", "nproc", "np", "devices")
_FLAGS_OF = {
    "torchrun": (
        "master_port", "master_addr", "node_rank", "standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_id",
        "local_addr", "role", "tee", "redirects", "log_dir", "local_ranks_filter", "monitor_interval", "numa_binding",
        "rdzv_conf", "nproc_per_node",
    ),
    "deepspeed": (
        "num_nodes", "no_local_rank", "no_ssh", "launcher", "ssh_port", "bind_cores_to_rank", "autotuning", "num_gpus",
    ),
    "accelerate launch": (
        "config_file", "multi_gpu", "mixed_precision", "num_machines", "machine_rank", "main_process_ip",
        "main_process_port", "use_deepspeed", "use_fsdp", "gpu_ids", "cpu", "dynamo_backend", "zero_stage",
        "deepspeed_config_file", "num_processes",
    ),
}  # fmt: skip
_RECIPES = ("dpo", "pretrain", "reward", "sft", "summarize")
_LAUNCHERS = (
    "torchrun", "deepspeed", "accelerate", "mpirun", "mpiexec", "srun", "tune", "trl", "axolotl", "llamafactory-cli",
    "litgpt", "swift", "xtuner", "fabric",
)  # fmt: skip
_LAUNCHER_MODULES = (
    "torch.distributed.run", "torch.distributed.launch", "deepspeed.launcher.runner", "accelerate.commands.launch",
)  # fmt: skip
# What other tools call Muster's commands.
_SYNONYMS = {"status": "ps", "list": "ps", "queue": "ps", "cancel": "stop", "launch": "run", "start": "run"}


def for_flag(flag: str, command: str, known: Collection[str]) -> str:
    """Return the hint for a flag that `command` does not have."""
    import difflib

    name = flag.lstrip("-").replace("-", "_")
    owner = next((launcher for launcher, flags in _FLAGS_OF.items() if name in flags), None)
    if command == "muster exec" and owner:
        other = ", or write -n N for N ranks on each host" if name in _RANK_COUNTS else ""
        return f"that flag belongs to {owner}: put it after `{owner}` in the command{other}"
    if name in _RANK_COUNTS:
        other = f", or keep the flag and write `muster {owner}`" if owner else ""
        return f"write -n N for N ranks on each host{other}"
    if owner:
        return f"that flag belongs to {owner}: write `muster {owner} {flag} ...`"
    opposite = "--" + (name.removeprefix("no_") if name.startswith("no_") else f"no_{name}").replace("_", "-")
    if opposite in known and opposite != "--no-defaults":
        return f"leave out {opposite}; if [tool.muster] in pyproject.toml sets it, --no-defaults ignores that table"
    if close := difflib.get_close_matches(flag, list(known), n=1, cutoff=0.75):
        return f"did you mean {close[0]}?"
    return f"the script's flags go after it; see `{command} --help`"


def unknown_command(word: str, commands: Iterable[str]) -> UsageError:
    """Return the error for a first word that is neither one of Muster's commands nor a program."""
    import difflib

    if word.startswith("-"):
        hint = "flags come after the command: `muster run FLAGS train.py`, or `muster exec FLAGS -- COMMAND`"
    elif word.endswith((".py", ".yaml", ".yml")) or os.path.isfile(word) or not {"/", "=", " "}.isdisjoint(word):
        hint = for_program(word)
    elif word in ("source", "."):
        hint = "only a shell can source a file: write `muster bash FILE`"
    elif word in _SYNONYMS:
        hint = f"did you mean `muster {_SYNONYMS[word]}`?"
    elif word in _LAUNCHERS:
        hint = f"{word} is not on PATH: activate the environment that has it"
    elif close := difflib.get_close_matches(word.lower(), [*commands, "accelerate", "python"], n=1):
        hint = f"did you mean `muster {close[0]}`?"
    else:
        hint = f"no program of that name is on PATH either; the commands are: {', '.join(commands)}"
    return UsageError(f"unknown command {word!r}", hint=hint)


def for_program(word: str) -> str:
    """Return the hint for a word that cannot be run as a program."""
    if re.match(r"[A-Za-z_]\w*=", word):
        return "put environment variables before `muster`"
    if " " in word and not os.path.exists(word):
        return "leave out the quotes, or write `muster bash -c '...'` for a line of shell"
    if word.endswith(".py"):
        return f"write `muster run {word}`; if the script starts its own ranks, write `muster python {word}`"
    if word.endswith((".yaml", ".yml")):
        return f"write `muster run {word}`"
    if os.path.isfile(word):
        return f"write `muster {_as_command(word)}`"
    return "check its name" if "/" in word else "check its name, and that it is on PATH"


def check_script(script: str, *, is_run: bool) -> None:
    """Raise if what was given as a Python script is a launcher, an interpreter or a shell script."""
    if not os.path.exists(script):
        if script in _LAUNCHERS:
            command = "accelerate launch" if script == "accelerate" else script
            raise UsageError(f"{script} is a launcher, not a script", hint=f"write `muster {command} ...`")
        if re.fullmatch(r"python[\d.]*", script):
            hint = f"leave that word out; or, if the program starts its own ranks, write `muster {script} ...`"
            raise UsageError(f"{script} is not a script", hint=hint)
        if script in ("bash", "sh"):
            raise UsageError(f"{script} is not a Python script", hint=f"write `muster {script} ...`")
    elif is_run and script.endswith((".sh", ".bash")):
        raise UsageError(
            f"{script} is a shell script, not a Python script",
            hint=f"write `muster {_as_command(script)}` to run it once, and Muster takes over the launcher inside",
        )


def check_module(module: str) -> None:
    """Raise if the module is a recipe that Muster does not have."""
    package, _, name = module.rpartition(".")
    folder = os.path.join(os.path.dirname(os.path.dirname(__file__)), "recipes")
    if package == "muster.recipes" and not os.path.exists(os.path.join(folder, f"{name}.py")):
        recipes = ", ".join(_RECIPES)
        raise UsageError(f"Muster has no recipe {name!r}", hint=f"{package} has: {recipes}")


def check_not_launcher(module: str) -> None:
    """Raise if the module, which several ranks may be about to run, is a launcher."""
    if module in _LAUNCHER_MODULES:
        raise UsageError(
            f"{module} is a launcher, so each rank would run the whole job",
            hint=f"write `muster python -m {module} ...`, which runs it once and takes it over",
        )


def _as_command(path: str) -> str:
    if not os.access(path, os.X_OK):
        return f"bash {path}"
    return path if "/" in path else f"./{path}"
