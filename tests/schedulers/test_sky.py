"""`--on sky`. The generated task meets SkyPilot's parser here, and in `make slow` SkyPilot itself."""

import json
import sys

import pytest
import yaml

from muster.protocol.codec import LOG_LINE_MARK
from tests.support.clusters import EXAMPLES
from tests.support.harness import BIN, wait_until
from tests.support.hosts import Rig
from tests.support.skies import SKY, Sky, need_sky
from tests.support.steps import script

PARSE = """
    import sky, sys, yaml
    for path in sys.argv[1:]:
        config = yaml.safe_load(open(path))
        config["secrets"] = dict.fromkeys(config["secrets"], "x")
        task = sky.Task.from_yaml_config(config)
        (resources,) = task.resources
        print(task.num_nodes, resources._accelerators, resources.cloud, resources.use_spot)
"""
ONLY_FOR_SKYPILOT = """
    workdir: {url: "https://example.invalid/a.git", ref: main}
    resources: {priority_class: high, image_id: "docker:registry.invalid/train"}
    envs: {SKYPILOT_DOCKER_USERNAME: me, SKYPILOT_DOCKER_SERVER: registry.invalid}
    secrets: ["secrets:HF_TOKEN"]
    api_server_access: false
    run: python train.py
"""
PARSE_LOGIN = """
    import sky, sys, yaml
    for path in sys.argv[1:]:
        config = yaml.safe_load(open(path))
        config["secrets"] = {name: None if ":" in name else name for name in config["secrets"]}
        task = sky.Task.from_yaml_config(config)
        login = next(iter(task.resources)).docker_login_config
        print(login.username, login.password, [each.name for each in task.managed_secret_refs])
"""
# The shape of SkyPilot's deepspeed-multinode example: the first node starts all, with a line of its own.
MULTINODE = f"""
    num_nodes: 2
    workdir: .
    resources: {{cpus: 1, memory: 2}}
    setup: |
      {sys.executable} -m venv --without-pip /mnt/local/env
    run: |
      source /mnt/local/env/bin/activate
      if [ "${{SKYPILOT_NODE_RANK}}" == "0" ]; then
        for ip in $SKYPILOT_NODE_IPS; do echo "$ip slots=1"; done >hostfile
        deepspeed --hostfile hostfile main.py --deepspeed 2>&1 | tee training.log
      fi
"""
# A job that runs until it is cancelled.
SDK = """
    import threading, types

    cancelled = threading.Event()
    Task = types.SimpleNamespace(from_yaml_config=dict)
    launch = get = lambda request, **_: request
    stream_and_get = lambda request, **_: [1]
    tail_logs = lambda *_, **__: cancelled.wait(100)
    cancel = lambda name, job_ids: cancelled.set()
    job_status = lambda *_: {1: types.SimpleNamespace(value="CANCELLED", is_terminal=cancelled.is_set)}
    status = lambda names: []
"""


def generated(ws, *args, **options):
    """This environment has no SkyPilot, so the dry run ends after the task is printed."""
    result = ws.muster("run", "--on", "sky", "--dry-run", *args, code=2, **options)
    assert "[sky]" in result.stderr
    return result.stdout


def test_stop_needs_no_skypilot_of_its_own(ws):
    ws.write("sdk/sky.py", SDK)
    ws.write("train.py", "")
    ws.muster("run", "--on", "sky", "--detach", "train.py", env={"PYTHONPATH": str(ws.path / "sdk")})
    assert json.loads(ws.muster("stop", "--json").stdout)["status"] == "stopped"
    wait_until(lambda: not ws.processes())  # The detached follower exits just after it has written the verdict.


@pytest.fixture
def private(ws):
    ws.env |= {"HOME": str(ws.path.parent), "XDG_CACHE_HOME": str(ws.path.parent / "cache")}


def on_node(ws, text, stage="run"):
    """As SkyPilot runs it: with its mounts and variables, in a shell that goes on after a failure."""
    task = yaml.safe_load(text)
    for target, source in task["file_mounts"].items():
        path = ws.path.parent / target.removeprefix("~/")
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            path.symlink_to(source)
    return ws.run("bash", "-c", task[stage], env=task["envs"] | {"SKYPILOT_NUM_NODES": "1"})


