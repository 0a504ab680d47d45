"""The example's command, on test hosts, with the variables that Kubernetes and Kubeflow set."""

import pytest
import yaml

from tests.support.clusters import EXAMPLES
from tests.support.hosts import Rig
from tests.support.steps import finish, script


def run_pods(ws, rig, command, variables):
    pods = []
    for index in range(2):
        env = {name: value.format(index=index) for name, value in variables.items()}
        argv = [word.replace("$(JOB_COMPLETION_INDEX)", str(index)) for word in command]
        env |= {"MUSTER_TERMINATION_LOG": str(ws.write(f"message{index}", "")), "MUSTER_HOME": f"{ws.home}{index}"}
        pods.append(ws.start(*rig.on(f"n{index + 1}"), *argv, env=env))
    return [finish(pod)[0] for pod in pods], [(ws.path / f"message{index}").read_text() for index in range(2)]


@pytest.mark.root
def test_the_indexed_job_leaves_the_verdict_in_each_pods_message(ws):
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes-job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    assert pod["subdomain"] == service["metadata"]["name"]
    script(ws, "assert os.environ['WORLD_SIZE'] == '16'\n1 / 0 if RANK == 9 else idle()")
    with Rig(2) as rig:
        for host in ("n1", "n2"):
            rig.shell(host, f"echo 10.77.0.1 {job['metadata']['name']}-0.{pod['subdomain']} >>/etc/hosts")
        codes, messages = run_pods(ws, rig, pod["containers"][0]["command"], {"JOB_COMPLETION_INDEX": "{index}"})
    assert codes == [1, 1]
    assert all("rank 9 on n2 raised ZeroDivisionError" in message for message in messages)


def test_a_pytorchjob_needs_no_flags(ws, rig):
    script(ws, "mark(f'rank{RANK}', os.environ['WORLD_SIZE'])")
    variables = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_NODE_RANK": "{index}", "RANK": "{index}"}
    variables |= {"PET_MASTER_ADDR": "n1", "PET_MASTER_PORT": "23456", "WORLD_SIZE": "2"}
    codes, messages = run_pods(ws, rig, ["muster", "torchrun", "train.py"], variables)
    assert codes == [0, 0]
    assert [(ws.path / f"rank{rank}").read_text() for rank in range(4)] == ["4"] * 4
    assert all("succeeded" in message for message in messages)
