"""`muster rerun`: runs a run's command again."""

import argparse
import json
import os

from muster import cli, formatting
from muster.cli import defaults
from muster.cli.parser import RunParser
from muster.display import provenance
from muster.display.console import notice, show
from muster.errors import UsageError
from muster.launch.build import default_python
from muster.paths import home_folder
from muster.provenance import checkout, exact, rerun
from muster.provenance.compare import Comparison
from muster.provenance.facts import command_line, gather
from muster.provenance.redaction import Redactor
from muster.schedulers.runs import current_verdict, find_run

_EXAMPLES = """\
  muster rerun                                the newest run, with the code as it is now
  muster rerun train -- --lr 1e-4             with more arguments for the script
  muster rerun train --exact --link data      with the code as it was, and the data/ that git ignores"""


def main(argv: list[str]) -> int:
    """Run the command, and return the exit code of the launch."""
    options, more = _parse(argv)
    run = find_run(options.run)
    facts = gather(run, current_verdict(run))
    if not facts.launch:
        hint = "it was started with --no-record or by an older Muster, so type its command again"
        raise UsageError(f"{run.name} has no record of its command", hint=hint)
    if not facts.launch.command:
        raise UsageError(f"{run.name} was a call of muster.run(), and has no command", hint="run its script again")
    if rerun.lacks_its_allocation(facts.launch, run.submitted):
        text = f"{run.name} ran inside a Slurm allocation, and this shell is in none"
        hint = "submit its batch script again with sbatch, or run `muster rerun` inside an allocation"
        if not (options.dry_run or options.json):
            raise UsageError(text, hint=hint)
        notice(f"warning: {text}; {hint}")
    redactor = rerun.redactor_for(facts.launch)
    again = rerun.for_one_task(rerun.prepare(facts.launch, more, options.notify, redactor), run.submitted)
    files = {}
    if options.exact:
        if not facts.code:
            raise UsageError(f"{run.name} has no record of its code", hint="rerun it without --exact")
        checkout.check_whole(facts.code)
        files = checkout.unmasked_files(facts.code, redactor)
    elif not os.path.isdir(again.folder):
        raise UsageError(f"{run.name} ran in {again.folder}, which no longer exists", hint="try --exact")

    is_as_recorded = options.exact or not {"--no-defaults", "--no_defaults"}.isdisjoint(again.flags)
    from_file = facts.launch.defaults if is_as_recorded else defaults.env_flags(again.folder)
    changes = rerun.changes_since(facts, again, from_file, default_python(), redactor, exact=options.exact)
    if options.json:
        command = ["muster", *_shown(again, redactor)]
        show(json.dumps({"run": run.name, "command": command, "folder": again.folder} | changes.as_json()))
        return 0
    _say_changes(run.name, changes)
    if exact.is_copy(again.folder) and not options.exact:
        notice(f"{run.name} ran in a copy from --exact, so this has none of your edits; for those, name the first run")
    if again.restored:
        notice(f"setting {formatting.listing(list(again.restored))} as in that run")
    if options.exact and facts.code and not options.dry_run:
        again = exact.move_to_copy(again, facts, facts.code, files, options.link, notice)
    verb = "would run" if options.dry_run else "running"
    place = "a new copy of the recorded code" if options.exact and options.dry_run else again.folder
    notice(formatting.printable(f"{verb} `{command_line(_shown(again, redactor))}` in {place}"))
    return 0 if options.dry_run else _launch(again)


def _say_changes(run: str, changes: Comparison) -> None:
    if table := provenance.comparison(changes, ["then", "now"]):
        notice("\n  ".join([f"this has changed since {run}:", *table]))
    else:
        notice(f"no change since {run} was found")
    for doubt in changes.doubts:
        notice(formatting.printable(doubt))


def _shown(again: rerun.Rerun, redactor: Redactor) -> list[str]:
    return redactor.arguments([word for word in again.words if not word.startswith("--notify=")])


def _launch(again: rerun.Rerun) -> int:
    if "MUSTER_HOME" in os.environ:  # It may be relative to the directory that is about to be left.
        os.environ["MUSTER_HOME"] = home_folder()
    os.environ.update(again.restored, PWD=again.folder)
    os.chdir(again.folder)
    return cli.main(again.words)


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    description = "Run a run's command again, in its directory, and first say what has changed since."
    parser = RunParser("rerun", description, _EXAMPLES)
    parser.usage = "%(prog)s [FLAGS] [RUN] [-- MORE ARGS...]"
    parser.add_argument("--exact", action="store_true", help="use the recorded code, in a new directory")
    text = "with --exact, link this file or directory of the original into the new one"
    parser.add_argument("--link", action="append", default=[], metavar="PATH", help=text)
    parser.add_argument("--notify", metavar="COMMAND", help="as for `muster run`; a run does not record it")
    parser.add_argument("--dry-run", action="store_true", help="say what has changed, and start nothing")
    parser.add_argument("--json", action="store_true", help="like --dry-run, but print JSON")
    end = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_args(argv[:end])
    if unknown:
        hint = (
            "to change a flag of Muster's, such as -n, edit and run the command that `muster show` prints; "
            "only the script's arguments go after `--`, as in `muster rerun -- --lr 1e-4`"
        )
        raise UsageError(f"muster rerun does not take {unknown[0].partition('=')[0]}", hint=hint)
    if options.link and not options.exact:
        raise UsageError("--link needs --exact", hint="add that, or drop the flag")
    return options, argv[end + 1 :]
