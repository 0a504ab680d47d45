"""What a launch meets around it: closed streams, damaged launch scripts, URLs, low limits and no home."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from muster.engines import bootstrap, bootstrap_remote
from muster.errors import UsageError
from muster.paths import for_output
from muster.system.event_loop import Loop
from tests.support.harness import Live, hurried, wait_until
from tests.support.hosts import Rig, muster_on


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize("unbuffered", ["1", None])
def test_a_notice_to_a_closed_pipe_neither_stops_the_job_nor_changes_its_code(ws, closed_pipe, unbuffered):
    ws.write("train.py", "raise SystemExit(7)")
    options = {"stderr": closed_pipe, "env": {"PYTHONUNBUFFERED": unbuffered}}
    ws.muster("torchrun", "--monitor-interval", "1", "train.py", code=7, **options)
    ws.muster("run", "--absent", "train.py", code=2, **options)


def test_only_a_command_that_just_prints_succeeds_into_a_closed_pipe(ws, closed_pipe):
    ws.muster("run", "--on", "slurm", "--dry-run", "train.py", stdout=closed_pipe, code=141)
    ws.muster("ps", "--json", stdout=closed_pipe)


@pytest.mark.parametrize(
    ("line", "warning", "fix"),
    [
        ("train.py \\\r\n --model small\r\n", "after train.py ends in a carriage return (\\r), and the lines", "sed"),
        ("train.py --model small \\ \n --lr 1\n", "the last argument is only white space", "remove the space"),
        ("\\ \n train.py\n", "the last argument is only white space", "remove the space"),
        ("train.py --output_dir out\r\n", "the argument after --output_dir ends in a carriage return", "sed"),
        ("train.py\r\n", "the argument train.py ends in a carriage return", "sed"),
    ],
    ids=range(5),
)
def test_a_broken_line_end_is_named_with_its_fix(ws, line, warning, fix):
    ws.write("train.py", "")
    ws.write("launch.sh", f"muster deepspeed --num_gpus 1 {line}".encode())
    stderr = ws.run("bash", "launch.sh").stderr
    assert warning in stderr
    assert fix in stderr


@pytest.mark.parametrize("command", [("bash", "launch.sh"), ("torchrun", "train.py", "out\r")])
def test_a_launch_that_is_taken_over_is_warned_of_once(ws, command):
    ws.write("train.py", "")
    ws.write("launch.sh", b"torchrun train.py --output_dir out\r\n")
    assert ws.muster("exec", "--", *command).stderr.count("carriage return") == 1


def test_empty_arguments_and_inner_spaces_are_no_mistake(ws):
    ws.write("train.py", "")
    assert "warning" not in ws.muster("run", "train.py", "", "--prompt", "Answer: ", "a\rb").stderr


@pytest.mark.parametrize(
    "command",
    [
        "muster torchrun --log-dir s3://b/logs train.py",
        "PET_LOG_DIR=gs://b/logs muster torchrun train.py",
        "muster deepspeed --enable_each_rank_log s3://b/logs train.py",
        "muster report -o s3://b/run.html",
        "MUSTER_HOME=s3://b/home muster run train.py",
    ],
)
def test_a_url_is_refused_as_a_place_to_write(ws, command):
    ws.write("train.py", "")
    assert "is a URL" in ws.run("sh", "-c", f"{command}; test $? = 2 || echo wrong").stderr
    assert os.listdir(ws.path) == ["train.py"]


def test_what_counts_as_a_url():
    for url in ("s3://b", "S3://b", Path("gs://b/run"), "simplecache::s3://b", "my+fs://key:secret@b", "file:///a"):
        with pytest.raises(UsageError) as refusal:
            for_output(url, "it")
        assert "secret" not in refusal.value.render()
    for path in ("out", "12:30/a", "run:/a", "./s3://b", "/data/s3:/b", ""):
        assert for_output(path, "it") == path


@pytest.mark.parametrize(
    "command",
    [
        "muster run --nnodes 1:1000000000",
        "muster torchrun --nnodes 1:65537 --rdzv-backend c10d",
        "PET_NNODES=10000000 muster torchrun",
        "muster deepspeed --num_nodes 10000000",
        "muster exec --nnodes 10000000 -- python",
    ],
)
def test_the_number_of_hosts_has_a_limit(ws, command):
    result = ws.run("sh", "-c", f"{command} train.py")
    assert result.returncode == 2
    assert "65536" in result.stderr.replace(",", "")


LIMIT = "import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"


def test_muster_may_open_more_files_than_the_user_and_ranks_may_not(ws):
    low = "prlimit", "--nofile=48:4096", "muster", "run"
    ws.write("train.py", LIMIT)
    assert ws.run(*low, "-n", "40", "--no-python", "sh", "-c", "ulimit -n").stdout.split() == ["48"] * 40
    result = ws.run(*low, "-n", "30", "train.py")
    assert result.stdout.split() == ["48"] * 30
    assert "warm start" in result.stderr


def test_ranks_of_a_kept_agent_have_the_users_limit(ws):
    ws.write("train.py", LIMIT)
    for flags in ((), ("--env", "PYTHONHASHSEED=1")):  # this one needs a new warm parent
        result = ws.run("prlimit", "--nofile=100:4096", "muster", "run", "--keep-warm", "1m", *flags, "train.py")
        assert result.stdout == "100\n", result.stderr
    ws.muster("clean")


def test_without_a_home_no_folder_is_named_tilde(ws):
    ws.write("train.py", "raise SystemExit(7)")
    no_account = "import pwd, sys; pwd.getpwuid = {}.__getitem__; from muster.cli import main; sys.exit(main())"
    env = dict.fromkeys(["HOME", "MUSTER_HOME", "XDG_STATE_HOME"]) | {"TMPDIR": str(ws.path.parent)}
    assert ws.run(sys.executable, "-c", no_account, "run", "train.py", env=env).returncode == 7
    assert "code 7" in ws.run(sys.executable, "-c", no_account, "why", env=env).stdout
    assert "no home directory" in ws.run(sys.executable, "-c", no_account, "report", "-o", "~/a", env=env).stderr
    assert os.listdir(ws.path) == ["train.py"]


def test_an_event_does_not_reach_the_next_owner_of_its_descriptor():
    loop, heard = Loop(), []
    pipes = [os.pipe(), os.pipe()]
    quiet = os.pipe()

    def replace(fd):
        loop.on_readable(fd, None)
        os.dup2(quiet[0], fd)
        loop.on_readable(fd, lambda: heard.append(fd))
        loop.stop()

    for (reading, writing), (other, _) in zip(pipes, reversed(pipes), strict=True):
        os.write(writing, b"ready")
        loop.on_readable(reading, lambda other=other: replace(other))
    loop.run()
    assert heard == []
    for fd in (*pipes[0], *pipes[1], *quiet):
        os.close(fd)


@pytest.mark.root
def test_a_slow_login_is_named_a_damaged_agent_is_mended_and_the_hosts_limit_is_kept(ws):
    ws.write("train.py", LIMIT)
    flags = "run", "--hosts", "n2", "-n", "12", "train.py"
    with Rig(2) as rig:
        home = rig.own_home("n2")
        (home / ".bashrc").write_text(f"ulimit -Sn 48; until [ -e {ws.path}/go ]; do sleep 0.05; done\n")
        job = Live(ws, *rig.on("n1"), *hurried(engines__wait_notices__FIRST_NOTICE=0.2), *flags)
        job.says(r"still waiting for n2, after \S+: the ssh login has not finished")
        job.release("go")
        assert job.finish().split() == ["48"] * 12
        (package,) = home.glob(".cache/muster/agents/*/muster")
        shutil.rmtree(package / "rank")
        (package / "agent/agent.py").write_bytes(bytes((package / "agent/agent.py").stat().st_size))
        assert muster_on(ws, rig, *flags).stdout.split() == ["48"] * 12


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_host_that_is_stuck_before_the_start_is_named_and_then_ended(ws, number):
    ws.write("train.py", "")
    python = ws.write("shims/python", "#!/bin/sh\nexec sleep 1000\n", executable=True)
    muster = hurried(coordinator__state__machine__FIRST_NOTICE=0.5, coordinator__state__machine__EARLY_STOP_WAIT=0.1)
    job = Live(ws, *muster, "run", "--python", python, "train.py")
    job.says(r"still starting after \S+: localhost has not finished .* looking for train.py and its Python")
    job.process.send_signal(number)
    wait_until(lambda: not ws.processes(), timeout=20)
    assert ws.why()["status"] == "stopped"


def test_old_agents_are_removed_unless_they_are_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = Path(bootstrap_remote.private_folder())
    old, running, recent, other = (folder / name for name in ("a" * 24, "b" * 24, "c" * 24, "other"))
    for root in (old, running, recent, other):
        root.mkdir()
    bootstrap_remote.mark_in_use(str(running))
    for path in (old, running, running / ".used", other):
        os.utime(path, (0, 0))
    digest, _ = bootstrap.unpacked_package()
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {digest, running.name, recent.name, "other"}


def test_a_slow_pull_is_named(ws):
    docker = "#!/bin/sh\ncase $1 in image) exit 1;; run) until [ -e go ]; do sleep 0.05; done; exit 1;; esac\n"
    ws.write("bin/docker", docker, executable=True)
    muster, env = hurried(engines__wait_notices__FIRST_NOTICE=0.2), {"PATH": f"{ws.path / 'bin'}:{ws.env['PATH']}"}
    job = Live(ws, *muster, "run", "--image", "large", "train.py", env=env)
    for _ in range(2):
        job.says(rf"still waiting on {os.uname().nodename}, after \S+, for docker to pull the image large")
    job.release("go")
    job.finish(1)
