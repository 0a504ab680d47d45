"""`muster.run` on other hosts: over real sshd, in a Slurm allocation, and in Docker."""

import sys

import pytest

from tests.support.clusters import IMAGE, Login
from tests.support.hosts import Rig

CALLER = """
    import os, socket, sys, muster, neighbour

    def train(data):
        if data == "fail" and os.environ["RANK"] == "1":
            raise neighbour.Broken(socket.gethostname())
        return socket.gethostname(), neighbour.NAME, not os.path.exists("/usr/bin/ssh"), data

    options = eval(sys.argv[1])
    data = os.urandom(5 << 20)
    for *seen, returned in muster.run(train, (data,), **options):
        print(*seen, returned == data)
    try:
        muster.run(train, ("fail",), **options)
    except muster.JobFailed as failure:
        print(repr(failure.__cause__), type(failure.__cause__) is neighbour.Broken)
"""
NEIGHBOUR = "NAME = 'near'\nclass Broken(Exception): ..."


def expected(first, second, in_container=False):
    return f"{first} near {in_container} True\n{second} near {in_container} True\nBroken('{second}') True\n"


def write(ws):
    ws.write("neighbour.py", NEIGHBOUR)
    return ws.write("caller.py", CALLER)


def test_over_ssh_to_hosts_that_share_nothing_and_have_only_python(ws, rig, tmp_path):
    assert ws.run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare").returncode == 0
    write(ws)
    options = {"hosts": ["n2", "n3"], "sync": True, "python": str(tmp_path / "bare/bin/python")}
    script = 'cp -r . /mnt/local/api && cd /mnt/local/api && trap "rm -r /mnt/local/api" EXIT && "$@"'
    try:
        result = ws.run(*rig.on("n1"), "sh", "-c", script, "sh", sys.executable, "caller.py", repr(options))
    finally:
        for host in ("n2", "n3"):
            rig.shell(host, "rm -rf /mnt/local/api")
    assert result.stdout == expected("n2", "n3"), result.stderr


@pytest.mark.slow
def test_in_a_slurm_allocation_and_in_containers(ws, needs_slurm, needs_docker):
    with Rig(2) as rig:
        login = Login(ws, rig.start_slurm().start_docker("n1", "n2"))
        script = write(ws)
        result = login.run("salloc", "--nodes=2", sys.executable, script, "{'n': 1}")
        assert result.stdout == expected("n1", "n2"), result.stderr
        mounts = [flag.removeprefix("--mount=") for flag in IMAGE[4:]]
        options = {"hosts": "n1,n2", "image": "rig", "python": sys.executable, "mount": mounts}
        result = login.run(sys.executable, script, repr(options))
        assert result.stdout == expected("n1", "n2", in_container=True), result.stderr
        login.leave()
