"""`muster completion`: completes commands, flags and the names of runs in a shell.

The shell's script only asks this command, so that it need not be installed again when Muster is upgraded.
"""

import argparse
import contextlib
import io
import re

from muster import cli
from muster.cli import data
from muster.cli.parser import HelpShown, LaunchParser, Parser
from muster.display.console import show
from muster.errors import MusterError
from muster.runs.find import run_names

# Each falls back on the shell's own completion of file names when Muster offers nothing.
_SCRIPTS = {
    "bash": """\
_muster() {
    local line=${COMP_LINE:0:COMP_POINT} words
    read -ra words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    mapfile -t COMPREPLY < <(printf '%s\\n' "${words[@]:1}" | "$1" completion --words 2>/dev/null)
}
complete -o default -o bashdefault -F _muster muster""",
    "zsh": """\
_muster() {
    local -a found
    found=(${(f)"$(print -rl -- "${(@)words[2,CURRENT]}" | $words[1] completion --words 2>/dev/null)"})
    compset -P '*='
    (( $#found )) && compadd -a found || _files
}
compdef _muster muster""",
    "fish": """\
function __muster_complete
    set -l current (commandline -ct)
    set -l words (commandline -opc) "$current"
    set -l found (printf '%s\\n' $words[2..] | muster completion --words 2>/dev/null)
    set -l flag (string match -r -- '^--[^=]*=' "$current")
    set -q found[1]; and printf '%s\\n' "$flag"$found; or __fish_complete_path "$current"
end
complete -c muster -f -a '(__muster_complete)'""",
}
_EXAMPLES = """\
  eval "$(muster completion bash)"    in ~/.bashrc
  eval "$(muster completion zsh)"     in ~/.zshrc, after compinit
  muster completion fish | source     in ~/.config/fish/config.fish"""
_NAMES_A_RUN = ("RUN", "NAME", "A", "B")
_MOST_RUNS = 50


def main(argv: list[str]) -> int:
    """Run the command, and return its exit code."""
    if argv == ["--words"]:  # The words come on stdin, because a line that is being typed may hold a secret.
        with open(0, errors="surrogateescape", closefd=False) as typed:
            found = candidates(typed.read().splitlines() or [""])
        if found:
            show("\n".join(found))
        return 0
    parser = Parser("completion", "Print the script that completes muster's commands in a shell.", examples=_EXAMPLES)
    parser.add_argument("shell", choices=sorted(_SCRIPTS), help="the shell")
    show(_SCRIPTS[parser.parse_args(argv).shell])
    return 0


def candidates(words: list[str]) -> list[str]:
    """Return the ways to finish the last of the words after `muster`. After `--flag=`, they are only the value."""
    *before, word = words
    if before in ([], ["data"]):
        return [name for name in (data.COMMANDS if before else cli.COMMANDS) if name.startswith(word)]
    if before[0] not in cli.COMMANDS:
        return []
    if not (parser := _parser_of(before[: 2 if before[0] == "data" else 1])):
        return []
    flags = {name: action for action in parser._actions for name in action.option_strings}
    if "--" in before or (isinstance(parser, LaunchParser) and _has_script(before[1:], parser)):
        return []
    if word.startswith("--") and "=" in word:
        flag, _, word = word.partition("=")
        options = _values(flags.get(flag), word)
    elif before[-1] in flags and flags[before[-1]].nargs != 0:
        options = _values(flags[before[-1]], word)
    elif word.startswith("-"):
        options = [name for name, action in flags.items() if action.help != argparse.SUPPRESS]
    else:
        options = [value for action in parser._actions if not action.option_strings for value in _values(action, word)]
    return [option for option in dict.fromkeys(options) if option.startswith(word)]


def _parser_of(command: list[str]) -> argparse.ArgumentParser | None:
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(MusterError, ImportError):
            cli.main([*command, "--help"])
    except HelpShown as shown:
        return shown.parser
    return None


def _has_script(words: list[str], parser: LaunchParser) -> bool:
    """Return whether the launcher's flags have ended, so that what follows is the script's."""
    takes_value = [False, *((action := parser.action(word)) is not None and action.nargs != 0 for word in words)]
    return any(not word.startswith("-") and not is_value for word, is_value in zip(words, takes_value, strict=False))


def _values(action: argparse.Action | None, word: str) -> list[str]:
    if action and not action.option_strings and action.metavar in _NAMES_A_RUN:
        runs = run_names()
        scripts = (re.sub(r"^\d{4}-\d{4}-|\+\d+$", "", name) for name in runs)
        return [name for name in dict.fromkeys([*scripts, *runs]) if name.startswith(word)][:_MOST_RUNS]
    return list(map(str, action.choices or ())) if action else []
