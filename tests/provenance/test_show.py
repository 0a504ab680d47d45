"""What a run records of itself, as `muster show`, `muster diff` and `muster ps` give it."""

import gzip
import importlib.metadata
import json
import os
import platform

import pytest

from muster.protocol import codec, events
from muster.protocol.debugger import Paused, Resumed
from muster.provenance import code, facts
from muster.provenance.redaction import Redactor
from muster.runs import layout, metrics
from muster.runs.reader import Run

TOKEN = "hf_" + "aB3" * 11


def test_a_run_records_its_command_code_packages_and_variables(project):
    project.write("helper.py", "WORD = 'second'\n")
    project.write("new/model.py", "")
    project.write("outputs/1/config.yaml", "a job's output")
    project.write("conf/config.yaml", "")
    project.git("add", "conf")
    project.write("conf/model/large.yaml", "")
    index = (project.path / ".git/index").stat()
    project.muster("run", "-n", "2", "train.py", "--lr", "a b", env={"RATE": "5", "NCCL_DEBUG": "WARN", "OTHER": "1"})

    shown = project.show("--patch")
    assert shown["command"] == ["muster", "run", "-n", "2", "train.py", "--lr", "a b"]
    assert shown["folder"] == str(project.path)
    assert (shown["code"]["commit"], shown["code"]["branch"]) == (project.git("rev-parse", "HEAD"), "main")
    assert shown["code"]["changed"] == ["conf/config.yaml", "conf/model/large.yaml", "helper.py", "new/model.py"]
    assert "-WORD = 'first'\n+WORD = 'second'" in shown["patch"]
    assert shown["packages"]["pyyaml"] == importlib.metadata.version("pyyaml")
    assert shown["packages"]["python"] == platform.python_version() and "pytest" not in shown["packages"]
    assert {"RATE": "5", "NCCL_DEBUG": "WARN"}.items() <= shown["environment"].items()
    assert "OTHER" not in shown["environment"]
    assert [host["ranks"] for host in shown["hosts"]] == [2] and shown["step"] == 3
    text = project.muster("show").stdout
    assert "muster run -n 2 train.py --lr 'a b'" in text and "large.yaml, helper.py, new/model.py" in text
    assert (project.path / ".git/index").stat().st_mtime_ns == index.st_mtime_ns


def test_no_secret_is_recorded_and_only_the_owner_can_read_the_record(project):
    secrets = [TOKEN, "in-a-flag", "in-the-shell", "in-env-flag", "in-a-url", "in-the-code", "in-notify", "in-yaml"]
    project.write("train.py", f"import os\napi_key = 'in-the-code'\nlogin = '{TOKEN}'\nos.getenv('MY_PASSWORD')")
    secrets.append("in-any-name")
    project.write("settings.yaml", "password: in-yaml\n")
    flags = ["--env", "WANDB_API_KEY=in-env-flag", "--notify", "true in-notify", "--env", "FORWARDED"]
    arguments = ["--hub_token", "in-a-flag", "--db=pg://me:in-a-url@db", "in-the-shell", TOKEN]
    project.muster(
        "run", *flags, "train.py", *arguments, env={"MY_PASSWORD": "in-the-shell", "FORWARDED": "in-any-name"}
    )

    (run,) = (project.home / "runs").iterdir()
    stored = b"".join(path.read_bytes() for path in project.home.rglob("*") if path.is_file())
    stored += gzip.decompress((run / "code.json.gz").read_bytes())
    assert b"api_key" in stored and [each for each in secrets if each.encode() in stored] == []
    assert [path.stat().st_mode & 0o077 for path in (run, run / "launch.json", run / "code.json.gz")] == [0, 0, 0]


def test_recording_can_be_turned_off(project):
    project.muster("run", "--no-record", "train.py", "an-argument")
    shown = project.show()
    assert (shown["command"], shown["code"], shown["packages"]) == (None, None, {})
    assert "no record of its command" in project.muster("rerun", code=2).stderr


def test_a_git_that_hangs_delays_neither_the_start_nor_for_long_the_end(project):
    project.write("bin/git", "#!/bin/sh\nexec sleep 600\n", executable=True)
    project.muster("run", "train.py", env={"PATH": f"{project.path}/bin:{project.env['PATH']}"}, timeout=15)
    assert project.show()["command"] and project.show()["code"] is None


