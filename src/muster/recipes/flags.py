"""The recipes' argument parser. Every long flag can be written with hyphens or with underscores."""

import argparse
import difflib
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from muster import paths
from muster.errors import UsageError

# These flags do not bear on what is learned, so a rerun may change them without a word.
_NOT_SETTINGS = """
    help local_rank save_interval keep_checkpoints snapshot_interval export_dtype exit_interval log_interval print_loss
    enable_tensorboard eval eval_interval eval_iters per_device_eval_batch_size test_batch_size run_validation
    max_eval_samples rouge_samples track_memory finetune no_load_optim no_load_rng compute_fp32_loss
"""
# Other texts are paths, which may change when files are moved, and which may hold a secret if they are URLs.
_TEXT_SETTINGS = "data_split split columns lora_module_name eot_token source_prefix source_column target_column"


class Flags(argparse.ArgumentParser):
    """An argument parser that accepts both spellings of a flag, and reports all unknown flags in one `UsageError`."""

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
        """Add a flag that takes a value, and show its default in the help."""
        if options.get("default") not in (None, False, [], ""):
            help = f"{help} (default: %(default)s)".strip()
        self.add_argument(*names, help=help, **options)

    def directory(self, name: str, **options: Any) -> None:
        """Add a flag that names a local directory for checkpoints, results or logs. A URL is rejected."""
        self.flag(name, type=lambda text: paths.for_output(text, name), **options)

    def switch(self, *names: str, help: str = "", default: bool = False, negatable: bool = False) -> None:
        """Add a flag that takes no value. One that is on by default, or is `negatable`, also gets a `--no-` form."""
        action: Any = argparse.BooleanOptionalAction if default or negatable else "store_true"
        self.add_argument(*names, action=action, default=default, help=help)

    def parse(self) -> argparse.Namespace:
        """Parse `sys.argv`, and record in `given` which flags were used."""
        actions = self._option_string_actions
        spelled = {name.replace("_", "-"): name for name in actions}
        argv, unknown = [], []
        for word in sys.argv[1:]:
            name, equals, value = word.partition("=")
            if name.startswith("--") and " " not in name:
                if (known := spelled.get(name.replace("_", "-"))) is None:
                    unknown.append(name)
                    continue
                self.given.add(actions[known].dest)
                word = known + equals + value
            argv.append(word)
        if unknown:
            self._reject_unknown(unknown, spelled)
        return self.parse_args(argv)

    def settings(self, args: argparse.Namespace) -> dict[str, Any]:
        """Return the value of each flag that bears on training, to record in checkpoints."""
        return {
            action.option_strings[0]: getattr(args, action.dest)
            for action in self._actions
            if action.dest not in _NOT_SETTINGS.split() and action.help != argparse.SUPPRESS
            if action.choices or action.dest in _TEXT_SETTINGS.split() or not _is_text(getattr(args, action.dest))
        }

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, hint=f"see `python -m {self.prog} --help`")

    def _reject_unknown(self, names: list[str], spelled: dict[str, str]) -> NoReturn:
        """Report all unknown flags at once, since each attempt costs the time to import torch."""
        close = [difflib.get_close_matches(name.replace("_", "-"), spelled, n=1, cutoff=0.85) for name in names]
        hints = [f"did you mean {spelled[each[0]]}?" for each in close if each]
        if not all(close):
            hints.append(self.epilog or f"see `python -m {self.prog} --help`")
        raise UsageError(f"{self.prog} does not support {', '.join(names)}", hint=" ".join(hints))


def _is_text(value: Any) -> bool:
    return not isinstance(value, int | float | None)


def describe_dataset(args: argparse.Namespace, dataset: Any, *destinations: str) -> dict[str, Any]:
    """Return what must not change about a dataset when training resumes.

    The fingerprint alone would notice a change. The flags that `destinations` names tell the user which change it was.
    """
    flags = {f"--{name}": getattr(args, name) for name in destinations}
    return flags | {"seed": args.seed, "rows": len(dataset), "fingerprint": dataset.fingerprint}


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    """Return an argparse type that accepts a finite `int` or `float` within the bounds."""

    def convert(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most or value == math.inf:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            expected = "an integer" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {expected}, {bounds}, not {text!r}")
        return value

    return convert


POSITIVE_INT, NON_NEGATIVE_INT = number(int, 1), number(int, 0)
NON_NEGATIVE_FLOAT, FRACTION = number(float, 0), number(float, 0, 1)
SEED = number(int, 0, (1 << 32) - 1)