def test_skypilots_parser_takes_the_generated_tasks(ws, rig, private):
    need_sky()
    ws.write("train.py", "")
    ws.write("script.yaml", generated(ws, "--nnodes", "3", "--gpus", "T4:1", "--cloud", "aws", "--spot", "train.py"))
    ws.write("example.yaml", generated(ws, EXAMPLES / "sft-sky.yaml"))
    ws.write("parse.py", PARSE)
    env = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    result = ws.run(*rig.on("n1"), SKY / "python", "parse.py", "script.yaml", "example.yaml", env=env)
    assert result.stdout.splitlines() == ["3 {'T4': 1} AWS True", "2 {'T4': 1} None False"], result.stderr


def test_the_registrys_login_and_keys_that_only_skypilot_knows_reach_it(ws, rig, private):
    ws.write("task.yaml", ONLY_FOR_SKYPILOT)
    text = generated(ws, "--env", "SKYPILOT_DOCKER_PASSWORD", "task.yaml", env={"SKYPILOT_DOCKER_PASSWORD": "s3cr3t"})
    task = yaml.safe_load(text)
    assert "s3cr3t" not in text
    assert (task["workdir"]["ref"], task["resources"]["priority_class"]) == ("main", "high")
    assert "HF_TOKEN" in task["envs"]["MUSTER_TASK_SECRETS"].split()
    need_sky()
    ws.write("generated.yaml", text)
    ws.write("misspelt.yaml", text.replace("priority_class", "priority_klass"))
    ws.write("parse.py", PARSE_LOGIN)
    env = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    result = ws.run(*rig.on("n1"), SKY / "python", "parse.py", "generated.yaml", "misspelt.yaml", env=env)
    assert result.stdout == "SKYPILOT_DOCKER_USERNAME SKYPILOT_DOCKER_PASSWORD ['HF_TOKEN']\n", result.stderr
    assert "priority_klass" in result.stderr


def test_the_generated_scripts_are_strict_and_keep_the_users_text(ws, private):
    ws.write(
        "task.yaml", "setup: |\n  false | tee log\n  touch went-on\nrun: |\n  cat <<MUSTER_END\n  'a'\n  MUSTER_END\n"
    )
    text = generated(ws, "task.yaml")
    setup = on_node(ws, text, "setup")
    assert setup.returncode == 1
    assert LOG_LINE_MARK in setup.stderr
    assert "task.yaml:2" in setup.stderr
    assert not (ws.path / "went-on").exists()
    assert on_node(ws, text).stdout == "'a'\n"


def test_a_script_gets_its_arguments_and_no_secret_is_printed(ws, private):
    ws.write("train.py", "import sys; print(sys.argv[1:]); sys.exit(5)")
    text = generated(ws, "--env", "HF_TOKEN", "train.py", "$(id) 'x", env={"HF_TOKEN": "s3cr3t"})
    assert "s3cr3t" not in text
    assert "install" not in text
    result = on_node(ws, text)
    assert (result.returncode, result.stdout) == (5, """["$(id) 'x"]\n""")
    assert "by train.py:1" not in result.stderr


def test_a_harmless_value_from_the_shell_is_not_hidden_in_the_output(ws, private):
    ws.write("train.py", "")
    shell = {"NCCL_DEBUG": "INFO", "HF_TOKEN": "s3cr3t"}
    task = yaml.safe_load(generated(ws, "--env=NCCL_DEBUG", "--env=HF_TOKEN", "train.py", env=shell))
    assert task["secrets"].keys() >= shell.keys()
    assert shell.keys() & task["envs"]["MUSTER_TASK_SECRETS"].split() == {"HF_TOKEN"}


def test_a_script_that_would_not_be_shipped_is_refused_before_any_machine_starts(ws):
    assert "outside this directory" in ws.muster("run", "--on", "sky", "--dry-run", "../train.py", code=2).stderr


