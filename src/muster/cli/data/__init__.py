"""`muster data`: dispatch to the commands that prepare, inspect and clean up corpora."""

import importlib
import sys

from muster import formatting
from muster.errors import UsageError

COMMANDS = {
    "prepare": "tokenize files into a corpus",
    "info": "describe a corpus or a file of chats, or list the corpora in the cache",
    "show": "print documents as text, or chats as a model sees them",
    "verify": "read a whole corpus, and check its checksums",
    "merge": "concatenate corpora into one",
    "clean": "delete cached data, or a corpus",
}

_EXAMPLES = """\
  muster data prepare web/*.jsonl --tokenizer openai-community/gpt2 --output-prefix web --append-eod
  muster data show web_text_document 7"""


def main(argv: list[str]) -> int:
    """Run the subcommand that `argv` names, and return its exit code."""
    command = argv[0] if argv else ""
    if command in COMMANDS:
        try:
            code: int = importlib.import_module(f"{__name__}.{command}").main(argv[1:])
        except ModuleNotFoundError as error:
            raise UsageError(
                f"muster data needs the package {error.name}, which is not installed", hint=formatting.install("data")
            ) from None
        return code
    if command not in ("", "-h", "--help"):
        raise UsageError(f"unknown command 'data {command}'", hint=f"the commands are: {', '.join(COMMANDS)}")
    commands = "\n".join(f"  {name:<9}{text}" for name, text in COMMANDS.items())
    text = f"usage: muster data COMMAND [--help] ...\n\ncommands:\n{commands}\n\nexamples:\n{_EXAMPLES}"
    print(text, file=sys.stdout if command else sys.stderr)
    return 0 if command else 2
