"""`muster check --hardware` with gloo, on this machine and on the test hosts."""

import json
import re

import pytest

from tests.support.clusters import Login
from tests.support.gpus import GPU_IS_LOST, ScriptedDriver
from tests.support.hosts import Rig, muster_on

CHECK = ("check", "--hardware")
# This stands in for a fault. It acts in a measurement's process, on one host.
SABOTAGE = """
    import os, socket, sys, time
    def sabotage():
        if socket.gethostname() == "{host}" and "muster.hardware_check.measure" in sys.modules:
            torch = sys.modules["torch"]
            {function} = lambda *_, **__: {action}
    os.register_at_fork(after_in_child=sabotage)
"""


def check(ws, rig, hosts, *flags, code):
    return json.loads(muster_on(ws, rig, *CHECK, "--json", "--hosts", hosts, *flags, code=code).stdout)


def statuses(report):
    return {each["host"]: each["status"] for each in report["hosts"]}


def sabotaged(ws, host, function, action):
    ws.write("faults/sitecustomize.py", SABOTAGE.format(host=host, function=function, action=action))
    return f"--env=PYTHONPATH={ws.path / 'faults'}"


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--hardware train.py", "takes no script"),
        ("--json train.py", "needs --hardware"),
        ("--hardware --on slurm", "salloc"),
        ("-n 2", "name the script"),
    ],
)
def test_a_wrong_command_line_is_refused(ws, flags, text):
    assert text in ws.muster("check", *flags.split(), code=2).stderr


@pytest.mark.integration
def test_one_host_gets_a_table(ws):
    table = ws.muster(*CHECK, "-n", "2").stdout
    assert len(re.findall(r"(?m)^  \S+ +rank \d +CPU +[\d.]+ .FLOP/s +\d+% +ok$", table)) == 2
    assert re.search(r"[\d.]+ .B/s +- +ok\n", table)
    assert "three working hosts" in table


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_fails(ws, driver):
    report = json.loads(ws.muster(*CHECK, "--json", "-n", "1", env={"LD_LIBRARY_PATH": driver}, code=1).stdout)
    assert re.fullmatch(r"the matmul on GPU 0 of \S+ failed: torch.cuda.is_available.*", *report["problems"])


@pytest.mark.slow
def test_what_the_passive_checks_found_is_shown(ws, driver):
    gpus = ScriptedDriver(driver, ws.path / "driver")
    gpus.set(gpu=0, remap_pending=1)
    table = ws.muster(*CHECK, "-n", "1", env=gpus.env, code=1).stdout
    assert re.search(r"The passive checks found:\n  GPU 0 on \S+ .*remap", table), table
    gpus.set(gpu=0, error=GPU_IS_LOST)
    report = json.loads(ws.muster(*CHECK, "--json", env=gpus.env, code=1).stdout)
    assert "fatal" in [each["severity"] for each in report["health"]]
    assert not report["passed"] and "GPU 0" in report["problems"][-1]


@pytest.mark.root
@pytest.mark.integration
@pytest.mark.parametrize("count", [3, *(pytest.param(count, marks=pytest.mark.slow) for count in (4, 5))])
def test_the_host_with_a_slow_link_is_named(ws, count):
    names = [f"n{number + 1}" for number in range(count)]
    with Rig(count) as rig:
        rig.shell("n2", "/usr/sbin/tc qdisc add dev eth0 root tbf rate 200mbit burst 128k latency 50ms")
        report = check(ws, rig, ",".join(names), code=1)
    assert statuses(report) == dict.fromkeys(names, "ok") | {"n2": "slow"}
    assert report["hosts"][1]["bytes_per_second"] == pytest.approx(200e6 / 8, rel=0.3)
    assert len(report["problems"]) == 1


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_false_alarm_in_twenty_runs(ws, rig):
    for _ in range(20):
        report = check(ws, rig, "n1,n2,n3", code=0)
        assert statuses(report) == {"n1": "ok", "n2": "ok", "n3": "ok"}
        rates = [[each["of_typical"] for each in report[kind]] for kind in ("devices", "hosts")]
        print("lowest shares:", *(f"{min(each):.2f}" for each in rates), "pairs:", len(report["all_reduces"]))


@pytest.mark.slow
@pytest.mark.parametrize(("action", "error"), [("time.sleep(600)", "did not finish"), ("os.abort()", "")])
def test_a_host_whose_pairs_hang_or_crash_is_named(ws, rig, action, error):
    fault = sabotaged(ws, "n1", "torch.distributed.all_reduce", action)
    report = check(ws, rig, "n1,n2,n3", fault, "--hang-timeout=5", "--spares=1", code=1)
    assert statuses(report) == {"n1": "failed", "n2": "ok", "n3": "ok"}
    assert error in report["hosts"][0]["error"] and not report["links"]


@pytest.mark.slow
def test_of_two_hosts_that_hang_only_the_pair_is_named(ws, rig):
    fault = sabotaged(ws, "n2", "torch.distributed.all_reduce", "time.sleep(600)")
    report = check(ws, rig, "n1,n2", fault, "--hang-timeout=8", code=1)
    assert report["problems"] == ["the all-reduce of n1 and n2 failed: did not finish in 8s"]


@pytest.mark.slow
def test_a_device_that_computes_wrongly_is_named_and_left_out_of_the_pairs(ws, rig):
    fault = sabotaged(ws, "n3", "torch.mm", "__['out'].fill_(1)")
    report = check(ws, rig, "n1,n2,n3", fault, code=1)
    assert report["problems"] == ["the matmul on rank 2 of n3 failed: the matmul gave a wrong result"]
    assert statuses(report) == {"n1": "ok", "n2": "ok", "n3": "untested"}


@pytest.mark.slow
def test_the_hosts_need_not_have_the_working_directory(ws, rig):
    script = "mkdir -p /mnt/local/only-here && cd /mnt/local/only-here && muster check --hardware --hosts n1,n2"
    result = ws.run(*rig.on("n1"), "sh", "-c", script + "; code=$?; rmdir /mnt/local/only-here; exit $code")
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.root
@pytest.mark.parametrize("launcher", ["salloc", "srun"])
def test_a_slurm_allocation_is_tested_with_no_flag(ws, launcher):
    with Rig(3) as rig:
        result = Login(ws, rig.start_slurm()).run(launcher, "--nodes=3", "muster", *CHECK, "--json")
    assert statuses(json.loads(result.stdout)) == {"n1": "ok", "n2": "ok", "n3": "ok"}
