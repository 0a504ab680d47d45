"""Works out the command and environment that run a run again, and what has changed since it ran."""

import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from muster import __version__
from muster.errors import UsageError
from muster.protocol.events import Submitted
from muster.provenance import arguments, capture, code, compare
from muster.provenance.facts import Facts
from muster.provenance.record import Launch
from muster.provenance.redaction import MASK, Redactor

# These say where this shell's programs and libraries are, so a rerun does not restore them.
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "VIRTUAL_ENV", "PYTHONHOME", "PYTHON_EXEC", "CUDA_HOME")
_VERSIONS = """
import importlib.metadata, json, platform
found = {(each.metadata["Name"] or "").lower().replace("_", "-").replace(".", "-"): each.version
         for each in reversed(list(importlib.metadata.distributions()))}
print(json.dumps({**found, "python": platform.python_version()}))
"""


class Rerun(NamedTuple):
    """A command that is ready to be run."""

    flags: list[str]  # The words from the command's name up to the script.
    program: list[str]  # The script and its arguments.
    folder: str
    restored: dict[str, str]  # The environment variables to add to this shell's.

    @property
    def words(self) -> list[str]:
        return [*self.flags, *self.program]


class _Missing(NamedTuple):
    """Masked values of one kind that have not been given again, and how to give them."""

    names: list[str]
    hint: str


def redactor_for(launch: Launch) -> Redactor:
    """Return a redactor that masks what the run's own did, so that its masked lines can be found again."""
    return Redactor(os.environ, [name for name, value in launch.environment.items() if value == MASK])


def prepare(launch: Launch, more: Sequence[str], notify: str | None, redactor: Redactor) -> Rerun:
    """Return the recorded command with `more` arguments. Raise if a masked value has not been given again."""
    missing: list[_Missing] = []
    flags = _with_notify(launch.command[: launch.program_at], notify, missing)
    script, *recorded = launch.command[launch.program_at :]
    if masked := [word for word in [*flags, script] if MASK in word]:
        missing.append(_Missing(masked, "`muster show` prints the command; type it again with the value"))
    program = [script, *_with_more(recorded, more, redactor, missing)]
    restored = _restored(launch, missing)
    if missing:
        names = ", ".join(name for each in missing for name in each.names)
        each_of = "each of " if len(missing) > 1 or len(missing[0].names) > 1 else ""
        hint = "; ".join(each.hint for each in missing)
        raise UsageError(f"{each_of}{names} may have held a secret, and was not recorded", hint=hint)
    return Rerun(flags, program, launch.folder, restored)


def lacks_its_allocation(launch: Launch, submitted: Submitted | None) -> bool:
    """Return whether the run was started in the user's own Slurm allocation, and this shell is in none."""
    was_submitted = "--on" in arguments.settings([*launch.defaults, *launch.command[: launch.program_at]])
    return bool(submitted and submitted.engine == "slurm" and not was_submitted and not os.getenv("SLURM_JOB_ID"))


def for_one_task(rerun: Rerun, submitted: Submitted | None) -> Rerun:
    """Return the rerun with only the run's own index, if the run is a task of a Slurm job array."""
    if not submitted or submitted.engine != "slurm" or not (index := submitted.id.partition("_")[2]):
        return rerun
    # The last --array wins, however an earlier one is spelled, and also over $SBATCH_ARRAY_INX.
    flags = [word for word in rerun.flags if not re.fullmatch(r"--sbatch=--array=\S*", word)]
    end = len(flags)
    while flags[end - 1] in ("-m", "--module", "--"):
        end -= 1
    return rerun._replace(flags=[*flags[:end], f"--sbatch=--array={index}", *flags[end:]])


def _with_notify(flags: Sequence[str], notify: str | None, missing: list[_Missing]) -> list[str]:
    kept = [word for group in arguments.groups(flags) if group[0].partition("=")[0] != "--notify" for word in group]
    if notify is None and len(kept) < len(flags):
        hint = "give --notify COMMAND again, or --notify '' to do without"
        missing.append(_Missing(["the command of --notify"], hint))
    return [kept[0], f"--notify={notify}", *kept[1:]] if notify else kept


