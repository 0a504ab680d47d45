"""argparse, with Muster's errors, and with a firm line between the launcher's arguments and the script's."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from muster.errors import UsageError
from muster.job.model import MAX_NODES
from muster.job.options import parse_seconds

# After the script, these are not taken for flags of Muster's that were typed too late.
_SCRIPTS_OWN = ("-h", "--help", "--json", "--hardware")


class HelpShown(SystemExit):
    """A command has printed its help, and exits with 0. Shell completion gets the command's parser this way."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        super().__init__(0)
        self.parser = parser


class Parser(argparse.ArgumentParser):
    """The parser of one of Muster's commands. It raises `UsageError` where argparse would exit."""

    def __init__(self, command: str, description: str, usage: str | None = None, examples: str = "") -> None:
        super().__init__(
            prog=f"muster {command}",
            usage=usage and f"%(prog)s {usage}",
            description=description,
            epilog=examples and f"examples:\n{examples}",
            allow_abbrev=False,
            # The width is fixed, because asking the terminal for its own would import shutil on every launch.
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=32, width=100),
        )

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown(self)  # Errors do not come here.

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, hint=f"see `{self.prog} --help`")


class LaunchParser(Parser):
    """The parser of a launch command, whose flags end at the script.

    torchrun and deepspeed accept any unique prefix of a flag. Muster's own flags need their full names, so that they
    make no such prefix ambiguous.
    """

    def __init__(self, command: str, description: str, examples: str, target: str = "script") -> None:
        super().__init__(command, description, f"[FLAGS] {target.upper()} [ARGS...]", examples)
        self._command, self._target = command, target
        self._flags: dict[str, argparse.Action] = dict(self._option_string_actions)
        self._abbreviable = {"--help"}
        self._take_any_value: set[str] = set()
        self._replace_target: set[str] = set()
        self._add = self.add_argument

    def section(self, title: str) -> None:
        """List the flags that are added from now on under this title in the help."""
        self._add = self.add_argument_group(title).add_argument

    def flag(
        self,
        *names: str,
        original: bool = False,
        value_may_be_a_flag: bool = False,
        replaces_target: bool = False,
        **options: Any,
    ) -> None:
        """Add a flag, which may be typed with hyphens or underscores. An `original` launcher's may be abbreviated.

        With a flag that `replaces_target`, the script may be left out, and is then "".
        """
        action = self._add(*names, **options)
        if replaces_target:
            self._replace_target.add(action.dest)
        if value_may_be_a_flag:
            self._take_any_value.add(action.dest)
        for name in names:
            spellings = {name, "--" + name[2:].replace("_", "-"), "--" + name[2:].replace("-", "_")}
            for spelling in spellings if name.startswith("--") else {name}:
                self._flags[spelling] = action
                if original:
                    self._abbreviable.add(spelling)

    def plain_default(self, destination: str) -> object:
        """Return the value that a flag has when neither the command line nor a PET_ variable gives it."""
        plain = {"nnodes": (1, 1), "rdzv_backend": "static", "rdzv_endpoint": "", "standalone": False}
        if destination in plain and self.has("--standalone"):
            return plain[destination]
        return self.get_default(destination)

    def action(self, name: str) -> argparse.Action | None:
        """Return the flag that has this spelling, if there is one."""
        return self._flags.get(name)

    def has(self, name: str) -> bool:
        """Return whether the flag has been added."""
        return name in self._flags

    def parse(self, argv: list[str], *, drop_separator: bool = False) -> argparse.Namespace:
        """Parse the flags before the script.

        The result also has `script`, `args` and `late_flags` as in `Options`, and the fields of `CommandLine`.
        With `drop_separator`, a `--` after the script is dropped, as the original launchers drop it.
        """
        flags: list[tuple[str, str]] = []
        given: dict[str, str] = {}
        rest = list(argv)
        while rest and rest[0].startswith("-") and rest[0] != "-" and (token := rest.pop(0)) != "--":
            spelling, action, flag = self._take_flag(token, rest)
            given[action.dest] = spelling
            flags.append((action.dest, flag))
        parsed = self.parse_args([flag for _, flag in flags])
        if not rest and self._replace_target.isdisjoint(given):
            self.error(f"name the {self._target} to run")
        parsed.script, *parsed.args = rest or [""]
        parsed.words, parsed.program_at = (self._command, *argv), 1 + len(argv) - len(rest)
        if drop_separator and parsed.args[:1] == ["--"]:
            del parsed.args[0]
        parsed.command, parsed.flags, parsed.given = self._command, flags, given
        names = (arg.partition("=")[0] for arg in parsed.args)
        parsed.late_flags = tuple(dict.fromkeys(n for n in names if n in self._flags and n not in _SCRIPTS_OWN))
        return parsed

    def _take_flag(self, token: str, rest: list[str]) -> tuple[str, argparse.Action, str]:
        """Return a flag's spelling, its action, and the flag with its value as one word. The value may be in `rest`."""
        if token.startswith("--") or token[2:3] == "=":
            spelling, equals, value = token.partition("=")
        else:
            spelling, equals, value = token[:2], token[2:] and "=", token[2:]
        action = self._resolve(spelling)
        if action.nargs != 0 and not equals and rest:
            is_a_flag = rest[0].startswith("--") and " " not in rest[0]
            if not is_a_flag or action.dest in self._take_any_value:
                equals, value = "=", rest.pop(0)
        return spelling, action, action.option_strings[-1] + equals + value

    def _resolve(self, name: str) -> argparse.Action:
        if name in self._flags:
            return self._flags[name]
        matches = {self._flags[flag] for flag in self._abbreviable if flag.startswith(name) and len(name) > 2}
        if len(matches) == 1:
            return matches.pop()
        if matches:
            self.error(f"{name} could be any of {', '.join(sorted(action.option_strings[-1] for action in matches))}")
        from muster.cli import hints

        raise UsageError(f"{self.prog} has no flag {name}", hint=hints.for_flag(name, self.prog, self._flags))


