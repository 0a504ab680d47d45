"""`muster rerun`, with and without --exact."""

import json

import pytest

from muster.protocol.events import Submitted
from muster.provenance import rerun
from muster.provenance.copy_paths import CopyPaths
from muster.runs import writer


def state_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_rerun_says_what_has_changed_and_runs_in_the_same_folder(project, tmp_path):
    project.muster("run", "train.py", "--lr", "1", env={"RATE": "5", "NCCL_DEBUG": "WARN"})
    project.write("helper.py", "WORD = 'second'\n")
    result = project.muster("rerun", "--", "--lr", "2", cwd=tmp_path, env={"NCCL_DEBUG": "INFO"})
    assert result.stdout == "says second 5 --lr 1 --lr 2\n"
    before_the_start = " ".join(result.stderr.partition("running `muster run")[0].split())
    assert "helper.py changed, +1 -1" in before_the_start and "NCCL_DEBUG WARN INFO" in before_the_start
    assert "setting RATE" in before_the_start
    assert "no change since" in project.muster("rerun", "--dry-run").stderr
    assert len(json.loads(project.muster("ps", "--json").stdout)) == 2


@pytest.mark.parametrize("launch", ["--env RATE=3 train.py", "--env=RATE=3 --no-defaults train.py", "train.py"])
def test_the_record_has_the_value_that_the_job_had_and_not_the_shells(project, launch):
    project.write("pyproject.toml", f"[tool.muster]\nenv = {{ RATE = {3 if launch == 'train.py' else 1} }}")
    for shell in ({"RATE": "7"}, {}):
        assert project.muster("run", *launch.split(), env=shell).stdout == "says first 3\n"
        assert project.show()["environment"]["RATE"] == "3"
    assert json.loads(project.muster("diff", "--json").stdout)["environment"] == []
    for shell in ({"RATE": "8"}, {}):
        said = project.muster("rerun", "--dry-run", env=shell).stderr
        assert "no change since" in said and "RATE as in that run" not in said


@pytest.mark.parametrize(("line", "now"), [("env = { RATE = 4 }", "4"), ("", None)])
def test_a_rerun_says_that_a_variable_of_the_project_has_changed(project, line, now):
    project.write("pyproject.toml", "[tool.muster]\nenv = { RATE = 3 }")
    project.muster("run", "train.py")
    project.write("pyproject.toml", f"[tool.muster]\n{line}")
    found = json.loads(project.muster("rerun", "--json").stdout)
    assert found["environment"] == [{"name": "RATE", "before": "3", "after": now}]
    assert project.muster("rerun").stdout == f"says first {now}\n"


def test_a_task_files_variable_is_recorded_and_not_taken_for_a_change(project):
    project.write("task.yaml", "envs:\n  NCCL_DEBUG: WARN\nrun: echo $NCCL_DEBUG")
    assert project.muster("run", "task.yaml", env={"NCCL_DEBUG": "INFO"}).stdout == "WARN\n"
    assert project.show()["environment"]["NCCL_DEBUG"] == "WARN"
    assert json.loads(project.muster("rerun", "--json", env={"NCCL_DEBUG": "INFO"}).stdout)["environment"] == []


def test_a_rerun_says_how_to_change_a_flag_of_the_launcher(ws):
    assert "the command that `muster show` prints" in ws.muster("rerun", "-n", "2", code=2).stderr


def test_a_run_of_the_users_own_allocation_is_not_rerun_outside_one(project, monkeypatch):
    project.muster("run", "train.py")
    (folder,) = (project.home / "runs").iterdir()
    writer.note_submitted(str(folder), submitted := Submitted("slurm", "7", "train.py"))
    assert "submit its batch script again" in project.muster("rerun", code=2).stderr
    assert json.loads(project.muster("rerun", "--json").stdout)["command"] == ["muster", "run", "train.py"]
    launch = rerun.Launch(("run", "train.py"), "/", 1)
    assert not rerun.lacks_its_allocation(launch._replace(defaults=("--on=slurm",)), submitted)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert not rerun.lacks_its_allocation(launch, submitted)


