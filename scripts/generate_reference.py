"""Write the manual's pages on commands and on the Python API, from the argument parsers and the docstrings.

`make docs` runs this. With `--check` it writes nothing, and fails if a page is out of date.
"""

import argparse
import importlib
import inspect
import re
import runpy
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import griffe

import muster.cli
import muster.cli.data

ROOT = Path(__file__).parents[1]
BANNER = "<!-- Written by scripts/generate_reference.py. Edit the code, and run `make docs`. -->"
RECIPES = ("sft", "reward", "dpo", "summarize", "pretrain")

COMMANDS_INTRODUCTION = """\
This page is generated from the argument parsers, so it says what `muster COMMAND --help` says.
`muster --version` prints the version. `muster PROGRAM [ARGS...]` is short for `muster exec -- PROGRAM [ARGS...]`."""
SHARED_FLAGS_INTRODUCTION = """\
`muster run`, `torchrun`, `deepspeed`, `exec` and `check` all take these flags, before the script or the command.
Write them in full, with hyphens or with underscores. They also all take `--hostfile`, `--include`, `--exclude` and
`--nnodes`, which are listed with each command because torchrun or deepspeed has its own form of them."""
API_INTRODUCTION = """\
This page is generated from the docstrings of the names in the `__all__` of `muster`, `muster.checkpoint` and
`muster.data`. All other modules are private. `muster` itself needs no extra,
`muster.checkpoint` needs torch and NumPy, and `muster.data` needs the extra `data`."""


