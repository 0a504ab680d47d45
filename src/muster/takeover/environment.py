"""Puts launch interception into a command's environment, and takes it out again for the ranks."""

import os
import sys
from collections.abc import Mapping, MutableMapping

import muster
from muster.job.environment import TASK_FOLDER, TASK_RUN
from muster.rank.takeover import env_vars
from muster.system import processes

_PACKAGE = os.path.dirname(os.path.abspath(muster.__file__))
_KEEP_HOOK = os.path.join(_PACKAGE, "takeover", "keep_hook.bash")
_USERS_BASH_ENV = "MUSTER_USERS_BASH_ENV"

# These Python programs may launch ranks. Their shims put the hook back if a script has replaced PYTHONPATH.
_PYTHON_PROGRAMS = (
    "python", "python3", *(f"python3.{minor}" for minor in range(8, 16)), "torchrun", "deepspeed", "ds", "accelerate",
    "accelerate-launch", "axolotl", "fabric", "litgpt", "llamafactory-cli", "swift", "trl", "tune", "uv", "xtuner",
)  # fmt: skip
# These resolve a name to a path, which may be stored or used on another host. So their shims take the shims off PATH.
_RESOLVING_PROGRAMS = ("which", "srun", "sbatch", "salloc", "mpirun", "mpiexec")

# The shim's shell variables have a prefix, so that they cannot overwrite an environment variable of the user's.
_SHIM = """\
_m_name=${0##*/} _m_shims=${0%/*}
case ${PYTHONPATH-} in
  "$_m_boot" | "$_m_boot":* | "$_m_boot/" | "$_m_boot/":*) ;;
  *) export PYTHONPATH="$_m_boot${PYTHONPATH:+:$PYTHONPATH}" ;;
esac
# A version manager's own shim may look along PATH again and come back here, so each program is tried once.
case ${MUSTER_SHIM_TRIED-} in "$$ $_m_name:"*) ;; *) MUSTER_SHIM_TRIED="$$ $_m_name:" ;; esac
_m_rest=$PATH: _m_others= _m_program=
while [ -n "$_m_rest" ]; do
  _m_folder=${_m_rest%%:*} _m_rest=${_m_rest#*:}
  [ ! "${_m_folder:-.}" -ef "$_m_shims" ] || continue
  _m_others=$_m_others:$_m_folder _m_candidate=${_m_folder:-.}/$_m_name
  case $MUSTER_SHIM_TRIED in *":$_m_candidate:"*) continue ;; esac
  if [ -z "$_m_program" ] && [ -f "$_m_candidate" ] && [ -x "$_m_candidate" ]; then _m_program=$_m_candidate; fi
done
[ -n "$_m_program" ] || { echo "$_m_name: command not found" >&2; exit 127; }
case " $_m_resolving " in *" $_m_name "*) PATH=${_m_others#:} ;; esac
export MUSTER_SHIM_TRIED="$MUSTER_SHIM_TRIED$_m_program:"
exec "$_m_program" "$@"
"""


def with_interception(env: Mapping[str, str], folder: str) -> dict[str, str]:
    """Write the shims into `folder`, and return `env` with them and the hook in place."""
    env = env_vars.with_boot(env) | {
        TASK_FOLDER: folder,
        env_vars.MUSTER_PYTHON: sys.executable,
        env_vars.MUSTER_PATH: os.path.dirname(_PACKAGE),
    }
    # In an allocation of several nodes, a script may pass `$(command -v python)` to nodes that lack the shims.
    has_other_nodes = env.get("SLURM_JOB_NUM_NODES", "1") != "1"
    users_bash_env = env.get("BASH_ENV", "")
    # Muster leaves BASH_ENV alone if it needs expanding, which bash does and `keep_hook.bash` does not. It also does so
    # if other nodes use the user's file, since a node that lacks ours would then read neither.
    is_already_set = users_bash_env == _KEEP_HOOK
    if (
        not is_already_set
        and {"$", "`"}.isdisjoint(users_bash_env + _KEEP_HOOK)
        and not (has_other_nodes and users_bash_env)
    ):
        env |= {"BASH_ENV": _KEEP_HOOK, _USERS_BASH_ENV: users_bash_env}
    if has_other_nodes or os.pathsep in folder:
        return env
    shims = _shims(folder)
    _write_shims(shims, env)
    return env | {"PATH": shims + os.pathsep + env.get("PATH", os.defpath)}


def remove_interception(env: MutableMapping[str, str]) -> None:
    """Restore `env` to what the command would have had without Muster."""
    shims = _shims(env.get(TASK_FOLDER, ""))
    if "PATH" in env and TASK_FOLDER in env:
        env["PATH"] = os.pathsep.join(entry for entry in env["PATH"].split(os.pathsep) if entry != shims)
    env_vars.remove_boot(env)
    users_bash_env = env.pop(_USERS_BASH_ENV, "")
    if env.get("BASH_ENV") == _KEEP_HOOK:
        del env["BASH_ENV"]
        if users_bash_env:
            env["BASH_ENV"] = users_bash_env
    for name in (TASK_RUN, *env_vars.ALL):
        env.pop(name, None)
    for function in ("muster", "torchrun", "deepspeed", "command"):  # `tasks/strict.bash` exports these.
        name = f"BASH_FUNC_{function}%%"
        if "muster" in env.get(name, "").lower():
            del env[name]


def _shims(folder: str) -> str:
    return os.path.join(folder, "bin")


def _write_shims(shims: str, env: Mapping[str, str]) -> None:
    """Make a shim only for a program that exists, so that a script which looks for one gets the usual answer."""
    import shlex

    # dash would drop exported bash functions from the environment. With -p, bash passes them on and reads no BASH_ENV.
    shell = "/bin/bash -p" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
    settings = f"_m_boot={shlex.quote(env_vars.BOOT)} _m_resolving='{' '.join(_RESOLVING_PROGRAMS)}'"
    os.mkdir(shims)
    script = os.path.join(os.path.dirname(shims), "shim")
    with open(os.open(script, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
        file.write(os.fsencode(f"#!{shell}\n{settings}\n{_SHIM}"))
    for name in (*_PYTHON_PROGRAMS, *_RESOLVING_PROGRAMS):
        if processes.which(name, env):
            os.symlink(script, os.path.join(shims, name))
