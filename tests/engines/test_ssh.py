"""Jobs that Muster starts over ssh, on real hosts."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import steps
from tests.support.hosts import Rig, muster_on

REPORT = """
    import json, os, socket, sys

    seen = {"host": socket.gethostname(), "argv": sys.argv[1:], "cwd": os.getcwd(), "python": sys.executable}
    print(json.dumps(seen | {"env": dict(os.environ)}))
"""

ALL_REDUCE = """
    import json, os, socket
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    print(json.dumps({"host": socket.gethostname(), "total": total.item(), "env": dict(os.environ)}))
    dist.destroy_process_group()
"""


@pytest.fixture
def own_rig(needs_root):
    with Rig(3) as rig:
        yield rig


def reports(result):
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda seen: int(seen["env"]["RANK"]))


def report(ws, rig, *flags, command="run", args=(), **options):
    ws.write("report.py", REPORT)
    return reports(muster_on(ws, rig, command, *flags, "report.py", *args, **options))


def refusal(ws, rig, *flags, **options):
    ws.write("started.py", "open('started', 'w')")
    result = muster_on(ws, rig, "run", *flags, "started.py", code=1, **options)
    cause = ws.why()["cause"]
    assert cause["kind"] == "check"
    assert not (ws.path / "started").exists()
    return cause, result.stderr


def column(ranks, name):
    return [seen["env"].get(name) for seen in ranks]


def hosts(ranks):
    return [seen["host"] for seen in ranks]


def configure_sshd(rig, host, *options):
    """A second sshd, on port 2222."""
    flags = " ".join(f"-o {option}" for option in ("PidFile=/run/second.pid", *options))
    wait = "until test -s /run/second.pid; do sleep 0.02; done"
    rig.shell(host, f"/usr/sbin/sshd -p 2222 -E /var/log/second.log {flags}; {wait}")


@pytest.mark.parametrize("command", ["run", "torchrun", "deepspeed"])
def test_unequal_slots_from_a_launcher_that_is_not_among_the_hosts(ws, rig, command):
    ws.write("hosts", "n3 slots=1\nn2 slots=2\n")
    ranks = report(ws, rig, "--hostfile", "hosts", command=command)
    assert hosts(ranks) == ["n3", "n2", "n2"]
    assert column(ranks, "LOCAL_RANK") == ["0", "0", "1"]
    assert column(ranks, "CROSS_RANK" if command == "deepspeed" else "GROUP_RANK") == ["0", "1", "1"]
    assert set(column(ranks, "WORLD_SIZE")) == {"3"}
    assert set(column(ranks, "MASTER_ADDR")) == {"10.77.0.3"}
    assert {(seen["cwd"], seen["python"]) for seen in ranks} == {(str(ws.path), sys.executable)}


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        ("deepspeed", ["--include", "n2:1@n3:2,3"], [("n2", "1"), ("n3", "2,3"), ("n3", "2,3")]),
        ("run", ["--exclude", "n1@n3:0"], [("n2", None), ("n2", None), ("n3", "1")]),
        ("torchrun", ["--nnodes", "2", "--nproc-per-node", "1"], [("n1", None), ("n2", None)]),
    ],
)
def test_filters(ws, rig, command, flags, expected):
    ranks = report(ws, rig, "--hosts", "n1:2,n2:2,n3:2", *flags, command=command)
    assert list(zip(hosts(ranks), column(ranks, "CUDA_VISIBLE_DEVICES"), strict=True)) == expected


def test_gloo_when_rank_0_serves_the_store(ws, rig):
    ws.write("train.py", ALL_REDUCE)
    ranks = reports(muster_on(ws, rig, "deepspeed", "--hosts", "n1:1,n2:2", "train.py"))
    assert [(seen["host"], seen["total"]) for seen in ranks] == [("n1", 6), ("n2", 6), ("n2", 6)]


def test_a_remote_exception_is_the_verdict(ws, rig):
    steps.script(ws, "if RANK == 3:\n    raise ValueError('bad batch')\nidle()")
    muster_on(ws, rig, "run", "--hosts", "n1,n2,n3", "-n", "2", *steps.ENDLESS, "train.py", code=1)
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"], cause["hosts"]) == ("exception", [3], ["n2"])
    assert "bad batch" in ws.muster("logs", "--rank", "3", stderr=subprocess.STDOUT).stdout
    assert rig.processes("n1", "n2", "n3") == []


def test_the_users_config_and_a_jump_host(ws, own_rig):
    config = "Host inner\n HostName 10.77.0.3\n Port 2222\n ProxyJump n2\n RequestTTY force\n RemoteCommand false\n"
    (own_rig.own_home("n1") / ".ssh" / "config").write_text(config)
    configure_sshd(own_rig, "n3")
    (seen,) = report(ws, own_rig, "--hosts", "inner")
    client, _, _, port = seen["env"]["SSH_CONNECTION"].split()
    assert (seen["host"], client, port) == ("n3", "10.77.0.2", "2222")
    assert hosts(report(ws, own_rig, "--hosts", "n3", "--ssh_port", "2222", command="deepspeed")) == ["n3"]


@pytest.mark.parametrize("key", ["unknown", "changed", "unknown at the jump host"])
def test_a_host_key_that_is_not_trusted_is_refused(ws, own_rig, key):
    folder = own_rig.own_home("n1") / ".ssh"
    known = f"n2 {(own_rig.path / 'ssh' / 'id_ed25519.pub').read_text()}" if key == "changed" else ""
    (folder / "known_hosts").write_text(known)
    config = (
        "Host n2\n GlobalKnownHostsFile /dev/null\n UserKnownHostsFile ~/.ssh/known_hosts\nHost n3\n ProxyJump n2\n"
    )
    (folder / "config").write_text(config)
    target = "n3" if "jump" in key else "n2"
    cause, _ = refusal(ws, own_rig, "--hosts", f"n1,{target}")
    assert cause["hosts"] == [target]
    assert "Host key verification failed" in cause["summary"]
    assert "key" in cause["hint"]
    assert (folder / "known_hosts").read_text() == known


def test_logins_that_sshd_sheds_are_tried_again(ws, own_rig):
    configure_sshd(own_rig, "n2", "MaxStartups=1")
    config = "Host far*\n HostName n3\n ProxyJump n2:2222\nHost near*\n HostName n2\n Port 2222\n"
    (own_rig.own_home("n1") / ".ssh" / "config").write_text(config)
    names = [f"{kind}{number}" for kind in ("far", "near") for number in range(4)]
    assert hosts(report(ws, own_rig, "--hosts", ",".join(names))) == ["n3"] * 4 + ["n2"] * 4
    assert "MaxStartups" in (own_rig.path / "n2" / "log" / "second.log").read_text()


def test_a_noisy_login_script_does_no_harm(ws, own_rig):
    noise = r"echo NOISE; head -c 200000 /dev/zero; printf '\377NOISE <muster-'"
    home = own_rig.own_home("n2")
    (home / ".bashrc").write_text(f"{noise}; ({noise}) >&2; export LOGGED_IN=yes; cd /; false\n")
    ws.write("report.py", REPORT)
    for _ in ("the agent is sent", "the host has it"):
        result = muster_on(ws, own_rig, "run", "--hosts", "n1,n2", "report.py")
        assert column(reports(result), "LOGGED_IN") == [None, "yes"]
        assert "NOISE" not in result.stderr
        assert len(list((home / ".cache" / "muster" / "agents").iterdir())) == 1


@pytest.mark.parametrize("flags", [[], ["--cold"]])
def test_arguments_and_variables_arrive_byte_for_byte(ws, rig, flags):
    texts = [
        "I'm",
        "--x=a b",
        "",
        "$HOME",
        "%n %h",
        '{"a":1,"b":2}',
        "a\nb\r\n",
        "`id`;*\\",
        "é☃",
        os.fsdecode(b"\xff"),
    ]
    carried = {f"NCCL_TEXT{number}": text for number, text in enumerate(texts)}
    given = {f"GIVEN{number}": text for number, text in enumerate(texts)}
    settings = [f"--env={name}={text}" for name, text in given.items()]
    folder = ws.write("it's a $folder\n/report.py", REPORT).parent
    (seen,) = report(ws, rig, "--hosts", "n2", *flags, *settings, args=texts, env=carried, cwd=folder)
    assert (seen["host"], seen["argv"], seen["cwd"]) == ("n2", texts, str(folder))
    assert seen["env"].items() >= (carried | given).items()


def test_what_is_carried_and_what_is_left(ws, rig):
    carried = dict.fromkeys(["NCCL_DEBUG", "GLOO_X", "TORCH_HOME", "HF_HOME", "PYTHONPATH", "WANDB_MODE"], "/ours")
    left = dict.fromkeys(["SSH_AUTH_SOCK", "DISPLAY", "HOSTNAME", "XDG_RUNTIME_DIR", "NCCL_HOSTID", "OTHER"], "/ours")
    env = carried | left | {"ASKED": "for", "LD_LIBRARY_PATH": "/our/lib"}
    here, there = (seen["env"] for seen in report(ws, rig, "--hosts", "n1,n2", "--env", "ASKED", env=env))
    assert here.items() >= env.items()
    assert there.items() >= (carried | {"ASKED": "for", "LD_LIBRARY_PATH": "/our/lib"}).items()
    assert [name for name in left if there.get(name) == "/ours"] == []
    assert there["PATH"].split(":")[0] == os.path.dirname(sys.executable)


def test_deepspeed_env(ws, rig, tmp_path):
    (tmp_path / ".deepspeed_env").write_text("FROM_HOME=1\nBOTH=home\n")
    ws.write(".deepspeed_env", "# why\nBOTH=folder\nQUOTED=\"a b\"\nKEPT='$HOME'\nGROWN=$HF_HOME/x\nFLAG=file\n")
    env = {"HOME": str(tmp_path), "HF_HOME": "/hf"}
    ranks = report(ws, rig, "--hosts", "n1,n2", "--env", "FLAG=flag", command="deepspeed", env=env)
    expected = {"FROM_HOME": "1", "BOTH": "folder", "QUOTED": "a b", "KEPT": "$HOME", "GROWN": "/hf/x", "FLAG": "flag"}
    assert [{name: seen["env"].get(name) for name in expected} for seen in ranks] == [expected] * 2


@pytest.mark.parametrize("flags", [[], ["--cold"]])
def test_a_python_of_one_host_that_has_no_muster(ws, rig, tmp_path, flags):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare env"], check=True)
    python = str(tmp_path / "bare env" / "bin" / "python")
    assert "No module named 'muster'" in ws.run(python, "-c", "import muster").stderr
    ws.write("train.py", "\n    import muster, muster.errors" + REPORT)
    ranks = reports(muster_on(ws, rig, "run", "--hosts", "n2,n3", "--python", f"n3={python}", *flags, "train.py"))
    assert [seen["python"] for seen in ranks] == [sys.executable, python]


def test_a_missing_interpreter_is_named_with_its_host(ws, rig):
    ws.write("report.py", REPORT)
    result = muster_on(ws, rig, "run", "--hosts", "n1,n2", "--python", "n2=/no/python", "report.py", code=2)
    assert ws.why()["cause"]["hosts"] == ["n2"]
    assert "/no/python" in result.stderr


def test_the_shells_mask_is_for_this_machine_unless_it_is_carried(ws, rig):
    ws.write("report.py", REPORT)
    mask = "CUDA_VISIBLE_DEVICES"
    command = ["run", "--hosts", "n1,n2", "-n", "1"]
    result = muster_on(ws, rig, *command, "report.py", env={mask: "3"})
    assert column(reports(result), mask) == ["3", None]
    assert f"--env {mask}" in result.stderr
    result = muster_on(ws, rig, *command, "--env", mask, "report.py", env={mask: "3"})
    assert column(reports(result), mask) == ["3", "3"]
    assert f"--env {mask}" not in result.stderr


def test_localhost_is_suggested_only_for_a_lone_host(ws, rig):
    ws.write("hosts", "worker-1 slots=2\n")
    cause, screen = refusal(ws, rig, "--hostfile", "hosts")
    assert cause["hosts"] == ["worker-1"]
    assert "localhost" in cause["hint"]
    cause, screen = refusal(ws, rig, "--hosts", "n2,worker-1,worker-2")
    assert cause["hosts"] == ["worker-1", "worker-2"]
    assert screen.count("resolve") == 1
    assert "localhost" not in screen


def add_dead_end(rig, host, name, address):
    rig.shell(host, f"ip link add {name} type veth peer name {name}p; ip address add {address} dev {name}")
    rig.shell(host, f"ip link set {name} up; ip link set {name}p up")


def test_each_hosts_interface_is_one_that_the_others_reach(ws, own_rig):
    own_rig.shell("n2", "ip link set eth0 down; ip link set eth0 name eno1; ip link set eno1 up")
    for number, host in enumerate(["n1", "n2"], 1):
        add_dead_end(own_rig, host, "docker0", "172.17.0.1/16")
        add_dead_end(own_rig, host, "ib0", f"10.78.0.{number}/24")  # by its name, the best of the three
    ws.write("train.py", ALL_REDUCE)
    ranks = reports(muster_on(ws, own_rig, "torchrun", "--hosts", "n1,n2", "train.py"))
    assert [seen["total"] for seen in ranks] == [3, 3]
    assert column(ranks, "GLOO_SOCKET_IFNAME") == column(ranks, "NCCL_SOCKET_IFNAME") == ["eth0", "eno1"]
    assert column(ranks, "MASTER_ADDR") == ["10.77.0.1"] * 2

    cause, _ = refusal(ws, own_rig, "--hosts", "n1,n2", env={"GLOO_SOCKET_IFNAME": "eth0"})
    assert cause["hosts"] == ["n2"]
    assert "eno1" in cause["summary"]
    for useless in ("docker0", "lo"):
        cause, _ = refusal(ws, own_rig, "--hosts", "n1,n2", env={"GLOO_SOCKET_IFNAME": useless})
        assert f"GLOO_SOCKET_IFNAME={useless}" in cause["hint"]


@pytest.mark.parametrize(("variable", "setting"), [("GLOO_SOCKET_IFNAME", "eth1"), ("NCCL_SOCKET_IFNAME", "^lo,eth0")])
def test_the_users_interface_wins(ws, own_rig, variable, setting):
    for number in (1, 2):
        own_rig.shell("switch", f"ip link add second{number} type veth peer name eth1 netns {init(own_rig, number)}")
        own_rig.shell("switch", f"ip link set second{number} master br0 up")
        own_rig.shell(f"n{number}", f"ip address add 10.79.0.{number}/24 dev eth1; ip link set eth1 up")
    ranks = report(ws, own_rig, "--hosts", "n1,n2", env={variable: setting})
    assert column(ranks, variable) == [setting] * 2
    assert column(ranks, "GLOO_SOCKET_IFNAME") == ["eth1"] * 2
    assert column(ranks, "MASTER_ADDR") == ["10.79.0.1"] * 2


def init(rig, number):
    return f"/proc/{(rig.path / f'n{number}' / 'init').read_text().split()[0]}/ns/net"


def test_no_secret_is_in_any_command_line_or_record(ws, rig):
    steps.script(ws, "mark(f'got{RANK}', [os.environ[n] for n in ('HF_TOKEN', 'KEY', 'FILED')]); ready(); wait('go')")
    ws.write(".deepspeed_env", "FILED=s3cret-c\n")
    env = {"HF_TOKEN": "s3cret-a", "KEY": "s3cret-b"}
    job = steps.start(ws, "--hosts", "n2", "--env", "KEY", before=rig.on("n1"), env=env)
    commands = [" ".join(process.cmdline()) for process in rig.processes("n1", "n2")]
    ws.write("go", "")
    code, screen = steps.finish(job)
    assert code == 0
    assert (ws.path / "got1").read_text().count("s3cret") == 3
    assert any(command.startswith("ssh ") for command in commands)
    plan = muster_on(ws, rig, "check", "--hosts", "n1,n2", "--env", "KEY", "train.py", env=env).stdout
    assert "HF_TOKEN" in plan
    records = [path.read_text(errors="replace") for path in ws.home.rglob("*") if path.is_file()]
    assert records
    assert [text for text in (*commands, screen, plan, *records) if "s3cret" in text] == []