def table(header: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    """Return a Markdown table of two columns."""
    lines = [f"| {header[0]} | {header[1]} |", "|---|---|"]
    for row in rows:
        left, right = (" ".join(cell.split()).replace("|", r"\|") for cell in row)
        lines.append(f"| {left} | {right} |")
    return "\n".join(lines)


def link(heading: str) -> str:
    """Return a link to a heading of the same page."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[`{heading}`](#{anchor})"


def prose(text: str) -> str:
    """Turn help text into Markdown. Flags become code, so that they are not broken across lines."""
    parts = re.split(r"(`[^`]*`)", text)
    for index in range(0, len(parts), 2):
        escaped = parts[index].replace("<", "&lt;").replace("*", r"\*")
        parts[index] = re.sub(r"(?<![\w-])--[a-z][\w=-]*", r"`\g<0>`", escaped)
    return "".join(parts)


class HelpRequested(BaseException):
    """Carries a parser out of the command that built it."""


def parser_of(show_help: Callable[[], object]) -> argparse.ArgumentParser:
    """Call a command with --help, and return the parser that was about to print it."""

    def intercept(parser: argparse.ArgumentParser) -> None:
        raise HelpRequested(parser)

    with mock.patch.object(argparse.ArgumentParser, "print_help", intercept):
        try:
            show_help()
        except HelpRequested as request:
            parser: argparse.ArgumentParser = request.args[0]
            return parser
    raise RuntimeError(f"{show_help} printed no help")


def command_parsers() -> dict[str, argparse.ArgumentParser]:
    """Return the parser of each command and recipe, by its name."""
    commands = [name for name in muster.cli.COMMANDS if name != "data"]
    commands += [f"data {name}" for name in muster.cli.data.COMMANDS]
    parsers = {f"muster {name}": parser_of(partial(muster.cli.main, [*name.split(), "--help"])) for name in commands}
    for recipe in RECIPES:
        module = f"muster.recipes.{recipe}"
        with mock.patch.object(sys, "argv", [module, "--help"]):
            parsers[module] = parser_of(partial(runpy.run_module, module, run_name="__main__"))
    return parsers


def flag_rows(parser: argparse.ArgumentParser) -> list[tuple[str, str]]:
    """Return the spelling and the help of each argument that --help lists."""
    rows = []
    formatter = parser._get_formatter()
    for action in parser._actions:
        if action.help == argparse.SUPPRESS or action.dest == "help":
            continue
        meaning = prose(formatter._expand_help(action)) if action.help else ""
        names = list(action.option_strings) or [str(action.metavar or action.dest.upper())]
        if action.option_strings and action.nargs != 0:
            names[-1] += f" {action.metavar or 'VALUE'}"
            if action.nargs in ("+", "*"):
                names[-1] += "..."
        if action.choices:
            meaning += f" (one of {', '.join(f'`{choice}`' for choice in action.choices)})"
        if action.required and action.option_strings:
            meaning += " (required)"
        rows.append((", ".join(f"`{name}`" for name in names), meaning))
    return rows


def description_blocks(text: str) -> Iterator[str]:
    """Yield the paragraphs of a description. One that is indented, or that starts with a command, is code."""
    for paragraph in text.strip("\n").split("\n\n"):
        if paragraph.startswith((" ", "muster ")):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        elif paragraph:
            yield prose(paragraph)


def command_section(name: str, parser: argparse.ArgumentParser, shared: list[tuple[str, str]]) -> Iterator[str]:
    """Yield the blocks that describe one command, leaving out the flags that are `shared`."""
    yield f"## {name}"
    usage = " ".join(parser.format_usage().split()[1:])
    yield f"```text\n{textwrap.fill(usage, 100, subsequent_indent='    ', break_on_hyphens=False)}\n```"
    yield from description_blocks(parser.description or "")
    title, _, examples = (parser.epilog or "").partition("\n")
    if title.lower() == "examples:":
        yield f"Examples:\n\n```text\n{textwrap.dedent(examples)}\n```"
    rows = flag_rows(parser)
    if set(shared) <= set(rows):
        rows = [row for row in rows if row not in shared]
        yield "It takes the [flags of all launch commands](#flags-of-all-launch-commands)."
    if rows:
        yield table(("Argument", "Meaning"), rows)
    unlisted = [flag for each in parser._actions if each.help == argparse.SUPPRESS for flag in each.option_strings]
    if unlisted:
        flags = textwrap.fill(", ".join(f"`{flag}`" for flag in unlisted), 120, break_on_hyphens=False)
        yield f"These flags are recognised so that existing command lines parse. `--help` does not list them:\n{flags}."


def commands_page() -> Iterator[str]:
    """Yield the blocks of the page on commands."""
    parsers = command_parsers()
    launchers = [flag_rows(parsers[f"muster {name}"]) for name in ("run", "torchrun", "deepspeed", "exec", "check")]
    shared = [row for row in launchers[0] if all(row in rows for rows in launchers)]
    summaries = ((name, (parser.description or "").strip().split("\n\n")[0]) for name, parser in parsers.items())
    yield "# Commands"
    yield COMMANDS_INTRODUCTION
    yield table(("Command", "What it does"), ((link(name), prose(summary)) for name, summary in summaries))
    yield "## Flags of all launch commands"
    yield SHARED_FLAGS_INTRODUCTION
    yield table(("Flag", "Meaning"), shared)
    for name, parser in parsers.items():
        yield from command_section(name, parser, shared)


def signature(name: str, target: Any) -> str:
    """Return a call of a function or class with its defaults. Types are left out, since most name private classes."""
    parameters = inspect.signature(target).parameters.values()
    untyped = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(untyped)}", 88, subsequent_indent="    ")


def docstring_blocks(target: Any) -> Iterator[str]:
    """Yield the sections of a Google-style docstring as Markdown."""
    docstring = griffe.Docstring(inspect.getdoc(target) or "")
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in docstring.parse("google", **options):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters" | "attributes" as kind:
                rows = ((f"`{item.name}`", item.description) for item in section.value)
                yield table((kind.capitalize().removesuffix("s"), "Meaning"), rows)
            case "returns" | "yields" as kind:
                yield f"**{kind.capitalize()}:** {section.value[0].description}"
            case "raises":
                yield from (f"**Raises `{item.annotation}`:** {item.description}" for item in section.value)
            case "admonition":
                yield f"**{section.title}:**\n\n{section.value.description}"
            case kind:
                raise ValueError(f"{target.__qualname__} has a docstring section that is not handled: {kind}")


def api_section(name: str, target: Any, heading: str = "##") -> Iterator[str]:
    """Yield the blocks that describe one function, or one class with its public methods."""
    yield f"{heading} {name.split('.', 2)[-1] if heading == '###' else name}"
    yield f"```text\n{signature(name, target)}\n```"
    yield from docstring_blocks(target)
    if inspect.isclass(target):
        for method, function in vars(target).items():
            if inspect.isfunction(function) and not method.startswith("_"):
                yield from api_section(f"{name}.{method}", function, "###")


def api_page() -> Iterator[str]:
    """Yield the blocks of the page on the Python API."""
    modules = [importlib.import_module(name) for name in ("muster", "muster.checkpoint", "muster.data")]
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    yield "# Python API"
    yield API_INTRODUCTION
    yield table(("Name", "Summary"), ((link(name), each.__doc__.splitlines()[0]) for name, each in public.items()))
    for name, target in public.items():
        yield from api_section(name, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date, and write nothing")
    check = parser.parse_args().check
    for name, blocks in (("commands.md", commands_page()), ("python-api.md", api_page())):
        path = ROOT / "docs" / "reference" / name
        title, *body = blocks
        text = "\n\n".join([title, BANNER, *body]) + "\n"
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} no longer matches the code. Run `make docs`, and commit the result.")


if __name__ == "__main__":
    main()
