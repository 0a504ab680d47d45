"""argparse, with our errors, and with a firm line between the launcher's arguments and the script's."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from muster.errors import UsageError
from muster.job.model import MAX_NODES


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, usage: str | None = None, examples: str = "") -> None:
        super().__init__(
            prog=f"muster {command}",
            usage=usage and f"%(prog)s {usage}",
            description=description,
            epilog=examples and f"examples:\n{examples}",
            allow_abbrev=False,
            # A fixed width: asking the terminal for its own imports shutil, on every launch.
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=32, width=100),
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, hint=f"see `{self.prog} --help`")


class LaunchParser(Parser):
    """The old launchers take any unique prefix of a flag. Ours need their full names, so they spoil no such prefix."""

    def __init__(self, command: str, description: str, examples: str, target: str = "script") -> None:
        super().__init__(command, description, f"[FLAGS] {target.upper()} [ARGS...]", examples)
        self._target = target
        self._flags: dict[str, argparse.Action] = dict(self._option_string_actions)
        self._abbreviable = {"--help"}

    def flag(self, *names: str, original: bool = False, **options: Any) -> None:
        """Each long name is taken with hyphens or with underscores."""
        action = self.add_argument(*names, **options)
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

    def has(self, name: str) -> bool:
        return name in self._flags

    def parse(self, argv: list[str], *, drop_separator: bool = False) -> argparse.Namespace:
        """Adds `script`, `args`, `given` (the flags used, by destination), `typed` and `late_flags`."""
        own: list[tuple[str, str]] = []
        given: dict[str, str] = {}
        rest = list(argv)
        while rest and rest[0].startswith("-") and rest[0] != "-" and (token := rest.pop(0)) != "--":
            if token.startswith("--") or token[2:3] == "=":
                name, equals, value = token.partition("=")
            else:
                name, equals, value = token[:2], token[2:] and "=", token[2:]
            action = self._resolve(name)
            is_value = rest and (not rest[0].startswith("--") or " " in rest[0] or action.dest == "sbatch")
            if action.nargs != 0 and not equals and is_value:
                equals, value = "=", rest.pop(0)
            given[action.dest] = name
            own.append((action.dest, action.option_strings[-1] + equals + value))
        options = self.parse_args([text for _, text in own])
        if not rest:
            self.error(f"name the {self._target} to run")
        options.script, *options.args = rest
        if drop_separator and options.args[:1] == ["--"]:  # as argparse does for the old launchers
            del options.args[0]
        options.given, options.typed, options.command = given, own, self.prog.split()[1]
        options.is_taken_over, options.slots_on_each = False, ()
        names = (arg.partition("=")[0] for arg in options.args)
        options.late_flags = tuple(dict.fromkeys(n for n in names if n in self._flags and n not in ("-h", "--help")))
        return options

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
    """For the commands that are about one run."""

    def __init__(self, command: str, description: str, examples: str, *, live: bool = False) -> None:
        super().__init__(command, description, examples=examples)
        default = "the newest live one" if live else "the newest"
        self.add_argument("run", nargs="?", metavar="RUN", help=f"a run, its name or its folder ({default})")


def command_again(options: argparse.Namespace, without: str, script: str | None = None) -> list[str]:
    """The arguments after `muster`, without the flags that have these destinations."""
    flags = [text for destination, text in options.typed if destination not in without.split()]
    script = script or options.script
    return [options.command, *flags, *["--"] * script.startswith("-"), script, *options.args]


def show(text: str) -> None:
    """On standard output, whatever bytes the text stands for."""
    sys.stdout.buffer.write(f"{text}\n".encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def notice(text: str) -> None:
    print(f"muster: {text}", file=sys.stderr, flush=True)


def notice_unused(options: argparse.Namespace, destinations: str, why: str) -> None:
    if options.is_taken_over:  # the flags are somebody else's script's, and the job works without them
        return
    for destination in destinations.split():
        if destination in options.given:
            notice(f"{options.given[destination]} has no effect: {why}")


def whole(least: int, most: int = 1 << 31) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().lstrip("-").isdecimal() or len(text) > 12 or not least <= int(text) <= most:
            bounds = f"at least {least}" if most == 1 << 31 else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected a whole number, {bounds}, not {text!r}")
        return int(text)

    return convert


def host_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    fewest = whole(1, MAX_NODES)(least)
    return fewest, whole(fewest, MAX_NODES)(most if colon else least)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")
    return value


def duration(text: str, default_unit: str = "s") -> float:
    """Return the seconds in a time such as `90s`, `30m`, `1.5h` or `1h30m`."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
    part = r"(\d{1,9}(?:\.\d+)?) ?([smhdw]|$)"
    spelt = text.strip().lower()
    if not re.fullmatch(f"({part} ?)+", spelt):
        raise argparse.ArgumentTypeError(f"expected a number and s, m, h, d or w, as in 30m, not {text!r}")
    return sum(float(number) * units[unit or default_unit] for number, unit in re.findall(part, spelt))