@pytest.fixture(scope="module")
def on_slurm(tmp_path_factory, needs_slurm):
    need_sky()
    with Rig(2) as rig:
        sky = Sky(rig, tmp_path_factory.mktemp("h"), ["n1", "n2"]).use_slurm()
        sky.run("sky", "check")
        yield sky


@pytest.fixture
def kept(on_slurm):
    """The command for a cluster that stays up."""
    yield ["muster", "run", "--on", "sky", "--cluster", "kept", "--nnodes", "2", "--python", BIN / "python"]
    on_slurm.run("sky", "down", "--yes", "kept")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_script_trains_on_two_nodes_which_then_stay_up(ws, on_slurm, kept):
    body = "dist.init_process_group('gloo')\ndist.all_reduce(total := torch.ones(1))\nprint('total', int(total))"
    ws.write("train.py", f"import torch, torch.distributed as dist\n{body}")
    result = on_slurm.run(*kept, "train.py", cwd=ws.path)
    assert result.stdout.count("total 2") == 2
    assert "ARE STILL RUNNING. `sky down kept` ends them" in result.stderr

    ws.write("train.py", "import os, time\n1 / 0 if os.environ['RANK'] == '1' else time.sleep(600)")
    result = on_slurm.run(*kept, "train.py", cwd=ws.path, code=1)
    cause = on_slurm.why()["cause"]
    assert (cause["ranks"], cause["hosts"]) == ([1], ["n2"]), result.stderr
    assert "FAILED" in on_slurm.run("sky", "queue", "kept").stdout


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_stall_is_heard_from_afar_and_stop_cancels_the_job(ws, on_slurm, kept):
    body = "dist.init_process_group('gloo')\nidle() if RANK == 1 else dist.barrier()"
    script(ws, body, imports="import torch.distributed as dist")
    watch = ["--detach", "--hang-warn", "3", "--notify", "cat >>told"]
    on_slurm.run(*kept, *watch, "train.py", cwd=ws.path)
    told = ws.path / "told"
    wait_until(lambda: told.exists() and told.read_text(), timeout=300)
    stalled = on_slurm.why()
    assert (stalled["status"], stalled["cause"]["kind"], stalled["cause"]["ranks"]) == ("running", "hang", [1])

    said = on_slurm.run("muster", "stop").stderr
    assert "ARE STILL RUNNING. `sky down kept` ends them" in said
    assert (on_slurm.why()["status"], on_slurm.why()["cause"]["kind"]) == ("stopped", "interrupted"), said
    assert "CANCELLED" in on_slurm.run("sky", "queue", "kept").stdout
    wait_until(lambda: told.read_text().count("\n") == 2)
    assert [json.loads(line)["status"] for line in told.read_text().splitlines()] == ["running", "stopped"]
    wait_until(lambda: not any("muster" in each.info["name"] for each in on_slurm.rig.processes("n1", "n2")))


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_missing_package_is_named_with_both_hosts_and_the_machines_are_ended(ws, on_slurm):
    ws.write("task.yaml", MULTINODE)
    ws.write("main.py", "from datasets import load_dataset\nprint('training')")
    result = on_slurm.run("muster", "run", "--on", "sky", "--down", "task.yaml", cwd=ws.path, code=1)
    cause = on_slurm.why()["cause"]
    assert (cause["kind"], len(cause["hosts"])) == ("check", 2)
    assert "datasets" in cause["summary"]
    assert "no machine is running" in result.stderr
    assert "datasets" in on_slurm.run("muster", "logs").stdout


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.root
def test_a_dry_run_against_a_mock_aws(tmp_path):
    need_sky()
    with Rig(1) as rig:
        sky = Sky(rig, tmp_path, ["n1"]).use_mock_aws()
        sky.run("sky", "check")
        result = sky.run("muster", "run", "--on", "sky", "--dry-run", EXAMPLES / "sft-sky.yaml", cwd=EXAMPLES)
    assert "g4dn.xlarge" in result.stderr
    assert "no machine was started" in result.stderr
