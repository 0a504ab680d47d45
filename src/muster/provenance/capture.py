"""Records a launch and its code. This reads the user's disk and runs git, so a coordinator does it in a child."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping, Sequence

from muster import __version__
from muster.job import environment
from muster.job.devices import VISIBLE_DEVICES
from muster.job.model import Invocation, Job
from muster.provenance import code, git, record
from muster.provenance.redaction import MASK, Redactor

_MOST_VALUE_CHARACTERS = 8192
_ALSO_RECORDED = (VISIBLE_DEVICES, "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "LD_PRELOAD", "VIRTUAL_ENV")
# Scripts read these, and they say nothing of a run, or Muster gives each rank its own.
_NOT_RECORDED = re.compile(
    r"_|HOME|USER|LOGNAME|PWD|OLDPWD|SHLVL|SHELL|TERM|NO_COLOR|HOSTNAME|LANG|TMPDIR|(LOCAL_|GROUP_|NODE_)?RANK"
    r"|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|(SLURM|SKYPILOT|OMPI|PMI|SSH)_.*|MUSTER_(TASK.*|HOME|TOKEN)"
)
# A variable's name in quotes, as in Python; after `env:`, as in Hydra's settings; or after `$`, as in a shell.
_MENTION = re.compile(r"""(?:["']|\$\{|env:)([A-Za-z_]\w*)(?![\w ])|\$(\w+)""")
_PLAIN_VALUE = re.compile(r"(?i)[-+\d.e,]{0,12}|[a-z]{1,5}|/[\w./:-]*")  # A number, a word such as INFO, or a path.


def record_launch(run_folders: Sequence[str], invocation: Invocation, job: Job, *, with_code: bool = True) -> None:
    """Write the record into each run. Nothing is raised, because a job can do without its record."""
    with contextlib.suppress(OSError):
        redactor = _redactor(invocation, job)
        launch = describe_launch(invocation, job, redactor)
        for folder in run_folders:
            record.write_launch(folder, launch)
        if with_code:
            found = code.read_code(invocation.folder, _words(invocation), redactor)
            for folder in run_folders:
                record.write_code(folder, found)


def record_start(run_folder: str, invocation: Invocation, job: Job) -> None:
    """Record the code again as a submitted job starts, if it runs in the directory from which it was submitted.

    The files there may have been edited while the job waited in the queue.
    """
    launch = record.read_launch(run_folder)
    if launch and launch.folder == invocation.folder:
        with contextlib.suppress(OSError):
            record.write_code(run_folder, code.read_code(launch.folder, _words(invocation), _redactor(invocation, job)))


def describe_launch(invocation: Invocation, job: Job, redactor: Redactor) -> record.Launch:
    """Return the launch as it is stored."""
    program = invocation.words[invocation.program_at :]
    variables = variables_that_matter(invocation.folder, _words(invocation), redactor, os.environ | job.env)
    # Where `--env KEY=VALUE` has a secret, the command is stored as if it had taken that from the shell.
    secret = {name: MASK for name, value in job.env.items() if redactor.variable(name, value) != value}
    flags = _without_secrets(invocation.words[: invocation.program_at], secret)
    named = {word.removeprefix("--env=") for word in flags} & secret.keys() | _taken_from_shell(invocation, job)
    variables |= {name: secret.get(name) or job.env[name] for name in named}
    return record.Launch(
        (*redactor.arguments(flags), *redactor.arguments(program)),
        invocation.folder,
        invocation.program_at,
        dict(sorted(variables.items())),
        tuple(redactor.arguments(invocation.defaults)),
        __version__,
        tuple(sorted(name for name in (variables.keys() & job.env.keys()) - named if job.env[name] != os.getenv(name))),
    )


def variables_that_matter(
    folder: str, words: Sequence[str], redactor: Redactor, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables of `environ` that training libraries read, or that the user's script names."""
    names = {*environment.carried(environ), *_ALSO_RECORDED}
    room = code.MOST_BYTES
    for path in code.nearby_source(folder, words):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            text = git.as_text(file.read(min(room, code.MOST_FILE_BYTES)))
            names.update(found[1] or found[2] for found in _MENTION.finditer(text))
            room -= len(text)
    return {
        # `muster rerun` must not set a variable to a part of its value, so one that is too long is masked.
        name: redactor.variable(name, value) if len(value) <= _MOST_VALUE_CHARACTERS else MASK
        for name, value in environ.items()
        if name in names and not _NOT_RECORDED.fullmatch(name)
    }


def _without_secrets(flags: Sequence[str], secret_variables: dict[str, str]) -> list[str]:
    """Drop the values of secret variables, and --notify's command, which often holds the URL of a webhook."""
    kept = []
    for before, word in zip(["", *flags], flags, strict=False):
        flag, equals, value = word.partition("=")
        if before == "--notify" or (flag == "--notify" and equals):
            word = MASK if before == "--notify" else f"--notify={MASK}"
        elif before == "--env" and flag in secret_variables:
            word = flag
        elif flag == "--env" and value.partition("=")[0] in secret_variables:
            word = f"--env={value.partition('=')[0]}"
        kept.append(word)
    return kept


def _redactor(invocation: Invocation, job: Job) -> Redactor:
    # `--env KEY` is the way to pass a secret that stays off the command line, whatever its name.
    forwarded = [name for name in _taken_from_shell(invocation, job) if not _PLAIN_VALUE.fullmatch(job.env[name])]
    return Redactor(os.environ | job.env, [*job.secrets, *forwarded])


def _taken_from_shell(invocation: Invocation, job: Job) -> set[str]:
    flags = (*invocation.words[1 : invocation.program_at], *invocation.defaults)
    return {word.removeprefix("--env=") for word in flags} & job.env.keys() & os.environ.keys()


def _words(invocation: Invocation) -> Sequence[str]:
    return invocation.words[invocation.program_at :] or sys.argv[1:]  # `api/launcher.py` puts the caller's files there.