@pytest.mark.parametrize(
    ("flags", "job", "again"),
    [
        ("--sbatch=--array=1-5:2%1", "7_3", "--sbatch=--array=3"),
        ("--sbatch -a0-5 -m", "7_0", "--sbatch -a0-5 --sbatch=--array=0 -m"),
        ("--sbatch=--mem=1G", "7", "--sbatch=--mem=1G"),
    ],
)
def test_only_the_runs_own_task_of_an_array_is_submitted_again(flags, job, again):
    command = rerun.Rerun(["run", "--on=slurm", *flags.split()], ["train"], "/", {})
    assert rerun.for_one_task(command, Submitted("slurm", job, "train")).flags[2:] == again.split()


def test_an_upgraded_package_is_named(project, tmp_path):
    site = tmp_path / "site-packages"
    (site / "my_lib-1.0.dist-info").mkdir(parents=True)
    (site / "my_lib.py").touch()
    project.write("train.py", "import my_lib")
    project.muster("run", "train.py", env={"PYTHONPATH": str(site)})
    (site / "my_lib-1.0.dist-info").rename(site / "my_lib-2.0.dist-info")
    (site / "my_lib-2.0.dist-info/METADATA").write_text("Name: My.Lib\nVersion: 2.0\n")
    found = json.loads(project.muster("rerun", "--json").stdout)
    assert found["packages"] == [{"name": "my-lib", "before": "1.0", "after": "2.0"}]


def test_an_exact_rerun_has_the_old_code_and_leaves_the_working_tree_alone(project, tmp_path):
    project.git("init", "--quiet", str(library := tmp_path / "library"))
    (library / "part.py").write_text("WORD = 'sub'")
    project.git("add", ".", cwd=library)
    project.git("commit", "--quiet", "-m", "one", cwd=library)
    project.git("submodule", "--quiet", "add", str(library), "library")
    project.git("commit", "--quiet", "-m", "two")
    # `edited` stands for an editable install, and the line with a token for code that only looks like a secret.
    project.write("src/edited.py", "WORD = 'old'\n")
    helper = "import edited, library.part, os\npad_token = os.sep\napi_key = 'a-real-one'\n"
    project.write("helper.py", helper + "WORD = '-'.join([edited.WORD, library.part.WORD, api_key])\r\n")
    project.write("data/rows", "")
    site = project.write("../site/sitecustomize.py", f"import sys; sys.path.append({str(project.path / 'src')!r})")
    project.env["PYTHONPATH"] = str(site.parent)
    project.muster("run", str(project.path / "train.py"), "--data", "data")
    first = project.show()

    project.write("src/edited.py", "WORD = 'new'\n")
    project.write("helper.py", helper + "WORD = 'new'\n")
    project.git("commit", "--quiet", "-am", "three")
    before = state_of(project.path)
    result = project.muster("rerun", "--exact")
    assert result.stdout == "says old-sub-a-real-one None --data data\n" and "`--link data`" in result.stderr
    again = project.show()
    assert again["folder"].startswith(str(project.home)) and again["code"]["commit"] == first["code"]["commit"]
    assert json.loads(project.muster("diff", "--json").stdout)["files"] == []
    assert "has none of your edits" in project.muster("rerun", "--dry-run").stderr
    assert "--link" not in project.muster("rerun", first["run"], "--exact", "--link", "data").stderr
    assert state_of(project.path) == before

    project.write("helper.py", "")
    assert "line 3 of helper.py held a secret" in project.muster("rerun", first["run"], "--exact", code=2).stderr


def test_an_exact_rerun_outside_git_has_the_files_beside_the_script(ws):
    ws.write("train.py", "import helper")
    ws.write("helper.py", "print('old')")
    ws.muster("run", "train.py")
    ws.write("helper.py", "print('new')")
    assert ws.muster("rerun", "--exact").stdout == "old\n"


@pytest.mark.parametrize(
    ("typed", "hint", "again", "env"),
    [
        ("train.py --api-key sesame --lr 1", "-- --api-key VALUE", "-- --api-key=sesame", {}),
        ("train.py pg://me:sesame@db", "-- pg://VALUE@db", "-- pg://me:sesame@db", {}),
        ("--env RATE=1 --env A_SECRET=sesame train.py", "export A_SECRET again", "", {"A_SECRET": "sesame"}),
        ("--notify=true train.py", "--notify COMMAND", "--notify true", {}),
    ],
)
def test_a_masked_value_must_be_given_again(project, typed, hint, again, env):
    first = project.muster("run", *typed.split()).stdout
    assert hint in project.muster("rerun", code=2).stderr
    result = project.muster("rerun", *again.split(), env=env)
    assert result.stdout.replace("=", " ") == first and "sesame" not in result.stderr


