"""The recipes' command lines. Every long flag is taken with hyphens or with underscores."""

import argparse
import difflib
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from muster import paths
from muster.errors import UsageError


class Flags(argparse.ArgumentParser):
    def __init__(self, recipe: str, description: str | None) -> None:
        super().__init__(
            f"muster.recipes.{recipe}",
            usage="muster run [-n N] -m %(prog)s [FLAGS]",
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.given: set[str] = set()  # the destinations of the flags that were used

    def flag(self, *names: str, help: str = "", **options: Any) -> None:
        if options.get("default") not in (None, False, [], ""):
            help = f"{help} (%(default)s)".strip()
        self.add_argument(*names, help=help, **options)

    def folder(self, name: str, **options: Any) -> None:
        """A folder of checkpoints, results or logs."""
        self.flag(name, type=lambda text: paths.for_output(text, name), **options)

    def switch(self, *names: str, help: str = "", default: bool = False) -> None:
        """One that is on by default has a `--no-` form too."""
        action: Any = argparse.BooleanOptionalAction if default else "store_true"
        self.add_argument(*names, action=action, default=default, help=help)

    def parse(self) -> argparse.Namespace:
        actions = self._option_string_actions
        spelled = {name.replace("_", "-"): name for name in actions}
        words, unknown = [], []
        for word in sys.argv[1:]:
            name, equals, value = word.partition("=")
            if name.startswith("--") and " " not in name:
                if (known := spelled.get(name.replace("_", "-"))) is None:
                    unknown.append(name)
                    continue
                self.given.add(actions[known].dest)
                word = known + equals + value
            words.append(word)
        if unknown:
            self._refuse(unknown, spelled)
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, hint=f"see `python -m {self.prog} --help`")

    def _refuse(self, names: list[str], spelled: dict[str, str]) -> NoReturn:
        """All at once, since each try costs the time to import torch."""
        close = [difflib.get_close_matches(name.replace("_", "-"), spelled, n=1, cutoff=0.85) for name in names]
        hints = [f"did you mean {spelled[each[0]]}?" for each in close if each]
        if not all(close):
            hints.append(self.epilog or f"see `python -m {self.prog} --help`")
        raise UsageError(f"{self.prog} does not support {', '.join(names)}", hint=" ".join(hints))


def flags_among(args: argparse.Namespace, *destinations: str) -> dict[str, Any]:
    """Their values, under the names that the user knows."""
    return {f"--{name}": getattr(args, name) for name in destinations}


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most or value == math.inf:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected a {'whole ' * (kind is int)}number, {bounds}, not {text!r}")
        return value

    return convert


COUNT, NATURAL = number(int, 1), number(int, 0)
AMOUNT, SHARE = number(float, 0), number(float, 0, 1)
SEED = number(int, 0, (1 << 32) - 1)
