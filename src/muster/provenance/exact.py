"""Moves a rerun into a copy of the recorded code, so that it neither imports from the working tree nor writes to it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence

from muster import formatting
from muster.errors import MusterError
from muster.paths import home_folder
from muster.provenance import checkout, git
from muster.provenance.code import SETTINGS, SOURCE, is_installed, is_under, named_files
from muster.provenance.copy_paths import CopyPaths
from muster.provenance.facts import Facts
from muster.provenance.record import Code
from muster.provenance.rerun import SEARCH_PATHS, Rerun

COPIES = "reruns"  # In MUSTER_HOME. `muster clean` leaves them alone, because they hold the jobs' output.


def is_copy(folder: str) -> bool:
    """Return whether a directory lies in a copy that `move_to_copy` made."""
    return is_under(folder, os.path.realpath(os.path.join(home_folder(), COPIES)))


def move_to_copy(
    rerun: Rerun,
    facts: Facts,
    code: Code,
    files: dict[str, str | None],
    links: Sequence[str],
    say: Callable[[str], None],
) -> Rerun:
    """Make the copy, say how it differs from the original, and return the rerun as it runs there."""
    copy = _make_copy(facts.run.name, code, files, rerun.folder, links)
    flags = [rerun.flags[0], *map(copy.argument, rerun.flags[1:])]
    moved = Rerun(flags, list(map(copy.argument, rerun.program)), copy.folder, _variables(rerun, facts, copy))
    for warning in _warnings(rerun, facts, code, copy):
        say(formatting.printable(warning))
    if copy.lacking:
        names, first = formatting.listing(list(copy.lacking)), next(iter(copy.lacking))
        say(f"the copy lacks {names}, which git does not hold; if the job reads that, add `--link {first}`")
    elif not links:
        say("the copy has nothing that git ignores, such as data; `--link PATH` adds that")
    return moved


def _make_copy(run: str, code: Code, files: dict[str, str | None], launched_in: str, links: Sequence[str]) -> CopyPaths:
    parent = os.path.join(home_folder(), COPIES)
    try:
        os.makedirs(parent, exist_ok=True)
        top = tempfile.mkdtemp(prefix=f"{run}-", dir=parent)
    except OSError as error:
        raise MusterError(f"cannot make a directory in {parent}: {error.strerror}") from None
    copy = CopyPaths(code.root, launched_in, top)
    try:
        checkout.rebuild(code, files, copy.root, top)
        os.makedirs(copy.folder, exist_ok=True)
        for path in links:
            copy.link(path)
    except BaseException as error:
        shutil.rmtree(top, ignore_errors=True)
        if isinstance(error, OSError):
            raise MusterError(f"cannot write the run's code to {top}: {error}") from None
        raise
    return copy


def _variables(rerun: Rerun, facts: Facts, copy: CopyPaths) -> dict[str, str]:
    """Return the variables to set, with their paths into the working tree changed to the copy's."""
    assert facts.launch
    before = os.environ | rerun.restored
    after = {
        name: copy.search_path(value) if name in (*SEARCH_PATHS, "PYTHONPATH") else copy.argument(value)
        for name, value in before.items()
        if name in facts.launch.environment or name == "PYTHONPATH"
    }
    # An editable install would lead the ranks back to the working tree. Python finds the script's own directory itself.
    script = copy.absolute(rerun.program[0])
    script_folder = rerun.folder if rerun.flags[-1] in ("-m", "--module") else os.path.dirname(script)
    imported = [copy.absolute(folder) for folder in facts.import_folders]
    if added := [copy.path_for(folder) for folder in imported if copy.has(folder) and folder != script_folder]:
        entries = [*filter(None, after.get("PYTHONPATH", "").split(os.pathsep)), *added]
        after["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))
    return rerun.restored | {name: value for name, value in after.items() if value != before.get(name)}


def _warnings(rerun: Rerun, facts: Facts, code: Code, copy: CopyPaths) -> Iterator[str]:
    """Yield each way in which the job may still run other code than the record's, or reach the working tree."""
    if not code.commit:
        yield "the run had no git commit, so the copy has only its script, the files that it named, and those beside it"
    if lines := [f"{path}:{number}" for path, numbers in code.masked.items() for number in numbers]:
        yield f"masked in the record, and so taken from the working tree as it is now: {formatting.listing(lines)}"
    named = [path for path in named_files(rerun.folder, rerun.program) if not copy.is_inside(path)]
    imported = [folder for folder in facts.import_folders if _is_users_folder(folder) and not copy.has(folder)]
    if outside := [copy.absolute(path) for path in (*named, *imported) if not is_installed(path)]:
        yield f"not in the record, and so used as it is now: {formatting.listing(outside)}"
    if naming := _files_that_name(code.root, copy.root):
        yield f"the job may still use {code.root}, since that path is written in {formatting.listing(naming)}"


def _is_users_folder(folder: str) -> bool:
    """Return False for a directory that only another host has, and for those that Muster gives to the ranks."""
    is_musters = any(os.path.exists(os.path.join(folder, name)) for name in ("muster", "sitecustomize.py"))
    return os.path.isdir(folder) and not is_musters


def _files_that_name(original: str, copy: str) -> list[str]:
    """Return the code and settings in the copy that hold the working tree's path, as a script that does `cd` may."""
    spellings = [original]
    if original.startswith(home := os.path.expanduser("~/")):
        spellings += [f"{prefix}/{original.removeprefix(home)}" for prefix in ("~", "$HOME", "${HOME}")]
    patterns = [f"-e{spelling}" for spelling in spellings]
    names = [f"*{suffix}" for suffix in (*SOURCE, *SETTINGS, ".json")]
    with contextlib.suppress(git.GitError):  # grep also fails if it finds nothing.
        return git.paths(copy, "grep", "--no-index", "-I", "-l", "-F", "-w", *patterns, "--", *names)
    return []