def _with_more(recorded: Sequence[str], more: Sequence[str], redactor: Redactor, missing: list[_Missing]) -> list[str]:
    """Put each of `more` in the place of the masked argument that it matches, and the rest at the end."""
    left = arguments.groups(more)
    words, lacking = [], []
    for group in arguments.groups(recorded):
        if any(MASK in word for word in group):
            wanted = arguments.settings(group)
            given = next((each for each in left if _gives(each, wanted, redactor)), None)
            if given is None:
                lacking.append(" ".join(group))
            else:
                left.remove(group := given)
        words += group
    if lacking:
        hint = f"run `muster rerun RUN -- {' '.join(lacking).replace(MASK, 'VALUE')}`"
        missing.append(_Missing([f"`{each}`" for each in lacking], hint))
    return [*words, *(word for group in left for word in group)]


def _gives(group: list[str], wanted: dict[str, str], redactor: Redactor) -> bool:
    if "argument 1" in wanted:  # A word without a name is known only by how it is masked.
        return arguments.settings(redactor.arguments(group)) == wanted
    return arguments.settings(group).keys() == wanted.keys()


def _restored(launch: Launch, missing: list[_Missing]) -> dict[str, str]:
    not_restored = {*os.environ, *SEARCH_PATHS, *launch.overridden}
    lacking = {
        name: value
        for name, value in launch.environment.items()
        # The old value could name a GPU that is now someone else's.
        if name not in not_restored and not name.endswith("_VISIBLE_DEVICES")
    }
    if secret := [name for name, value in lacking.items() if MASK in value]:
        hint = f"export {', '.join(secret)} again, or run `{'= '.join(secret)}= muster rerun` to do without"
        missing.append(_Missing(secret, hint))
    return lacking


def changes_since(
    facts: Facts, rerun: Rerun, defaults: Sequence[str], python: str, redactor: Redactor, *, exact: bool
) -> compare.Comparison:
    """Compare a run with its rerun, whose ranks would use `python`. With `exact`, the code is the same.

    `defaults` has the `--env` flags that pyproject.toml would give the rerun.
    """
    launch = facts.launch
    assert launch
    found = compare.Comparison({}, [], [])
    command = (*launch.command[: launch.program_at], *redactor.arguments(rerun.program))
    settings = map(compare.launch_settings, (launch, launch._replace(command=command)))
    found.sections["arguments"] = compare.differences(*settings)
    # A task file's values are taken to be the same, since an edit to that file is listed with the code.
    from_task = {*launch.overridden} - arguments.variables(launch.defaults).keys()
    environ = os.environ | rerun.restored | {name: launch.environment[name] for name in from_task}
    environ |= arguments.variables([*defaults, *rerun.flags])
    variables = capture.variables_that_matter(launch.folder, rerun.program, redactor, environ)
    for name in launch.environment.keys() & environ.keys():
        variables[name] = MASK if launch.environment[name] == MASK else redactor.variable(name, environ[name])
    found.sections["environment"] = compare.differences(launch.environment, variables)
    found.sections["code"] = []
    if not exact and facts.code:
        compare.add_code(found, facts.code, code.read_code(launch.folder, rerun.program, redactor), redactor)
    elif not exact:
        found.doubts.append("the run has no record of its code")
    found.sections["packages"] = _package_changes(facts, python, os.environ | rerun.restored, found.doubts)
    if launch.muster != __version__:
        found.sections["packages"].append(compare.Difference("muster-train", launch.muster, __version__))
    return found


def _package_changes(facts: Facts, python: str, env: Mapping[str, str], doubts: list[str]) -> list[compare.Difference]:
    """Compare the recorded versions with those that are installed on this machine."""
    launch = facts.launch
    flags = arguments.settings([*launch.defaults, *launch.command[: launch.program_at]]) if launch else {}
    is_elsewhere = "--image" in flags or flags.get("--on") in ("kubernetes", "sky")
    if is_elsewhere or not facts.packages:
        why = "they are not on this machine" if is_elsewhere else "the run has no record of them"
        doubts.append(f"packages are not compared, since {why}")
        return []
    if "--python" in flags:
        python = facts.hosts[0].executable
    try:
        listing = subprocess.run(
            [python, "-c", _VERSIONS], stdin=subprocess.DEVNULL, capture_output=True, timeout=60, cwd="/", env=env
        )
        installed = json.loads(listing.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError):
        doubts.append(f"packages are not compared, since {python} cannot list them here")
        return []
    if len(facts.hosts) > 1:
        doubts.append("packages are compared on this machine alone")
    # A module that no distribution is named after was recorded with its own `__version__`, which is not listed here.
    known = {name: version for name, version in facts.packages.items() if name in installed}
    return compare.differences(known, {name: installed[name] for name in known})