class RunParser(Parser):
    """The parser of a command that is about one run."""

    def __init__(self, command: str, description: str, examples: str, *, live: bool = False) -> None:
        super().__init__(command, description, examples=examples)
        default = "the newest live one" if live else "the newest"
        text = f"a run, its name or its directory (default: {default})"
        self.add_argument("run", nargs="?", metavar="RUN", help=text)


def whole(least: int, most: int = 1 << 31) -> Callable[[str], int]:
    """Return an argparse type for whole numbers in this range."""

    def convert(text: str) -> int:
        if not text.strip().lstrip("-").isdecimal() or len(text) > 12 or not least <= int(text) <= most:
            bounds = f"at least {least}" if most == 1 << 31 else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected a whole number, {bounds}, not {text!r}")
        return int(text)

    return convert


def host_range(text: str) -> tuple[int, int]:
    """Convert `N` or `MIN:MAX` to the fewest and the most hosts."""
    least, colon, most = text.partition(":")
    fewest = whole(1, MAX_NODES)(least)
    return fewest, whole(fewest, MAX_NODES)(most if colon else least)


def seconds(text: str) -> float:
    """Convert a number of seconds."""
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def duration(text: str, default_unit: str = "s") -> float:
    """Convert a time such as `90s`, `30m`, `1.5h` or `1h30m` to seconds."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
    part = r"(\d{1,9}(?:\.\d+)?) ?([smhdw]|$)"
    spelt = text.strip().lower()
    if not re.fullmatch(f"({part} ?)+", spelt):
        raise argparse.ArgumentTypeError(f"expected a number and s, m, h, d or w, as in 30m, not {text!r}")
    return sum(float(number) * units[unit or default_unit] for number, unit in re.findall(part, spelt))