def test_a_refusal_names_every_masked_value(project):
    typed = "--notify=true --env A_SECRET=a1 --env B_SECRET=b1 train.py --api-key c1 --max_token 131072 --password d1"
    project.muster("run", *typed.split())
    said = project.muster("rerun", code=2).stderr
    assert "each of the command of --notify, `--api-key ***`, `--password ***`, A_SECRET, B_SECRET may" in said
    assert "muster rerun RUN -- --api-key VALUE --password VALUE" in said and "A_SECRET= B_SECRET= muster" in said


RARE_WAYS = [pytest.param(way, marks=pytest.mark.slow) for way in ("hidden", "worktree", "shallow")]


@pytest.mark.parametrize("way", ["editable", "link", "outside", *RARE_WAYS])
def test_an_exact_rerun_has_the_old_code_however_the_run_reached_it(project, tmp_path, way):
    project.write("scripts/go.py", "import parts.word; print(parts.word.WORD)")
    word = project.write("parts/word.py", "WORD = 'committed'")
    project.git("add", ".")
    project.git("commit", "--quiet", "-m", "two")
    tree, script, env = project.path, "scripts/go.py", {"PYTHONPATH": "."}
    if way == "editable":
        site = project.write("../site/sitecustomize.py", f"import sys; sys.path.append({str(tree)!r})")
        env = {"PYTHONPATH": str(site.parent)}
    elif way == "link":
        (link := tmp_path / "link").symlink_to(tree)
        script, env = f"{link}/{script}", {"PYTHONPATH": str(link)}
    elif way == "outside":
        (tree := tmp_path / "experiment").mkdir()
        script, env = f"../{project.path.name}/{script}", {"PYTHONPATH": f"../{project.path.name}"}
    elif way == "hidden":
        project.git("update-index", "--skip-worktree", "parts/word.py")
    elif way == "worktree":
        project.git("worktree", "add", "--quiet", "--detach", str(tree := tmp_path / "other"))
    else:
        project.git("clone", "--quiet", "--depth=1", f"file://{tree}", str(tree := tmp_path / "other"))
        project.git("commit", "--quiet", "--allow-empty", "-m", "three", cwd=tree)
    word = tree / "parts/word.py" if way in ("worktree", "shallow") else word
    word.write_text("WORD = 'old'")
    project.muster("run", script, cwd=tree, env=env)

    word.write_text("WORD = 'newer'")
    if way == "worktree":
        project.git("worktree", "remove", "--force", str(tree))
    elif way == "shallow":
        project.git("commit", "--quiet", "--amend", "-am", "four", cwd=tree)
    result = project.muster("rerun", "--exact")
    assert result.stdout == "old\n" and "as it is now" not in result.stderr


def test_an_exact_rerun_says_where_it_may_leave_the_record(project, tmp_path):
    library = project.write("../library/other.py", "").resolve()
    project.write("train.py", "import os, other; print(os.environ['OUT'], 'the-value')")
    project.write("settings.yaml", f"output: {project.path}/out")
    env = {"PYTHONPATH": str(library.parent), "OUT": f"{project.path}/out/", "ANY": "the-value"}
    project.muster("run", "--env", "ANY", "train.py", env=env)
    result = project.muster("rerun", "--exact", env=env)
    assert result.stdout == f"{project.show()['folder']}/out/ the-value\n"
    assert "taken from the working tree as it is now: train.py:1\n" in result.stderr
    assert f"used as it is now: {library.parent}\n" in result.stderr and "written in settings.yaml" in result.stderr


@pytest.mark.parametrize(
    ("typed", "moved"),
    [
        ("/my project/out/", "/copy/out/"),
        ("--env=PYTHONPATH=/my project:/x:/my project/src", "--env=PYTHONPATH=/copy:/x:/copy/src"),
        ("data=[/my project/a,file:///my project/b]", "data=[/copy/a,file:///copy/b]"),
        ("cd '/my project' && ls", "cd '/copy' && ls"),
        ("--data=../data", "--data=/data"),
        ("../my project/a.py", "/copy/a.py"),
        ("/my project2/a s3://my project/a /x/my project out/my project", None),
    ],
)
def test_paths_into_the_working_tree_are_changed_to_the_copys(typed, moved):
    assert CopyPaths("/my project", "/my project", "/copy").argument(typed) == (moved or typed)
