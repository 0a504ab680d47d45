"""`[tool.muster]` in pyproject.toml."""

import json

import pytest

SHOW = "import os; print(*(os.environ.get(name) for name in ('WORLD_SIZE', 'TORCHELASTIC_MAX_RESTARTS', 'A')))"
TABLE = '[project]\nname = "x"\n[tool.muster]\nn = 2\nmax_restarts = 3\nenv = { A = "file" }\npartition = "big"\n'


@pytest.fixture
def project(ws):
    ws.write("pyproject.toml", TABLE)
    ws.write("sub/show.py", SHOW)
    ws.write("sub/go.sh", '#!/bin/sh\ntorchrun "$@" show.py\n', executable=True)
    return lambda line, **options: ws.muster(*line.split(), cwd=ws.path / "sub", **options)


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("run show.py", "2 3 file\n" * 2),
        ("run -n 1 --max-restarts 0 --env A=typed show.py", "1 0 typed\n"),
        ("run --no-defaults show.py", "1 0 None\n"),
        ("torchrun show.py", "1 3 file\n"),
        ("./go.sh", "1 3 file\n"),
        ("./go.sh --max-restarts 1", "1 1 file\n"),
        ("exec --no-defaults ./go.sh", "1 0 None\n"),
    ],
)
def test_what_is_typed_overrides_the_file(project, line, printed):
    assert project(line).stdout == printed


def test_check_says_where_each_default_came_from(project, ws):
    said = project("check -n 1 show.py").stderr.replace(str(ws.path), ".")
    assert "--max-restarts 3 comes from ./pyproject.toml" in said and "--env A comes from" in said
    assert "n in ./pyproject.toml is not used: -n overrides it" in said
    assert "partition in ./pyproject.toml is not used: it is for --on slurm" in said
    assert json.loads(project("show --json").stdout)["defaults"] == ["--max-restarts=3", "--env=A=file"]


def test_a_submitted_job_has_the_defaults_and_does_not_submit_itself_again(project, ws):
    ws.write("pyproject.toml", TABLE + 'on = "slurm"\n')
    script = project("run --dry-run show.py").stdout
    assert "#SBATCH --partition=big" in script and "--max-restarts=3" in script and "--no-defaults" in script
    assert "--on" not in script
    assert project("run --hosts localhost show.py").stdout == "2 3 file\n" * 2


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ('notify = "touch ran"', "cannot set notify, which chooses what is run"),
        ('python = "./evil"', "cannot set python"),
        ('env = ["LD_PRELOAD=./x.so"]', "cannot set LD_PRELOAD"),
        ("max-restart = 1", "did you mean max-restarts?"),
        ("max-restarts = -1", "pyproject.toml: max-restarts: expected a whole number"),
        ('cold = "yes"', "cold must be true or false"),
        ("env = 3", "cannot read env"),
        ("n = ", "line 2"),
    ],
)
def test_a_wrong_file_is_refused(project, ws, line, error):
    ws.write("pyproject.toml", f"[tool.muster]\n{line}\n")
    assert error in project("check show.py", code=2).stderr


def test_a_file_without_the_table_or_above_the_repository_is_not_read(project, ws):
    ws.write("sub/pyproject.toml", 'dependencies = ["muster-train"]\nthis is not TOML')
    (ws.path / "sub/.git").mkdir()
    assert project("run show.py").stdout == "1 0 None\n"


@pytest.mark.parametrize("line", ["run --no-fail-on-nan", "torchrun --no_fail_on_nan", "run --auto-progress"])
def test_the_opposite_of_a_switch_is_answered_with_the_way_to_ignore_the_file(project, line):
    assert "--no-defaults ignores that table" in project(f"{line} show.py", code=2).stderr
