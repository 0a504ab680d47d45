"""`muster report`: writes a run as one HTML page."""

from muster import paths
from muster.cli.parser import RunParser
from muster.display.console import notice, show
from muster.display.report.page import Page
from muster.errors import UsageError
from muster.schedulers.runs import current_verdict, find_run


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    description = "Write a run as one HTML page that needs no network, to attach to a bug report."
    parser = RunParser("report", description, "  muster report\n  muster report train --output train.html")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write, or - for stdout (RUN.html)")
    text = "include the command's arguments and the values of environment variables"
    parser.add_argument("--with-arguments", action="store_true", help=text)
    parser.add_argument("--with-patch", action="store_true", help="include the uncommitted changes to the code")
    options = parser.parse_args(argv)
    output = paths.for_output(options.output or "", "--output")
    run = find_run(options.run)
    page = Page(run, current_verdict(run), with_arguments=options.with_arguments, with_patch=options.with_patch).html()
    path = output or f"{run.name}.html"
    if path == "-":
        show(page)
        return 0
    try:
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            file.write(page)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}", hint="name another file with --output") from None
    notice("anything that looks like a secret is left out, but look through the logs before you share the page")
    show(path)
    return 0
