"""The text of `muster show`, `muster diff` and `muster rerun`."""

import os
import textwrap
import time
from collections.abc import Iterator, Sequence

from muster import formatting
from muster.provenance import code_diff
from muster.provenance.compare import Comparison, Difference, gpu_summary
from muster.provenance.facts import Facts, command_line
from muster.provenance.record import Code

_WIDTH = 100
_MOST_HOSTS = 16
_MOST_FILES = 20


def rows(facts: Facts, *, with_arguments: bool = True) -> list[tuple[str, list[str]]]:
    """Return each heading of `muster show` with its lines. `with_arguments` also covers the values of variables."""
    launch, run = facts.launch, facts.run
    folder = launch.folder if launch else run.opened and run.opened.folder
    variables = launch.environment if launch else {}
    defaults = launch.defaults if launch and with_arguments else ()
    found = {
        "command": [_command(facts, with_arguments=with_arguments)],
        "defaults": [f"{' '.join(defaults)}, from pyproject.toml"] if defaults else [],
        "folder": [folder] if folder else [],
        "code": list(_code(facts.code)) if facts.code else ["not recorded"],
        "scheduler": [f"{run.submitted.engine} {run.submitted.id}"] if run.submitted else [],
        "hosts": list(_hosts(facts)),
        "packages": _wrapped([f"{name}=={version}" for name, version in facts.packages.items()]),
        "variables": list(map("=".join, variables.items())) if with_arguments else _wrapped(list(variables)),
        "results": list(_results(facts)),
    }
    return [(heading, lines) for heading, lines in found.items() if lines]


def describe(facts: Facts) -> str:
    """Return the text of `muster show`."""
    verdict, began = facts.verdict, time.strftime("%Y-%m-%d %H:%M", time.localtime(facts.run.began))
    lines = [f"{facts.run.name}: {verdict.status} after {formatting.duration(verdict.seconds)}; started {began}", ""]
    for heading, texts in rows(facts):
        for index, text in enumerate(texts):
            shown = formatting.shorten(text, 200) if heading == "variables" else text
            lines.append(f"  {'' if index else heading:<11}{shown}".replace("\n", "\n" + " " * 13))
    return formatting.printable("\n".join(lines))


def _command(facts: Facts, *, with_arguments: bool) -> str:
    if not facts.launch:
        return "not recorded"
    if not (words := facts.launch.command):
        return "a call of muster.run()"
    return command_line(words) if with_arguments else f"muster {words[0]} ... {facts.run.program} ..."


def _code(code: Code) -> Iterator[str]:
    names = [name if text is not None else f"{name} (deleted)" for name, text in sorted(code.files.items())]
    if code.commit:
        branch = f" on {code.branch}" if code.branch else ""
        is_clean = not names and not code.left_out
        yield f"commit {code.commit[:12]}{branch}{', with no uncommitted changes' if is_clean else ''}"
    if names:
        yield f"{'uncommitted' if code.commit else 'no git commit; recorded'}: {formatting.listing(names, 8)}"
    elif not code.commit:
        yield "no git commit"
    yield from (code_diff.describe_left_out(*each) for each in list(code.left_out.items())[:5])


def _hosts(facts: Facts) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for host in facts.hosts:
        parts = [formatting.count(host.ranks, "rank"), gpu_summary((host,)), host.driver and f"driver {host.driver}"]
        alike.setdefault(", ".join(filter(None, [*parts, host.executable])), []).append(host.name)
    for text, names in alike.items():
        yield f"{formatting.listing(names, _MOST_HOSTS)}: {'each ' if len(names) > 1 else ''}{text}"


def _results(facts: Facts) -> Iterator[str]:
    step, rate, metrics = facts.results
    parts = [] if step is None else [f"step {step}"]
    parts += [f"{rate:.3g} steps/s"] if rate else []
    parts += [f"{name} {formatting.metric(value)}" for name, value in metrics.items()]
    yield from textwrap.wrap(", ".join(parts), _WIDTH)
    if facts.verdict.cause:
        yield formatting.shorten(facts.verdict.cause.summary, 200)


def _wrapped(words: list[str]) -> list[str]:
    return textwrap.wrap(" ".join(words), _WIDTH, break_on_hyphens=False, break_long_words=False)


def comparison(found: Comparison, headings: Sequence[str]) -> list[str]:
    """Return a table of what differs, under the headings of its two sides. It is empty if nothing does."""
    table: list[Sequence[str]] = []
    for section, differences in found.sections.items():
        cells = [_cells(each, is_result=section == "results") for each in differences]
        if section == "code":
            cells += [(each.path, "", _file_change(each)) for each in found.files[:_MOST_FILES]]
            if len(found.files) > _MOST_FILES:
                cells.append((f"and {formatting.count(len(found.files) - _MOST_FILES, 'more file')}", "", ""))
        table += [("" if index else section, *row) for index, row in enumerate(cells)]
    return formatting.table([("", "", *headings), *table]) if table else []


def _cells(difference: Difference, *, is_result: bool) -> tuple[str, str, str]:
    before, after = ("-" if value is None else value for value in (difference.before, difference.after))
    if is_result and "." in before + after and formatting.metric(before) != formatting.metric(after):
        before, after = formatting.metric(before), formatting.metric(after)
    # Long values, such as two of PATH, often differ only after a common start.
    common = len(os.path.commonprefix([before, after]))  # noqa: RUF071  (they need not be paths)
    if common > 30 and max(len(before), len(after)) > 50:
        before, after = "..." + before[common - 20 :], "..." + after[common - 20 :]
    return difference.name, formatting.shorten(before, 50), formatting.shorten(after, 50)


def _file_change(change: code_diff.FileChange) -> str:
    if change.change != "changed" or not change.patch:
        return change.change
    signs = [line[:1] for line in change.patch.split("\n")[2:]]
    return f"changed, +{signs.count('+')} -{signs.count('-')}"


def patches(files: Sequence[code_diff.FileChange]) -> str:
    """Return the files' unified diffs."""
    return formatting.printable("\n".join(each.patch for each in files if each.patch).replace("\r\n", "\n"))
