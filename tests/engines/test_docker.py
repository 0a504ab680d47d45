"""Real Docker on two test hosts. The GPUs are those of the stand-in driver."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.clusters import EXAMPLES, IMAGE, Login
from tests.support.gpus import UUIDS
from tests.support.harness import Live, wait_until
from tests.support.hosts import Rig
from tests.support.steps import script

INSIDE = "os.path.exists('/.dockerenv') and os.path.exists('/bin/busybox') and not os.path.exists('/usr/bin/dockerd')"
SLOW_TO_LEAVE = '#!/bin/sh\n[ "$1" = run ] || exec /usr/bin/docker "$@"\n/usr/bin/docker "$@"\nsleep 1\ntouch left\n'
ORDINARY = """
    import getpass, huggingface_hub
    from muster import data
    open("written", "w").write(getpass.getuser())
    open("token", "w").write(huggingface_hub.get_token())
"""
HOSTS = ("n1", "n2")
PREPARE = "data prepare text.jsonl --tokenizer-type NullTokenizer --vocab-size 255 --append-eod --output-prefix text"
SMALL_DATA = "--data-path text_text_document --tokenizer-type NullTokenizer --vocab-size 255 --save out --eval-iters 0"
SMALL_SIZE = (
    "--num-layers 1 --hidden-size 32 --ffn-hidden-size 32 --num-attention-heads 2 --num-query-groups 1 --num-experts 2 "
    "--expert-model-parallel-size 2 --seq-length 32 --global-batch-size 8 --train-iters 8"
)


@pytest.fixture(scope="module")
def cluster(needs_slurm, needs_docker):
    with Rig(2) as rig:
        yield rig.start_slurm().start_docker(*HOSTS)


def containers(rig):
    return [line for host in HOSTS for line in rig.ask(host, "docker", "ps", "-aq").split()]


@pytest.fixture
def login(ws, cluster):
    login = Login(ws, cluster)
    yield login
    login.leave()
    wait_until(lambda: not containers(cluster))


def test_ranks_run_in_the_image_with_what_they_need(ws, login, tmp_path):
    (data := tmp_path / "a b,c").mkdir()
    body = f"""
        seen = dict(inside={INSIDE}, attempt=muster.attempt(), folder=os.getcwd(), host=socket.gethostname())
        seen |= dict(nccl=os.environ["NCCL_DEBUG"], token=os.environ["TOKEN"], writable=os.access("/data", os.W_OK))
        seen |= dict(shm=os.statvfs("/dev/shm").f_blocks * 4096 > 1 << 30, network=os.listdir("/sys/class/net"))
        mark("seen", json.dumps(seen))
        wait("go")
    """
    script(ws, body, imports="import json, muster, socket")
    command = ["muster", "run", *IMAGE, f"--mount={data}:/data:ro", "--env", "TOKEN", "train.py"]
    job = Live(ws, *login.rig.on("n1"), *command, env={"NCCL_DEBUG": "INFO", "TOKEN": "s3cr3t-value"})
    ws.wait_for("seen")
    assert not any("s3cr3t" in " ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
    job.release("go")
    job.finish()
    seen = json.loads((ws.path / "seen").read_text())
    assert "eth0" in seen.pop("network")
    assert seen == {
        "inside": True, "attempt": 1, "folder": str(ws.path), "host": "n1",
        "nccl": "INFO", "token": "s3cr3t-value", "writable": False, "shm": True,
    }  # fmt: skip


def test_an_ordinary_user_needs_the_docker_group_and_owns_what_is_written(ws, login):
    ws.write("train.py", ORDINARY)
    ws.write("../cache/huggingface/token", "hf_mine")
    subprocess.run(["chown", "-R", "nobody", ws.path.parent], check=True)
    # It may read anything, since this Python may be in root's home.
    user = [
        "setpriv",
        "--reuid=nobody",
        "--regid=nogroup",
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]
    command = ["env", "-u", "HF_HOME", f"HOME={ws.path}", f"XDG_CACHE_HOME={ws.path.parent}/cache"]
    command += [sys.executable, "-m", "muster", "run", *IMAGE, "train.py"]
    assert "docker may not be used by you" in login.run(*user, "--clear-groups", *command, code=1).stderr
    login.run(*user, "--groups=docker", *command)
    assert (ws.path / "token").read_text() == "hf_mine"
    assert ((ws.path / "written").owner(), (ws.path / "written").read_text()) == ("nobody", "nobody")


def test_a_submitted_copy_runs_from_a_path_with_a_colon_and_has_the_hubs_folder(ws, login):
    ws.write("12:30/train.py", "import os; print(open(os.environ['HF_HOME'] + '/token').read())")
    env = {"HF_HOME": str(ws.write("../hub/token", "hf_mine").parent.resolve())}
    command = "env", "-C", "12:30", "muster", "run", "--on", "slurm", "--sync", *IMAGE, "train.py"
    assert login.run(*command, env=env).stdout == "hf_mine\n"


def test_over_ssh_a_failure_inside_has_its_verdict(ws, login):
    script(ws, f"assert {INSIDE}\n1 / 0 if RANK == 1 else idle()")
    login.muster("run", "--hosts", "n1,n2", *IMAGE, "train.py", code=1)
    cause = login.why()["cause"]
    assert (cause["summary"], cause["hosts"]) == ("ZeroDivisionError: division by zero", ["n2"])


def test_preflight_looks_at_the_image_and_not_the_host(ws, login):
    ws.write("train.py", "import only_on_the_host\n")
    library = ws.write("../library/only_on_the_host.py", "").parent.resolve()
    result = login.muster("run", "--hosts", "n1,n2", *IMAGE, "train.py", code=1, env={"PYTHONPATH": str(library)})
    assert "no module named 'only_on_the_host'" in result.stderr
    assert "their paths are not mounted: PYTHONPATH" in result.stderr
    assert (login.why()["cause"]["kind"], login.why()["cause"]["hosts"]) == ("check", ["n1", "n2"])


@pytest.mark.parametrize(
    ("flags", "env", "finding"),
    [
        (["--image", "localhost:1/none"], {}, "does not have the image localhost:1/none"),
        (["--image", "rig"], {}, "the image rig has no python3"),
        (["--image", "rig"], {"DOCKER_HOST": "unix:///run/none.sock"}, "docker is not running"),
        (["--image", "a.sqsh"], {}, "needs Pyxis"),
        (["--image", "a.sif"], {}, "no container runtime is on PATH: looked for apptainer"),
        (["--image", "rig", "--mount", "/none:/data"], {}, "/none, which does not exist"),
    ],
)
def test_what_is_missing_is_a_finding(ws, login, flags, env, finding):
    ws.write("train.py", "")
    result = login.muster("run", *flags, "train.py", env=env, code=None)
    assert result.returncode
    assert finding in result.stderr
    assert "Traceback" not in result.stderr


def test_only_the_allotted_gpus_are_asked_for(ws, login, driver):
    """This Docker has no NVIDIA runtime, so it refuses, and the request is read from its arguments."""
    ws.write("train.py", "")
    ws.write("bin/docker", '#!/bin/sh\necho "$@" >>asked\nexec /usr/bin/docker "$@"\n', executable=True)
    env = {"LD_LIBRARY_PATH": driver, "CUDA_VISIBLE_DEVICES": "3,1", "PATH": f"{ws.path}/bin:{ws.env['PATH']}"}
    result = login.muster("run", *IMAGE, "train.py", env=env, code=1)
    assert "docker cannot give a container GPUs" in result.stderr
    asked = (ws.path / "asked").read_text()
    assert f'--gpus="device={UUIDS[3]},{UUIDS[1]}"' in asked
    assert "--ulimit=memlock=-1:-1" in asked


@pytest.mark.parametrize("victim", ["muster", "docker", "all"])
def test_no_container_outlives_sigkill(ws, login, victim):
    script(ws, "signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); idle()")
    job = Live(ws, *login.rig.on("n1"), "muster", "run", "--shutdown-timeout", "0.2", *IMAGE, "train.py")
    ws.wait_for("ready0")
    assert containers(login.rig)
    family = psutil.Process(job.process.pid).children(recursive=True)
    chosen = [each for each in family if victim in ("all", each.name())]
    assert chosen
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in chosen:
            with contextlib.suppress(psutil.NoSuchProcess):  # the run's writer dies with the coordinator
                process.send_signal(number)
    job.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not containers(login.rig) and not ws.processes())


def test_scancel_lets_ranks_save_and_leaves_no_container(ws, login):
    script(
        ws, "ready()\nwhile not muster.should_stop(): time.sleep(0.05)\nmark(f'saved{RANK}')", imports="import muster"
    )
    job = login.submit("--nnodes", "2", *IMAGE, "train.py")
    ws.wait_for("ready0", "ready1")
    assert len(containers(login.rig)) == 2
    login.run("scancel", job.number)
    job.finish(143)
    assert login.why()["cause"]["kind"] == "interrupted"
    assert len(list(ws.path.glob("saved*"))) == 2


@pytest.mark.parametrize("has_ended", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stop_returns_once_the_container_is_gone(ws, login, has_ended):
    script(ws, "ready()" if has_ended else "ready(); idle()")
    ws.write("bin/docker", SLOW_TO_LEAVE, executable=True)
    login.muster("run", "--detach", *IMAGE, "train.py", env={"PATH": f"{ws.path}/bin:{ws.env['PATH']}"})
    ws.wait_for("ready0")
    if has_ended:
        wait_until(lambda: login.why()["status"] != "running")
    login.muster("stop")
    assert (ws.path / "left").exists()
    assert not containers(login.rig)
    wait_until(lambda: not ws.processes())


@pytest.mark.slow
def test_the_mixtral_example_trains_on_two_slurm_nodes_in_docker(ws, login):
    ws.write("text.jsonl", "".join(json.dumps({"text": f"{n} {n % 7} {n % 13} " * 9}) + "\n" for n in range(200)))
    ws.muster(*PREPARE.split())
    small = ["--nnodes", "2", "-n", "1", "--env", f"DATA={SMALL_DATA}", "--env", f"SIZE={SMALL_SIZE}"]
    shell = ["--mount=/bin/bash:/bin/bash:ro", "--env", "PIP_NO_INDEX=1"]
    login.muster("run", "--on", "slurm", *IMAGE, *shell, *small, EXAMPLES / "mixtral-slurm.yaml")
    losses = [json.loads(line)["loss"] for line in (ws.path / "out/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 8
    assert losses[-1] < losses[0]