def test_a_command_shows_what_its_launch_imported(project):
    project.write("go.sh", "#!/bin/sh\ntorchrun --nproc-per-node 2 train.py $1\n", executable=True)
    project.muster("./go.sh", "x")
    shown = project.show()
    assert shown["command"] == ["muster", "exec", "--", "./go.sh", "x"]
    assert "pyyaml" in shown["packages"] and shown["hosts"][0]["ranks"] == 2


def test_the_models_of_gpus_are_recorded(project, driver):
    project.muster("run", "-n", "1", "train.py", env={"LD_LIBRARY_PATH": str(driver), "CUDA_VISIBLE_DEVICES": "1,2"})
    (host,) = project.show()["hosts"]
    assert len(host["gpus"]) == 2 and "GPU" not in host["gpus"] and host["driver"]


@pytest.mark.integration
def test_each_host_reports_its_own_packages(project, rig):
    result = project.run(*rig.on("n1"), "muster", "run", "--hosts", "n2,n3", "train.py")
    assert result.returncode == 0, result.stderr
    assert [(host["name"], "pyyaml" in host["packages"]) for host in project.show()["hosts"]] == [
        ("n2", True),
        ("n3", True),
    ]


def test_diff_and_ps_tell_runs_apart(project):
    project.muster("run", "train.py", "--epochs", "2", "--lr", "0.1", env={"RATE": "1"})
    project.write("helper.py", "WORD = 'second'\n")
    project.git("commit", "--quiet", "-am", "two")
    project.write("train.py", (project.path / "train.py").read_text() + "pass\n")
    project.muster("run", "-n", "2", "train.py", "--epochs", "2", "--lr=0.2", "model.depth=4", "--amp")

    found = json.loads(project.muster("diff", "--json").stdout)
    assert [tuple(each.values()) for each in found["arguments"]] == [
        ("--lr", "0.1", "0.2"),
        ("muster -n", None, "2"),
        ("model.depth", None, "4"),
        ("--amp", None, "given"),
    ]
    assert found["environment"] == [{"name": "RATE", "before": "1", "after": None}]
    assert [(each["path"], each["change"]) for each in found["files"]] == [
        ("helper.py", "changed"),
        ("train.py", "changed"),
    ]
    assert found["hosts"] == [{"name": "ranks", "before": "1", "after": "2"}]
    assert found["packages"] == found["not_compared"] == []
    assert "-WORD = 'first'\n+WORD = 'second'" in project.muster("diff", "train", "--patch").stdout

    _, newer, older = project.muster("ps").stdout.splitlines()
    assert newer.endswith("--lr=0.2 model.depth=4 --amp") and older.endswith("--lr 0.1") and "--epochs" not in older


def test_what_is_too_large_or_not_text_is_named_and_not_kept(project, monkeypatch):
    monkeypatch.setattr(code, "MOST_BYTES", 100)
    project.write("helper.py", b"\0")
    project.write("huge.py", "#" * (code.MOST_FILE_BYTES + 1))
    for name in ("a.py", "b.py"):
        project.write(name, "#" * 60)
    project.write("venv/pyvenv.cfg", "")
    project.write("venv/bin/tool.py", "")
    os.unlink(project.path / "train.py")
    found = code.read_code(str(project.path), [], Redactor({}))
    assert found.files == {"train.py": None, "a.py": "#" * 60}
    assert sorted(found.left_out) == ["b.py", "helper.py", "huge.py"]


@pytest.mark.parametrize(("end", "attempt"), [(Resumed(1), 1), (events.Planned(2, ()), 2)])
def test_the_mean_speed_leaves_out_the_time_at_a_breakpoint(tmp_path, end, attempt):
    log = [events.Entry(0, None, events.Planned(1, ())), events.Entry(2.5, 0, Paused(1, "train.py:3"))]
    (tmp_path / layout.EVENTS).write_bytes(
        b"".join(codec.encode(entry) + b"\n" for entry in [*log, events.Entry(600, None, end)])
    )
    points = [metrics.Point(at, 1, step=10 * at) for at in (0, 1, 2)]
    points += [metrics.Point(600 + at, attempt, step=25 + 10 * at) for at in (1, 2)]
    (tmp_path / layout.HISTORY).write_bytes(b"".join(metrics.encode(point).rstrip() + b"\n" for point in points))
    assert facts.results(Run(str(tmp_path)))[:2] == (45, 10)
