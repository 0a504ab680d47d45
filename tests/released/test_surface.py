"""Every command, flag, exit code, JSON key and Python name of the released version must still be accepted.

These tests use only the installed command and the public imports. Adding to the surface does not make them fail.
"""

import importlib
import inspect
import json
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support.harness import ROOT

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())
LAUNCH_COMMANDS = ("run", "check", "torchrun", "deepspeed")
REQUIRED_ARGUMENTS = {"data show": ["prefix"], "data verify": ["prefix"]}
UNKNOWN_FLAG = "--no-such-flag"


def arguments(flags, *, respell):
    """Return all the flags with their values. With `respell`, each long one also comes in its other spellings."""
    result = []
    for name, *value in map(str.split, flags):
        spellings = [name]
        if respell and name.startswith("--"):
            spellings += ["--" + name[2:].replace("-", "_"), "--" + name[2:].replace("_", "-")]
        for spelling in dict.fromkeys(spellings):
            result += [spelling, *value]
    return result


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_accepts_its_released_flags(ws, command):
    flags = arguments(SURFACE["commands"][command], respell=command in LAUNCH_COMMANDS)
    argv = [*command.split(), *REQUIRED_ARGUMENTS.get(command, []), *flags]
    # argparse checks the values that come before --help, but reports unknown flags only when there is no --help.
    assert f"muster {command}" in ws.muster(*argv, "--help").stdout
    refusal = ws.muster(*argv, UNKNOWN_FLAG, code=2).stderr.splitlines()[0]
    assert re.findall(r"(?<!\S)-[\w-]+", refusal) == [UNKNOWN_FLAG]


@pytest.mark.parametrize("recipe", SURFACE["recipes"])
@pytest.mark.integration
def test_a_recipe_accepts_its_released_flags(ws, recipe):
    flags = arguments(SURFACE["recipes"][recipe], respell=True)
    result = ws.run(sys.executable, "-m", f"muster.recipes.{recipe}", *flags, "--help")
    assert result.returncode == 0, result.stderr
    assert f"muster.recipes.{recipe}" in result.stdout


def test_a_recipe_refuses_an_unknown_flag_even_with_help(ws):
    """The test above proves nothing unless this holds."""
    result = ws.run(sys.executable, "-m", "muster.recipes.pretrain", UNKNOWN_FLAG, "--help")
    assert result.returncode == 2 and UNKNOWN_FLAG in result.stderr


def test_the_version_is_printed(ws):
    assert re.fullmatch(r"muster \d+\.\d+\S*\n", ws.muster("--version").stdout)


@pytest.mark.parametrize("command", ["run", "torchrun", "deepspeed"])
@pytest.mark.parametrize(
    ("script", "code", "kind"),
    [
        ("pass", 0, None),
        ("raise ValueError", 1, "exception"),
        ("raise SystemExit(7)", 7, "exit"),
        ("import os; os.kill(os.getpid(), 9)", 128 + 9, "signal"),
    ],
)
def test_a_job_exits_with_the_released_code(ws, command, script, code, kind):
    ws.write("train.py", script)
    ws.muster(command, "-n", "1", "train.py", code=code)
    verdict = ws.why()
    assert verdict["exit_code"] == code
    assert (verdict["cause"] and verdict["cause"]["kind"]) == kind


def test_a_wrong_command_line_exits_with_2_and_a_damaged_corpus_with_1(released):
    assert "absent.py" in released.muster("run", "absent.py", code=2).stderr
    tokens = released.path / "words_text_document.bin"
    tokens.write_bytes(tokens.read_bytes()[::-1])
    assert tokens.name in released.muster("data", "verify", "words_text_document", code=1).stderr


def assert_keys(printed, keys):
    assert set(keys.split()) - printed.keys() == set()


def test_the_commands_for_a_live_job_print_the_released_json_keys(ws):
    """test_files.py covers `why`, `ps`, `logs` and `data info`."""
    ws.write("train.py", "import time\nopen('started', 'w').close()\ntime.sleep(600)")
    job = ws.start("muster", "run", "-n", "1", "train.py")
    ws.wait_for("started")

    top = json.loads(ws.muster("top", "--json").stdout)
    assert_keys(top, "run state step rate ranks")
    assert_keys(top["ranks"][0], "rank host state step rate cpu memory gpu gpu_memory")

    (stack,) = json.loads(ws.muster("stacks", "--json").stdout)
    assert_keys(stack, "rank host step frames")
    assert_keys(stack["frames"][0], "file line function source")

    stopped = json.loads(ws.muster("stop", "--json").stdout)
    assert stopped.keys() >= json.loads((HERE / "printed/stalled.why.json").read_text()).keys()
    job.communicate(timeout=100)
    assert (stopped["status"], job.returncode) == ("stopped", 128 + signal.SIGTERM)

    assert_keys(json.loads(ws.muster("clean", "--all", "--json").stdout), "deleted bytes kept dry_run")


@pytest.mark.parametrize("name", SURFACE["python"])
def test_a_python_name_accepts_its_released_arguments(name):
    module_name, _, attribute = name.rpartition(".")
    module = importlib.import_module(module_name)
    assert attribute in module.__all__
    current = inspect.signature(getattr(module, attribute))
    released = inspect.signature(eval(f"lambda {SURFACE['python'][name][1:-1]}: None"))

    parameters = released.parameters.values()
    positional = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert current.bind_partial(*positional).arguments == {parameter: parameter for parameter in positional}
    for parameter in parameters:
        if parameter.kind == parameter.VAR_KEYWORD:
            assert any(each.kind == each.VAR_KEYWORD for each in current.parameters.values())
        elif parameter.default is not parameter.empty:
            assert current.parameters[parameter.name].default == parameter.default
    required = [each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    current.bind(**dict.fromkeys(required))  # raises TypeError if a new parameter has no default


def test_the_docs_list_the_released_surface():
    page = "".join((ROOT / "docs/reference" / name).read_text() for name in ("commands.md", "python-api.md"))
    page = re.sub(r"`(-[\w-]+) [^`]*`", r"`\1`", page)  # without the flags' values
    flags = {flag.split()[0] for group in ("commands", "recipes") for each in SURFACE[group].values() for flag in each}
    expected = [f"`{flag}`" for flag in sorted(flags)]
    expected += [f"`muster {command}" for command in SURFACE["commands"]]
    expected += [f"{name}(" for name in SURFACE["python"]]
    assert [text for text in expected if text not in page] == []
